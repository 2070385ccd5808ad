//! A folder of `src/` imports only the folders below it.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top down, as in ARCHITECTURE.md.
const LAYERS: [&str; 15] = [
    "bin", "cli", "setup", "reporter", "watch", "check", "analysis", "hosts", "unwind", "symbols",
    "report", "process", "loader", "handler", "base",
];

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| sources(entry.unwrap().path())).collect(),
        Err(_) => {
            path.extension().is_some_and(|it| it == "rs").then_some(path).into_iter().collect()
        }
    }
}

/// The first name of each path that follows `root`: `a` and `d` for `crate::{a::{b, c}, d}`.
fn names_after(root: &str, code: &str) -> Vec<String> {
    let name = |text: &str| {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || "_*".contains(c)).collect()
    };
    let mut names: Vec<String> = Vec::new();
    // Not the end of a longer name, such as `mycrate::`.
    let starts = code
        .match_indices(root)
        .filter(|&(at, _)| !code[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_'));
    for rest in starts.map(|(at, _)| &code[at + root.len()..]) {
        names.push(name(rest));
        let mut depth = 0;
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, '{' | ',') => names.push(name(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

#[test]
fn no_import_runs_back_up() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut offences = Vec::new();
    for file in sources(src.clone()).into_iter().filter(|file| *file != src.join("lib.rs")) {
        let path = file.strip_prefix(&src).unwrap();
        let layer = LAYERS.iter().position(|layer| path.starts_with(layer));
        let allowed = &LAYERS[layer.unwrap_or_else(|| panic!("{path:?} is in no layer"))..];
        let text = fs::read_to_string(&file).unwrap();
        let code: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
        // Enough `super`s reach the crate's root too. A file's own `mod tests` is one level deeper.
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let by_super =
            names_after(&"super::".repeat(depth), code.split("mod tests {").next().unwrap());
        let names = names_after("crate::", &code).into_iter().chain(by_super);
        let upward = names.filter(|name| !allowed.contains(&name.as_str()));
        offences.extend(upward.map(|name| format!("{} imports {name}", path.display())));
    }
    assert!(offences.is_empty(), "{offences:#?}");
}

#[test]
fn grouped_imports_are_seen() {
    let code = "use crate::{a::{b, c}, d,}; fn f() { crate::e::g(1, h) }";
    assert_eq!(names_after("crate::", code), ["a", "d", "e"]);
}
