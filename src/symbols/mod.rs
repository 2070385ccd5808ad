//! From an address to function, file and line, and from a name to an address.

use std::path::PathBuf;
use std::sync::Arc;

use crate::process::{Address, Module};

/// One function at an address. Inlining makes several.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Symbol {
    /// Demangled.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// How much work a lookup may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// The symbol table only: quick at any size.
    Names,
    /// Debug info too: inlined calls, file and line.
    Lines,
}

/// The bytes of a whole object file, or of one architecture of a universal one.
pub(crate) type FileBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Finds, checks and caches the files of modules.
#[derive(Default)]
pub(crate) struct Symbolizer {}

impl Symbolizer {
    /// Looks in `search_dirs` as well as at each module's own path and in the system's debug directories.
    pub fn new(_search_dirs: Vec<PathBuf>) -> Self {
        Self {}
    }

    /// The functions at `address`, innermost first; all but the last were inlined. Empty if unknown.
    pub fn resolve(&self, _module: &Module, _address: Address, _detail: Detail) -> Vec<Symbol> {
        Vec::new()
    }

    /// Where the function or variable with this linker name is in the process, and its size.
    pub fn find(&self, _module: &Module, _name: &str) -> Option<(Address, u64)> {
        None
    }

    /// The module's own file, proved to be the one that was loaded.
    pub fn binary(&self, _module: &Module) -> Option<FileBytes> {
        None
    }

    /// The module's separate debug file.
    pub fn debug_file(&self, _module: &Module) -> Option<FileBytes> {
        None
    }

    /// Why modules that were asked about gave no names or no lines, each with how to get more.
    pub fn missing(&self) -> Vec<String> {
        Vec::new()
    }
}
