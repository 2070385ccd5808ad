//! What is delivered, as the services' own code reads it.

use std::fs;
use std::process::Stdio;

use harness::{Ending, Outcome, Run, build, hosts, victim};
use serde_json::{Value, json};

use crate::server::Server;
use crate::{KEY, beam_report, expect, isolated, send, store, stored, to_sentry};

fn service(name: &str) -> Option<Run> {
    let python = hosts::installed("python", "bugsink-manage")?.with_file_name("python");
    Some(isolated(python).arg(build::root().join("tests/send/services.py")).arg(name))
}

#[track_caller]
fn json_of(outcome: Outcome) -> Value {
    assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
    serde_json::from_str(&outcome.stdout).expect(&outcome.stdout)
}

#[track_caller]
fn read_by(name: &str, bytes: &[u8]) -> Option<Value> {
    let run = service(name)?.arg("input");
    fs::write(run.scratch().join("input"), bytes).unwrap();
    Some(json_of(run.finish()))
}

/// The only event that the server got, after Relay, which must find no error in it.
#[track_caller]
fn normalized(server: &Server) -> Option<Value> {
    let [request] = &server.requests()[..] else { panic!("not one request") };
    let event = read_by("relay", request.event())?;
    assert!(!event["_meta"].to_string().contains("\"err\""), "{}", event["_meta"]);
    Some(event)
}

fn cause(event: &Value) -> &Value {
    event["exception"]["values"].as_array().unwrap().last().unwrap()
}

fn frames(event: &Value) -> &[Value] {
    cause(event)["stacktrace"]["frames"].as_array().unwrap()
}

/// `package function`, of the user's own frames.
fn own_frames(event: &Value) -> Vec<String> {
    let own = frames(event).iter().filter(|frame| frame["in_app"] == true);
    own.map(|frame| format!("{} {}", frame["package"], frame["function"]).replace('"', ""))
        .collect()
}

fn crash_in_lean() -> Option<Outcome> {
    let run = Run::new(hosts::installed("lean", "lean")?);
    let source =
        "@[noinline] unsafe def peek (n : Nat) : Nat := (unsafeCast n : Array Nat).size + 1
@[noinline] unsafe def outer (n : Nat) : Nat := peek n + 1
#eval outer 0";
    fs::write(run.scratch().join("Test.lean"), source).unwrap();
    let plugin = format!("--plugin={}", build::fixture("liblastgasp_plugin.so").display());
    Some(run.args([&plugin, "Test.lean"]).finish())
}

#[test]
fn bugsink_gets_real_crashes_over_tls_and_groups_them_by_signature() {
    let (Some(mut bugsink), Some(openssl)) = (service("bugsink"), hosts::tool("openssl")) else {
        return;
    };
    let Some(lean) = crash_in_lean() else { return };
    let certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem";
    let mut openssl = std::process::Command::new(openssl);
    build::succeed(openssl.current_dir(bugsink.scratch()).args(certificate.split_whitespace()));
    bugsink.command.stdin(Stdio::piped());
    let bugsink = bugsink.start();
    let dsn =
        bugsink.wait_until("a DSN", || fs::read_to_string(bugsink.scratch().join("dsn")).ok());

    // Only the signature tells the first and the third apart, and only it joins the first two.
    let dir = stored(1);
    for (second, field, value) in [(1, "message", "another address"), (2, "signature", "another")] {
        let mut report = beam_report();
        report[field] = json!(value);
        store(dir.path(), second, report);
    }
    let untrusting = |dsn: &str| send(dir.path()).args(["--sentry", dsn]);
    let run = |dsn| untrusting(dsn).env("SSL_CERT_FILE", bugsink.scratch().join("certificate.pem"));
    expect(untrusting(&dsn), 1, &["certificate", "3 reports not sent"]);
    let wrong_key = format!("https://{KEY}@{}", dsn.split_once('@').unwrap().1);
    expect(run(&wrong_key), 1, &["refused the credentials"]);
    expect(run(&dsn), 0, &["sent "]);
    // As if the answer had been lost.
    fs::remove_file(harness::file_starting(".", dir.path()).unwrap()).unwrap();
    expect(run(&dsn), 0, &["sent "]);
    expect(run(&dsn).arg(lean.report_dir()).arg("--attach-dump"), 0, &["sent "]);

    let issues = json_of(bugsink.finish());
    let issues = issues.as_array().unwrap();
    let counts: Vec<_> = issues.iter().map(|it| it["events"].as_array().unwrap().len()).collect();
    assert_eq!(counts, [2, 1, 1]);
    assert_eq!(issues[1]["title"], "segfault: write to 0x18, near null");
    let expected =
        ["Erlang index:main/0", "Erlang index:update/1", "cells.so merge", "cells.so store_cell"];
    assert_eq!(own_frames(&issues[1]["events"][0]), expected);
    let in_lean = own_frames(&issues[2]["events"][0]);
    assert!(in_lean.ends_with(&["Lean outer".into(), "Lean peek".into()]), "{in_lean:?}");
}

#[test]
fn relay_finds_no_error_and_the_dump_goes_only_on_request() {
    let steps = "init annotate=tenant=acme annotate=no/tag=x breadcrumb=opening null_write";
    let (outcome, server) = (victim::executable(steps).finish(), Server::accepting());
    let (dir, report) = (outcome.report_dir(), outcome.report());
    expect(to_sentry(&dir, &server).env("SENTRY_RELEASE", "shop@1.2"), 0, &[]);
    let Some(event) = normalized(&server) else { return };
    assert_eq!(event["fingerprint"], json!([report.json["signature"]]));
    assert_eq!([&event["level"], &event["release"]], ["fatal", "shop@1.2"]);
    assert_eq!(cause(&event)["mechanism"]["meta"]["signal"]["name"], "SIGSEGV");
    assert!(event["tags"].as_array().unwrap().contains(&json!(["tenant", "acme"])), "{event}");
    assert_eq!(event["extra"]["annotations"]["no/tag"], "x");
    assert_eq!(event["breadcrumbs"]["values"][0]["message"], "opening");
    let (innermost, ours) = (frames(&event).last().unwrap(), &report.frames()[0]);
    assert_eq!([&innermost["function"], &innermost["lineno"]], [&ours["function"], &ours["line"]]);

    expect(to_sentry(&dir, &server).args(["--force", "--attach-dump"]), 0, &[]);
    let [without, with] = &server.requests()[..] else { panic!("not two requests") };
    assert!(without.head.contains(&format!("sentry_key={KEY}")), "{}", without.head);
    assert_eq!(without.parts()[3..], [b""]);
    let header: Value = serde_json::from_slice(with.parts()[3]).unwrap();
    assert_eq!(header["attachment_type"], "event.attachment");
    assert!(with.parts()[4].strip_suffix(b"\n") == Some(&fs::read(report.dump()).unwrap()));
}

#[test]
fn a_raw_record_goes_with_names_and_once() {
    let (host, server) = (victim::host(""), Server::accepting());
    let load = format!("load={}/libvictim.so", host.scratch().display());
    let outcome = host.args([&load, "init", "deny=clone", "null_write"]).finish();
    assert_eq!(outcome.report().json["written_by"], "handler");
    expect(to_sentry(&outcome.report_dir(), &server), 0, &["sent "]);
    expect(to_sentry(&outcome.report_dir(), &server), 0, &["nothing new"]);
    let Some(event) = normalized(&server) else { return };
    assert!(cause(&event).to_string().contains("update_table"), "{event}");
    assert!(event["extra"]["missing"].to_string().contains("raw record"), "{event}");
}

#[test]
fn a_huge_report_is_cut_to_fit_and_keeps_its_cause() {
    let (dir, server, mut report) = (stored(0), Server::accepting(), beam_report());
    let mut thread = report["threads"][0].take();
    let filler =
        json!({ "language": "lean", "function": "f".repeat(300), "guess": true, "repeat": 9 });
    thread["frames"].as_array_mut().unwrap().splice(2..2, vec![filler; 300]);
    report["related"] = json!([{ "role": "freed", "thread": 1, "frames": thread["frames"] }]);
    let other = |id| json!({ "id": id, "crashed": false, "frames": thread["frames"] });
    report["threads"] = [thread.clone()].into_iter().chain((1..=40).map(other)).collect();
    report["message"] = json!("\u{1}".repeat(1 << 20));
    store(dir.path(), 0, report);
    expect(to_sentry(dir.path(), &server), 0, &[]);
    assert!(server.requests()[0].event().len() <= 1 << 20);

    let Some(event) = normalized(&server) else { return };
    assert_eq!(own_frames(&event).len(), 4);
    let filler = frames(&event).iter().nth_back(2).unwrap();
    assert!(
        filler["vars"]["repeat"] == 9 && filler["function"].to_string().contains("guess"),
        "{filler}"
    );
    assert_eq!(event["exception"]["values"][0]["type"], "freed");
    assert!(event["extra"]["missing"].to_string().contains("threads: the event has no room"));
    // The first three groups of an ELF file's debug id are reversed.
    let image = &event["debug_meta"]["images"][0];
    assert_eq!(image["code_id"], "94bcd90b66fca38e41e627fa3a2ec089b2e498be");
    assert_eq!(image["debug_id"], "0bd9bc94-fc66-8ea3-41e6-27fa3a2ec089");
}

#[test]
fn opentelemetry_gets_a_crash_event_as_its_variables_say() {
    let (dir, server, mut report) = (stored(0), Server::accepting(), beam_report());
    report["annotations"] = json!({ "tenant": "acme" });
    store(dir.path(), 7, report.clone());
    let run = (send(dir.path()).arg("--otlp"))
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("{}/base/", server.url))
        .env("OTEL_EXPORTER_OTLP_HEADERS", format!("api-key={KEY}, team = a%22%5Cb"))
        .env("OTEL_RESOURCE_ATTRIBUTES", "service.name=lost,host.name=web%201")
        .env("OTEL_SERVICE_NAME", "shop");
    expect(run, 0, &["sent "]);
    let request = &server.requests()[0];
    for line in [
        "POST /base/v1/logs ",
        "application/x-protobuf",
        &format!("api-key: {KEY}"),
        "team: a\"\\b",
    ] {
        assert!(request.head.contains(line), "{}", request.head);
    }

    let Some(decoded) = read_by("otlp", &request.body) else { return };
    let (logs, record) =
        (&decoded["resourceLogs"][0], &decoded["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]);
    let text = |owner: &Value, key: &str| {
        let found = owner["attributes"].as_array().unwrap().iter().find(|it| it["key"] == key);
        found.expect(key)["value"]["stringValue"].as_str().unwrap().to_owned()
    };
    assert_eq!(
        ["service.name", "host.name"].map(|key| text(&logs["resource"], key)),
        ["shop", "web 1"]
    );
    let fields = ["eventName", "severityNumber", "timeUnixNano"].map(|name| &record[name]);
    assert_eq!(fields, ["app.crash", "SEVERITY_NUMBER_FATAL", "1772600767000000000"]);
    let keys =
        ["exception.type", "lastgasp.signature", "lastgasp.annotation.tenant", "lastgasp.beam.otp"];
    assert_eq!(
        keys.map(|key| text(record, key)),
        ["segfault", report["signature"].as_str().unwrap(), "acme", "25"]
    );
    let stack = text(record, "exception.stacktrace");
    assert!(
        stack.contains("store_cell") && stack.contains("index:update/1 at index.erl:4"),
        "{stack}"
    );
    assert!(record["body"]["stringValue"].as_str().unwrap().contains("write to 0x18"));
}
