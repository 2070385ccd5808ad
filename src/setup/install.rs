//! `init`: prepares all that the crash path needs, then puts the handlers in place.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::SeqCst;

use once_cell::sync::OnceCell;

use super::config::{Config, Lookup};
use super::error::Error;
use super::history::{FOLDERS, Folder};
use super::places::{Place, places};
use super::{beam, copies, parse, system};
use crate::base::hosts::LEAN_INTERNAL_PANIC;
use crate::base::text::Text;
use crate::handler::incident::{ARMED, LONGEST_PATH, PLAN, Plan, Root};
use crate::handler::notes::{LOGGER_KEYS, NOTES};
use crate::handler::stand_ins::endings;
use crate::handler::workspace::Workspace;
use crate::handler::{directory, dispositions, os, owner, standard_error};
use crate::loader::{interpose, loaded};
use crate::process::path_from;
use crate::reporter;
use crate::watch::panic;
#[cfg(backend = "linux")]
use crate::watch::threads;

/// After a failure it can be tried again; after a success it only gives a forked child its watcher.
pub(crate) fn install(config: Config, lookup: Lookup<'_>) -> Result<(), Error> {
    static INSTALLED: OnceCell<()> = OnceCell::new();
    #[cfg(backend = "linux")]
    let mut starting = None;
    let install = || {
        let roots = usable_roots(places(config.dir.as_deref(), lookup), config.dir.is_some())?;
        let workspace = os::map_pages(size_of::<Workspace>())
            .map_err(refusal("reserve memory for the crash path"))?;
        if copies::claim_or_join() {
            copies::publish_report_dir(roots[0].resolve().as_c_str());
            let (launcher, landmarks) = (reporter::launcher(), loaded::landmarks());
            take_over(Plan { settings: config.settings, roots, launcher, landmarks, workspace })?;
            #[cfg(backend = "linux")]
            system::serve_running_threads(|| starting = threads::start());
            #[cfg(backend = "macos")]
            system::serve_running_threads();
        } else {
            // SAFETY: it was mapped just above, and nothing points into it.
            unsafe { os::unmap_pages(workspace, size_of::<Workspace>()) };
        }
        FOLDERS.set(folders(&roots[0], lookup)).ok();
        panic::install();
        Ok(())
    };
    INSTALLED.get_or_try_init(install)?;
    if !config.logger_metadata.is_empty() {
        NOTES.annotate(LOGGER_KEYS, &config.logger_metadata);
    }
    #[cfg(backend = "linux")]
    if let Some(starting) = starting.or_else(threads::start) {
        let action = "start the thread that enforces the memory limit";
        starting.wait().map_err(|source| Error::System { action, source })?;
    }
    Ok(())
}

/// The directory that `init` would choose, and create.
pub(crate) fn report_dir(config: &Config, lookup: Lookup<'_>) -> Result<std::path::PathBuf, Error> {
    let [root, ..] = usable_roots(places(config.dir.as_deref(), lookup), config.dir.is_some())?;
    Ok(path_from(root.resolve().as_bytes()))
}

/// Where the owner's reports go. If it does not say, that is where ours would, or the default.
fn folders(own: &Root, lookup: Lookup<'_>) -> Vec<Folder> {
    let path = |root: &Root| path_from(root.resolve().as_bytes());
    let defaults: Vec<_> = places(None, lookup).iter().map(|place| path(&root(place))).collect();
    let mut paths = vec![copies::report_dir().unwrap_or_else(|| path(own))];
    if copies::report_dir().is_none() && lookup("LASTGASP_DIR").and_then(parse::path).is_none() {
        paths.extend(report_dir(&Config::new(), lookup));
        paths.dedup();
    }
    paths.into_iter().map(|path| Folder { is_shared: defaults.contains(&path), path }).collect()
}

fn take_over(plan: Plan) -> Result<(), Error> {
    unsafe extern "C" {
        fn __cxa_atexit(hook: extern "C" fn(usize, i32), argument: usize, library: usize) -> i32;
    }
    PLAN.set(plan);
    standard_error::remember();
    owner::claim();
    system::after_fork(owner::claim);
    dispositions::IS_BEAM.store(loaded::exported(c"enif_thread_type").is_some(), SeqCst);
    dispositions::take_over().map_err(refusal("install signal handlers"))?;
    ARMED.store(true, SeqCst);
    let (start, size) = loaded::exported(LEAN_INTERNAL_PANIC).unwrap_or_default();
    endings::LEAN_PANIC.iter().zip([start.0, size]).for_each(|(word, it)| word.store(it, SeqCst));
    system::prepare_signal_stacks();
    #[cfg(backend = "linux")]
    crate::watch::hangs::prepare(&plan.settings);
    interpose::install(plan.landmarks.abort);
    beam::listen_to_stderr();
    #[cfg(backend = "linux")]
    crate::handler::stand_ins::guest_exit::watch();
    #[cfg(checks)]
    if plan.settings.needs_wrappers().is_some() {
        let profile = plan.settings.heap_profile.then(crate::watch::allocator::guests::prepare);
        crate::check::install(plan.settings.check, profile.flatten());
        system::after_fork(crate::check::thread::after_fork);
    }
    // `atexit` would tie the hook to our library, and run it when that is unloaded.
    // SAFETY: our code stays in memory for good.
    unsafe { __cxa_atexit(endings::at_exit, 0, 0) };
    Ok(())
}

fn refusal(action: &'static str) -> impl Fn(i32) -> Error {
    move |errno| Error::System { action, source: io::Error::from_raw_os_error(errno) }
}

fn root(place: &Place) -> Root {
    Root { path: Text::of(place.path.as_os_str().as_bytes()), per_user: place.per_user }
}

/// The places from the first usable one on. One that the user chose must be usable.
fn usable_roots(places: Vec<Place>, is_chosen: bool) -> Result<[Root; 6], Error> {
    let mut first_error = None;
    for (index, place) in places.iter().enumerate().take(if is_chosen { 1 } else { usize::MAX }) {
        match check(&root(place)) {
            Ok(()) => {
                let mut rest =
                    places[index..].iter().map(root).filter(|root| root.path.len() <= LONGEST_PATH);
                return Ok(std::array::from_fn(|_| {
                    rest.next().unwrap_or(Root { path: Text::EMPTY, per_user: false })
                }));
            }
            Err(source) => {
                first_error =
                    first_error.or(Some(Error::Directory { path: place.path.clone(), source }))
            }
        }
    }
    Err(first_error.unwrap_or(Error::Unsupported))
}

fn check(root: &Root) -> io::Result<()> {
    let path = root.resolve();
    if root.path.len() > LONGEST_PATH || path.as_c_str().count_bytes() != path.len() {
        let problem = format!("its path holds a NUL or is longer than {LONGEST_PATH} bytes");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
    }
    let is_symlink = || path_from(path.as_bytes()).is_symlink();
    let refuse = |reason| io::Error::new(io::ErrorKind::PermissionDenied, reason);
    match directory::make_root(&path) {
        Ok(_) => system::check_writable(path.as_c_str()),
        Err(directory::FOREIGN) => Err(refuse("it belongs to another user")),
        Err(_) if is_symlink() => {
            Err(refuse("it is a symlink; name the directory that it leads to"))
        }
        Err(errno) => Err(io::Error::from_raw_os_error(errno)),
    }
}
