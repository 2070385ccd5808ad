//! The memory section of a report, as `/proc` gives it.

use std::path::Path;

use crate::handler::kernel_files::{Buffer, FixedPath, field, number, sum};
use crate::handler::limits::{Limits, Reading};
use crate::process::{Address, Mapping};
use crate::report::{LargeMapping, MemoryFacts, MemoryLimit, Report, StackOwner};
use crate::watch::memory::own::resident;

const LARGEST_MAPPINGS: usize = 8;
/// Weighing mappings walks the page tables, at about 10 ms for each resident GiB.
const HEAVIEST_TO_WEIGH: u64 = 16 << 30;

/// Adds `ulimit -s` to the crashed thread's stack, if that is the main thread's.
pub(crate) fn add_stack_limit(report: &mut Report, proc_dir: Option<&Path>) {
    let stacks = report.threads.iter_mut().filter_map(|thread| thread.stack.as_mut());
    for stack in stacks.filter(|stack| stack.owner == StackOwner::MainThread) {
        stack.limit = proc_dir.and_then(|dir| Subject::new(dir).soft_limit("Max stack size"));
    }
}

/// Another process's entry in `/proc`.
pub(crate) struct Subject {
    root: FixedPath,
    process: FixedPath,
    status: Vec<u8>,
}

impl Subject {
    pub fn new(proc_dir: &Path) -> Self {
        Self::at(FixedPath::new(""), FixedPath::new(proc_dir.as_os_str().as_encoded_bytes()))
    }

    pub(super) fn at(root: FixedPath, process: FixedPath) -> Self {
        let mut buffer: Buffer = [0; 4096];
        let status = process.with("/status").read(&mut buffer).unwrap_or_default().to_vec();
        Self { root, process, status }
    }

    /// Resident memory by kind, and the largest mappings that can hold any. Unless it is to `weigh`
    /// them, it reads only counters, so its cost does not grow with the process.
    pub fn describe(&self, mappings: &[Mapping], weigh: bool, facts: &mut MemoryFacts) {
        facts.resident.extend(resident(&self.status).map(|(kind, bytes)| (kind.to_owned(), bytes)));
        let weigh = weigh && sum(&self.status, &["VmRSS"]) <= HEAVIEST_TO_WEIGH;
        let weights = if weigh { self.weights() } else { Vec::new() };
        let rank = |large: &LargeMapping| (large.resident, large.size);
        let largest = &mut facts.largest_mappings;
        for mapping in mappings.iter().filter(|mapping| mapping.readable) {
            let (start, size) = (mapping.range.start, mapping.range.end - mapping.range.start);
            let weight = weights.binary_search_by_key(&start, |&(start, _)| start).ok();
            let resident = weight.map(|index| weights[index].1);
            let mut large = LargeMapping { start, size, resident, name: None };
            let place = largest.partition_point(|other| rank(other) >= rank(&large));
            if place < LARGEST_MAPPINGS {
                large.name =
                    Some(mapping.name.display().to_string()).filter(|name| !name.is_empty());
                largest.insert(place, large);
                largest.truncate(LARGEST_MAPPINGS);
            }
        }
    }

    /// The start and the resident size of each mapping, in the order of addresses.
    fn weights(&self) -> Vec<(Address, u64)> {
        let (mut weights, mut start) = (Vec::new(), None);
        self.process.with("/smaps").find_line(|line| {
            match field(line, "Rss") {
                Some(bytes) => weights.extend(start.take().zip(Some(bytes))),
                None => start = start.or_else(|| Some(Mapping::parse(line)?.range.start)),
            }
            None::<()>
        });
        weights
    }

    /// `None` if it is unlimited.
    fn soft_limit(&self, row: &str) -> Option<u64> {
        self.process.with("/limits").find_line(|line| number(line.strip_prefix(row.as_bytes())?))
    }

    /// The limit with the least headroom, of those at which the kernel kills.
    pub fn nearest_killing_limit(&self) -> Option<MemoryLimit> {
        let mut limits = Limits::at(self.root, self.process);
        let (scope, Reading { limit, headroom, .. }) = limits.nearest()?;
        let used = Some(limit.saturating_sub(headroom));
        Some(MemoryLimit { name: limits.name(scope).to_string(), bytes: limit, used })
    }

    /// The limit with the least room, of those at which the kernel refuses an allocation. A cgroup
    /// is never one: it grants the request and kills later.
    pub fn refusing_limit(&self, mappings: usize) -> Option<MemoryLimit> {
        let mut buffer: Buffer = [0; 4096];
        let meminfo = self.root.with("/proc/meminfo").read(&mut buffer).unwrap_or_default();
        let setting = |name| self.root.with("/proc/sys/vm/").with(name).number();
        let limit = |name: &str, bytes, used| MemoryLimit { name: name.to_owned(), bytes, used };
        if let Some(most) = setting("max_map_count").filter(|&most| mappings as u64 >= most) {
            let size = field(&self.status, "VmSize")?;
            return Some(limit(&format!("vm.max_map_count ({most} mappings)"), size, Some(size)));
        }
        let resource = |name, row: &str, counter| {
            Some(limit(name, self.soft_limit(row)?, field(&self.status, counter)))
        };
        // The modes of Documentation/mm/overcommit-accounting.rst, Linux 6.1.
        let machine = match setting("overcommit_memory") {
            Some(2) => field(meminfo, "CommitLimit").map(|bytes| {
                let used = field(meminfo, "Committed_AS");
                limit("the commit limit (vm.overcommit_memory = 2)", bytes, used)
            }),

            Some(1) => Some(limit("the address space", 1 << 47, field(&self.status, "VmSize"))),
            _ => {
                let bytes = sum(meminfo, &["MemTotal", "SwapTotal"]);
                (bytes > 0).then(|| limit("the machine's memory", bytes, None))
            }
        };
        let limits = [
            resource("RLIMIT_AS (ulimit -v)", "Max address space", "VmSize"),
            resource("RLIMIT_DATA (ulimit -d)", "Max data size", "VmData"),
            machine,
        ];
        let room = |limit: &MemoryLimit| limit.bytes.saturating_sub(limit.used.unwrap_or(0));
        limits.into_iter().flatten().min_by_key(room)
    }
}

#[cfg(test)]
mod tests;
