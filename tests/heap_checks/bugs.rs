//! Each kind of heap bug, and what must be said of it. The comparison with other tools runs them too.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use harness::beam::{Beam, nif_path};
use harness::{Run, build};

pub struct Bug {
    pub kind: &'static str,
    /// The steps of `bugs.cpp`. Each is a NIF call in a process of its own.
    pub steps: &'static str,
    pub message: &'static str,
    /// A function on the stack that stops, or the NIF at whose return it does.
    pub stops_in: &'static str,
}

const fn bug(
    kind: &'static str,
    steps: &'static str,
    stops_in: &'static str,
    message: &'static str,
) -> Bug {
    Bug { kind, steps, message, stops_in }
}

pub const RETURN: &str = "heap_scenes:step/2";

#[rustfmt::skip]
pub const BUGS: &[Bug] = &[
    bug("Write past a `malloc` block", "overflow", "touch", "heap overflow: write 8 bytes past a block of 256 bytes"),
    bug("Read past it", "overflow_read", "touch", "heap overflow: read 8 bytes past a block of 256 bytes"),
    bug("Write one byte past 13", "off_by_one", RETURN, "0 bytes past a block of 13 bytes, found when the NIF returned"),
    bug("The same, then `free`", "off_by_one_then_free", "drop", "0 bytes past a block of 13 bytes, found when it was freed"),
    bug("Write before a block", "underflow", RETURN, "heap underflow: write 4 bytes before a block of 256 bytes"),
    bug("The same, in a later call", "allocate,write_before", RETURN, "1 byte before a block of 256 bytes, found when this NIF returned"),
    bug("Write after `free`", "allocate,release,write", "touch", "use after free: write 8 bytes into a block of 256 bytes that was freed"),
    bug("Read after `free`", "allocate,release,read", "touch", "use after free: read 8 bytes into"),
    bug("Stale pointer after `realloc`", "allocate,grow,write", "touch", "stale pointer: write 8 bytes into a block of 256 bytes that a reallocation had moved"),
    bug("Double `free`", "allocate,release,release", "drop", "double free: free of a block of 256 bytes that was freed"),
    bug("`free` inside a block", "free_inside", "drop", "invalid pointer: free of an address 16 bytes after the start of a block of 256"),
    bug("`new[]`, then `delete`", "delete_array", "delete_array", "mismatched free: delete of a block of 256 bytes from new[]"),
    bug("Use of a destroyed `std::string`", "string_release,read", "touch", "use after free: read 8 bytes into a block of 256"),
    bug("Write past a `strdup`", "copy_overflow", "touch", "0 bytes past a block of 16 bytes"),
    bug("`enif_alloc`, then `free`", "free_enif", "drop", "mismatched free: free of a block of 256 bytes from enif_alloc"),
    bug("Write past an `enif_alloc` block", "enif_overflow", "touch", "8 bytes past a block of 256 bytes"),
    bug("Write after `enif_free`", "enif_release,write", "touch", "use after free: write 8 bytes into"),
    bug("Write past `enif_alloc_binary`", "binary_overflow", "touch", "8 bytes past a binary of 256 bytes"),
    bug("Write after `enif_release_binary`", "binary_release,write", "touch", "into a binary of 256 bytes that was freed"),
    bug("Stale pointer after `enif_realloc_binary`", "binary_grow,write", "touch", "stale pointer: write 8 bytes into a binary"),
    bug("Write past `enif_make_new_binary`", "new_binary_overflow", RETURN, "up to 200 bytes past a binary of 1000 bytes"),
    bug("The same, for 10 bytes", "small_binary_overflow", RETURN, "up to 20 bytes past a binary of 10 bytes"),
    bug("The same, in a message", "sent_binary_overflow", "sent_binary_overflow", "up to 8 bytes past a binary of 1000 bytes, found when it was sent"),
    bug("Write past a resource", "resource_overflow", "touch", "8 bytes past a resource of 256 bytes"),
    bug("Write to a destroyed resource", "resource_release,write", "touch", "into a resource of 256 bytes that was freed"),
    bug("Write past the last of 100,000 blocks", "crowded_overflow", RETURN, "up to 8 bytes past a block of 100 bytes"),
    bug("Write after its `free`", "crowded_write_after_free", RETURN, "use after free: write 8 bytes into a block of 100 bytes"),
];

pub const FIXTURES: &str = "tests/support/fixtures/heap";

/// Holds the Erlang module, and what else is built.
pub fn workshop() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME"));
        std::fs::create_dir_all(&dir).unwrap();
        let source = build::root().join(FIXTURES).join("heap_scenes.erl");
        build::succeed(Command::new("erlc").arg("-o").arg(&dir).arg(source));
        dir
    })
}

/// Builds `source` as the library `name`.
pub fn compile(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    let headers = format!("-I{}", Beam::system().unwrap().root().join("usr/include").display());
    let usual = [
        "-shared",
        "-fPIC",
        "-w",
        "-O1",
        "-fno-builtin",
        "-fno-allocation-dce",
        "-fno-optimize-sibling-calls",
        &headers,
    ];
    let library = workshop().join(name);
    build::compile(&format!("{FIXTURES}/{source}"), &library, &[&usual, flags].concat());
    library
}

/// A VM without lastgasp that has the module `heap_scenes`.
pub fn vm(beam: &Beam, expressions: &str) -> Run {
    beam.eval(expressions).arg("-pa").arg(workshop())
}

pub fn with_nif(beam: &Beam, library: &Path, expressions: &str) -> Run {
    vm(beam, &format!("ok = heap_scenes:load(\"{}\", 0), {expressions}", nif_path(library)))
}

pub fn plugin() -> PathBuf {
    build::fixture("liblastgasp_plugin.so")
}

pub fn checked(run: Run, mode: &str) -> Run {
    run.env("LD_PRELOAD", plugin()).env("LASTGASP_CHECK", mode)
}

pub fn profiled(run: Run) -> Run {
    run.env("LD_PRELOAD", plugin()).env("LASTGASP_HEAP_PROFILE", "on")
}

impl Bug {
    pub fn run(&self, beam: &Beam, library: &Path) -> Run {
        with_nif(beam, library, &format!("heap_scenes:steps([{}])", self.steps))
    }
}
