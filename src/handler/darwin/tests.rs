//! Libraries that were linked for macOS, laid out in memory as dyld would, against LLVM's readers.

use std::path::PathBuf;
use std::process::Command;

use harness::{TempDir, build, fuzz, hosts};
use object::read::macho::MachOFile64;
use object::{LittleEndian, Object, ObjectSegment};

use super::fault::{Info, fault};
use super::image::MachOImage;
use super::symbols::Symbols;
use super::{dump, dyld};
use crate::base::report::Kind;
use crate::base::{Address, Arch, Regions, Registers, darwin};
use crate::handler::cause::Cause;
use crate::handler::incident::Landmarks;

const BASE: Address = Address(0x1_0400_0000);
const LIST: Address = Address(0x2000_0000);

fn landmarks() -> Landmarks {
    Landmarks { abort_message: LIST, ..Landmarks::default() }
}

struct Library {
    _dir: TempDir,
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Library {
    /// With the classic bindings and with the chained ones, for both architectures.
    fn all() -> Vec<Self> {
        let link = |(arch, flag)| {
            let dir = harness::tempdir().unwrap();
            let path = dir.path().join("lib.dylib");
            build::mach_o(arch, "tests/support/fixtures/crash_info.c", &path, &[flag])?;
            Some(Self { bytes: std::fs::read(&path).unwrap(), path, _dir: dir })
        };
        let kinds = [("x86_64", "-Wl,-no_fixup_chains"), ("aarch64", "-Wl,-fixup_chains")];
        kinds.into_iter().filter_map(link).collect()
    }

    fn load(&self, base: Address, memory: &mut Regions) -> MachOImage {
        for segment in MachOFile64::<LittleEndian>::parse(&*self.bytes).unwrap().segments() {
            memory.insert(base + segment.address(), segment.data().unwrap().to_vec());
        }
        MachOImage::at(memory, base).unwrap()
    }

    fn ask(&self, tool: &str, arguments: &[&str]) -> Option<String> {
        Some(build::succeed(Command::new(hosts::tool(tool)?).args(arguments).arg(&self.path)))
    }
}

fn text(memory: &Regions, address: Address) -> String {
    let bytes = memory.bytes_from(address).unwrap();
    std::ffi::CStr::from_bytes_until_nul(bytes).unwrap().to_str().unwrap().to_owned()
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[test]
fn the_uuid_imports_and_functions_are_those_that_llvm_finds() {
    for library in Library::all() {
        let mut memory = Regions::default();
        let image = library.load(BASE, &mut memory);
        assert!(!image.is_in_cache);
        let Some(uuid) = library.ask("llvm-dwarfdump", &["--uuid"]) else { return };
        let ours: String = image.build_id.as_bytes().iter().map(|it| format!("{it:02x}")).collect();
        assert!(ours.len() == 32 && uuid.replace('-', "").to_lowercase().contains(&ours), "{uuid}");

        let symbols = Symbols::of(&memory, &image).unwrap();
        let Some(listing) = library.ask("llvm-objdump", &["--macho", "--indirect-symbols"]) else {
            return;
        };
        let mut names = Vec::new();
        for (slot, name) in symbols.imports() {
            let (slot, name) = (format!("{:#018x}", slot - BASE), text(&memory, name));
            let is_listed = |line: &str| line.starts_with(&slot) && line.ends_with(&name);
            assert!(listing.lines().any(is_listed), "{slot} {name}\n{listing}");
            names.push(name);
        }
        for wanted in ["_sigaction", "_malloc", "_imported_data"] {
            assert!(names.iter().any(|name| name == wanted), "{names:?}");
        }

        let Some(listing) = library.ask("llvm-nm", &[]) else { return };
        for name in ["_entry", "_hidden_step"] {
            let line = listing.lines().find(|line| line.ends_with(name)).unwrap();
            let start = BASE + u64::from_str_radix(&line[..16], 16).unwrap();
            for address in [start, start + 9] {
                assert_eq!(text(&memory, symbols.function_at(address).unwrap()), name);
            }
        }
        assert_eq!(symbols.function_at(BASE + 8), None);
    }
}

/// A process with a copy of the library for each path and message. The last one is dyld.
fn process(library: &Library, images: &[(&str, &str)]) -> Regions {
    let (mut memory, mut entries) = (Regions::default(), Vec::new());
    for (index, (path, message)) in (0..).zip(images) {
        let (base, strings) = (BASE + (index << 20), Address(0x3000_0000) + (index << 12));
        let section = library.load(base, &mut memory).section(&memory, b"__crash_info").unwrap();
        let (start, data) =
            memory.iter_mut().filter(|(start, _)| *start <= section.start).last().unwrap();
        let pointer = if message.is_empty() { 0 } else { strings.0 + 512 };
        data[(section.start + 8 - start) as usize..][..8].copy_from_slice(&pointer.to_le_bytes());
        memory.insert(strings, format!("{path:\0<512}{message}\0").into_bytes());
        entries.push([base.0, strings.0, 0]);
    }
    let [dyld, dyld_path, _] = entries.pop().unwrap();
    let mut list = [0; 25];
    (list[0], list[1]) = (17 | (entries.len() as u64) << 32, LIST.0 + 4096);
    (list[4], list[24]) = (dyld, dyld_path);
    memory.insert(LIST, bytes_of(&list));
    memory.insert(LIST + 4096, bytes_of(entries.as_flattened()));
    memory
}

#[test]
fn the_abort_message_is_that_of_the_library_that_gave_up() {
    let Some(library) = Library::all().pop() else { return };
    let assertion = "Assertion failed: (x), function f, file a.c, line 3.\n";
    let exception = "terminating due to uncaught exception of type int";
    for (from_c, from_cxx, expected) in [
        (assertion, "", Some(assertion)),
        ("abort() called", exception, Some(exception)),
        ("abort() called", "", None),
    ] {
        let images = [
            ("/bin/host", "a note from long ago"),
            ("/usr/lib/system/libsystem_c.dylib", from_c),
            ("/usr/lib/libc++abi.dylib", from_cxx),
            ("/usr/lib/dyld", "dyld's configuration"),
        ];
        let memory = process(&library, &images);
        let paths: Vec<_> =
            dyld::loaded(&memory, &landmarks()).map(|(_, path)| path.to_string()).collect();
        assert_eq!(paths, images.map(|(path, _)| path));
        let found = dyld::abort_text(&memory, &landmarks()).map(|address| text(&memory, address));
        assert_eq!(found.as_deref(), expected);
    }
}

#[test]
fn damaged_images_give_less_and_never_a_panic() {
    for library in Library::all() {
        let whole = process(&library, &[("/libsystem_c.dylib", "why"), ("/usr/lib/dyld", "")]);
        fuzz(300, |random| {
            let mut memory = whole.clone();
            for (_, bytes) in memory.iter_mut() {
                let headers = bytes.len().min(1200);
                (0..random.below(8)).for_each(|_| random.damage(&mut bytes[..headers]));
            }
            dyld::abort_text(&memory, &landmarks());
            for (image, _) in dyld::loaded(&memory, &landmarks()) {
                let Some(symbols) = Symbols::of(&memory, &image) else { continue };
                assert!(symbols.imports().count() < 1 << 16);
                symbols.function_at(image.base + 0x500);
            }
        });
    }
}

#[test]
fn each_signal_gets_its_kind_message_and_mach_exception() {
    use Arch::{Aarch64, X86_64};
    const SP: u64 = 0x7000_0000;
    let trap = |number: u64, error: u64| [number | error << 32, 0];
    let syndrome = |class: u64, rest: u64| [0, class << 26 | rest];
    let (none, read, all) = (Some(0), Some(1), Some(7));
    #[rustfmt::skip]
    let cases = [
        (X86_64, 11, 0x18, trap(14, 6), None, Kind::Segfault, "write to 0x18, near null", (1, 1)),
        (Aarch64, 11, 0x9_0000, syndrome(0x24, 6), None, Kind::Segfault, "read from 0x90000, which is not mapped", (1, 1)),
        (X86_64, 10, 0x9_0000, trap(14, 7), read, Kind::Segfault, "write to 0x90000, which is protected", (1, 2)),
        (Aarch64, 10, 0x9_0000, syndrome(0x24, 0x4f), all, Kind::Segfault, "write to 0x90000, which is protected", (1, 2)),
        (Aarch64, 10, 0x9_0000, syndrome(0x20, 0xf), read, Kind::Segfault, "jump to a bad address", (1, 2)),
        (Aarch64, 10, SP - 8, syndrome(0x24, 0x47), none, Kind::StackOverflow, "stack overflow", (1, 2)),
        (X86_64, 10, 0x9_0000, trap(14, 4), read, Kind::BusError, "read from 0x90000, past the end", (1, 10)),
        (Aarch64, 10, 0x9_0001, syndrome(0x24, 0x21), all, Kind::BusError, "access to 0x90001, which is misaligned", (1, 0x101)),
        (X86_64, 11, 0, trap(13, 0), None, Kind::Segfault, "use of an address that cannot exist", (1, 13)),
        (Aarch64, 11, 0x18, syndrome(0x15, 0x80), None, Kind::Segfault, "SIGSEGV sent by a process that is not known", (1, 0)),
        (Aarch64, 6, 0, syndrome(0x15, 0x80), None, Kind::Abort, "the process aborted itself", (5, 0x1_0002)),
        (Aarch64, 5, 0, syndrome(0x3c, 1), None, Kind::Trap, "breakpoint", (6, 1)),
        (X86_64, 4, 0, trap(6, 0), None, Kind::IllegalInstruction, "illegal instruction", (2, 1)),
        (X86_64, 8, 0, trap(0, 0), None, Kind::Arithmetic, "integer division", (3, 1)),
    ];
    let stack = Regions::of(Address(SP), vec![0; 64]);
    for (arch, signal, address, exception, protection, kind, message, mach) in cases {
        let info = Info { signal, code: 7, address: Address(address), ..Info::default() };
        let fault = fault(arch, &info, exception, 99, |_| protection).unwrap();
        let mut registers = Registers { arch, values: [SP; 34] };
        (registers.values[16], registers.values[32]) = (0x1000, 0x1000);
        let cause = Cause::of(&fault, &registers, &stack);
        assert!(cause.to_string().starts_with(message), "{cause}");
        assert_eq!((cause.kind(), dump::exception_code(&fault)), (kind, mach), "{cause}");
        assert_eq!(fault.as_delivered().number, signal);
    }
}

#[test]
fn registers_are_taken_in_the_order_of_the_thread_state() {
    let order = "rax rbx rcx rdx rdi rsi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip eflags";
    for (name, value) in
        darwin::registers(Arch::X86_64, &std::array::from_fn(|at| at as u64)).named()
    {
        assert_eq!(order.split(' ').nth(value as usize), Some(name));
    }
}

#[test]
fn a_uuid_is_stored_as_a_guid() {
    let record = dump::code_view(b"abcdefghijklmnop", b"/usr/lib/x.dylib");
    assert_eq!(record.as_bytes(), b"RSDSdcbafehgijklmnop\0\0\0\0x.dylib\0");
}
