//! What the evidence says of a fault under the Erlang VM.

use super::diagnosis::{Crash, Diagnosis, advise};
use super::native;
use crate::report::{Frame, Language, shortened};

/// The VM's parts that trip over earlier damage, by how their functions' names begin (OTP 25 to 29).
/// Each has names that a stripped VM still exports.
const PARTS: [(&str, &[&str]); 3] = [
    ("in its allocator", &["erts_alcu_", "aoff_", "mbc_alloc", "mbc_free", "mbc_realloc"]),
    ("in its garbage collector", &["erts_garbage_collect", "garbage_collect", "full_sweep_heaps"]),
    ("while copying a term", &["size_object", "copy_struct", "copy_shared_", "copy_shallow"]),
];

/// How the directories of OTP's applications with NIFs begin.
const OTP_APPLICATIONS: [&str; 5] = ["asn1-", "crypto-", "megaco-", "runtime_tools-", "wx-"];

fn is_vms(frame: &Frame) -> bool {
    frame.module.as_deref().is_some_and(|it| it.starts_with("beam"))
}

/// Whether the VM was serving a call from the user's native code.
pub(super) fn is_in_api(crash: &Crash<'_>) -> bool {
    crash.is_under("beam") && native::callees(crash).iter().any(is_vms)
}

/// The part of the VM that was running, above any other code.
pub(super) fn faulting_part(crash: &Crash<'_>) -> Option<&'static str> {
    let is_called_by_vm = |it: &&Frame| it.language == Language::Native && !it.own_code;
    let frames = crash.frames.iter().take_while(is_called_by_vm).take_while(|it| !it.guess);
    frames.filter(|it| is_vms(it)).filter_map(|frame| frame.function.as_deref()).find_map(|name| {
        let has = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        PARTS.iter().find(|(_, starts)| has(starts)).map(|&(part, _)| part)
    })
}

pub(super) fn earlier_damage(crash: &Crash<'_>) -> Diagnosis {
    let cause = match faulting_part(crash) {
        Some(part) if crash.is_in_runtime() => format!(
            "The VM faulted {part}: memory was most likely damaged earlier, and not by the Erlang code below."
        ),
        Some(part) => format!(
            "The VM faulted {part}: it was handed a bad pointer or term, or memory was damaged earlier."
        ),
        None => "No native code of yours is on this stack: memory was damaged earlier, or the VM has a bug."
            .to_owned(),
    };
    let found = match foreign_nifs(crash).join(", ").as_str() {
        "" => advise(
            "No NIF from outside OTP was found. Suspect a linked-in driver or a NIF that was unloaded, or report it to OTP.",
        ),
        nifs => advise(format!("Suspect the NIFs that are not OTP's: {}.", shortened(nifs, 300)))
            .then(super::checks::find_damage(crash)),
    };
    let found = found.because(cause);
    if crash.is_in_runtime() { found.in_innermost_frame() } else { found }
}

pub(super) fn foreign_nifs<'a>(crash: &Crash<'a>) -> Vec<&'a str> {
    let facts = crash.report.hosts.iter().flat_map(|host| &host.facts);
    let paths = facts.filter(|fact| fact.name == "nif_library").map(|fact| fact.value.as_str());
    let is_otps = |path: &&str| {
        let application = path.rsplit_once("/priv/").and_then(|(dir, _)| dir.rsplit('/').next());
        application.is_some_and(|it| OTP_APPLICATIONS.iter().any(|start| it.starts_with(start)))
    };
    let names = paths.filter(|path| !is_otps(path)).filter_map(|path| path.rsplit('/').next());
    names.filter(|name| !crate::report::is_plugin(name)).collect()
}

/// Whether the thread runs what someone typed at Elixir's or Erlang's prompt, and which.
pub(super) fn prompt(frames: &[Frame]) -> Option<&'static str> {
    frames.iter().filter_map(|frame| frame.function.as_deref()).find_map(|name| {
        match name.split_once(':')?.0.trim_matches('\'') {
            "Elixir.IEx.Evaluator" => Some("code run by iex"),
            "shell" => Some("code run by the Erlang shell"),
            _ => None,
        }
    })
}
