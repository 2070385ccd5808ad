//! Where Lean's runtime is in a process, and which version it is.

use std::ops::Range;
use std::path::Path;

use super::objects::Object;
use crate::base::hosts::LEAN_INTERNAL_PANIC;
use crate::process::{Address, Memory, Module};
use crate::symbols::Symbolizer;

/// Prefixes of the names of the toolchain's shared libraries.
const LIBRARIES: [&str; 3] = ["libleanshared", "libInit_shared", "libLake_shared"];
/// Where the toolchain keeps its `.olean` and `.ir` files. No package may use these roots.
const MODULE_DIRS: [&str; 4] =
    ["/lib/lean/Init/", "/lib/lean/Std/", "/lib/lean/Lean/", "/lib/lean/Lake/"];
/// The interpreter is one object file of about 60 KiB, which exports `lean_eval_const`.
const INTERPRETER_REACH: u64 = 96 << 10;

/// The functions of runtime/object.cpp (4.33) that call `lean_internal_panic` with a fixed text.
const FIXED_PANICS: [(&str, &str); 4] = [
    ("lean_internal_panic_out_of_memory", "out of memory"),
    ("lean_internal_panic_unreachable", "unreachable code has been reached"),
    ("lean_internal_panic_rc_overflow", "reference counter overflowed"),
    ("lean_internal_panic_overflow", "integer overflow in runtime computation"),
];

/// Whether this is one of the toolchain's libraries, or an executable, which may link them statically.
pub(super) fn may_hold_toolchain(binary: &str) -> bool {
    LIBRARIES.iter().any(|library| binary.starts_with(library))
        || !binary.contains(".so") && !binary.ends_with(".dylib")
}

pub(super) fn is_toolchain_module(file: &Path) -> bool {
    MODULE_DIRS.iter().any(|dir| file.to_string_lossy().contains(dir))
}

pub(crate) struct Runtime {
    /// `None` before Lean has initialized itself, or in a program that was linked without it.
    pub version: Option<String>,
    pub internal_panic: Range<Address>,
    pub fixed_panics: Vec<(Address, &'static str)>,
    /// The functions that give the kernel a declaration to check.
    pub kernel_entries: Vec<Range<Address>>,
    /// A compiled program may have no interpreter.
    pub(super) interpreter: Option<InterpreterCode>,
}

pub(super) struct InterpreterCode {
    /// Holds all of the interpreter's functions, and some of their neighbours.
    pub range: Range<Address>,
    /// `lean::curry`, through which it calls compiled code.
    pub curry: Address,
}

impl Runtime {
    pub fn find(modules: &[Module], memory: &dyn Memory, symbols: &Symbolizer) -> Option<Self> {
        modules
            .iter()
            .filter(|module| may_hold_toolchain(&module.name()))
            .find_map(|module| Self::in_module(module, memory, symbols))
    }

    fn in_module(module: &Module, memory: &dyn Memory, symbols: &Symbolizer) -> Option<Self> {
        let (panic, size) = symbols.find(module, LEAN_INTERNAL_PANIC.to_str().ok()?)?;
        let find = |name| symbols.find(module, name).map(|(address, _)| address);
        let version = find("l_Lean_versionString").and_then(|variable| memory.read_u64(variable));
        let interpreter = find("lean_eval_const").zip(find("_ZN4lean5curryEPvjPP11lean_object"));
        Some(Self {
            version: version.and_then(|string| Object::new(memory, string).string(256)),
            internal_panic: panic..panic + size,
            fixed_panics: FIXED_PANICS
                .iter()
                .filter_map(|&(name, text)| Some((find(name)?, text)))
                .collect(),
            kernel_entries: ["lean_elab_add_decl", "lean_add_decl"]
                .iter()
                .filter_map(|name| symbols.find(module, name))
                .map(|(start, size)| start..start + size)
                .collect(),
            interpreter: interpreter.map(|(anchor, curry)| InterpreterCode {
                range: anchor - INTERPRETER_REACH..anchor + INTERPRETER_REACH,
                curry,
            }),
        })
    }
}
