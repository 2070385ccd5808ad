//! Names the stacks of a heap profile, and cuts off the allocator's own frames.

use super::name_frame;
use crate::process::{Address, Module};
use crate::report::{Frame, HeapStack, is_standard};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{FoundBy, RawFrame};

/// Replaces each frame that has only an address with the calls there, without those of the allocator.
pub(super) fn name(
    stacks: &mut [HeapStack],
    modules: &[Module],
    symbols: &Symbolizer,
    detail: Detail,
) {
    for stack in stacks {
        let named = stack.frames.drain(..).flat_map(|frame| match frame.address {
            Some(address) => name_return_address(address, modules, symbols, detail),
            None => vec![frame],
        });
        let mut frames: Vec<_> = named.collect();
        frames.drain(..frames.iter().rposition(is_allocator).map_or(0, |last| last + 1));
        // The standard library's calls to itself would be most of the report, and say nothing.
        let internal = |pair: &[Frame]| pair[0].inlined && pair.iter().all(is_standard);
        let mut is_internal = frames.windows(2).map(internal).collect::<Vec<_>>().into_iter();
        frames.retain(|_| is_internal.next() != Some(true));
        stack.frames = frames;
    }
}

/// The calls that `address` returns into, innermost first.
pub(crate) fn name_return_address(
    address: Address,
    modules: &[Module],
    symbols: &Symbolizer,
    detail: Detail,
) -> Vec<Frame> {
    let raw = RawFrame::new(address, Address(0), Address(0), FoundBy::UnwindTable);
    let mut frames = name_frame(&raw, false, modules, symbols, detail);
    frames.iter_mut().for_each(|frame| frame.stack_pointer = None);
    frames
}

/// Whether this frame, and so every frame that it called, belongs to an allocator.
pub(crate) fn is_allocator(frame: &Frame) -> bool {
    const ENTRY_POINTS: [&str; 10] = [
        "malloc",
        "calloc",
        "realloc",
        "mallocx",
        "rallocx",
        "xallocx",
        "posix_memalign",
        "aligned_alloc",
        "memalign",
        "valloc",
    ];
    // Debug info puts these in the crate that declares the global allocator.
    const RUST_SHIMS: [&str; 3] = ["__rust_alloc", "__rust_alloc_zeroed", "__rust_realloc"];
    // Where our own allocator is, and where it is in libraries built with older versions.
    const OUR_FOLDERS: [&str; 2] = ["watch", "hooks"];
    let [function, file] =
        [&frame.function, &frame.file].map(|it| it.as_deref().unwrap_or_default());
    let is_ours = |folder: &&str| {
        function.starts_with(&format!("<lastgasp::{folder}::allocator::"))
            || file.ends_with(&format!("src/{folder}/allocator/mod.rs"))
    };
    let bare =
        ["_rjem_", "je_"].iter().fold(function, |name, prefix| name.trim_start_matches(prefix));
    ENTRY_POINTS.contains(&bare)
        || RUST_SHIMS.iter().any(|shim| function.ends_with(shim))
        || function.starts_with("operator new")
        || OUR_FOLDERS.iter().any(is_ours)
        || frame.module.as_deref().is_some_and(|module| module.starts_with("libjemalloc."))
}
