//! The signals that can ask for a snapshot.

/// Every other signal with a name is a fault, cannot be caught, or is raised by ordinary events.
#[cfg(backend)]
const NAMED: [(&str, i32); 6] = [
    ("usr1", libc::SIGUSR1),
    ("usr2", libc::SIGUSR2),
    ("hup", libc::SIGHUP),
    ("quit", libc::SIGQUIT),
    ("urg", libc::SIGURG),
    ("winch", libc::SIGWINCH),
];
#[cfg(not(backend))]
const NAMED: [(&str, i32); 0] = [];

pub(super) const EXPECTED: &str =
    "off, one of usr1, usr2, hup, quit, urg, winch, rtmin+N, or the number of one";

/// The number of a signal given as `kill` takes it, or 0 for none.
pub(super) fn parse(text: &str) -> Result<i32, &'static str> {
    let name = text.trim_start_matches('-');
    let name = name.strip_prefix("sig").unwrap_or(name);
    let number = match name.strip_prefix("rtmin") {
        Some("") => Some(*real_time().start()),
        Some(offset) => {
            offset.parse::<u8>().ok().map(|offset| real_time().start() + i32::from(offset))
        }
        None if name == "none" || super::parse::switch(name) == Ok(false) => Some(0),
        None => {
            NAMED.iter().find(|named| named.0 == name).map(|named| named.1).or(name.parse().ok())
        }
    };
    number.filter(|&number| is_usable(number)).ok_or(EXPECTED)
}

pub(super) fn is_usable(number: i32) -> bool {
    number == 0 || NAMED.iter().any(|named| named.1 == number) || real_time().contains(&number)
}

fn real_time() -> std::ops::RangeInclusive<i32> {
    #[cfg(backend = "linux")]
    return libc::SIGRTMIN()..=libc::SIGRTMAX();
    #[cfg(not(backend = "linux"))]
    return 0..=0;
}

#[cfg(all(test, backend = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_as_kill_takes_them() {
        for text in ["usr1", "sigusr1", "-usr1", "10"] {
            assert_eq!(parse(text), Ok(libc::SIGUSR1), "{text}");
        }
        assert_eq!(parse("sigrtmin+2"), Ok(libc::SIGRTMIN() + 2));
        assert_eq!((parse("off"), parse("0")), (Ok(0), Ok(0)));
        for text in ["kill", "9", "segv", "11", "32", "65", "rtmin+99", "rtmin-1", "usr3", "on"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
