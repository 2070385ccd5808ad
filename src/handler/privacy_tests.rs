use std::time::{Duration, Instant};

use super::*;

const BASE: u64 = 0x1000;

fn secrets_of<S: AsRef<str>>(strings: impl IntoIterator<Item = S>) -> Box<Secrets> {
    let strings: String = strings.into_iter().map(|it| format!("{}\0", it.as_ref())).collect();
    let startup_strings = (Address(BASE), Address(BASE + strings.len() as u64));
    let landmarks = Landmarks { startup_strings, ..Landmarks::default() };
    let memory = crate::base::Regions::of(
        Address(BASE),
        format!("{strings}/usr/bin/python3\0").into_bytes(),
    );
    // SAFETY: zeros are a valid set, and the memory has its layout.
    let mut secrets: Box<Secrets> = unsafe {
        Box::from_raw(std::alloc::alloc_zeroed(std::alloc::Layout::new::<Secrets>()).cast())
    };
    secrets.collect(&memory, &landmarks, &Settings::default());
    secrets
}

fn redacted(secrets: &Secrets, text: &str, content: Content) -> String {
    secrets.redacted::<512>(text.as_bytes(), content).to_string()
}

#[test]
fn each_content_loses_only_the_secrets_that_are_sure_enough() {
    use Content::*;
    // The strings, the value among them, and the last content that loses it.
    let rows: &[(&[&str], &str, Content)] = &[
        (&["server"], "server", Stack),
        (&["python3"], "python3", Stack),
        (&["HOME=/home/user1"], "/home/user1", Stack),
        (&["src/Day12.lean"], "src/Day12.lean", Stack),
        (&["Shop.V2.Cart"], "Shop.V2.Cart", Stack),
        (&["ApplicationSupervisor"], "ApplicationSupervisor", Stack),
        (&["my_application_server"], "my_application_server", Stack),
        (&["TENANT=acme-4711"], "acme-4711", Message),
        (&["QWERTYUIOPASDFGHJKLZ"], "QWERTYUIOPASDFGHJKLZ", Message),
        (&["X=kQzPwLmRtYvBnHsD"], "kQzPwLmRtYvBnHsD", Message),
        (&["c2VjcmV0MQ=="], "c2VjcmV0MQ==", Message),
        (&["PGPASSWORD=swordfish"], "swordfish", Note),
        (&["--api-key=swordfish"], "swordfish", Note),
        (&["db.password=swordfish"], "swordfish", Note),
        (&["-setcookie", "monster"], "monster", Note),
        (&["ERL_FLAGS=+S 2 -setcookie monster -noshell"], "monster", Note),
        (&["DATABASE_URL=ecto://shop:swordfish@db/shop"], "swordfish", Note),
        (&["SECRET=/starts/like/a/path"], "/starts/like/a/path", Note),
        (&["RELEASE_COOKIE=QWERTYUIOPASDFGHJKLZ"], "QWERTYUIOPASDFGHJKLZ", Path),
        (&["TLS_KEY=BEGIN\nMIIEvQIBADANBg9\nEND"], "MIIEvQIBADANBg9", Path),
    ];
    for &(strings, value, last) in rows {
        let secrets = secrets_of(strings);
        for content in [Stack, Message, Note, Path] {
            let is_lost = content as u8 <= last as u8;
            let left = if is_lost { "*".repeat(value.len()) } else { value.to_owned() };
            let text = redacted(&secrets, &format!("a {value}."), content);
            assert_eq!(text, format!("a {left}."), "{content:?}");
        }
    }
}

#[test]
fn cut_short_and_overlapping_secrets_are_blanked_in_messages() {
    let secrets =
        secrets_of(["TOKEN=sk9live8Zq7Xw6Vv5Uu4", "PASS=open", "worker-12", "123456", "Uu4-and-5"]);
    for (text, left) in [
        ("job-sk9live8Zq7", "job-***********"),
        ("bad sk9live8 (at a.rs:1:1)", "bad ******** (at a.rs:1:1)"),
        ("sk9live8Zq7Xw6Vv5Uu4-and-5!", "**************************!"),
        ("worker", "worker"),
        ("open, reopened", "****, reopened"),
        ("123456 at 0x7f1234560", "****** at 0x7f1234560"),
    ] {
        assert_eq!(redacted(&secrets, text, Content::Message), left);
    }
}

#[test]
fn a_secret_is_found_among_others_that_start_with_it() {
    let secrets = secrets_of(["abcdef", "abcdefgh1", "abcdefgg", "abcdefga", "abcdee"]);
    assert_eq!(redacted(&secrets, "abcdefgh2 abcdefgh1", Content::Stack), "******gh2 *********");
}

#[test]
fn many_arguments_with_one_prefix_are_all_blanked_quickly() {
    let started = Instant::now();
    let secrets = secrets_of((0..100_000).map(|index| format!("common-prefix-{index:06}")));
    let mut stack = "common-prefix-099999 common-prefix-x ".repeat(7000).into_bytes();
    secrets.blank(&mut stack, Content::Stack);
    assert!(secrets.is_complete());
    assert!(stack == "******************** common-prefix-x ".repeat(7000).as_bytes());
    assert!(started.elapsed() < Duration::from_secs(20), "even in a debug build");
}

#[test]
fn texts_are_withheld_when_either_table_is_full() {
    let too_many = secrets_of((0..300_000).map(|index| format!("{index:06}")));
    for secrets in [too_many, secrets_of(["x".repeat(5 << 20)])] {
        assert!(!secrets.is_complete());
        assert_eq!(redacted(&secrets, "anything", Content::Note), "(withheld)");
        assert_eq!(redacted(&secrets, "/lib/libc.so", Content::Path), "/lib/libc.so");
    }
}
