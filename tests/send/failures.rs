//! A failure names its cause, loses nothing and prints no key.

use std::fs;

use crate::server::{SILENCE, Server};
use crate::{KEY, expect, send, stored, to_sentry};

#[test]
fn what_a_server_does_not_take_goes_the_next_time() {
    let quotes_the_key = format!("401|{:290}no such key: {KEY}\x1b[2J", "x".repeat(270));
    // Whether the second report is tried too.
    let cases = [
        (&*quotes_the_key, "refused the credentials (HTTP 401): xx", false),
        ("404|<html>Not found", "no such endpoint or project (HTTP 404)\n", false),
        ("429\nRetry-After: 3600", "rate limiting (HTTP 429); try again in 3600 s", false),
        ("503\nRetry-After: Fri, 31 Dec 2100 23:59:59 GMT", "(HTTP 503); try again in ", false),
        ("200|<!doctype html>Log in", "a web page", false),
        ("413", "too large", true),
        (
            "400\nX-Sentry-Error: bad \x1b[2J event",
            "refused it (HTTP 400): bad \\u{1b}[2J event",
            true,
        ),
    ];
    for (answer, cause, goes_on) in cases {
        let (dir, server) = (stored(2), Server::answering(&[answer]));
        let kept = if goes_on { "1 report not sent" } else { "2 reports not sent" };
        expect(to_sentry(dir.path(), &server), 1, &[cause, kept]);
        assert_eq!(server.requests().len(), 1 + usize::from(goes_on), "{answer}");
        expect(to_sentry(dir.path(), &server), 0, &["sent "]);
        assert_eq!(server.requests().len(), 3, "{answer}");
    }
}

#[test]
fn a_short_wait_is_sat_out_twice() {
    let busy = "429\nRetry-After: 0";
    let (dir, server) = (stored(1), Server::answering(&[busy, busy, busy, "503\nRetry-After: 1"]));
    expect(to_sentry(dir.path(), &server), 1, &["rate limiting"]);
    assert!(expect(to_sentry(dir.path(), &server), 0, &["sent "]).elapsed.as_secs() >= 1);
    assert_eq!(server.requests().len(), 5);
}

#[test]
fn a_silent_server_and_an_absent_curl_are_named() {
    let (dir, server) = (stored(1), Server::answering(&[SILENCE]));
    expect(to_sentry(dir.path(), &server).arg("--timeout=1s"), 1, &["timed out after 1s"]);
    expect(to_sentry(dir.path(), &server).env("PATH", dir.path()), 1, &["needs `curl`"]);
    expect(to_sentry(dir.path(), &server), 0, &["sent "]);
}

#[test]
fn no_redirect_is_followed_whatever_curlrc_says() {
    let (dir, elsewhere) = (stored(1), Server::accepting());
    let server = Server::answering(&[&format!("307\nLocation: {}/?key={KEY}", elsewhere.url)]);
    let run = to_sentry(dir.path(), &server);
    fs::write(run.scratch().join(".curlrc"), "location-trusted\nverbose\n").unwrap();
    expect(run, 1, &[&format!("redirects to {},", elsewhere.url)]);
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let (dir, server, proxy) = (stored(1), Server::accepting(), Server::accepting());
    let run = || to_sentry(dir.path(), &server).arg("--force").env("http_proxy", &proxy.url);
    expect(run(), 0, &[]);
    assert!(proxy.requests()[0].head.starts_with(&format!("POST {}/api/7/envelope/ ", server.url)));
    expect(run().env("NO_PROXY", "127.0.0.1"), 0, &[]);
    assert_eq!((server.requests().len(), proxy.requests().len()), (1, 1));
}

#[test]
fn a_dsn_in_the_wrong_place_or_form_is_not_printed() {
    let (dir, server) = (stored(1), Server::accepting());
    let cases = [
        ("DSN", 2, "--sentry"),
        ("--sentry DSN --sentry DSN", 2, "multiple times"),
        ("--sentry DSN --otlp DSN", 2, "cannot be used with"),
        ("--sentri=DSN", 2, "--sentri"),
        ("--sentry --attach-dump=DSN", 2, "--attach-dump"),
        ("--sentry --timeout DSN", 2, "--timeout"),
        ("--otlp DSN --attach-dump", 2, "cannot be used with"),
        ("--sentry DSN DSN", 1, "No such file"),
        ("--sentry xDSN", 1, "not a DSN"),
        ("--sentry KEY", 1, "not a DSN"),
        ("--otlp xDSN", 1, "not a URL"),
        ("--sentry", 1, "set SENTRY_DSN"),
        ("--otlp", 1, "set OTEL_EXPORTER_OTLP_ENDPOINT"),
    ];
    for (arguments, status, cause) in cases {
        let arguments = arguments.replace("DSN", &server.dsn()).replace("KEY", KEY);
        expect(send(dir.path()).args(arguments.split(' ')), status, &[cause]);
    }
    expect(send(dir.path()).arg("--help").env("SENTRY_DSN", server.dsn()), 0, &["--sentry"]);
    expect(send(dir.path()).env("SENTRY_DSN", server.dsn()), 2, &["--sentry"]);
    for headers in [KEY.to_owned(), format!("a={KEY}%0D%0Ab: c")] {
        let run = send(dir.path()).args(["--otlp", &server.url]);
        expect(run.env("OTEL_EXPORTER_OTLP_HEADERS", headers), 1, &["OTLP"]);
    }
    assert!(server.requests().is_empty());
}

#[test]
fn a_damaged_report_does_not_hold_up_the_others() {
    let (dir, server) = (stored(2), Server::accepting());
    fs::write(dir.path().join("20260304T050600.000000Z-4711/report.json"), "{").unwrap();
    // What pruning has emptied is no failure.
    fs::create_dir(dir.path().join("20260304T050609.000000Z-4711")).unwrap();
    expect(to_sentry(dir.path(), &server), 1, &["cut off", "1 report not sent"]);
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn a_collector_s_refusals_are_decoded() {
    // A `google.rpc.Status`, and a partial success with one record rejected.
    let refusal = format!("401|\x08\x10\x12\x24bad {KEY}");
    let (dir, server) =
        (stored(1), Server::answering(&[&refusal, "200|\n\x0b\x08\x01\x12\x07too old"]));
    let run = || {
        let run = send(dir.path()).args(["--otlp", &format!("{}/v1/logs", server.url)]);
        run.env("OTEL_EXPORTER_OTLP_HEADERS", format!("Authorization=Bearer%20{KEY}"))
    };
    expect(run(), 1, &["(HTTP 401): bad <hidden>\n"]);
    expect(run(), 1, &["rejected it: too old"]);
    expect(run(), 0, &["sent "]);
    assert!(server.requests()[2].head.starts_with("POST /v1/logs "));
}
