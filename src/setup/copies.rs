//! Several libraries in one process may each have their own copy of lastgasp, of any version. The first
//! to call `init` owns the handlers and writes the reports; the others add their notes to its list.

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;

use super::error::Error;
use crate::base::text::copy;
use crate::handler::notes::{NOTES, Notes};
use crate::handler::turn::Turn;
use crate::loader::loaded;
use crate::watch::live;

/// Takes a snapshot for the text at `reason`, and writes its path into `answer`. Returns the path's
/// length, or minus the length of an error message. Its type is frozen, like the notes that hold it.
type SnapshotFunction = unsafe extern "C" fn(
    reason: *const u8,
    reason_len: usize,
    answer: *mut u8,
    answer_len: usize,
) -> isize;

/// The owning copy's function, once `init` has run.
static SNAPSHOT: AtomicUsize = AtomicUsize::new(0);

/// The notes of the owner, once this copy has joined its list.
static OWNER: OnceCell<&Notes> = OnceCell::new();

/// Last among our module's destructors.
#[cfg(all(backend = "linux", target_env = "gnu"))]
#[used]
#[unsafe(link_section = ".fini_array.00000")]
static DESTRUCTOR: extern "C" fn() = on_unload;

/// Returns whether this copy is the owner.
pub(super) fn claim_or_join() -> bool {
    let own = take_snapshot as SnapshotFunction as usize;
    let elected = in_turn(|copies| {
        let loaded = copies.iter().copied().find(|copy| copy.header.snapshot.load(SeqCst) != 0);
        let Some(owner) = loaded.or_else(loaded::notes_behind_stand_ins) else {
            NOTES.header.snapshot.store(own, SeqCst);
            return own;
        };
        if !std::ptr::eq(owner, &NOTES) && OWNER.set(owner).is_ok() {
            NOTES.header.next.store(owner.header.next.load(SeqCst), SeqCst);
            owner.header.next.store(&raw const NOTES as usize, SeqCst);
        }
        owner.header.snapshot.load(SeqCst)
    });
    // SAFETY: it is a plain static. Reading it makes the linker keep the destructor with this code.
    #[cfg(all(backend = "linux", target_env = "gnu"))]
    let _ = unsafe { (&raw const DESTRUCTOR).read_volatile() };
    SNAPSHOT.store(elected.unwrap_or(own), SeqCst);
    let is_owner = SNAPSHOT.load(SeqCst) == own;
    if is_owner || cfg!(backend = "macos") {
        loaded::keep_in_memory();
    }
    is_owner
}

/// Whether any copy has the handlers, so that `init` would only join it.
pub(crate) fn is_running() -> bool {
    let has_owner =
        |copies: &[&Notes]| copies.iter().any(|it| it.header.snapshot.load(SeqCst) != 0);
    loaded::with_copies(has_owner).unwrap_or(false) || loaded::notes_behind_stand_ins().is_some()
}

/// Tells later copies where the reports go.
pub(super) fn publish_report_dir(dir: &CStr) {
    NOTES.header.report_dir.store(dir.to_owned().into_raw() as usize, SeqCst);
}

/// `None` if the owner is of a version that does not say.
pub(super) fn report_dir() -> Option<PathBuf> {
    let owner = OWNER.get().copied().unwrap_or(&NOTES);
    let dir = Some(owner.header.report_dir.load(SeqCst)).filter(|&address| address != 0)?;
    // SAFETY: it is a C string that is never freed.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(dir as *const _) }.to_bytes()).into())
}

/// The owner stays in memory, and any other copy leaves its list.
#[cfg(all(backend = "linux", target_env = "gnu"))]
extern "C" fn on_unload() {
    let Some(&owner) = OWNER.get() else {
        #[cfg(checks)]
        if crate::handler::incident::PLAN
            .get()
            .is_some_and(|it| it.settings.needs_wrappers().is_some())
            && !crate::handler::provisional::is_exiting()
        {
            crate::check::unloaded::keep_unwind_tables();
        }
        return crate::loader::unload::stay_in_memory();
    };
    // At exit nothing is unmapped, and the loader's lock may be held for good.
    if owner.header.exiting.load(SeqCst) == u64::from(crate::handler::os::process_id()) {
        return;
    }
    in_turn(|_| {
        // SAFETY: each word is 0 or the notes of a copy, which cannot leave while it is our turn.
        let next =
            |copy: &&Notes| unsafe { (copy.header.next.load(SeqCst) as *const Notes).as_ref() };
        let (own, after) = (&raw const NOTES as usize, NOTES.header.next.load(SeqCst));
        for copy in std::iter::successors(Some(owner), next) {
            copy.header.next.compare_exchange(own, after, SeqCst, SeqCst).ok();
        }
    });
}

/// Runs `elect` on the notes of every copy while no other copy does. Only glibc's loader would see to that.
fn in_turn<T>(elect: impl FnOnce(&[&'static Notes]) -> T) -> Option<T> {
    loaded::with_copies(|copies| {
        let lock = &copies.first()?.header.election;
        while lock.swap(1, SeqCst) != 0 {
            std::thread::yield_now();
        }
        // Another may have been loaded, and have won, meanwhile.
        let elected = loaded::with_copies(elect);
        lock.store(0, SeqCst);
        elected
    })?
}

pub(crate) fn snapshot(reason: &str) -> Result<PathBuf, Error> {
    let mut answer = [0; 2048];
    // SAFETY: the word is 0 or the function of a copy that stays in memory.
    let function: Option<SnapshotFunction> = unsafe { std::mem::transmute(SNAPSHOT.load(SeqCst)) };
    let function = function.ok_or(Error::NotInstalled)?;
    // SAFETY: both buffers are as stated.
    let len = unsafe { function(reason.as_ptr(), reason.len(), answer.as_mut_ptr(), answer.len()) };
    let answer = OsStr::from_bytes(&answer[..len.unsigned_abs()]);
    let failure = || Error::System {
        action: "take a snapshot",
        source: io::Error::other(answer.display().to_string()),
    };
    (len > 0).then(|| answer.into()).ok_or_else(failure)
}

unsafe extern "C" fn take_snapshot(
    reason: *const u8,
    reason_len: usize,
    answer: *mut u8,
    answer_len: usize,
) -> isize {
    // SAFETY: `snapshot`, in some copy, passes two whole slices.
    let (reason, answer) = unsafe {
        (
            std::slice::from_raw_parts(reason, reason_len),
            std::slice::from_raw_parts_mut(answer, answer_len),
        )
    };
    let turn = Turn::take().ok_or("another report is under way, or the process is ending");
    match turn.and_then(|turn| live::report(turn, reason, false)) {
        Ok(dir) => copy(answer, dir.as_bytes()) as isize,
        Err(reason) => -(copy(answer, reason.as_bytes()) as isize),
    }
}
