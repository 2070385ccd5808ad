//! What Linux and the memory watcher add to a report.

use crate::handler::incident::Incident;
use crate::handler::pressure::Pressure;
use crate::report::{Kind, MemoryFacts, MemoryLimit, MemorySample, PageFaults};
use crate::reporter::Target;
use crate::reporter::memory::Subject;

/// Sizes and limits. A limit that a death turns out to have nothing to do with is dropped later.
pub(crate) fn add_facts(facts: &mut MemoryFacts, target: &Target, incident: &Incident) {
    if let Some(Pressure { limit_name, limit, used, growth, recent_faults, .. }) =
        &incident.pressure
    {
        facts.limit =
            Some(MemoryLimit { name: limit_name.to_string(), bytes: *limit, used: Some(*used) });
        let [marked_thread, other_threads, growth_meanwhile] = *recent_faults;
        facts.page_faults =
            Some(PageFaults { marked_thread, other_threads, growth: growth_meanwhile });
        let sample =
            |&(milliseconds_before, bytes): &_| MemorySample { milliseconds_before, bytes };
        facts.growth = growth.iter().flatten().map(sample).collect();
    }
    let Some(subject) = target.proc_dir.as_deref().map(Subject::new) else { return };
    let is_about_memory = matches!(incident.kind, Kind::OutOfMemory | Kind::MemoryPressure);
    subject.describe(&target.mappings, is_about_memory, facts);
    facts.limit = facts.limit.take().or_else(|| match incident.kind {
        Kind::Snapshot => subject.nearest_killing_limit(),
        Kind::OutOfMemory | Kind::Abort | Kind::Panic => {
            subject.refusing_limit(target.mappings.len())
        }
        _ => None,
    });
}
