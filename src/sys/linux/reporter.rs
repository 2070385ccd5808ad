//! Both ends of starting the reporter: what `init` prepares, and where the new process begins.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;

use super::loaded;
use super::remote::MemoryFile;
use crate::config::Lookup;
use crate::handler::incident::{Incident, PLAN, Plan};
use crate::handler::launch::{self, EXIT_UNABLE, Launcher};
use crate::handler::notes::read_value;
use crate::handler::os::{self, syscall};
use crate::handler::text::Text;
use crate::process::Address;
use crate::report::Rung;
pub(crate) use crate::sys::steps::isolate;
use crate::sys::{steps, terminal};

/// First among our module's constructors, so that none of the user's run in the reporter.
#[used]
#[unsafe(link_section = ".init_array.00000")]
static CONSTRUCTOR: extern "C" fn() = run_if_reporter;

pub(crate) fn launcher(lookup: Lookup<'_>) -> Launcher {
    // SAFETY: it is a plain static. Reading it makes the linker keep the constructor with this code.
    unsafe { (&raw const CONSTRUCTOR).read_volatile() };
    let path = loaded::own_library_path();
    let library = path.as_ref().and_then(|path| File::open(path).ok()).filter(is_own_file);
    // Not among the standard three, which a host that started without them may be about to open.
    let library = library
        .and_then(|file| if file.as_raw_fd() > 2 { Some(file) } else { file.try_clone().ok() });
    let library = library.map_or(-1, File::into_raw_fd);
    let mut search_path = Text::of(b"LD_LIBRARY_PATH=");
    search_path.push(lookup("LD_LIBRARY_PATH").unwrap_or_default().as_bytes());
    // SAFETY: it only reads the process's auxiliary vector.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    Launcher {
        library,
        may_exec: !is_privileged && (path.is_none() || library >= 0),
        library_path: Text::of(path.unwrap_or_default().as_os_str().as_bytes()),
        identity: launch::identity(library),
        search_path,
        run_forked,
    }
}

/// A deploy may have replaced the file between its loading and `init`. The first page has the build id.
fn is_own_file(file: &File) -> bool {
    use crate::process::MemoryExt;
    use std::os::unix::fs::FileExt;
    let mut start = [0; 1024];
    let loaded =
        loaded::own_image().map(|image| loaded::Mapped.read_up_to(image.base, start.len()));
    file.read_exact_at(&mut start, 0).is_ok() && loaded.is_some_and(|loaded| loaded == start)
}

extern "C" fn run_if_reporter() {
    // SAFETY: no other thread changes the environment while a module's constructors run, by convention.
    let variable = |name: &CStr| unsafe {
        libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value))
    };
    let Some(marker) = variable(launch::MARKER) else { return };
    // There may be other copies of lastgasp here. Only the one that crashed knows its own layout.
    let preloaded = variable(c"LD_PRELOAD").filter(|path| !path.is_empty());
    // SAFETY: it only reads the process's auxiliary vector.
    if preloaded != loaded::own_library() || unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return;
    }
    let read = || {
        let address = Address(marker.to_str().ok()?.parse().ok()?);
        // SAFETY: this same build of lastgasp wrote both, and neither owns anything.
        unsafe {
            let incident: Incident = read_value(&MemoryFile, address)?;
            Some((incident, read_value::<Plan>(&MemoryFile, incident.plan)?))
        }
    };
    os::exit(read().map_or(EXIT_UNABLE, |(incident, plan)| run(&incident, &plan, Rung::Exec)))
}

fn run_forked(incident: &Incident) -> i32 {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    }
    /// `PTHREAD_CANCEL_DISABLE`, in glibc and musl.
    const DISABLE: i32 = 1;
    // SAFETY: it only sets a flag of this thread, which would else act on the host's `pthread_cancel`.
    unsafe { pthread_setcancelstate(DISABLE, &mut 0) };
    PLAN.get().map_or(EXIT_UNABLE, |plan| run(incident, plan, Rung::Fork))
}

fn run(incident: &Incident, plan: &Plan, rung: Rung) -> i32 {
    syscall!(SYS_prctl, libc::PR_SET_NAME, c"lastgasp".as_ptr()).ok();
    if let Some(pressure) = &incident.pressure {
        super::memory::limit_own_growth(pressure.headroom / 4 * 3 + steps::STACK as u64);
    }
    steps::run(incident, plan, rung)
}

/// Writes to the standard error of the process under report.
pub(crate) fn announce(text: &str) {
    terminal::announce(launch::STDERR_FD, text);
}
