//! Calendar time without the C library, whose `gmtime` takes a lock.

use core::fmt;

use super::text::Text;

/// Microseconds since 1970. It displays in RFC 3339 form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Utc(pub u64);

impl Utc {
    /// Not through `SystemTime`, which would take a breadcrumb a fifth longer.
    #[cfg(backend)]
    #[inline]
    pub fn now() -> Self {
        let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `now` outlives the call, which is safe in a signal handler and cannot fail.
        unsafe { libc::clock_gettime(libc::CLOCK_REALTIME, &mut now) };
        let whole = (now.tv_sec as u64).wrapping_mul(1_000_000);
        Self(whole.wrapping_add(now.tv_nsec as u64 / 1000))
    }

    /// Without a back end nothing is ever stamped.
    #[cfg(not(backend))]
    pub fn now() -> Self {
        Self(0)
    }

    /// The id of a report made now by process `pid`. Ids sort by time.
    pub fn report_id(self, pid: u32) -> Text<48> {
        let mut id = Text::EMPTY;
        let spelled = Text::<48>::formatted(format_args!("{self}"));
        spelled.as_bytes().split(|byte| b"-:".contains(byte)).for_each(|part| id.push(part));
        id.print(format_args!("-{pid}"));
        id
    }
}

impl fmt::Display for Utc {
    #[allow(
        clippy::arithmetic_side_effects,
        reason = "every term is far below 2^64, and no divisor is 0"
    )]
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, micros) = (self.0 / 1_000_000, self.0 % 1_000_000);
        // Howard Hinnant's `civil_from_days`: years start in March, and repeat after 400.
        let days = seconds / 86_400 + 719_468;
        let (era, in_era) = (days / 146_097, days % 146_097);
        let years = (in_era - in_era / 1460 + in_era / 36_524 - in_era / 146_096) / 365;
        let in_year = in_era - (365 * years + years / 4 - years / 100);
        let months = (5 * in_year + 2) / 153;
        let (year, month) = (400 * era + years + months / 10, (months + 2) % 12 + 1);
        let day = in_year - (153 * months + 2) / 5 + 1;
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        write!(f, "{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{micros:06}Z")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_cross_leap_days_and_years() {
        assert_eq!(Utc(0).to_string(), "1970-01-01T00:00:00.000000Z");
        assert_eq!(Utc(1_709_251_199_000_001).to_string(), "2024-02-29T23:59:59.000001Z");
        assert_eq!(
            Utc(1_735_689_599_500_000).report_id(7).to_string(),
            "20241231T235959.500000Z-7"
        );
    }
}
