//! The facts of a report. Their JSON form is `report.json`, so a field is never renamed or removed.
//!
//! Only the command reads a whole report back, so a library is built without most deserializers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Holder, Kind, Missing, PageFaults};
use crate::process::Address;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
// The derived code becomes plain functions, which missing.rs wraps to handle `missing_details`.
#[serde(remote = "Self")]
pub(crate) struct Report {
    pub format: u32,
    pub kind: Kind,
    /// The cause in plain words.
    pub message: String,
    /// The same for the same bug across runs, machines and load addresses.
    pub signature: String,
    /// UTC, in RFC 3339 form with microseconds.
    #[serde(default)]
    pub time: Option<String>,
    #[serde(default)]
    pub signal: Option<Signal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instruction: Option<Instruction>,
    #[serde(default)]
    pub written_by: WrittenBy,
    #[serde(default)]
    pub process: ProcessFacts,
    /// The crashed thread comes first.
    pub threads: Vec<Thread>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related: Vec<Related>,
    /// Only where no thread crashed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stuck: Option<super::Stuck>,
    #[serde(default)]
    pub hosts: Vec<HostFacts>,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
    /// Oldest first.
    #[serde(default)]
    pub breadcrumbs: Vec<Breadcrumb>,
    #[serde(default)]
    pub memory: MemoryFacts,
    #[serde(default)]
    pub modules: Vec<Module>,
    /// `lastgasp`, `rustc`, `target`, `os` and the like.
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
    /// Each thing that could not be collected, and why.
    #[serde(with = "super::missing::sentences")]
    pub missing: Vec<Missing>,
    /// Set only while the JSON is being read. It is then merged into `missing`.
    #[cfg(any(test, feature = "cli"))]
    #[serde(default, skip_serializing)]
    pub missing_details: Option<Vec<serde_json::Value>>,
}

impl Report {
    /// Notes what the report is without, and why.
    #[inline(never)]
    pub fn lacks(&mut self, text: impl Into<String>) {
        self.missing.push(Missing::from(text));
    }

    #[inline(never)]
    pub fn crashed_thread(&self) -> Option<&Thread> {
        self.threads.iter().find(|thread| thread.crashed)
    }

    pub fn crashed_frames(&self) -> &[Frame] {
        self.crashed_thread().map_or(&[], |thread| &thread.frames)
    }

    /// The stack that says where the cause is, as far as that is known.
    pub fn blamed_frames(&self) -> &[Frame] {
        match self.memory.thread_in_doubt {
            true => self.memory.blamed().map_or(&[], |holder| &holder.frames),
            false => self.crashed_frames(),
        }
    }

    /// Applies `change`, which goes by the frames alone, to every stack. A pool's threads are alike, so a
    /// stack that is the same as the one before, but for where it lies, gets a copy of that one's result.
    pub fn change_stacks(&mut self, change: &dyn Fn(&mut [Frame])) {
        let (mut stacks, mut model) = (self.stacks_mut().peekable(), None::<&Vec<Frame>>);
        while let Some(frames) = stacks.next() {
            let is_next_alike = stacks.peek_mut().is_some_and(|next| {
                next.len() == frames.len()
                    && next.iter_mut().zip(&*frames).all(|(it, other)| it.is_like(other))
            });
            match model {
                None => change(frames),
                Some(model) => frames.iter_mut().zip(model).for_each(|(frame, model)| {
                    if !frame.is_like(model) {
                        *frame = Frame { stack_pointer: frame.stack_pointer, ..model.clone() };
                    }
                }),
            }
            model = is_next_alike.then_some(frames);
        }
    }

    /// Every stack: of the threads, the related ones, the heap's and the holders'.
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = &mut Vec<Frame>> {
        (self.threads.iter_mut().map(|thread| &mut thread.frames))
            .chain(self.related.iter_mut().map(|related| &mut related.frames))
            .chain(self.memory.heap.iter_mut().map(|stack| &mut stack.frames))
            .chain(self.memory.holders.iter_mut().map(|holder| &mut holder.frames))
    }
}

/// Who wrote a report. In the process, `Fork` is the fallback for `Exec`, and `Handler` for both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum WrittenBy {
    /// The reporter, in a fresh address space.
    Exec,
    /// The reporter, in a copy of the process.
    Fork,
    /// The signal handler alone: one thread, and no names.
    Handler,
    /// The command line, from a minidump, a core file or a running process.
    #[default]
    Dump,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Signal {
    /// Such as `SIGSEGV`.
    pub name: String,
    pub number: i32,
    pub code: i32,
    /// The address that faulted, where the kernel gave one.
    pub address: Option<Address>,
}

/// The instruction that faulted.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Instruction {
    /// In hexadecimal. On x86 they run on into the next instructions.
    pub bytes: String,
    /// For the page alone: only the command line has a disassembler.
    #[serde(skip)]
    pub disassembly: Option<String>,
    /// The register that held the bad address.
    pub register: Option<String>,
    /// The bad pointer itself, which the signal may not give.
    pub value: Option<Address>,
    pub pattern: Option<Pattern>,
    /// The instruction exists to fault.
    pub trap: bool,
    /// It is a vector instruction, and its address is not aligned as it requires.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub misaligned: bool,
    /// The extension that an illegal instruction belongs to.
    pub family: Option<String>,
    pub cpu_has_family: Option<bool>,
}

/// What a bad pointer looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Pattern {
    Text,
    Freed,
    Uninitialized,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct ProcessFacts {
    pub id: u32,
    pub executable: Option<String>,
    /// Empty unless the user opted in.
    pub command_line: Vec<String>,
    /// The allow-list only, unless the user opted in.
    pub environment: BTreeMap<String, String>,
    /// Tells this process from a later one with the same id.
    pub instance: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct Thread {
    pub id: u64,
    pub name: Option<String>,
    pub crashed: bool,
    /// What the host was doing on this thread, such as its Erlang process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<Fact>,
    /// Only the crashed thread has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub registers: BTreeMap<String, Address>,
    /// Only the crashed thread has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack: Option<StackMemory>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

/// Another stack that explains the cause.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Related {
    /// In snake case, such as `allocated`, `freed` or `holds_lock`.
    pub role: String,
    pub thread: u64,
    /// What the host was doing on that thread at the time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<Fact>,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

/// The mapping that a stack is in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(crate) struct StackMemory {
    pub start: Address,
    /// For the main thread, how far it had grown.
    pub size: u64,
    /// For the main thread, how far `ulimit -s` lets it grow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<u64>,
    pub owner: StackOwner,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum StackOwner {
    MainThread,
    Thread,
    /// It is not the stack that the thread began on.
    Coroutine,
    #[serde(other)]
    Unknown,
}

/// One call. A native frame with inlined calls becomes several, which share their addresses.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Frame {
    pub language: Language,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<String>,
    /// This call was inlined into the next frame.
    pub inlined: bool,
    /// How many times the recursion that this frame belongs to went round; otherwise 1.
    pub repeat: u64,
    /// The frame's address was not proved by an unwind table, or comes after one that was not.
    pub guess: bool,
    /// The program counter or return address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// `address`, from the base of the module.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<Address>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack_pointer: Option<Address>,
    /// Shown beside the frame: "JIT code", "signal handler called", "about 90000 frames left out above".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// The text of `line`, for the frame that the summary leads with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Abort, panic or interpreter plumbing, which the summary folds away.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub machinery: bool,
    /// Code that the user wrote, as best we can tell.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub own_code: bool,
}

impl Frame {
    /// Whether they are equal but for the stack pointer. It is left as it was.
    fn is_like(&mut self, other: &Self) -> bool {
        let own = std::mem::replace(&mut self.stack_pointer, other.stack_pointer);
        let is_equal = self == other;
        self.stack_pointer = own;
        is_equal
    }
}

impl Default for Frame {
    fn default() -> Self {
        Self {
            language: Language::Native,
            function: None,
            file: None,
            line: None,
            module: None,
            inlined: false,
            repeat: 1,
            guess: false,
            address: None,
            offset: None,
            stack_pointer: None,
            note: None,
            source: None,
            machinery: false,
            own_code: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Language {
    Native,
    Erlang,
    Lean,
}

/// The runtime that the process belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct HostFacts {
    /// `beam` or `lean`.
    pub name: String,
    pub facts: Vec<Fact>,
}

/// A named piece of text. The name is in snake case; the summary prints it with spaces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
pub(crate) struct Fact {
    pub name: String,
    pub value: String,
}

impl Fact {
    #[inline(never)]
    pub fn new(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.to_owned(), value: value.into() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Breadcrumb {
    /// In the form of [`Report::time`].
    pub time: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Module {
    pub name: String,
    pub path: String,
    pub base: Address,
    pub size: u64,
    /// In lower-case hexadecimal.
    pub build_id: Option<String>,
}

/// Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct MemoryFacts {
    /// By kind: `anonymous`, `file`, `shared`, `swap`.
    pub resident: BTreeMap<String, u64>,
    /// The limit that was hit, or the nearest one.
    pub limit: Option<MemoryLimit>,
    /// The size of the allocation that failed.
    pub failed_allocation: Option<u64>,
    pub largest_mappings: Vec<LargeMapping>,
    /// Oldest first.
    pub growth: Vec<MemorySample>,
    /// Live allocations by stack, largest first.
    pub heap: Vec<HeapStack>,
    /// Largest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
    /// The host's own totals, by its names for them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub totals: BTreeMap<String, u64>,
    /// The earlier look that the holders' growth is counted from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared_with: Option<MemorySample>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page_faults: Option<PageFaults>,
    /// The NIF that the marked thread ran in the report that this one replaces.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_nif: Option<String>,
    /// Nothing ties the marked thread to the memory, so the head does not name it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub thread_in_doubt: bool,
    /// The most exact first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kill_counters: Vec<KillCounter>,
}

/// A count that the kernel keeps of its kills for memory. It tells later whether the kill came.
#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct KillCounter {
    pub file: String,
    /// Tells a cgroup from a later one of the same name.
    pub inode: u64,
    pub kills: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct MemoryLimit {
    /// Such as "cgroup /app" or "RLIMIT_AS (ulimit -v)".
    pub name: String,
    pub bytes: u64,
    pub used: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct LargeMapping {
    pub start: Address,
    pub size: u64,
    pub resident: Option<u64>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct MemorySample {
    pub milliseconds_before: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct HeapStack {
    /// Estimated from samples.
    pub bytes: u64,
    /// The standard error of `bytes`. Zero where every allocation was counted.
    pub standard_error: u64,
    pub allocations: u64,
    /// Innermost first.
    pub frames: Vec<Frame>,
}

impl From<&crate::process::Module> for Module {
    fn from(module: &crate::process::Module) -> Self {
        Self {
            name: module.name(),
            path: module.path.to_string_lossy().into_owned(),
            base: module.base,
            size: module.size,
            build_id: (!module.build_id.is_empty()).then(|| crate::process::hex(&module.build_id)),
        }
    }
}
