//! What the native frames say of a crash, under any host.

use super::diagnosis::Crash;
use crate::report::{Frame, Kind, Language};

/// The frames that the user's innermost native function had called, if there is one.
pub(super) fn callees<'a>(crash: &Crash<'a>) -> &'a [Frame] {
    let is_users = |frame: &Frame| frame.own_code && frame.language == Language::Native;
    let lead = crash.frames.iter().take_while(|it| !it.guess).position(is_users);
    &crash.frames[..lead.unwrap_or(0)]
}

/// Whether one of the innermost frames has a name that begins with one of `starts`.
pub(super) fn is_inside(crash: &Crash<'_>, starts: &[&str]) -> bool {
    const NEAR_TOP: usize = 16;
    let near = crash.frames.iter().take(NEAR_TOP).take_while(|it| !it.guess);
    let mut names = near.filter_map(|frame| frame.function.as_deref());
    names.any(|name| starts.iter().any(|start| name.trim_start_matches("__GI_").starts_with(start)))
}

/// `std::terminate` was called, and not by a `throw`.
pub(super) fn terminates_without_exception(crash: &Crash<'_>) -> bool {
    let throws = ["__cxa_throw", "__cxa_rethrow", "__gxx_personality", "std::rethrow_exception"];
    crash.is(Kind::Abort) && is_inside(crash, &["std::terminate"]) && !is_inside(crash, &throws)
}

/// A fault under one of these functions of the C library, as opposed to a check of theirs that failed.
pub(super) fn faults_in(crash: &Crash<'_>, functions: &[&str]) -> bool {
    let in_libc = |it: &&Frame| it.module.as_deref().is_some_and(|it| it.starts_with("libc."));
    let names = crash.frames.iter().take_while(in_libc).filter_map(|it| it.function.as_deref());
    let mut names = names.map(|it| it.trim_start_matches("__GI_").trim_start_matches("__libc_"));
    crash.is_memory_fault() && names.any(|name| functions.contains(&name))
}

/// A jump to an unmapped address in the part of the address space where libraries are put.
pub(super) fn jumps_to_former_library(crash: &Crash<'_>) -> bool {
    const REACH: u64 = 64 << 30;
    let is_near = |address: u64| {
        let mut libraries = crash.report.modules.iter().filter(|it| it.name.contains(".so"));
        libraries.any(|library| library.base.0.abs_diff(address) < REACH)
    };
    crash.is(Kind::Segfault)
        && crash.is_bad_jump()
        && !crash.is_protected()
        && crash.frames.first().is_some_and(|top| top.module.is_none())
        && crash.address.is_some_and(|address| is_near(address.0))
}
