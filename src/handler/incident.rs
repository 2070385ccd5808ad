//! What the reporter is told. It is the same build of lastgasp, so it copies these out as bytes.

use core::sync::atomic::AtomicBool;

use super::cause::Fault;
use super::hang::{MOST_SUSPECTS, Suspect};
use super::pressure::Pressure;
use super::{Launcher, os};
use crate::base::once::Once;
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::base::time::Utc;
use crate::base::{Address, Registers, Settings};

/// The longest path of a report directory, in bytes.
pub(crate) const LONGEST_PATH: usize = 1000;
pub(crate) type PathText = Text<{ LONGEST_PATH + 100 }>;

/// Set once, by the copy of lastgasp that owns the handlers.
pub(crate) static PLAN: Once<Plan> = Once::new();
/// Whether reports are wanted: false until `init` has finished, and inside the reporter.
pub(crate) static ARMED: AtomicBool = AtomicBool::new(false);

/// What the checks of `LASTGASP_CHECK` have had to leave out, and why.
pub(crate) static CHECK_NOTES: [Once<&str>; 4] = [const { Once::new() }; 4];

/// Set by the heap checks. It gives a fault in their memory its real cause.
pub(crate) static EXPLAIN_FAULT: Once<fn(&mut Incident)> = Once::new();

pub(crate) const RELATED_FRAMES: usize = 24;
/// Stands for a return address in a library that is gone.
pub(crate) const UNLOADED_FRAME: Address = Address(1);

/// A stack that a check stored earlier. One with no role is unused.
#[derive(Clone, Copy)]
pub(crate) struct RelatedStack {
    pub role: Text<24>,
    pub thread: u64,
    /// A pid as a term, or 0.
    pub erlang_process: u64,
    /// Return addresses, and then zeros.
    pub frames: [Address; RELATED_FRAMES],
}

impl RelatedStack {
    const NONE: Self = Self {
        role: Text::EMPTY,
        thread: 0,
        erlang_process: 0,
        frames: [Address(0); RELATED_FRAMES],
    };
}

/// All that `init` prepared. It points into no heap, because the heap may be what is broken.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub settings: Settings,
    /// Where reports go, best first. Unused ones are empty.
    pub roots: [Root; 6],
    pub launcher: Launcher,
    pub landmarks: Landmarks,
    /// The reserved `Workspace`.
    pub workspace: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Root {
    pub path: PathText,
    /// The user's id ends the name. It is added late, since a host may drop its privileges.
    pub per_user: bool,
}

impl Root {
    #[inline(never)]
    pub fn resolve(&self) -> PathText {
        let mut path = self.path;
        if self.per_user {
            path.print(format_args!("{}", os::user_id()));
        }
        path
    }
}

/// Addresses that only the healthy process can look up. Each is 0 where there is no such thing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Landmarks {
    /// The first of the list of `Notes`.
    pub notes: Address,
    /// The header of the module that holds this copy of lastgasp.
    pub own_module: Address,
    /// The header of the executable.
    pub executable: Address,
    /// The C library's `environ`.
    pub environment: Address,
    /// The top of the main thread's stack, where the arguments and the first environment are.
    pub startup_strings: (Address, Address),
    /// What leads to the message of an abort: glibc's `__abort_msg`, or dyld's list of images.
    pub abort_message: Address,
    /// The code of `abort`.
    pub abort: (Address, Address),
    /// `handle_alloc_error`, in the Rust runtime that we are linked with.
    pub allocation_error: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// A fatal signal.
    Signal,
    /// A call of `exit` that is a death.
    Exit,
    /// A request. The process lives on.
    Live,
}

#[derive(Clone, Copy)]
pub(crate) struct Incident {
    pub trigger: Trigger,
    pub kind: Kind,
    pub message: Text<2200>,
    pub fault: Fault,
    /// Whether standard error is told.
    pub announce: bool,
    pub time: Utc,
    /// The time in the report's id: its own, or that of the provisional report that it replaces.
    pub named_at: Option<Utc>,
    pub pid: u32,
    /// The thread that is reporting, whose registers these are.
    pub thread: u64,
    pub registers: Registers,
    pub thread_pointer: Address,
    /// The thread that the report marks as crashed, or 0 for the stuck or else the busiest one.
    pub marked_thread: u64,
    /// The notes that hold the fatal panic, and its serial there, if it has unwound the stack.
    pub unwound_panic: Option<(Address, u64)>,
    /// The reporting thread's directory under `/proc`; empty where there is none.
    pub proc_dir: Text<32>,
    pub plan: Address,
    /// Set by the memory watcher.
    pub pressure: Option<Pressure>,
    /// How many bytes the reporter may take.
    pub budget: u64,
    /// The calls that a hang is about.
    pub suspects: [Option<Suspect>; MOST_SUSPECTS],
    pub related: [RelatedStack; 3],
    pub check_notes: [Text<200>; 4],
}

impl Incident {
    /// Fills in what is known of the calling thread. `self` is the workspace's, and is reused.
    pub fn begin(&mut self, plan: &Plan, trigger: Trigger, registers: &Registers) {
        let thread = os::thread_id();
        *self = Self {
            trigger,
            kind: Kind::Abort,
            message: Text::EMPTY,
            fault: Fault::default(),
            announce: true,
            time: Utc::now(),
            named_at: None,
            pid: os::process_id(),
            thread,
            registers: *registers,
            thread_pointer: super::machine::thread_pointer(),
            marked_thread: thread,
            unwound_panic: None,
            proc_dir: os::proc_dir(),
            plan: Address::of(plan),
            pressure: None,
            budget: u64::MAX,
            suspects: [None; MOST_SUSPECTS],
            related: [RelatedStack::NONE; 3],
            check_notes: CHECK_NOTES
                .each_ref()
                .map(|it| Text::of(it.get().unwrap_or(&"").as_bytes())),
        };
    }

    #[inline(never)]
    pub fn id(&self) -> Text<48> {
        self.named_at.unwrap_or(self.time).report_id(self.pid)
    }
}
