//! The loaded images, from the list that dyld keeps for debuggers, and their last words.

use super::image::MachOImage;
use crate::base::text::Text;
use crate::base::{Address, Memory};
use crate::handler::incident::{Landmarks, PathText};
use crate::handler::notes::read_value;

// In `dyld_all_image_infos` (dyld 1378, include/mach-o/dyld_images.h).
const COUNT_AT: u64 = 4;
const ENTRIES_AT: u64 = 8;
const DYLD_HEADER_AT: u64 = 32;
const DYLD_PATH_AT: u64 = 192;
/// A `dyld_image_info`: header, path and time.
const ENTRY_SIZE: u64 = 24;
const MOST_IMAGES: u32 = 4096;

/// The executable, the libraries, and dyld.
pub(crate) fn loaded<'a>(
    memory: &'a dyn Memory,
    landmarks: &Landmarks,
) -> impl Iterator<Item = (MachOImage, PathText)> + use<'a> {
    let list = landmarks.abort_message;
    let word = move |offset| memory.read_address(list + offset).unwrap_or_default();
    let count = memory.read_u32(list + COUNT_AT).unwrap_or(0).min(MOST_IMAGES);
    let (entries, dyld) = (word(ENTRIES_AT), word(DYLD_HEADER_AT));
    // SAFETY: any bytes are two addresses.
    let entry = move |index: u32| unsafe {
        read_value::<[Address; 2]>(memory, entries + u64::from(index).wrapping_mul(ENTRY_SIZE))
    };
    let others = (0..count).map_while(entry).filter(move |[header, _]| *header != dyld);
    others.chain([[dyld, word(DYLD_PATH_AT)]]).filter_map(move |[header, name]| {
        Some((MachOImage::at(memory, header)?, Text::read(memory, name)))
    })
}

/// The libraries that set a message only as they end the process. Others keep notes there.
const FATAL_LIBRARIES: [&[u8]; 6] = [
    b"/libsystem_c.dylib",
    b"/libsystem_malloc.dylib",
    b"/libsystem_platform.dylib",
    b"/libsystem_pthread.dylib",
    b"/libc++abi.dylib",
    b"/libdispatch.dylib",
];
/// What `abort` says when nothing else was said (Libc 1725, stdlib/FreeBSD/abort.c).
const NO_REASON: &[u8] = b"abort() called";

/// Where the text of a failed `assert`, a corrupt heap or an uncaught C++ exception is.
///
/// A `__crash_info` section is a `crashreporter_annotations_t`: a version, then the message.
pub(crate) fn abort_text(memory: &dyn Memory, landmarks: &Landmarks) -> Option<Address> {
    let is_fatal =
        |path: &PathText| FATAL_LIBRARIES.iter().any(|name| path.as_bytes().ends_with(name));
    loaded(memory, landmarks).filter(|(_, path)| is_fatal(path)).find_map(|(image, _)| {
        let section = image.section(memory, b"__crash_info")?;
        let text = memory.read_address(section.start + 8)?;
        let start = Text::<32>::read(memory, text);
        (!start.is_empty() && !start.as_bytes().ends_with(NO_REASON)).then_some(text)
    })
}
