//! Loaded modules, read from memory without dyld's lock.

use crate::base::{Address, Memory};
use crate::handler::darwin::dyld;
use crate::handler::darwin::image::Image;
use crate::handler::incident::{Landmarks, PathText};

pub(crate) fn loaded<'a>(
    memory: &'a dyn Memory,
    landmarks: &Landmarks,
) -> impl Iterator<Item = (Image, PathText)> + use<'a> {
    dyld::loaded(memory, landmarks.abort_message)
}

pub(crate) fn abort_text(memory: &dyn Memory, landmarks: &Landmarks) -> Option<Address> {
    dyld::abort_text(memory, landmarks.abort_message)
}
