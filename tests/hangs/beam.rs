//! NIF calls that hang in the real BEAM, and those that only seem to.

use std::thread;
use std::time::Duration;

use harness::beam::{Beam, fact, nif_path, stuck_module};
use harness::{Ending, Report, Run, build};

use crate::{PLUGIN, assert_head, holders, signal};

fn preloaded(beam: &Beam, limit: &str, script: &str) -> Run {
    let run =
        beam.eval(script).arg("-pa").arg(stuck_module()).env("LD_PRELOAD", build::fixture(PLUGIN));
    run.env("LASTGASP_HANG", limit)
}

/// The VMs mostly sleep, so they run at once.
fn on_each(beams: Vec<Beam>, test: impl Fn(&Beam) + Sync) {
    thread::scope(|scope| beams.iter().for_each(|beam| drop(scope.spawn(|| test(beam)))));
}

/// The reports of a VM that lives to its end.
#[track_caller]
fn hangs<const COUNT: usize>(run: Run) -> [Report; COUNT] {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{outcome:?}");
    assert!(outcome.reports().iter().all(|report| report.kind() == "hang"), "{outcome:?}");
    outcome.reports().try_into().unwrap_or_else(|_| panic!("not {COUNT}:\n{}", outcome.stderr))
}

#[test]
fn each_long_call_is_reported_once_on_every_scheduler_and_release() {
    let script = "stuck:pester(self()), [ok = stuck:On(until_reported) || On <- [normal, dirty_cpu, dirty_io]]";
    on_each(Beam::all(), |beam| {
        let run = preloaded(beam, "500ms", script).env("LASTGASP_WATCH_MEMORY", "off");
        for (report, scheduler) in hangs::<3>(run).iter().zip(["normal", "dirty CPU", "dirty IO"]) {
            assert_eq!(fact(report, "scheduler"), Some(scheduler), "{}", report.summary);
            assert_head(report, &["a NIF call has run for more than 500ms", "Stuck "], &[]);
            report.frame("until_reported");
        }
    });
}

#[test]
fn short_calls_in_a_row_are_no_hang() {
    let script = "stuck:together(
        [fun() -> stuck:repeat(30, fun() -> stuck:On(10) end) end || On <- [normal, dirty_cpu, dirty_io]] ++
        [fun() -> stuck:repeat(30, fun() -> stuck:together([fun() -> stuck:dirty_cpu(10) end]) end) end] ++
        [fun() -> stuck:in_steps(30, 2) end]),
        stuck:in_steps(30, 0)";
    on_each(Beam::all(), |beam| {
        let [] = hangs(preloaded(beam, "1s", script));
    });
}

#[test]
fn a_step_of_a_nif_that_yields_can_hang() {
    on_each(Beam::oldest_and_newest(), |beam| {
        let [report] = hangs(preloaded(beam, "500ms", "stuck:in_steps(-1, 0)"));
        report.assert_calls(&["until_reported", "in_steps"]);
    });
}

#[test]
fn time_spent_suspended_is_not_counted() {
    on_each(Beam::oldest_and_newest(), |beam| {
        let script = "stuck:normal(0), io:put_chars(\"calling\"), stuck:dirty_io(120)";
        let running = preloaded(beam, "3s", script).start();
        running.wait_for_output("calling");
        for (pause, number) in [(800, libc::SIGSTOP), (3500, libc::SIGCONT)] {
            thread::sleep(Duration::from_millis(pause));
            signal(&running, number);
        }
        let outcome = running.finish();
        assert_eq!((outcome.ending, outcome.reports().len()), (Ending::Exit(0), 0));
    });
}

#[test]
fn a_deadlock_is_one_hang_whoever_joins_it_and_a_later_one_is_another() {
    let script = "stuck:start(teller, dirty_io, post), timer:sleep(300), stuck:start(auditor, dirty_cpu, audit),
        stuck:await(1), stuck:start(latecomer, dirty_io, come_late), timer:sleep(2000),
        stuck:start(reader, dirty_io, read_socket), stuck:await(2),
        stuck:start(admin, dirty_io, configure_twice), stuck:await(3),
        stuck:start(listener, dirty_io, await_news), stuck:await(4), timer:sleep(1000),
        erlang:halt(0, [{flush, false}])";
    on_each(Beam::oldest_and_newest(), |beam| {
        let [deadlock, read, rwlock, condition] =
            hangs(preloaded(beam, "1s", script).args(["+SDio", "8"]));
        let sides = ["teller) in post at stuck.c:", "auditor) in audit at stuck.c:"];
        assert_head(&deadlock, &["deadlock of 2 threads", sides[0], sides[1]], &[]);
        assert!(["post", "audit"].iter().all(|side| holders(&deadlock).contains(side)));
        assert_head(
            &read,
            &["reader) in read_socket", "read from a socket"],
            &["deadlock", "post"],
        );
        assert_head(
            &rwlock,
            &["configure_twice", "read-write lock", "not recorded"],
            &["deadlock"],
        );
        assert_head(&condition, &["await_news", "waits on a condition variable"], &[]);
    });
}

#[test]
fn the_waiters_of_rusts_locks_are_grouped_and_no_owner_is_named() {
    let script = format!(
        "ok = second:load({:?}), [spawn(fun() -> second:lock(First) end) || First <- [0, 1]],
        timer:sleep(100), [spawn(fun() -> second:lock(0) end) || _ <- [a, b]], stuck:await(1),
        spawn(fun() -> second:lock(1) end), timer:sleep(2000), erlang:halt(0, [{{flush, false}}])",
        nif_path(&build::fixture("libsecond_nif.so"))
    );
    on_each(Beam::oldest_and_newest(), |beam| {
        let run = beam.eval(&script).arg("-pa").arg(stuck_module()).args(["+SDio", "8"]);
        let [report] = hangs(run.env("LASTGASP_HANG", "1s"));
        let expected = ["second_nif::lock at lib.rs:", "which records no owner", " more"];
        assert_head(&report, &expected, &["deadlock", "held by"]);
        assert!(holders(&report).is_empty());
    });
}

/// As `heart` does with `HEART_KILL_SIGNAL=SIGABRT`.
#[test]
fn a_vm_that_is_killed_leads_with_the_stuck_scheduler_or_says_that_none_is() {
    // The NIF is called from a scheduler that has nothing else to do.
    let stuck = "stuck:normal(0), stuck:start(listener, dirty_io, read_pipe), timer:sleep(100),
        spawn_opt(fun() -> register(looper, self()), stuck:normal(say_and_spin) end, [{scheduler, 2}])";
    on_each(Beam::oldest_and_newest(), |beam| {
        let killed = |script: &str| {
            // `timer` is loaded first: reading its file is a NIF call, which the signal could meet.
            let script = format!("timer:sleep(100), {script}, timer:sleep(infinity)");
            let running = preloaded(beam, "off", &script).start();
            running.wait_for_output("spinning");
            signal(&running, libc::SIGABRT);
            running.finish().report()
        };
        let report = killed(stuck);
        assert_head(&report, &["SIGABRT sent", "looper) in ", "Stuck?"], &["listener"]);
        report.frame("say_and_spin");
        let busy = "spawn(fun Loop() -> Loop() end), erlang:display(spinning)";
        assert_head(&killed(busy), &["no thread looks stuck", "who sent it"], &[]);
    });
}
