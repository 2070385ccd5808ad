//! What a library lacks for a good report, and the build setting that adds it.

use std::path::Path;

use super::Finding;
use crate::process::hex;
use crate::symbols::{Audit, Standalone};

type Fix = &'static [&'static str];

const BUILD_ID: [Fix; 2] = [
    &["In build.rs:", r#"  println!("cargo::rustc-link-arg=-Wl,--build-id");"#],
    &["Link with -Wl,--build-id."],
];
const UNWIND_TABLES: [Fix; 2] = [
    &["In .cargo/config.toml:", "  [build]", r#"  rustflags = ["-C", "force-unwind-tables=yes"]"#],
    &["Compile with -fasynchronous-unwind-tables, and keep .eh_frame when you strip."],
];
const NAMES: [Fix; 2] = [
    &["In Cargo.toml:", "  [profile.release]", "  strip = false", KEEP_A_COPY],
    &["Do not strip it.", KEEP_A_COPY],
];
const LINES: [Fix; 2] = [
    &[
        "In Cargo.toml:",
        "  [profile.release]",
        r#"  debug = "line-tables-only""#,
        "  strip = false",
    ],
    &["Compile with -g, and do not strip."],
];
const LINES_IN_DSYM: [Fix; 2] = [
    &[
        "In Cargo.toml, and then keep the dSYM beside the library:",
        "  [profile.release]",
        r#"  debug = "line-tables-only""#,
        r#"  split-debuginfo = "packed""#,
    ],
    &["Compile with -g, run dsymutil, and keep the dSYM beside the library."],
];
const LASTGASP: [Fix; 2] = [
    &[
        "Run `cargo add lastgasp --git URL`, and call `lastgasp::init()` when the library loads.",
        COVERED,
    ],
    &["Start the program with `lastgasp run`, or with LD_PRELOAD=liblastgasp_plugin.so.", COVERED],
];
const COVERED: &str = "Nothing is needed if the project has the Mix, rebar3 or Lake package.";
const KEEP_A_COPY: &str = "Or keep an unstripped copy, and pass its directory to --symbols.";

pub(super) fn examine(path: &Path, file: &Standalone) -> Result<Vec<Finding>, &'static str> {
    let audit = file.audit().filter(|audit| audit.has_code);
    let audit = audit.ok_or("it is a debug file; name the library that it belongs to")?;
    let fix = |[rust, other]: [Fix; 2]| if audit.is_rust { rust } else { other };
    let needs_dsym = audit.lines_in_objects || audit.is_mach_o && file.obstacle().is_some();
    let mut findings = vec![
        match audit.build_id.is_empty() {
            false => Finding::good("build id", hex(&audit.build_id)),
            true => Finding::bad(
                "build id",
                "none, so no debug file can be matched to a dump",
                fix(BUILD_ID),
            ),
        },
        match &audit.unwind_tables {
            Ok(()) => Finding::good("unwind tables", "present"),
            Err(example) => {
                let lack =
                    example.as_ref().map_or("none".into(), |name| format!("none for {name}"));
                let state = format!("{lack}, so callers will be guesses");
                Finding::bad("unwind tables", state, fix(UNWIND_TABLES))
            }
        },
        match audit.has_names {
            true => Finding::good("symbol table", "present"),
            false => Finding::bad(
                "symbol table",
                "stripped, so only exported functions have names",
                fix(NAMES),
            ),
        },
        lines(path, file, &audit, fix(if needs_dsym { LINES_IN_DSYM } else { LINES })),
    ];
    findings.extend(match audit.has_lastgasp {
        true => Some(Finding::good("lastgasp", "linked in")),
        // The mark is an ELF note.
        false if audit.is_mach_o => None,
        false => Some(Finding::bad("lastgasp", "not linked in", fix(LASTGASP))),
    });
    Ok(findings)
}

fn lines(path: &Path, file: &Standalone, audit: &Audit, fix: Fix) -> Finding {
    const SUBJECT: &str = "line tables";
    match (&audit.lines_in, file.obstacle()) {
        (None, None) if audit.lines_in_objects => Finding::note(
            SUBJECT,
            "in the build's object files; to have lines without those, make a dSYM",
            fix,
        ),
        (None, Some(obstacle)) => Finding::bad(SUBJECT, obstacle, fix),
        (None, None) => {
            Finding::bad(SUBJECT, "none, so frames will have no file, line or inlined call", fix)
        }
        (Some(_), Some(obstacle)) => Finding::bad(SUBJECT, obstacle, &[]),
        (Some(_), None) if audit.needs_show => Finding::note(
            SUBJECT,
            "compressed with zstd, so they appear in `lastgasp show` and not in summary.txt",
            &["Compress with zlib instead: -Wl,--compress-debug-sections=zlib"],
        ),
        (Some(holder), None) if holder == path => Finding::good(SUBJECT, "present"),
        (Some(holder), None) => Finding::good(SUBJECT, format!("in {}", holder.display())),
    }
}
