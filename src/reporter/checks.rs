//! What `LASTGASP_CHECK` adds to a report.

use crate::base::Check;
use crate::handler::incident::{Incident, Plan, UNLOADED_FRAME};
use crate::report::{Frame, Related, Report};

/// The pids of the related stacks, as terms, in their order.
pub(super) fn erlang_processes(incident: &Incident) -> Vec<u64> {
    incident.related.iter().filter(|it| !it.role.is_empty()).map(|it| it.erlang_process).collect()
}

/// The related stacks get their addresses, and come first in the report.
pub(super) fn add(report: &mut Report, incident: &Incident, plan: &Plan) {
    let stacks = incident.related.iter().filter(|stack| !stack.role.is_empty()).map(|stack| {
        let note = |text: &str| Frame { note: Some(text.to_owned()), ..Frame::default() };
        let addresses = stack.frames.iter().take_while(|address| address.0 != 0);
        let frames = addresses.map(|&address| match address {
            UNLOADED_FRAME => note("in a library that has been unloaded"),
            _ => Frame { address: Some(address), ..Frame::default() },
        });
        let mut frames: Vec<_> = frames.collect();
        frames.dedup_by(|one, other| one.note.is_some() && other.note.is_some());
        match stack.frames {
            [first, ..] if first.0 == 0 => frames.push(note("no stack could be stored")),
            [.., last] if last.0 != 0 => frames.push(note("callers left out")),
            _ => {}
        }
        Related { role: stack.role.to_string(), thread: stack.thread, frames, ..Related::default() }
    });
    report.related.splice(..0, stacks);
    for note in incident.check_notes.iter().filter(|note| !note.is_empty()) {
        report.lacks(note.to_string());
    }
    if let Some(variable) = plan.settings.needs_wrappers().filter(|_| !cfg!(checks)) {
        report.lacks(format!("what {variable} would have found: {}", Check::UNAVAILABLE));
    }
}
