//! What a report must not hold, and what the directory must not become.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use harness::beam::{Beam, fact, foreign_nif};
use harness::victim::{executable, host};
use harness::{Report, Run, build, hosts};

const VARIABLE: &str = "hunter2-9f86d081884c7d659a2feaa0c55ad015";
const ARGUMENT: &str = "cookie-3a7bd3e2360a";
const SET_LATER: &str = "set-after-start-5b1f0c";
/// As Erlang makes them: 20 capitals.
const COOKIE: &str = "QWERTYUIOPASDFGHJKLZ";
const STACK_DATA: &str = "plain stack data";

fn with_secrets(before: &str, death: &str) -> Run {
    let steps =
        format!("ignore={ARGUMENT} load init set_secret {before} with_secrets_on_stack={death}");
    host(&steps).env("API_TOKEN", VARIABLE).env("LANG", "en_GB.UTF-8")
}

fn holds(report: &Report, text: &str) -> bool {
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::read_dir(&report.dir).unwrap().any(|file| {
        let bytes = fs::read(file.unwrap().path()).unwrap();
        [text.as_bytes(), &wide]
            .iter()
            .any(|needle| bytes.windows(needle.len()).any(|window| window == *needle))
    })
}

#[test]
fn no_rung_keeps_the_environment_or_the_arguments() {
    for before in ["", "deny=execve", "deny=ptrace", "deny=clone"] {
        for death in ["null_write", "overflow", "new_thread=abort", &format!("panic={VARIABLE}")] {
            let outcome = with_secrets(before, death).finish();
            let report = outcome.report();
            for secret in [VARIABLE, ARGUMENT, SET_LATER] {
                assert!(
                    !holds(&report, secret) && !holds(&report, &secret[6..]),
                    "{before} {death}: {secret}"
                );
            }
        }
    }
}

#[test]
fn messages_names_and_notes_lose_their_secrets_at_every_rung() {
    let stars = |text: &str| "*".repeat(text.len());
    for before in ["", "deny=execve", "deny=ptrace", "deny=clone"] {
        // A step is an argument too. The slash makes it a path, so that it is not blanked whole.
        let steps = format!(
            "load init annotate=tenant=acme-4711,{COOKIE} breadcrumb=sent:{COOKIE} {before} \
             name_thread=/job-{COOKIE} assert_saying=/server:acme-4711:{COOKIE}:Day12.lean"
        );
        let run = host(&steps).args(["server", "Day12.lean"]);
        let outcome = run.env("RELEASE_COOKIE", COOKIE).env("TENANT", "acme-4711").finish();
        let report = outcome.report();
        let assertion = format!("server:*********:{}:Day12.lean", stars(COOKIE));
        // Only glibc keeps the text of an assertion.
        assert!(report.message().contains(&assertion) || !cfg!(target_env = "gnu"), "{before}");
        assert_eq!(report.crashed()["name"], "/job-**********", "{before}");
        assert_eq!(report.json["annotations"]["tenant"], format!("acme-4711,{}", stars(COOKIE)));
        assert_eq!(report.json["breadcrumbs"][0]["message"], format!("sent:{}", stars(COOKIE)));
        assert!(!holds(&report, COOKIE), "{before}");
        let (_, ours) = outcome.stderr.split_once("lastgasp: ").unwrap();
        assert!(!ours.contains(&COOKIE[..8]), "{ours}");
    }
}

#[test]
fn a_snapshot_loses_its_secrets() {
    let run = host(&format!("load init name_thread={COOKIE} snapshot=/asked:{COOKIE}"));
    let outcome = run.env("SESSION", COOKIE).finish();
    let report = outcome.report();
    assert!(report.message().contains("asked:********************"), "{}", report.message());
    assert_eq!(report.crashed()["name"], "***************");
}

#[test]
fn the_vms_last_line_and_a_registered_name_lose_the_cookie() {
    let cookie =
        "atom_to_list(hd([list_to_atom(C) || [C] <- element(2, init:get_argument(setcookie))]))";
    let crash = |script: String| {
        let run = Beam::system()?.eval(&script).args(["-setcookie", COOKIE]);
        Some(run.env("LD_PRELOAD", build::fixture("liblastgasp_plugin.so")).finish())
    };
    let print = format!(r#"erlang:display_string("bad " ++ {cookie} ++ "\n"), halt(abort)"#);
    let Some(outcome) = crash(print) else { return };
    let message = "the Erlang VM aborted after printing: bad ********************";
    assert_eq!(outcome.report().message(), message);
    assert!(!holds(&outcome.report(), COOKIE));

    let register = format!(
        "spawn(fun() -> register(list_to_atom({cookie}), self()), foreign:load({:?}, fine), \
         foreign:crash() end), timer:sleep(infinity)",
        foreign_nif()
    );
    let outcome = crash(register).unwrap();
    assert!(fact(&outcome.report(), "registered_name").unwrap().contains("********************"));
    assert!(!holds(&outcome.report(), COOKIE));
}

#[test]
fn any_number_of_arguments_hides_no_secret() {
    for before in ["", "deny=clone"] {
        let arguments = (0..100_000).map(|index| format!("id{index:06}"));
        let outcome = with_secrets(before, "null_write").args(arguments).finish();
        let report = outcome.report();
        assert!(holds(&report, STACK_DATA) && !holds(&report, VARIABLE), "{before}");
    }
}

#[test]
fn when_the_secrets_do_not_fit_no_stack_or_text_is_kept() {
    for rung in ["", "deny=clone"] {
        let before = format!("set_huge_variable breadcrumb={VARIABLE} {rung}");
        let outcome = with_secrets(&before, &format!("panic={VARIABLE}")).finish();
        let report = outcome.report();
        assert_eq!((report.kind(), report.message()), ("panic", "(withheld)"));
        assert!(report.missing().contains("secrets could not be blanked"), "{rung}");
        assert!(report.frames().len() > 4 && !holds(&report, STACK_DATA), "{rung}");
        assert!(!holds(&report, VARIABLE), "{rung}");
    }
}

#[test]
fn arguments_are_found_when_the_loader_is_the_command() {
    let steps = format!("restart_by_loader load init panic=/bad:{COOKIE} {COOKIE}");
    let outcome = host(&steps).finish();
    assert!(outcome.report().message().contains("****") && !holds(&outcome.report(), COOKIE));
}

#[test]
fn the_allow_list_is_kept_and_the_rest_on_request() {
    let outcome = with_secrets("", "null_write").finish();
    assert_eq!(outcome.report().json["process"]["environment"]["LANG"], "en_GB.UTF-8");
    let outcome = with_secrets("", "null_write").env("LASTGASP_KEEP_ENVIRONMENT", "yes").finish();
    assert_eq!(outcome.report().json["process"]["environment"]["API_TOKEN"], VARIABLE);
    assert!(!holds(&outcome.report(), ARGUMENT));
    let outcome = with_secrets("", "null_write").env("LASTGASP_KEEP_COMMAND_LINE", "yes").finish();
    assert!(holds(&outcome.report(), ARGUMENT) && !holds(&outcome.report(), VARIABLE));
}

#[test]
fn scrubbing_removes_stack_data_and_keeps_the_frames() {
    for before in ["", "deny=clone"] {
        assert!(holds(&with_secrets(before, "null_write").finish().report(), STACK_DATA));
        let outcome =
            with_secrets(before, "null_write").env("LASTGASP_SCRUB_STACKS", "on").finish();
        assert!(!holds(&outcome.report(), STACK_DATA) && outcome.report().frames().len() > 4);
    }
}

#[test]
fn a_symlink_or_another_users_directory_is_refused() {
    for name in ["reports", "reports/"] {
        let run = executable("init").env("LASTGASP_DIR", name);
        symlink(".", run.scratch().join("reports")).unwrap();
        assert!(run.finish().stdout.contains("it is a symlink"));
    }
    if hosts::is_root() {
        let run = executable("init");
        fs::create_dir(run.scratch().join("reports")).unwrap();
        chown(run.scratch().join("reports"), Some(65534), None).unwrap();
        assert!(run.finish().stdout.contains("belongs to another user"));
    }
}

#[test]
fn a_crash_loop_is_bounded_and_keeps_the_first_of_each_bug() {
    for before in ["", "deny=clone", "kill_writer_at_file=7"] {
        let dir = harness::tempdir().unwrap();
        fs::create_dir(dir.path().join(".not ours")).unwrap();
        fs::write(dir.path().join("notes.txt"), "mine").unwrap();
        let crash = |death: &str| {
            let run = host(&format!("load init {before} {death}")).env("LASTGASP_MAX_REPORTS", "4");
            run.env("LASTGASP_DIR", dir.path()).finish().pid
        };
        let (one, other, late) = ("wild_read", "null_write", "call_null");
        let pids = [one, other, other, other, other, late, other, other].map(crash);
        let kept: Vec<_> = Report::all_in(dir.path())
            .iter()
            .map(|report| report.json["process"]["id"].clone())
            .collect();
        assert_eq!(kept, [0, 1, 5, 7].map(|index| pids[index]), "{before}");
        assert!(dir.path().join("notes.txt").exists() && dir.path().join(".not ours").exists());
    }
}

#[test]
fn the_dump_keeps_to_its_cap() {
    let outcome =
        host("idle_threads=300 load init overflow").env("LASTGASP_MAX_DUMP_SIZE", "256K").finish();
    let report = outcome.report();
    assert!(fs::metadata(report.dump()).unwrap().len() <= 256 << 10);
    assert!(report.host_threads() == 301 && report.missing().contains("LASTGASP_MAX_DUMP_SIZE"));
}
