//! Downloads, from servers that the tests start on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};

use harness::{Outcome, hosts};

use super::finding::stripped;
use super::{Workshop, assert_complete, assert_only};

/// A server with one answer for every request. It passes on the first line of each.
pub fn serve(status: &'static str, body: Vec<u8>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            sender.send(head[0].clone()).ok();
            write!(stream, "HTTP/1.0 {status}\r\nContent-Length: {}\r\n\r\n", body.len()).ok();
            stream.write_all(&body).ok();
        }
    });
    (url, requests)
}

fn ask(shop: &Workshop, urls: &str) -> Outcome {
    let run = shop.command("lib.so", &[]).env("DEBUGINFOD_CACHE_PATH", shop.path("cache"));
    run.env("DEBUGINFOD_URLS", urls).env("DEBUGINFOD_TIMEOUT", "1").finish()
}

#[test]
fn the_first_server_that_has_the_file_is_asked_once() {
    let Some(_) = hosts::tool("curl") else { return };
    let shop = stripped("");
    let (lacking, _) = serve("404 Not Found", Vec::new());
    let (having, requests) = serve("200 OK", fs::read(shop.path("kept/debug")).unwrap());
    assert_only(&ask(&shop, " "), "?? ??:0", "no debug info");
    assert_only(&ask(&shop, &lacking), "?? ??:0", "no debug info");
    for _ in 0..2 {
        assert_complete(&ask(&shop, &format!("{lacking} {having}/")));
    }
    let expected = format!("GET /buildid/{}/debuginfo HTTP/1.1", shop.build_id("lib.so"));
    assert_eq!(requests.try_iter().collect::<Vec<_>>(), [expected]);
}

#[test]
fn a_server_that_fails_is_named_and_nothing_of_it_is_kept() {
    let Some(_) = hosts::tool("curl") else { return };
    let (shop, other) = (stripped(""), Workshop::new("gcc", "-O1"));
    let (wrong, _) = serve("200 OK", fs::read(other.path("lib.so")).unwrap());
    assert_only(&ask(&shop, &wrong), "?? ??:0", "sent a file with another build id");

    let (broken, _) = serve("500 Broken", Vec::new());
    let outcome = ask(&shop, &broken.replace("//", "//user:secret@"));
    assert_only(&outcome, "?? ??:0", "500");
    assert!(!outcome.stderr.contains("secret"), "{}", outcome.stderr);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    assert_only(&ask(&shop, &url), "?? ??:0", &format!("{url} failed"));
    assert_eq!(fs::read_dir(shop.path("cache")).unwrap().count(), 0);
}
