//! A name for the bug that does not depend on the run, the machine or the load address.
//!
//! Lines are left out, so that an edit elsewhere in the file keeps the signature. So are system
//! libraries, whose function names depend on the CPU and on which debug files are installed.

use std::collections::BTreeMap;

use super::roles::SystemModules;
use super::{Frame, Kind, Language, Report};

const NAMED_FRAMES: usize = 4;
/// Without names the panic machinery cannot be told from the user's code, so more must be read.
const UNNAMED_FRAMES: usize = 24;
/// Fewer calls than this are not the recursion that filled a stack.
const FEWEST_ROUNDS: u64 = 8;

pub(super) fn of(report: &Report) -> String {
    let keys = match report.memory.blamed().filter(|holder| holder.kind != "native") {
        // A pid changes from run to run, and so does where a process happens to be.
        Some(holder) if holder.name == holder.id => {
            let started = holder.fact("started_as").or(holder.fact("initial_call"));
            vec![holder.kind.clone(), started.unwrap_or_default().to_owned()]
        }
        Some(holder) => vec![holder.kind.clone(), holder.name.clone()],
        None => keys(report.kind, report.blamed_frames(), &SystemModules::of(&report.modules)),
    };
    let text = format!("{}\n{}", report.kind.name(), keys.join("\n"));
    // FNV-1a. The standard library's hashers may change between releases.
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

fn keys(kind: Kind, frames: &[Frame], system: &SystemModules) -> Vec<String> {
    // These can happen at any instruction, so the offset of an unnamed top frame differs between runs.
    let is_at_any_instruction = matches!(
        kind,
        Kind::StackOverflow
            | Kind::OutOfMemory
            | Kind::MemoryPressure
            | Kind::Snapshot
            | Kind::Hang
    );
    let skips_top = is_at_any_instruction && frames.len() > 1 && frames[0].function.is_none();
    let frames = &frames[usize::from(skips_top)..];

    let identifies_bug = |frame: &&Frame| {
        (frame.function.is_some() || frame.module.is_some())
            && !frame.machinery
            && !system.contains(frame)
    };
    let has_sure_frame = frames.iter().filter(identifies_bug).any(|frame| !frame.guess);
    let relevant =
        frames.iter().filter(identifies_bug).filter(|frame| !(frame.guess && has_sure_frame));
    if relevant.clone().next().is_none() {
        return innermost(frames.iter().filter(|frame| frame.module.is_some() && !frame.guess));
    }
    let (own, others): (Vec<_>, Vec<_>) = relevant.partition(|frame| frame.own_code);
    if kind == Kind::StackOverflow
        && let Some(cycle) = cycle(&own).or_else(|| cycle(&others))
    {
        return cycle;
    }
    let language = own.first().map(|frame| frame.language);
    // Under Erlang or Lean code alone, a fault is the runtime's bug, whoever called it.
    if language.is_none()
        || (language != Some(Language::Native) && !is_at_any_instruction && !others.is_empty())
    {
        return innermost(others.into_iter());
    }
    innermost(own.into_iter().filter(|frame| Some(frame.language) == language))
}

/// The functions that fill the stack, in an order that does not depend on where it ran out.
fn cycle(frames: &[&Frame]) -> Option<Vec<String>> {
    let mut calls = BTreeMap::<String, u64>::new();
    for frame in frames {
        let count = calls.entry(key(frame)).or_default();
        *count = count.saturating_add(frame.repeat);
    }
    let most = calls.values().copied().max().filter(|&most| most >= FEWEST_ROUNDS)?;
    Some(calls.into_iter().filter(|&(_, count)| count > most / 8).map(|(key, _)| key).collect())
}

/// Each function counts once, so the depth of a recursion does not matter.
fn innermost<'a>(frames: impl Iterator<Item = &'a Frame>) -> Vec<String> {
    let (mut keys, mut named) = (Vec::new(), 0);
    for frame in frames {
        let key = key(frame);
        if !keys.contains(&key) {
            keys.push(key);
            named += usize::from(frame.function.is_some());
        }
        if named == NAMED_FRAMES || keys.len() == UNNAMED_FRAMES {
            break;
        }
    }
    keys
}

fn key(frame: &Frame) -> String {
    frame.function.clone().unwrap_or_else(|| super::frame_name(frame))
}

#[cfg(test)]
mod tests {
    use super::super::samples::{crash, erlang, native, unnamed};
    use super::*;
    use crate::process::Address;

    fn signature(kind: Kind, frames: &[Frame]) -> String {
        crash(kind, "", frames.to_vec()).signature
    }

    fn own(name: &str, repeat: u64) -> Frame {
        Frame { repeat, ..native(name, "libmy_nif.so") }
    }

    #[test]
    fn the_value_is_fixed_across_releases() {
        assert_eq!(signature(Kind::Segfault, &[own("my_nif::store", 1)]), "5240d652c2840045");
    }

    #[test]
    fn the_machine_and_the_erlang_caller_do_not_matter() {
        let here = [native("__memmove_avx512", "libc.so.6"), own("copy", 1), erlang("a:b/0", 1)];
        let there = [unnamed("libc.so.6", 0x1234), own("copy", 1), erlang("c:d/0", 2)];
        assert_eq!(signature(Kind::Segfault, &here), signature(Kind::Segfault, &there));
        assert_ne!(signature(Kind::Segfault, &here), signature(Kind::BusError, &here));
        assert_ne!(signature(Kind::Segfault, &here), signature(Kind::Segfault, &[own("fill", 1)]));
    }

    #[test]
    fn guesses_and_system_frames_count_only_where_there_is_nothing_else() {
        let of = |frames: &[Frame]| signature(Kind::Segfault, frames);
        let guess = |name| Frame { guess: true, ..own(name, 1) };
        let libc = |name| native(name, "libc.so.6");
        assert_eq!(of(&[own("a", 1), guess("b")]), of(&[own("a", 1), guess("c")]));
        assert_ne!(of(&[libc("memcpy"), guess("b")]), of(&[libc("memcpy"), guess("c")]));
        assert_ne!(of(&[libc("memcpy")]), of(&[libc("strlen")]));
    }

    #[test]
    fn an_overflow_is_the_same_wherever_in_the_cycle_it_struck() {
        let stacks = [
            vec![own("ping", 1), own("pong", 900), own("ping", 900), own("main", 1)],
            vec![own("leaf", 1), own("ping", 70_000), own("pong", 70_000), own("other", 1)],
        ];
        let [first, second] = stacks.map(|frames| signature(Kind::StackOverflow, &frames));
        assert_eq!(first, second);
        assert_ne!(first, signature(Kind::StackOverflow, &[own("ping", 900)]));
    }

    #[test]
    fn panics_in_a_stripped_library_differ_below_their_shared_plumbing() {
        let stack = |site, base| {
            let at = |offset| Frame {
                address: Some(Address(base + offset)),
                ..unnamed("libmy_nif.so", offset)
            };
            let frames: Vec<_> = (1..14).chain([site]).map(at).collect();
            signature(Kind::Panic, &frames)
        };
        assert_eq!(stack(500, 0x1000), stack(500, 0x7000));
        assert_ne!(stack(500, 0x1000), stack(600, 0x1000));
    }
}
