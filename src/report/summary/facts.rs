//! The sections that list what was recorded.

use std::collections::BTreeMap;

use super::{Page, Style};
use crate::process::Arch;
use crate::report::{Fact, Report, Thread, WrittenBy, fact_value, frame_place, lead_index, source};

const REGISTERS_A_LINE: usize = 4;

pub(super) fn source(page: &mut Page, thread: &Thread, context: u32) {
    let Some(lead) = lead_index(&thread.frames).map(|index| &thread.frames[index]) else { return };
    let (Some(text), Some(line)) = (&lead.source, lead.line) else { return };
    let stored = (line, text.clone());
    let mut lines = if context > 0 { source::around(lead, context) } else { Vec::new() };
    // The file at hand may have been edited since the crash.
    if !lines.contains(&stored) {
        lines = vec![stored];
    }
    page.section("Source", &format!("({})", frame_place(lead).unwrap_or_default()));
    for (number, text) in lines {
        let (mark, style) =
            if number == line { ('>', Style::OwnCode) } else { (' ', Style::Faint) };
        page.line(Style::Faint, &format!("{mark}{number:5} | ")).add(style, &text);
    }
}

pub(super) fn host_facts(page: &mut Page, facts: &[Fact]) {
    let rows = facts.iter().map(|fact| (fact.name.replace('_', " "), fact_value(fact)));
    page.table(&rows.collect::<Vec<_>>());
}

/// Adds the rows that have a value.
pub(super) fn optional_rows(page: &mut Page, rows: &[(&str, Option<String>)]) {
    let rows = rows.iter().filter_map(|(name, value)| Some(((*name).to_owned(), value.clone()?)));
    page.table(&rows.collect::<Vec<_>>());
}

pub(super) fn instruction(page: &mut Page, report: &Report) {
    let Some(instruction) = &report.instruction else { return };
    let pairs = instruction.bytes.as_bytes().chunks(2).map(String::from_utf8_lossy);
    let bytes = pairs.collect::<Vec<_>>().join(" ");
    page.section("Instruction", "");
    optional_rows(
        page,
        &[("bytes", Some(bytes)), ("disassembly", instruction.disassembly.clone())],
    );
}

pub(super) fn registers(page: &mut Page, thread: &Thread) {
    page.section("Registers", "");
    let arch = if thread.registers.contains_key("rip") { Arch::X86_64 } else { Arch::Aarch64 };
    let names = arch.register_names().iter();
    let values = names.filter_map(|&name| Some((name, thread.registers.get(name)?.0)));
    for (index, (name, value)) in values.enumerate() {
        if index % REGISTERS_A_LINE == 0 {
            page.line(Style::Normal, "");
        }
        page.add(Style::Faint, &format!("{name:>7} ")).add(Style::Normal, &format!("{value:016x}"));
    }
}

/// The annotations and breadcrumbs.
pub(super) fn notes(page: &mut Page, report: &Report) {
    map(page, "Annotations", &report.annotations);
    page.section("Breadcrumbs", "(oldest first)");
    for crumb in &report.breadcrumbs {
        page.line(Style::Faint, &format!("{}  ", crumb.time)).add(Style::Normal, &crumb.message);
    }
}

pub(super) fn process(page: &mut Page, report: &Report) {
    page.section("Process", "");
    let signal = report.signal.as_ref().map(|signal| {
        let address =
            signal.address.map_or(String::new(), |address| format!(", address {address}"));
        format!("{} ({}), code {}{address}", signal.name, signal.number, signal.code)
    });
    let arguments = &report.process.command_line;
    let written_by = match report.written_by {
        WrittenBy::Exec => "the reporter, in a fresh address space",
        WrittenBy::Fork => "the reporter, in a fork of the process",
        WrittenBy::Handler => "the signal handler alone",
        WrittenBy::Dump => "the command line",
    };
    let rows = [
        ("executable", report.process.executable.clone()),
        ("command line", (!arguments.is_empty()).then(|| arguments.join(" "))),
        ("signal", signal),
        ("signature", Some(report.signature.clone())),
        ("written by", Some(written_by.to_owned())),
    ];
    optional_rows(page, &rows);
    for host in &report.hosts {
        page.section("Host", &format!("({})", host.name));
        host_facts(page, &host.facts);
    }
    map(page, "Environment", &report.process.environment);

    page.section("Modules", &format!("({})", report.modules.len()));
    for module in &report.modules {
        let build_id = module.build_id.as_deref().unwrap_or("no build id");
        page.line(Style::Faint, &format!("{:#014x}  {build_id:40}  ", module.base.0));
        page.add(Style::Normal, &module.path);
    }
    map(page, "Versions", &report.versions);
    page.section("Missing", "");
    for entry in &report.missing {
        page.line(Style::Doubt, "- ").add(Style::Normal, &entry.to_string());
    }
}

fn map(page: &mut Page, topic: &'static str, entries: &BTreeMap<String, String>) {
    page.section(topic, "");
    page.table(
        &entries.iter().map(|(name, value)| (name.clone(), value.clone())).collect::<Vec<_>>(),
    );
}
