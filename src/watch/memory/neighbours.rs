//! The other processes under the nearest limit: how large they are, and which of them grow.

use super::danger::margin;
use crate::base::text::Text;
use crate::handler::kernel_files::{FixedPath, number, stat_field, words};
use crate::handler::limits::{Limits, Reading};
use crate::handler::names::each_entry;
use crate::handler::os;
use crate::handler::pressure::{Neighbour, Share};

/// Processes beyond this many are not counted.
const CAPACITY: usize = 1024;
/// Of many equal processes, about this many write a report. The kernel kills the largest first.
const LIKELY_VICTIMS: usize = 32;
/// How far below a limited cgroup its processes are looked for.
const DEEPEST_CGROUP: u32 = 6;

/// The moments that sizes are kept for. A mark is set each time a quarter of the margin is used up.
const OLDER: usize = 0;
const NEWER: usize = 1;
const NOW: usize = 2;

#[derive(Clone, Copy)]
struct Process {
    id: u32,
    sizes: [u64; 3],
}

#[derive(Clone, Copy, Default)]
struct Totals {
    headroom: u64,
    own: u64,
    others: u64,
    /// The kernel's memory, and files in memory.
    unowned: u64,
    has_processes: bool,
}

pub(super) struct Neighbours {
    /// Fresh pages, which cost nothing until a shared limit is near.
    processes: &'static mut [Process],
    count: usize,
    scope: Option<usize>,
    totals: [Totals; 3],
}

impl Neighbours {
    pub fn new() -> Self {
        let pages = os::map_pages(CAPACITY * size_of::<Process>());
        // SAFETY: the pages are ours for good, and zeros are a valid `Process`.
        let take = |start| unsafe { std::slice::from_raw_parts_mut(start as *mut _, CAPACITY) };
        let processes = pages.map(take).unwrap_or_default();
        Self { processes, count: 0, scope: None, totals: Default::default() }
    }

    /// Whether a near limit has moved enough for a new mark. Living near one costs nothing.
    pub fn is_mark_due(&self, scope: usize, reading: &Reading) -> bool {
        is_near(reading) && self.has_moved(scope, reading)
    }

    fn has_moved(&self, scope: usize, reading: &Reading) -> bool {
        self.scope != Some(scope)
            || self.totals[NEWER].headroom.abs_diff(reading.headroom) >= margin(reading.limit) / 4
    }

    /// Sets a mark if the limit has moved enough, and says so.
    pub fn follow(&mut self, limits: &Limits, scope: usize, reading: &Reading, own: u64) -> bool {
        if !self.has_moved(scope, reading) {
            return false;
        }
        self.look(limits, scope, reading, own);
        let kept = if self.scope.replace(scope) == Some(scope) { NEWER } else { NOW };
        self.totals = [kept, NOW, NOW].map(|moment| self.totals[moment]);
        for process in &mut self.processes[..self.count] {
            process.sizes = [kept, NOW, NOW].map(|moment| process.sizes[moment]);
        }
        true
    }

    fn look(&mut self, limits: &Limits, scope: usize, reading: &Reading, own: u64) {
        let others = reading.anonymous.saturating_sub(own);
        let has_processes = is_near(reading) && others > own / 8;
        let (headroom, unowned) = (reading.headroom, reading.kernel + reading.files);
        self.totals[NOW] = Totals { headroom, own, others, unowned, has_processes };
        let (known, mut seen) = (std::mem::take(&mut self.count), 0);
        if !has_processes {
            return;
        }
        self.count = known;
        let mut note = |id: u32| {
            let Some(size) = size_of_process(id).filter(|_| seen < self.processes.len()) else {
                return;
            };
            let known = self.processes[seen..self.count].iter().position(|it| it.id == id);
            let at = known.map_or(self.count.min(CAPACITY - 1), |offset| seen + offset);
            let [older, newer, _] = known.map_or([0; 3], |_| self.processes[at].sizes);
            self.processes[at] = Process { id, sizes: [older, newer, size] };
            self.processes.swap(seen, at);
            (self.count, seen) = (self.count.max(at + 1), seen + 1);
        };
        match limits.directory(scope) {
            Some(cgroup) => each_in_cgroup(&cgroup, DEEPEST_CGROUP, &mut note),
            None => each_on_machine(&mut note),
        }
        self.count = seen;
    }

    fn all(&self) -> impl Iterator<Item = &Process> {
        self.processes[..self.count].iter()
    }

    /// The size from which this process is as likely a victim as any, if its rivals are all in view.
    pub fn victims_size(&self) -> Option<u64> {
        let sizes = || self.all().map(|process| process.sizes[NOW]);
        let is_in_view = sizes().sum::<u64>() >= self.totals[NOW].others / 4 * 3;
        let near_largest = sizes().max().filter(|_| is_in_view)? / 4 * 3;
        let is_crowded_out =
            |size: &u64| sizes().filter(|other| other >= size).count() >= LIKELY_VICTIMS;
        Some(sizes().filter(is_crowded_out).fold(near_largest, u64::max))
    }

    /// Who holds what now, and who has grown since a mark.
    pub fn share(&mut self, limits: &Limits, scope: usize, reading: &Reading, own: u64) -> Share {
        self.look(limits, scope, reading, own);
        let (now, enough) = (self.totals[NOW], margin(reading.limit) / 8);
        let is_far_back = self.totals[NEWER].headroom >= now.headroom + enough * 3 / 2;
        let mark = if is_far_back { NEWER } else { OLDER };
        let then = if self.scope == Some(scope) { self.totals[mark] } else { now };
        let grown = |process: &Process| {
            (then.has_processes && self.scope == Some(scope))
                .then(|| process.sizes[NOW].saturating_sub(process.sizes[mark]))
        };
        let own_grown = own.saturating_sub(then.own);
        let others_grown = now.others.saturating_sub(then.others);
        let leader = self.all().max_by_key(|process| (grown(process), process.sizes[NOW]));
        let is_outgrown = match leader.and_then(grown).filter(|&bytes| bytes > 0) {
            // Whoever took the last of it, most of the memory is this process's.
            _ if own > now.others * 2 => false,
            // A new process may only have taken the place of one that ended.
            Some(bytes) => bytes.min(others_grown) >= enough.max(own_grown * 4),
            // Unseen, they may be many, each of them growing as this one does.
            None => others_grown >= enough.max(own_grown * 64),
        };
        let neighbour = leader.map(|process| Neighbour {
            id: process.id,
            name: name_of(process.id),
            bytes: process.sizes[NOW],
            grown: grown(process),
        });
        Share {
            own,
            own_grown,
            others: now.others,
            others_grown,
            unowned_grown: now.unowned.saturating_sub(then.unowned),
            count: self.count,
            neighbour,
            is_outgrown,
        }
    }
}

fn is_near(reading: &Reading) -> bool {
    reading.headroom < 2 * margin(reading.limit)
}

fn file(id: u32, name: &str) -> FixedPath {
    FixedPath::new("/proc/").with_number(id).with(name)
}

fn name_of(id: u32) -> Text<17> {
    Text::of(file(id, "/comm").read(&mut [0; 32]).unwrap_or_default().trim_ascii_end())
}

/// Its anonymous bytes. `None` for this process, and for those that any watcher starts for a report.
fn size_of_process(id: u32) -> Option<u64> {
    let (mut statm, mut buffer) = ([0; 128], [0; 1024]);
    let mut pages = words(file(id, "/statm").read(&mut statm)?).skip(1).filter_map(number);
    let pages = pages.next()?.checked_sub(pages.next()?).filter(|&pages| pages > 0)?;
    let parent = stat_field(file(id, "/stat").read(&mut buffer)?, 4)?.parse().ok()?;
    let is_helper =
        [id, parent].into_iter().any(|id| name_of(id).as_bytes().starts_with(b"lastgasp-"));
    (id != os::process_id() && !is_helper).then(|| pages * os::page_size())
}

fn each_on_machine(visit: &mut dyn FnMut(u32)) {
    let Some(list) = FixedPath::new("/proc").open(libc::O_DIRECTORY) else { return };
    each_entry(&list, |name| number(name).into_iter().for_each(|id| visit(id as u32)));
}

fn each_in_cgroup(cgroup: &FixedPath, depth: u32, visit: &mut dyn FnMut(u32)) {
    let Some(list) = cgroup.open(libc::O_DIRECTORY) else { return };
    cgroup.with("/cgroup.procs").find_line(|line| {
        visit(number(line)? as u32);
        None::<()>
    });
    each_entry(&list, |name| {
        let is_file =
            [&b"."[..], b"cgroup.", b"memory."].iter().any(|start| name.starts_with(start));
        if depth > 0 && !is_file {
            each_in_cgroup(&cgroup.with("/").with(name), depth - 1, visit);
        }
    });
}
