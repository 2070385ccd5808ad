//! Who holds the memory. As in [`super::model`], a field is never renamed or removed.

use serde::Serialize;

use super::{Fact, Frame, MemoryFacts};

/// A holder is listed from this size on, and only the largest few of each kind are.
pub(crate) const SMALLEST_HOLDER: u64 = 256 << 10;
pub(crate) const HOLDERS_OF_A_KIND: usize = 8;

/// The holders of kind `native` that a library's blocks are taken out of.
pub(crate) const MALLOC: &str = "malloc and mmap";
pub(crate) const ENIF_ALLOC: &str = "enif_alloc and driver_alloc";
/// The name of the holder that has what processes leave unexplained of the VM's heap allocator.
pub(crate) const LOOSE_TERMS: &str =
    "terms outside any process, as in timers and NIFs' environments";

/// Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct Holder {
    /// Such as `process`, `mailbox`, `binaries`, `ets` or `native`.
    pub kind: String,
    pub name: String,
    /// As the host counts them, with room that is not filled yet.
    pub bytes: u64,
    /// With `kind`, the same for the same holder in every report of one run. A process's is its pid.
    pub id: String,
    /// The part of `bytes` that is filled.
    pub in_use: u64,
    /// The change of `in_use` since [`MemoryFacts::compared_with`]. For a holder that was too small
    /// to be listed then, the least that it can be.
    pub grew: Option<i64>,
    /// The messages, objects, processes or tables in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// The part of a table's or a mailbox's `bytes` that is in binaries outside it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binaries: Option<u64>,
    /// The garbage collector was copying its heap, at this look or one that it is compared with.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub collecting: bool,
    /// Set for one holder at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blamed: Option<Blame>,
    /// Of the process, of a table's owner, or of a typical member of a group.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<Fact>,
    /// Where the process is, innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<Frame>,
}

/// Why the head leads with a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(rename_all = "snake_case")]
pub(crate) enum Blame {
    Grew,
    Collecting,
    /// It is no part of the process: a neighbour, the kernel, or files in memory.
    Outside,
    /// It has most of the memory, and its growth is not known.
    #[serde(other)]
    Largest,
}

/// The bytes that page faults brought in of late, against the growth in the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(default)]
pub(crate) struct PageFaults {
    pub marked_thread: u64,
    pub other_threads: u64,
    pub growth: u64,
}

impl Holder {
    /// One that is all in use, and whose name is its id.
    pub fn whole(kind: &str, name: &str, bytes: u64) -> Self {
        let (kind, name) = (kind.to_owned(), name.to_owned());
        Self { kind, id: name.clone(), name, bytes, in_use: bytes, ..Self::default() }
    }

    /// What the heap profile says that a library has of [`MALLOC`] or [`ENIF_ALLOC`].
    pub fn library(name: &str, part_of: &str, bytes: u64) -> Self {
        let facts = vec![Fact::new("library", name), Fact::new("part_of", part_of)];
        Self { facts, id: format!("{name}, {part_of}"), ..Self::whole("native", name, bytes) }
    }

    /// The library that a block belongs to, given the modules of its stack from the innermost on.
    pub fn library_among<T: AsRef<str>>(mut modules: impl Iterator<Item = T>) -> Option<T> {
        modules.find(|name| !["libstdc++", "libc++"].iter().any(|it| name.as_ref().starts_with(it)))
    }

    #[inline(never)]
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.iter().find(|fact| fact.name == name).map(|fact| fact.value.as_str())
    }
}

impl MemoryFacts {
    /// The holder that the head leads with.
    #[inline(never)]
    pub fn blamed(&self) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.blamed.is_some())
    }

    pub fn is_held_outside(&self) -> bool {
        self.blamed().is_some_and(|holder| holder.blamed == Some(Blame::Outside))
    }

    /// What counts against a limit and cannot be dropped: all but the pages of files.
    pub fn held(&self) -> u64 {
        let kept = self.resident.iter().filter(|(kind, _)| *kind != "file");
        kept.fold(0, |sum, (_, &bytes)| sum.saturating_add(bytes))
    }
}
