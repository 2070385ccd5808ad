//! Each report goes to each destination once.

use std::fs;
use std::process::Stdio;

use harness::{Ending, victim};
use serde_json::json;

use crate::server::{SILENCE, Server};
use crate::{KEY, beam_report, expect, send, store, stored, to_sentry};

#[test]
fn however_a_report_is_named_a_destination_gets_it_once() {
    let (dir, first, second) = (stored(1), Server::accepting(), Server::accepting());
    let (dir, report) = (dir.path(), store(dir.path(), 1, beam_report()));
    let id = report.file_name().unwrap();
    expect(
        to_sentry(dir, &first).arg(id).arg(report.join("report.json")),
        0,
        &["sent ", &first.url],
    );
    assert_eq!(first.requests().len(), 1);
    expect(send(dir).arg("--sentry").env("SENTRY_DSN", format!(" {}\r\n", first.dsn())), 0, &[]);
    expect(to_sentry(dir, &first).arg(dir).arg(&report), 0, &["nothing new"]);
    let new_key = first.dsn().replace(KEY, "another");
    expect(send(dir).args(["--sentry", &new_key]), 0, &["nothing new"]);
    expect(to_sentry(dir, &second), 0, &[]);
    expect(to_sentry(dir, &first).arg(id).arg("--force"), 0, &[]);
    let events = first.events();
    assert_eq!((events.len(), second.requests().len()), (3, 2));
    assert_ne!(events[0]["event_id"], events[2]["event_id"]);

    // The mark goes with its report, and is not in the way of deleting it.
    fs::remove_file(report.join("report.json")).unwrap();
    fs::remove_dir(&report).unwrap();
    expect(to_sentry(dir, &first), 0, &["nothing new"]);
    assert_eq!(fs::read_dir(dir).unwrap().count(), 3);
}

#[test]
fn senders_that_start_together_share_the_work() {
    let (dir, server) = (stored(8), Server::accepting());
    for sender in [(); 4].map(|()| to_sentry(dir.path(), &server).start()) {
        assert_eq!(sender.finish().ending, Ending::Exit(0));
    }
    let mut ids: Vec<_> = server.events().iter().map(|it| it["event_id"].to_string()).collect();
    ids.sort();
    assert!(ids.len() == 8 && ids.windows(2).all(|pair| pair[0] != pair[1]), "{ids:?}");
}

#[test]
fn a_sender_that_is_stuck_or_killed_loses_nothing() {
    let (dir, server) = (stored(1), Server::answering(&[SILENCE]));
    let mut stuck = to_sentry(dir.path(), &server).env("SENTRY_DSN", server.dsn()).start();
    stuck.wait_until("the request", || server.requests().pop());
    let pid = stuck.child.id();
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let curl: String =
        threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).collect();
    for curl in curl.split_whitespace() {
        assert!(!fs::read_to_string(format!("/proc/{curl}/cmdline")).unwrap().contains(KEY));
    }
    expect(to_sentry(dir.path(), &server).arg("--timeout=100ms"), 1, &["still sending"]);

    // SAFETY: the group is that of our child, which has not been reaped.
    unsafe { libc::kill(-(pid as i32), libc::SIGKILL) };
    stuck.child.wait().unwrap();
    expect(to_sentry(dir.path(), &server), 0, &["sent "]);
    let events = server.events();
    assert_eq!((events.len(), &events[0]["event_id"]), (2, &events[1]["event_id"]));
}

#[test]
fn a_death_that_has_not_come_is_held_back_and_a_snapshot_is_no_crash() {
    let mut run = victim::executable("init snapshot=stuck await_end_of_input");
    run.command.stdin(Stdio::piped());
    let (alive, server) = (run.start(), Server::accepting());
    alive.wait_for_output("snapshot in");
    let dir = alive.scratch().join("reports");
    let mut pressure = harness::Report::all_in(&dir).remove(0).json;
    pressure["kind"] = json!("memory_pressure");
    store(&dir, 0, pressure);
    expect(to_sentry(&dir, &server), 0, &["held back"]);
    let _ended = alive.finish();
    expect(to_sentry(&dir, &server), 0, &["sent "]);

    let events = server.events();
    let causes: Vec<_> = events.iter().map(|event| &event["exception"]["values"][0]).collect();
    assert_eq!(
        causes.iter().map(|it| &it["type"]).collect::<Vec<_>>(),
        ["snapshot", "memory_pressure"]
    );
    assert_eq!(
        (&events[0]["level"], &causes[0]["mechanism"]["handled"]),
        (&json!("info"), &json!(true))
    );
    assert_ne!(events[1]["level"], "fatal");
}

#[test]
fn where_no_mark_can_be_made_it_says_so_and_follows_no_link() {
    let (dir, server) = (stored(1), Server::accepting());
    expect(to_sentry(dir.path(), &server), 0, &[]);
    let (mark, other) =
        (harness::file_starting(".", dir.path()).unwrap(), dir.path().join("other"));
    fs::write(&other, "mine").unwrap();
    fs::remove_file(&mark).unwrap();
    std::os::unix::fs::symlink(&other, mark).unwrap();
    expect(to_sentry(dir.path(), &server), 0, &["sent ", "will be sent again"]);
    assert_eq!(fs::read_to_string(other).unwrap(), "mine");
}
