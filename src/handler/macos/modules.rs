//! Loaded modules, read from memory without dyld's lock.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use crate::base::{Address, Memory};
use crate::handler::darwin::dyld::{self, Loaded};
use crate::handler::incident::Landmarks;

/// The address of `dyld_all_image_infos`, from `init`.
pub(crate) static IMAGE_LIST: AtomicU64 = AtomicU64::new(0);

pub(crate) fn loaded<'a>(
    memory: &'a dyn Memory,
    _landmarks: &Landmarks,
) -> impl Iterator<Item = Loaded> + use<'a> {
    dyld::loaded(memory, Address(IMAGE_LIST.load(SeqCst)))
}

pub(crate) fn abort_text(memory: &dyn Memory, landmarks: &Landmarks) -> Option<Address> {
    dyld::abort_text(memory, landmarks.abort_message)
}
