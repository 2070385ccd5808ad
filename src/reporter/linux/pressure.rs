//! What Linux and the memory watcher add to a report.

use crate::handler::incident::Incident;
use crate::handler::pressure::{Kills, Pressure, Share};
use crate::report::{
    Blame, Holder, KillCounter, Kind, MemoryFacts, MemoryLimit, MemorySample, PageFaults,
};
use crate::reporter::Target;
use crate::reporter::memory::Subject;

/// Sizes and limits. A limit that a death turns out to have nothing to do with is dropped later.
pub(crate) fn add_facts(facts: &mut MemoryFacts, target: &Target, incident: &Incident) {
    if let Some(Pressure {
        limit_name, limit, used, growth, recent_faults, kill_counters, ..
    }) = &incident.pressure
    {
        facts.limit =
            Some(MemoryLimit { name: limit_name.to_string(), bytes: *limit, used: Some(*used) });
        let [marked_thread, other_threads, growth_meanwhile] = *recent_faults;
        facts.page_faults =
            Some(PageFaults { marked_thread, other_threads, growth: growth_meanwhile });
        let sample =
            |&(milliseconds_before, bytes): &_| MemorySample { milliseconds_before, bytes };
        facts.growth = growth.iter().flatten().map(sample).collect();
        let counter = |&Kills { file, inode, kills }: &_| KillCounter {
            file: file.to_string(),
            inode,
            kills,
        };
        facts.kill_counters = kill_counters.iter().flatten().map(counter).collect();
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

/// Blames what is outside the process, where the limit is near for that reason.
pub(crate) fn blame_outsider(facts: &mut MemoryFacts, incident: &Incident) {
    let Some(Pressure { share, kernel, files, used, .. }) = incident.pressure else { return };
    let Share {
        own,
        own_grown,
        others,
        others_grown,
        unowned_grown,
        count,
        neighbour,
        is_outgrown,
    } = share;
    // Equal workers that all leak are no excuse for one another.
    let grows_less_than_most =
        count > 0 && own < others && others_grown > (used / 128).max(own_grown * 4 * count as u64);
    // A large file in /dev/shm may have been there all along.
    let is_bystander = own_grown < unowned_grown || own < used / 16;
    let holder = match neighbour.filter(|it| is_outgrown && it.grown > Some(0)) {
        Some(it) => Holder::whole("neighbour", &format!("{} (pid {})", it.name, it.id), it.bytes),
        None if is_outgrown || grows_less_than_most => {
            Holder::whole("neighbour", "the other processes under the limit", others)
        }
        None if is_bystander && kernel > used / 2 => Holder::whole("kernel", "the kernel", kernel),
        None if is_bystander && files > used / 2 => {
            Holder::whole("files", "files in memory", files)
        }
        None => return,
    };
    let place = facts.holders.partition_point(|other| other.bytes >= holder.bytes);
    facts.holders.insert(place, Holder { blamed: Some(Blame::Outside), ..holder });
}
