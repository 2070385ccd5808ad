//! Bytes that are kept until the process ends: mapped files and expanded sections.
//!
//! A command that reads many reports meets the same files in each, and must keep them only once.

#[cfg(feature = "cli")]
use std::{cell::RefCell, collections::BTreeMap};
use std::{path::PathBuf, time::SystemTime};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// With its size and the time of its last change.
    File(PathBuf, u64, Option<SystemTime>),
    /// The address and size of compressed bytes, which are themselves kept.
    Compressed(usize, usize),
}

#[cfg(feature = "cli")]
thread_local! {
    static SHARED: RefCell<Option<BTreeMap<Source, &'static [u8]>>> = const { RefCell::new(None) };
}

/// From now on, this thread's symbolizers share what they keep.
#[cfg(feature = "cli")]
pub(crate) fn share_files() {
    SHARED.set(Some(BTreeMap::new()));
}

#[cfg(feature = "cli")]
pub(super) fn once<E>(
    source: Source,
    read: impl FnOnce() -> Result<&'static [u8], E>,
) -> Result<&'static [u8], E> {
    if let Some(bytes) = SHARED.with_borrow(|shared| shared.as_ref()?.get(&source).copied()) {
        return Ok(bytes);
    }
    let bytes = read()?;
    SHARED.with_borrow_mut(|shared| shared.as_mut()?.insert(source, bytes));
    Ok(bytes)
}

#[cfg(not(feature = "cli"))]
pub(super) fn once<E>(
    _: Source,
    read: impl FnOnce() -> Result<&'static [u8], E>,
) -> Result<&'static [u8], E> {
    read()
}
