//! Takes the secrets out of the texts that the reporter read from the process.

use std::alloc::{self, Layout};
use std::mem;

use crate::analysis::Evidence;
use crate::base::{Memory, Settings};
use crate::handler::incident::Landmarks;
use crate::handler::privacy::{Content, Secrets, WITHHELD};
use crate::report::{Frame, Missing, Report};

/// The hosts' facts that name code or a build. Any fact not listed is treated as a message.
const CODE_FACTS: &str = "context elaborating erlang_process erts file flavor function initial_call \
    module nif nif_library otp position scheduler started_as";

pub(crate) fn collect_secrets(
    memory: &dyn Memory,
    landmarks: &Landmarks,
    settings: &Settings,
) -> Box<Secrets> {
    let layout = Layout::new::<Secrets>();
    // SAFETY: zeros are a valid set. It is too large to pass through the stack.
    let mut secrets = unsafe {
        let zeros = alloc::alloc_zeroed(layout);
        if zeros.is_null() {
            alloc::handle_alloc_error(layout);
        }
        Box::from_raw(zeros.cast::<Secrets>())
    };
    secrets.collect(memory, landmarks, settings);
    secrets
}

/// Every report is made from the evidence, so what is blanked here is in none of them.
pub(crate) fn evidence(evidence: &mut Evidence, secrets: &Secrets) {
    let fact = &mut |name: &str, value: &mut String| {
        let content = match name {
            "arguments" | "logger_metadata" => Content::Note,
            _ if CODE_FACTS.split(' ').any(|fact| fact == name) => Content::Path,
            _ => Content::Message,
        };
        text(value, content, secrets);
    };
    evidence.findings.each_text(fact);
    let facts = &mut evidence.facts;
    for holder in &mut facts.memory.holders {
        holder.facts.iter_mut().for_each(|it| fact(&it.name, &mut it.value));
        // A name that is the id is a pid, or our own words.
        if holder.name != holder.id {
            fact("name", &mut holder.name);
        }
    }
    text(&mut facts.message, Content::of_message(facts.kind), secrets);
    for name in facts.threads.iter_mut().filter_map(|thread| thread.name.as_mut()) {
        text(name, Content::Message, secrets);
    }
    for breadcrumb in &mut facts.breadcrumbs {
        text(&mut breadcrumb.message, Content::Note, secrets);
    }
    for (mut key, mut value) in mem::take(&mut facts.annotations) {
        text(&mut key, Content::Path, secrets);
        text(&mut value, Content::Note, secrets);
        facts.annotations.insert(key, value);
    }
    paths(facts, secrets);
    if !secrets.is_complete() {
        facts.missing.push(WITHHELD.into());
    }
}

/// Naming the frames brings in more paths, so this also runs on each finished report.
pub(crate) fn paths(report: &mut Report, secrets: &Secrets) {
    report.change_stacks(&|frames| {
        for Frame { function, file, module, source, .. } in frames {
            let paths = [function, file, module, source].into_iter().flatten();
            paths.for_each(|path| text(path, Content::Path, secrets));
        }
    });
    let Report { modules, memory, process, missing, .. } = report;
    (memory.largest_mappings.iter_mut().map(|mapping| &mut mapping.name))
        .chain([&mut process.executable])
        .flatten()
        .chain(modules.iter_mut().flat_map(|module| [&mut module.name, &mut module.path]))
        .chain(memory.limit.iter_mut().map(|limit| &mut limit.name))
        .chain(memory.kill_counters.iter_mut().map(|counter| &mut counter.file))
        .chain(missing.iter_mut().flat_map(Missing::texts_mut))
        .for_each(|path| text(path, Content::Path, secrets));
}

#[inline(never)]
pub(super) fn text(text: &mut String, content: Content, secrets: &Secrets) {
    let mut bytes = mem::take(text).into_bytes();
    secrets.blank(&mut bytes, content);
    *text = match secrets.replacement(content) {
        Some(replacement) => replacement.into(),
        // Blanking may have taken half of a character.
        None => String::from_utf8(bytes)
            .unwrap_or_else(|it| String::from_utf8_lossy(it.as_bytes()).into()),
    };
}
