//! Text, colour, JSON, Markdown and HTML, in all of which text from the process stays text.

use std::process::Command;

use harness::TempDir;

use super::*;

const HOSTILE: &str = "\x1b[2J\u{9b}31m\u{202e}\0</pre></summary></title></text>\"'&lt;\
    <script>document.title='ran'</script><b id=planted>x</b>\n```\n# heading\n````\n*bold*";

/// A report with every section, and `text` in every field that holds text.
fn full_report(text: &str) -> TempDir {
    let frame = |function: &str| {
        json!({
            "function": function, "file": text, "line": 3, "module": text, "note": text,
            "source": text, "own_code": true,
        })
    };
    let facts = json!([{ "name": text, "value": text }]);
    let plumbing = json!({ "function": "folded_plumbing", "machinery": true });
    let thread = |id| {
        let frames = [frame(text), plumbing.clone()];
        json!({ "id": id, "name": text, "crashed": id == 1, "facts": facts, "frames": frames })
    };
    let sample = |n: u64| json!({ "milliseconds_before": (20 - n) * 100, "bytes": (n * n) << 19 });
    let holder = |name, mebibytes: u64| json!({ "bytes": mebibytes << 20, "allocations": 5, "frames": [frame(name), frame("main")] });
    let report = json!({
        "format": 1, "kind": "memory_pressure", "message": text, "signature": text,
        "signal": { "name": text },
        "process": { "id": 1, "executable": text, "command_line": [text], "environment": { text: text } },
        "threads": (1..=9).map(thread).collect::<Vec<_>>(),
        "hosts": [{ "name": text, "facts": facts }],
        "annotations": { text: text }, "breadcrumbs": [{ "time": text, "message": text }],
        "memory": {
            "resident": { text: 1 }, "limit": { "name": text, "bytes": 256 << 20 },
            "largest_mappings": [{ "name": text }], "growth": (1..=20).map(sample).collect::<Vec<_>>(),
            "heap": [holder("large_holder", 150), holder(text, 50)],
        },
        "modules": [{ "name": text, "path": text, "build_id": text }],
        "versions": { text: text }, "missing": [text], "a_later_field": true,
    });
    let dir = harness::tempdir().unwrap();
    store(dir.path(), 1, report);
    dir
}

#[test]
fn no_control_character_reaches_a_terminal() {
    let dir = full_report(HOSTILE);
    let commands = [
        "show",
        "show --all-threads",
        "show --json",
        "show --markdown",
        "show --html",
        "list",
        "list --json",
    ];
    for command in commands {
        let (command, option) =
            command.split_once(' ').map_or((command, None), |(a, b)| (a, Some(b)));
        let text = succeed(lastgasp(command).args(option).arg(dir.path())).stdout;
        let obeyed = text.chars().find(|&c| c == '\u{202e}' || (c.is_control() && c != '\n'));
        assert_eq!(obeyed, None, "{command} {option:?}");
    }
    assert_eq!(as_json(show(dir.path()))["message"], HOSTILE);
}

#[test]
fn threads_are_grouped_and_plumbing_is_folded_unless_all_is_asked_for() {
    let dir = full_report("text");
    let text = succeed(show(dir.path())).stdout;
    assert!(text.contains("8 threads: ") && !text.contains("folded_plumbing"), "{text}");
    let text = succeed(show(dir.path()).args(["--all-threads", "--all-frames"])).stdout;
    assert_eq!(text.matches("folded_plumbing").count(), 9, "{text}");
}

#[test]
fn colour_is_for_a_terminal_without_no_color() {
    let Some(script) = hosts::tool("script") else { return };
    let dir = full_report("text");
    let on_terminal = |no_color: &str| {
        let run = Run::new(&script).args(["-qec", "\"$LASTGASP\" show", "/dev/null"]);
        let run = run.env("LASTGASP", LASTGASP).env("LASTGASP_DIR", dir.path());
        succeed(run.env("TERM", "xterm").env("NO_COLOR", no_color)).stdout
    };
    assert!(on_terminal("").contains("\x1b[1;31m"));
    assert!(!on_terminal("1").contains("\x1b[1"));
    assert!(succeed(show(dir.path()).arg("--color=always")).stdout.contains("\x1b[1;31m"));
}

#[test]
fn markdown_renders_to_our_own_elements_only() {
    let Some(cmark) = hosts::tool("cmark") else { return };
    let dir = full_report(HOSTILE);
    let file = dir.path().join("report.md");
    succeed(show(dir.path()).args(["--markdown", "-o"]).arg(&file));
    let html = build::succeed(Command::new(cmark).arg("--unsafe").arg(&file));
    for tag in html.split('<').skip(1).filter_map(|rest| rest.split([' ', '>']).next()) {
        let tag = tag.trim_start_matches('/');
        assert!(["h3", "pre", "code", "details", "summary"].contains(&tag), "<{tag}> in:\n{html}");
    }
    assert_has(&html, &["&lt;b id=planted&gt;", "<summary>Modules</summary>"]);
}

/// Loads the page in a frame, and writes down what the browser made of it.
const PROBE: &str = r#"<!DOCTYPE html>
<iframe src="page.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const width = (element) => element?.getBoundingClientRect().width ?? 0;
  const holder = all('#heap svg title').find((title) => title.textContent.includes('large_holder'));
  document.body.textContent = 'FOUND' + encodeURIComponent(JSON.stringify({
    title: page.title,
    head: page.querySelector('header').textContent,
    threads: page.querySelector('#other-threads').textContent,
    foreign: all('script, b, #planted, [src], [href]').length,
    curve: width(page.querySelector('#curve polyline')),
    holder: width(holder?.parentNode.querySelector('rect')) / width(page.querySelector('#heap svg')),
    weight: getComputedStyle(page.querySelector('.cause')).fontWeight,
  })) + 'FOUND';
"></iframe>"#;

#[test]
fn the_page_shows_threads_curve_and_flame_graph_in_a_real_browser() {
    let Some(chromium) = hosts::tool("chromium") else { return };
    let dir = full_report(HOSTILE);
    succeed(show(dir.path()).args(["--html", "-o"]).arg(dir.path().join("page.html")));
    fs::write(dir.path().join("probe.html"), PROBE).unwrap();
    // Chromium's sandbox cannot start as root or in most containers. No name resolves, so it stays local.
    let browser = Run::new(chromium)
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=profile"])
        .args([
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
        ])
        .args([
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--allow-file-access-from-files",
            "--dump-dom",
        ])
        .arg(format!("file://{}/probe.html", dir.path().display()));
    let document = succeed(browser).stdout;
    let encoded = document.split("FOUND").nth(1).expect("the probe ran");
    let found: Value = serde_json::from_slice(&percent_decoded(encoded)).expect(&document);

    assert!(found["title"].as_str().unwrap().starts_with("Memory nearly exhausted"), "{found}");
    assert_has(found["head"].as_str().unwrap(), &["<b id=planted>x</b>", "\"'&lt;<script>"]);
    assert_has(found["threads"].as_str().unwrap(), &["8 threads: "]);
    assert_eq!((&found["foreign"], &found["weight"]), (&json!(0), &json!("700")));
    assert!(found["curve"].as_f64() > Some(800.0), "{found}");
    assert!((0.7..=0.76).contains(&found["holder"].as_f64().unwrap_or(0.0)), "{}", found["holder"]);
}

fn percent_decoded(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap().as_bytes().to_vec();
    for (code, rest) in pieces.map(|piece| piece.split_at(2)) {
        bytes.push(u8::from_str_radix(code, 16).unwrap());
        bytes.extend(rest.bytes());
    }
    bytes
}

#[test]
fn completions_are_valid_shell_and_know_the_options() {
    let script = succeed(lastgasp("completions").arg("bash")).stdout;
    let complete =
        "COMP_WORDS=(lastgasp show --mark); COMP_CWORD=2; _lastgasp lastgasp --mark show";
    let run = Run::new("bash").arg("-c").arg(format!("{script}\n{complete}; echo $COMPREPLY"));
    assert_eq!(succeed(run).stdout, "--markdown\n");
}
