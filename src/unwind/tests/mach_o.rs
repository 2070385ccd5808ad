//! Code that was linked for macOS, stepped through here inside an ELF library that holds its bytes.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use harness::{build, fuzz, hosts};

use super::recording::{
    ARCHES, Recording, Sample, Toolchain, addresses, has_guess, process, walk_one,
};
use crate::base::compact;
use crate::process::{Address, Arch, Module, Os, Regions};
use crate::symbols::Symbolizer;
use crate::unwind::{FoundBy, Stack, Unwinder};

const FUNCTIONS: [&str; 4] = ["early_returns", "saved_registers", "large", "realigned"];

struct Stepped {
    tools: Toolchain,
    recording: Recording,
    /// Where the Mach-O file lay, with no file to be found at its path.
    module: Module,
    bytes: Vec<u8>,
    symbols: String,
}

/// For each architecture, with frame pointers and without.
static STEPPED: LazyLock<Vec<Stepped>> = LazyLock::new(|| {
    let flags = ["-fno-omit-frame-pointer", "-fomit-frame-pointer"];
    let all = ARCHES.into_iter().flat_map(|arch| flags.map(|flag| step(arch, flag)));
    all.flatten().collect()
});

fn step(arch: Arch, flag: &str) -> Option<Stepped> {
    let tools = Toolchain::find(arch)?;
    let file = tools.dir.path().join("cases.dylib");
    build::mach_o(arch.name(), "tests/support/fixtures/unwind/mach_o.c", &file, &[flag])?;
    let symbols = build::succeed(Command::new(hosts::tool("llvm-nm")?).arg("-n").arg(&file));
    let bytes = fs::read(&file).unwrap();

    let (text_at, text) = section(&bytes, "__text");
    let mut wrapper = format!(
        ".text\n.balign 16384\nblob: .incbin {file:?}\n.section .note.GNU-stack\n\
         .data\n.globl stepped_code\nstepped_code: .quad blob + {text_at}, blob + {}\n",
        text_at + text.len(),
    );
    for name in FUNCTIONS {
        wrapper += &format!(".globl {name}\n.set {name}, blob + {}\n", offset_of(&symbols, name));
    }
    let source = tools.dir.path().join("wrapper.s");
    fs::write(&source, wrapper).unwrap();
    let library = tools.compile("wrapper.so", &["-shared", source.to_str().unwrap()]);
    let run = tools.run(&tools.compile("stepper", &["stepper.c"])).arg(&library).args(FUNCTIONS);
    let mut recording = Recording::of(arch, run);

    let base = recording.samples[0].registers.pc() - offset_of(&symbols, FUNCTIONS[0]);
    let module =
        Module { base, size: bytes.len() as u64, path: "/gone.dylib".into(), ..Module::default() };
    *recording.modules.iter_mut().find(|module| module.path == library).unwrap() = module.clone();
    recording.code.insert(base, bytes.clone());
    Some(Stepped { tools, recording, module, bytes, symbols })
}

fn offset_of(symbols: &str, name: &str) -> u64 {
    let line = symbols.lines().find(|line| line.ends_with(&format!(" _{name}"))).expect(name);
    u64::from_str_radix(&line[..16], 16).unwrap()
}

#[test]
fn compact_unwind_info_is_exact_at_every_instruction_from_memory_and_from_the_file() {
    for Stepped { tools, recording, module, .. } in &*STEPPED {
        let mut with_file = recording.clone();
        let ours = with_file.modules.iter_mut().find(|other| *other == module).unwrap();
        ours.mapped_file = Some(tools.dir.path().join("cases.dylib"));
        with_file.code.insert(module.base, vec![0]);
        assert!(recording.samples.len() > 100);
        for recording in [recording, &with_file] {
            let wrong: Vec<_> = recording.unwinding(|walker| {
                let is_wrong = |sample: &&Sample| {
                    let stack = walker.walk(sample);
                    addresses(&stack) != sample.truth || has_guess(&stack)
                };
                recording.samples.iter().filter(is_wrong).map(|sample| sample.truth[0]).collect()
            });
            let total = recording.samples.len();
            assert!(
                wrong.is_empty(),
                "{:?}, of {total}: {:?}",
                tools.arch,
                recording.describe(&wrong)
            );
        }
    }
}

/// The section's offset in the file, and its bytes.
fn section<'a>(bytes: &'a [u8], name: &str) -> (usize, &'a [u8]) {
    use object::{Object, ObjectSection};
    let file = object::read::macho::MachOFile64::<object::LittleEndian>::parse(bytes).unwrap();
    let section = file.section_by_name(name).unwrap();
    (section.address() as usize, section.data().unwrap())
}

#[test]
fn entries_are_those_that_llvm_objdump_lists() {
    let Some(objdump) = hosts::tool("llvm-objdump") else { return };
    for Stepped { tools, bytes, .. } in &*STEPPED {
        let file = tools.dir.path().join("cases.dylib");
        let listing = build::succeed(Command::new(&objdump).arg("--unwind-info").arg(file));
        let entries =
            listing.lines().filter(|line| line.contains("offset=") && line.contains("encoding["));
        assert!(entries.clone().count() >= 2, "{listing}");
        for line in entries {
            let mut numbers =
                line.split("=0x").skip(1).map(|rest| u32::from_str_radix(&rest[..8], 16));
            let (start, encoding) =
                (numbers.next().unwrap().unwrap(), numbers.next().unwrap().unwrap());
            let found = compact::entry(section(bytes, "__unwind_info").1, start);
            let found = found.map(|entry| (entry.code.start, entry.encoding));
            assert_eq!(found, (encoding != 0).then_some((start, encoding)), "{line}");
        }
    }
}

#[test]
fn a_damaged_table_header_or_function_costs_only_frames() {
    for Stepped { recording, module, bytes, .. } in &*STEPPED {
        let (start, table) = section(bytes, "__unwind_info");
        fuzz(300, |random| {
            let (mut damaged, mut bytes) = (recording.clone(), bytes.clone());
            for _ in 0..=random.below(12) {
                // The entries follow the index, and the rest of the page is padding.
                let part = random.pick(&[0..start, start..start + table.len().min(160)]).clone();
                random.damage(&mut bytes[part]);
            }
            damaged.code.insert(module.base, bytes);
            damaged.unwinding(|walker| {
                for _ in 0..8 {
                    let sample = random.pick(&recording.samples);
                    assert_eq!(walker.walk(sample).frames[0].pc, sample.truth[0]);
                }
            });
        });
    }
}

/// Walks as on a Mac, where the module has this path and the stack has these words.
fn walk(stepped: &Stepped, path: &str, (pc, lr): (Address, Address), stack: &[u64]) -> Stack {
    let arch = stepped.tools.arch;
    let modules = [Module { path: Path::new(path).into(), ..stepped.module.clone() }];
    let mut memory = Regions::default();
    memory.insert(stepped.module.base, stepped.bytes.clone());
    memory.insert(STACK, stack.iter().flat_map(|word| word.to_le_bytes()).collect());
    let mut registers = crate::process::Registers { arch, values: [0; 34] };
    let mut set = |name, value: Address| {
        if let Some(index) = arch.register_names().iter().position(|other| *other == name) {
            registers.values[index] = value.0;
        }
    };
    let named = [("rip", pc), ("pc", pc), ("lr", lr), ("rsp", STACK), ("sp", STACK)];
    named
        .into_iter()
        .chain([("rbp", STACK + 16), ("fp", STACK + 16)])
        .for_each(|(name, value)| set(name, value));
    let process = process(Os::MacOs, arch, &modules, &memory);
    walk_one(&Unwinder::new(process, &Symbolizer::default()), &registers, None)
}

const STACK: Address = Address(0x1000_0000);

impl Stepped {
    /// Just after the system call, and a return address in a function that keeps a frame record.
    fn wrapper_and_caller(&self) -> (Address, Address) {
        let call = crate::base::darwin::system_call(self.tools.arch).len() as u64;
        let samples = self.recording.samples.iter().filter(|sample| sample.label == "realigned");
        let deepest = samples.max_by_key(|sample| sample.truth.len()).unwrap();
        (self.module.base + offset_of(&self.symbols, "wrapper") + call, deepest.truth[1])
    }
}

#[test]
fn a_thread_in_a_system_call_is_followed_to_its_first_frame_without_a_guess() {
    for stepped in &*STEPPED {
        let (wrapper, caller) = stepped.wrapper_and_caller();
        let stack = walk(stepped, "/gone.dylib", (wrapper, caller), &[caller.0, 0, 0, 0]);
        assert_eq!(addresses(&stack), [wrapper, caller]);
        assert!(!has_guess(&stack) && stack.cut_short.is_none(), "{stack:?}");
    }
}

#[test]
fn a_signal_frame_leads_to_the_interrupted_registers() {
    for stepped in &*STEPPED {
        let (wrapper, trampoline) = stepped.wrapper_and_caller();
        // In words, as `sendsig` lays them out; the trampoline's frame record is at 2.
        let (start, machine, context, pc, sp) = match stepped.tools.arch {
            Arch::X86_64 => (3, 4, 4 + 1032 / 8 + 13, 16, 7),
            Arch::Aarch64 => (4, 4 + 20, 4 + 13, 32, 31),
        };
        let (mut words, at) = (vec![0; 200], |index: usize| STACK + 8 * index as u64);
        (words[0], words[context + 1], words[context + 6]) =
            (trampoline.0, at(start).0, at(machine).0);
        (words[machine + 2 + pc], words[machine + 2 + sp]) = (0x18, at(190).0);
        let path = "/usr/lib/system/libsystem_platform.dylib";
        let frame = walk(stepped, path, (wrapper, trampoline), &words).frames[2];
        let found_by = FoundBy::SignalFrame { context: at(context) };
        assert_eq!((frame.pc, frame.sp, frame.found_by), (Address(0x18), at(190), found_by));
    }
}
