//! Both ends of starting the reporter: what `init` prepares, and where the new process begins.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::remote::MemoryFile;
use crate::base::text::Text;
use crate::handler::failure::EXIT_UNABLE;
use crate::handler::incident::{Incident, PLAN, Plan};
use crate::handler::notes::read_value;
use crate::handler::own_file::{self, OwnFile};
use crate::handler::{Launcher, machine, os, program};
use crate::loader::{imports, loaded};
use crate::process::Address;
use crate::report::WrittenBy;
use crate::reporter::steps;

/// Where a static executable becomes the reporter. It is first, so that none of the user's run there.
#[used]
#[unsafe(link_section = ".init_array.00000")]
static CONSTRUCTOR: extern "C" fn() = run_if_static_reporter;

pub(crate) fn launcher() -> Launcher {
    // SAFETY: it is a plain static. Reading it makes the linker keep the constructor with this code.
    unsafe { (&raw const CONSTRUCTOR).read_volatile() };
    let (mut loader, mut search_path) = (PathBuf::new(), Text::of(b"LD_LIBRARY_PATH="));
    let c_library = imports::c_library().first().map(|image| image.base);
    loaded::each(|path, image| {
        let path = Path::new(path);
        let name = path.file_name().unwrap_or_default().as_bytes();
        if image.base == os::auxiliary(libc::AT_BASE)
            || ["ld-linux", "ld-musl"].iter().any(|start| name.starts_with(start.as_bytes()))
        {
            loader = path.to_owned();
        } else if Some(image.base) == c_library {
            search_path.push(path.parent().unwrap_or(path).as_os_str().as_bytes());
        }
    });
    // A program that was started by naming the loader is not `/proc/self/exe`.
    let by_loader = c_library.is_some() && os::auxiliary(libc::AT_BASE).0 == 0;
    if by_loader {
        loader = std::env::current_exe().unwrap_or(loader);
    }
    let path = loaded::own_library().or_else(|| std::env::args_os().next().filter(|_| by_loader));
    let path = path.and_then(|path| std::path::absolute(path).ok());
    let path = path.and_then(|path| CString::new(path.into_os_string().into_vec()).ok());
    Launcher {
        own_file: OwnFile::find(path.as_deref().unwrap_or(own_file::EXECUTABLE)),
        may_exec: os::auxiliary(libc::AT_SECURE).0 == 0
            && (c_library.is_none() || !loader.as_os_str().is_empty()),
        loader: Text::of(loader.as_os_str().as_bytes()),
        search_path,
        run_fresh,
        run_forked,
        finish_call: machine::finish_call as *const () as usize,
    }
}

extern "C" fn run_if_static_reporter() {
    if os::auxiliary(libc::AT_BASE).0 == 0 && os::auxiliary(libc::AT_SECURE).0 == 0 {
        // SAFETY: no other thread changes the environment while constructors run, by convention.
        if let Some(address) = unsafe { libc::getenv(program::MARKER.as_ptr()).as_ref() } {
            // SAFETY: it is a C string.
            run_for(unsafe { CStr::from_ptr(address) }.to_bytes());
        }
    }
}

/// # Safety
/// `stack` has the count of arguments, the arguments, a null, and then our marker as the first variable.
unsafe extern "C" fn run_fresh(stack: *const usize) -> ! {
    // SAFETY: the caller's promise.
    let marker = unsafe { CStr::from_ptr(*stack.add(*stack + 2) as *const c_char) };
    run_for(&marker.to_bytes()[program::MARKER.count_bytes() + 1..])
}

/// `address` is that of the incident in the process under report, in decimal.
fn run_for(address: &[u8]) -> ! {
    let read = || {
        let address = Address(str::from_utf8(address).ok()?.parse().ok()?);
        // SAFETY: this same build of lastgasp wrote both, and neither owns anything.
        unsafe {
            let incident: Incident = read_value(&MemoryFile, address)?;
            Some((incident, read_value::<Plan>(&MemoryFile, incident.plan)?))
        }
    };
    os::exit(read().map_or(EXIT_UNABLE, |(incident, plan)| run(&incident, &plan, WrittenBy::Exec)))
}

fn run_forked(incident: &Incident) -> i32 {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    }
    /// `PTHREAD_CANCEL_DISABLE`, in glibc and musl.
    const DISABLE: i32 = 1;
    // SAFETY: it only sets a flag of this thread, which would else act on the host's `pthread_cancel`.
    unsafe { pthread_setcancelstate(DISABLE, &mut 0) };
    PLAN.get().map_or(EXIT_UNABLE, |plan| run(incident, plan, WrittenBy::Fork))
}

fn run(incident: &Incident, plan: &Plan, written_by: WrittenBy) -> i32 {
    os::set_thread_name(c"lastgasp");
    crate::watch::memory::own::limit_own_growth(
        incident.budget.saturating_add(steps::STACK as u64),
    );
    steps::run(incident, plan, written_by)
}
