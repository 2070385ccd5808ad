//! One stack, with its plumbing folded and each recursion as a cycle.

use super::{Page, Style};
use crate::report::{Frame, Language, counted, frame_name, frame_place, is_plugin, shortened};

const LONGEST_NAME: usize = 160;
const LONGEST_PARAMETERS: usize = 48;

/// Frames keep their numbers in `report.json`, so a gap shows where some were folded.
/// Beyond `room` frames, the middle of the stack is left out, but for a few of the user's own.
pub(super) fn write(page: &mut Page, frames: &[Frame], room: usize, all: bool) {
    if frames.is_empty() {
        page.line(Style::Doubt, "no frames");
        return;
    }
    let is_our_offset =
        |frame: &Frame| frame.function.is_none() && frame.module.as_deref().is_some_and(is_plugin);
    let is_only_machinery = frames.iter().all(|frame| frame.machinery);
    let unfold = all || (is_only_machinery && !frames.first().is_some_and(is_our_offset));
    let has_useful_note = |frame: &Frame| {
        frame.note.is_some() && frame.module.is_some() && frame.language != Language::Lean
    };
    let is_shown =
        |&index: &usize| unfold || !frames[index].machinery || has_useful_note(&frames[index]);
    let shown: Vec<_> = (0..frames.len()).filter(is_shown).collect();
    let cut = match shown.len() > room + 1 && !all {
        true => room - room / 4..shown.len() - room / 4,
        false => 0..0,
    };
    let own_in_cut = shown[cut.clone()].iter().filter(|&&index| frames[index].own_code).count();

    let (mut previous, mut hidden) = (None, 0);
    for (position, &index) in shown.iter().enumerate() {
        let frame = &frames[index];
        let follows_gap = frame.note.as_ref().is_some_and(|note| note.contains("left out"));
        let is_kept = follows_gap || (frame.own_code && own_in_cut <= room / 4);
        if cut.contains(&position) && !is_kept {
            (previous, hidden) = (None, hidden + 1);
            continue;
        }
        if hidden > 0 {
            remark(page, &format!("{} not shown", counted(std::mem::take(&mut hidden), "frame")));
        }
        if frame.repeat > 1 && previous != Some(frame.repeat) {
            let rounds = format!("recursion, {}:", counted(frame.repeat, "time"));
            page.line(Style::Faint, "      ").add(Style::Cause, &rounds);
        }
        previous = Some(frame.repeat);
        let bar = if frame.repeat > 1 { "| " } else { "" };
        describe(page.line(Style::Faint, &format!("{index:4}  {bar}")), frame, all);
    }
    if shown.len() < frames.len() {
        let folded = counted((frames.len() - shown.len()) as u64, "frame");
        remark(page, &format!("{folded} of machinery folded"));
    }
}

/// Shortens a name, first by dropping a long list of C++ parameters.
fn abridged(name: &str) -> String {
    let mut depth = 0;
    let opens_list = |&(_, c): &(usize, char)| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    };
    let list = name.strip_suffix(" const").unwrap_or(name);
    let start = list.char_indices().rev().find(opens_list).filter(|&(_, c)| c == '(');
    match start.filter(|&(start, _)| name.len() - start > LONGEST_PARAMETERS) {
        Some((start, _)) => format!("{}(...)", shortened(&name[..start], LONGEST_NAME)),
        None => shortened(name, LONGEST_NAME),
    }
}

fn remark(page: &mut Page, text: &str) {
    page.line(Style::Faint, &format!("      ({text})"));
}

/// Adds a frame's name, place and remarks to the last line.
pub(crate) fn describe(page: &mut Page, frame: &Frame, whole_name: bool) {
    let style = match frame {
        Frame { machinery: true, .. } => Style::Faint,
        Frame { own_code: true, .. } => Style::OwnCode,
        _ => Style::Normal,
    };
    let name = frame_name(frame);
    page.add(style, &if whole_name { name } else { abridged(&name) });
    if let Some(place) = frame_place(frame) {
        page.add(Style::Faint, " at ").add(Style::Place, &place);
    }
    let origin = match frame.language {
        Language::Native if frame.inlined => Some("inlined"),
        Language::Native => frame.function.as_ref().and(frame.module.as_deref()),
        Language::Erlang if frame_name(frame) != frame.function.as_deref().unwrap_or_default() => {
            Some("Elixir")
        }
        Language::Erlang => Some("Erlang"),
        Language::Lean => Some("Lean"),
    };
    if let Some(origin) = origin {
        page.add(Style::Faint, &format!(" [{origin}]"));
    }
    if frame.guess {
        page.add(Style::Doubt, " (a guess)");
    }
    if let Some(note) = &frame.note {
        page.add(Style::Doubt, &format!(" ({note})"));
    }
}
