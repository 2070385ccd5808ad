//! Which threads are taking memory. The kernel keeps no size per thread, but it counts page faults.

use crate::handler::kernel_files::{FixedPath, number, stat_field};
use crate::handler::names::each_entry;
use crate::handler::{os, own_threads};

/// Threads beyond this many are not counted.
const CAPACITY: usize = 2048;

/// One thread, as last seen.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Suspect {
    pub id: u32,
    /// Since the thread began, modulo 2^32.
    faults: u32,
    /// Between the last two counts.
    new_faults: u32,
    /// Its share of the process's recent growth, in bytes.
    pub score: u64,
    /// The pages that it took in the same time, whether it kept them or not.
    taken: u64,
    /// It is on a processor, waiting for one, or waiting for a page.
    pub running: bool,
}

impl Suspect {
    /// Whether it faulted between the last two counts.
    pub fn has_advanced(&self) -> bool {
        self.new_faults > 0
    }
}

/// The threads of this process, other than ours.
pub(crate) struct Census {
    /// Where `/proc` lists them. A child that holds them counts too, and `self` would be that child.
    tasks: FixedPath,
    /// Fresh pages, which cost nothing until a limit is near. Empty if there were none to be had.
    threads: &'static mut [Suspect],
    count: usize,
    /// The largest that the process has been at a count. Taking back what was freed is not growth.
    peak: u64,
}

impl Census {
    pub fn new() -> Self {
        let pages = os::map_pages(CAPACITY * size_of::<Suspect>());
        // SAFETY: the pages are ours for good, and zeros are a valid `Suspect`.
        let take = |start| unsafe { std::slice::from_raw_parts_mut(start as *mut _, CAPACITY) };
        let tasks = FixedPath::new("/proc/")
            .with(os::read_link::<16>(c"/proc/self").as_bytes())
            .with("/task/");
        Self { tasks, threads: pages.map(take).unwrap_or_default(), count: 0, peak: 0 }
    }

    /// Makes the growth counted so far weigh less than what follows.
    pub fn fade(&mut self) {
        for thread in &mut self.threads[..self.count] {
            (thread.score, thread.taken) = (thread.score / 4, thread.taken / 4);
        }
    }

    /// Forgets everything, so that the next count only sets a baseline.
    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// Shares out the growth to `size` by the faults since the last count. A fault may bring in one
    /// page or five hundred, or none that stays, so faults alone would mislead.
    pub fn count(&mut self, size: u64) {
        let baseline = self.count == 0;
        let mut seen = 0;
        each_thread(&self.tasks, |now @ Suspect { id, .. }| {
            if seen == self.threads.len() {
                return;
            }
            // The kernel lists threads by age, so a known one is found at once.
            let known = self.threads[seen..self.count].iter().position(|thread| thread.id == id);
            let at = known.map_or((self.count).min(CAPACITY - 1), |offset| seen + offset);
            let before = known.map_or(Suspect::default(), |_| self.threads[at]);
            let new_faults = if baseline { 0 } else { now.faults.wrapping_sub(before.faults) };
            let taken = before.taken + u64::from(new_faults);
            self.threads[at] = Suspect { score: before.score, taken, new_faults, ..now };
            self.threads.swap(seen, at);
            self.count = self.count.max(at + 1);
            seen += 1;
        });
        self.count = seen;
        let growth = size.saturating_sub(self.peak);
        self.peak = if baseline { size } else { size.max(self.peak) };
        let faults: u64 = self.all().map(|thread| u64::from(thread.new_faults)).sum();
        for thread in &mut self.threads[..seen] {
            thread.score += growth / faults.max(1) * u64::from(thread.new_faults);
        }
    }

    /// The thread as it is now, with its faults since it was `seen`.
    pub fn again(&self, seen: &Suspect) -> Option<Suspect> {
        let now = observe(&self.tasks, seen.id)?;
        Some(Suspect { new_faults: now.faults.wrapping_sub(seen.faults), ..now })
    }

    /// The thread that took the most of late.
    pub fn leader(&self) -> Option<Suspect> {
        self.all().max_by_key(|thread| (thread.score, thread.running, thread.faults))
    }

    /// In bytes: what `thread` took of late, what the others took, and what the process kept.
    pub fn recent_faults(&self, thread: u32) -> [u64; 3] {
        let mut sums = [0; 3];
        for it in self.all() {
            sums[usize::from(it.id != thread)] += it.taken * os::page_size();
            sums[2] += it.score;
        }
        sums
    }

    pub fn all(&self) -> impl Iterator<Item = Suspect> {
        self.threads[..self.count].iter().copied()
    }
}

fn each_thread(tasks: &FixedPath, mut visit: impl FnMut(Suspect)) {
    let Some(list) = tasks.open(libc::O_DIRECTORY) else { return };
    each_entry(&list, |name| {
        let id = number(name).map(|id| id as u32).filter(|&id| !own_threads::is_ours(id));
        id.and_then(|id| observe(tasks, id)).map(&mut visit);
    });
}

/// `None` for a thread that has ended. The fields are numbered as in proc(5).
fn observe(tasks: &FixedPath, id: u32) -> Option<Suspect> {
    let mut buffer = [0; 1024];
    let stat = tasks.with_number(id).with("/stat").read(&mut buffer)?;
    let state = stat_field(stat, 3).filter(|&state| state != "Z")?;
    let count = |field| stat_field(stat, field)?.parse::<u64>().ok();
    Some(Suspect {
        id,
        faults: count(10)?.wrapping_add(count(12)?) as u32,
        running: matches!(state, "R" | "D"),
        ..Suspect::default()
    })
}
