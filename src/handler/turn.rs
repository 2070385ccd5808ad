//! One thread reports at a time, and while it reports a death no other may end the process.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use super::incident::{ARMED, PLAN, Plan};
use super::workspace::{Stack, Workspace};
use super::{guard, os, owner};

/// The process and thread that are reporting, or 0.
static TURN: AtomicU64 = AtomicU64::new(0);
/// The value of [`TURN`] once its report is of a death.
static DYING: AtomicU64 = AtomicU64::new(0);

/// The right to use the workspace.
pub(crate) struct Turn {
    pub(super) plan: &'static Plan,
    ticket: u64,
}

impl Turn {
    /// Waits for any other thread's report. `None` if this thread already has the turn, no more reports
    /// are wanted, or the wait outlasts the deadline: then the caller goes on without a report.
    pub fn take() -> Option<Self> {
        let (plan, ticket, mut turn) = (PLAN.get()?, ticket(), None);
        // A child that was made behind the C library's back may have a copy of a turn that never ends.
        let patience = match owner::is_this_process() {
            true => longest_report(plan),
            false => Duration::from_secs(2),
        };
        wait_for(patience, || {
            turn = Self::try_take();
            turn.is_some() || TURN.load(SeqCst) == ticket || !ARMED.load(SeqCst)
        });
        turn
    }

    /// Takes the turn for one question that may fault. The answer is no if it cannot be asked safely.
    pub(super) fn ask(question: impl Fn(&Plan) -> bool) -> bool {
        let Some(turn) = super::dispositions::catches_faults().then(Self::take).flatten() else {
            return false;
        };
        let mut answer = false;
        turn.run(|_| answer = question(turn.plan));
        turn.give_back();
        answer
    }

    pub fn try_take() -> Option<Self> {
        let (plan, ticket, holder) = (PLAN.get()?, ticket(), TURN.load(SeqCst));
        let is_free = holder == 0 || (!same_process(holder, ticket) && has_ended(holder));
        if !is_free || TURN.compare_exchange(holder, ticket, SeqCst, SeqCst).is_err() {
            return None;
        }
        let turn = Self { plan, ticket };
        // The report before may have been the last.
        match ARMED.load(SeqCst) {
            true => return Some(turn),
            false => turn.give_back(),
        }
        None
    }

    /// Runs `step` on the reserved stack, with signals held back and faults survived.
    pub fn run(&self, mut step: impl FnMut(&mut Workspace)) {
        let workspace = self.plan.workspace as *mut Workspace;
        let mut errno = None;
        let held = os::hold_signals();
        #[cfg(backend = "linux")]
        let _quiet = super::valgrind::Quiet::new();
        // SAFETY: the turn makes this thread the workspace's only user, and zeros are a valid one. The
        // thread gets its own alternate stack back.
        unsafe {
            guard::attempt_on(Stack::top(&raw mut (*workspace).stack), &mut || {
                let earlier = os::swap_signal_stack(&mut (*workspace).signal_stack.0);
                os::admit_faults(&held, DYING.load(SeqCst) == self.ticket);
                // An overrun of the stack may have reached the thread's locals.
                guard::attempt(|| errno = Some(os::errno()));
                guard::attempt(|| step(&mut *workspace));
                os::hold_signals();
                os::sigaltstack(&earlier, core::ptr::null_mut()).ok();
            });
        }
        os::release_signals(held);
        errno.into_iter().for_each(os::set_errno);
    }

    /// Marks the process as dying: no later signal or exit makes another report.
    pub fn keep_until_death(&self) {
        DYING.store(self.ticket, SeqCst);
    }

    /// After the report of a death. A child of `vfork` must leave the turn to its parent.
    pub fn finish_dying(self) {
        if !owner::is_this_process() {
            forget();
        }
    }

    /// Lets other threads go on after a fatal `exit` was reported: its exit handlers may join them.
    pub fn stand_down(self) {
        ARMED.fetch_and(!owner::is_this_process(), SeqCst);
        forget();
    }

    /// Not `Drop`, which would give the handler's frames landing pads.
    pub fn give_back(self) {
        TURN.store(0, SeqCst);
    }
}

pub(super) fn forget() {
    DYING.store(0, SeqCst);
    TURN.store(0, SeqCst);
}

/// Whether any thread is reporting a death. A child's does not count, nor does a parent's.
pub(super) fn is_process_dying() -> bool {
    let dying = DYING.load(SeqCst);
    dying != 0 && same_process(dying, ticket())
}

/// Whether this thread is reporting a death.
pub(super) fn is_dying() -> bool {
    let dying = DYING.load(SeqCst);
    dying != 0 && dying == ticket()
}

/// Holds a thread that would end the process while another is dying, since that would change the
/// exit status and cut the report short.
pub(super) fn wait_if_dying() {
    if let Some(plan) = PLAN.get().filter(|_| is_process_dying() && !is_dying()) {
        wait_for(longest_report(plan), || DYING.load(SeqCst) == 0);
    }
}

pub(crate) fn longest_report(plan: &Plan) -> Duration {
    plan.settings.deadline.saturating_add(Duration::from_secs(3))
}

#[inline(never)]
pub(super) fn wait_for(patience: Duration, mut is_over: impl FnMut() -> bool) {
    let give_up = os::uptime().saturating_add(patience);
    let mut pause = Duration::from_micros(100);
    while !is_over() && os::uptime() < give_up {
        os::sleep(pause);
        pause = pause.saturating_mul(2).min(Duration::from_millis(20));
    }
}

fn ticket() -> u64 {
    u64::from(os::process_id()) << 32 | os::thread_id() & 0xffff_ffff
}

fn same_process(one: u64, other: u64) -> bool {
    one >> 32 == other >> 32
}

/// Whether a child of `vfork` was killed with the turn.
fn has_ended(holder: u64) -> bool {
    #[cfg(backend = "linux")]
    return os::signal_thread((holder >> 32) as u32, holder & 0xffff_ffff, 0) == Err(libc::ESRCH);
    #[cfg(backend = "macos")]
    return holder != 0;
}
