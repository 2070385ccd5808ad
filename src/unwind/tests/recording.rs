//! Builds and runs the samplers, and reads what they wrote.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use harness::{Ending, Run, TempDir, build, hosts};

use crate::process::{
    Address, Arch, Isolation, Mapping, Memory, Module, Os, Process, Regions, Registers,
};
use crate::symbols::Symbolizer;
use crate::unwind::{Bridge, RawFrame, Stack, Unwinder};

pub const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];

/// Compiles for one architecture, and runs the result, under qemu-user if it is not this machine's.
pub struct Toolchain {
    pub arch: Arch,
    compiler: PathBuf,
    emulator: Option<PathBuf>,
    pub dir: TempDir,
}

impl Toolchain {
    pub fn find(arch: Arch) -> Option<Self> {
        let (compiler, emulator) = match arch.name() {
            native if native == std::env::consts::ARCH => (hosts::tool("cc")?, None),
            other => {
                let emulator = hosts::tool(&format!("qemu-{other}"))?;
                (hosts::tool(&format!("{other}-linux-gnu-gcc"))?, Some(emulator))
            }
        };
        Some(Self { arch, compiler, emulator, dir: harness::tempdir().unwrap() })
    }

    /// `arguments` name files in tests/support/fixtures/unwind.
    pub fn compile(&self, name: &str, arguments: &[&str]) -> PathBuf {
        let output = self.dir.path().join(name);
        let mut command = Command::new(&self.compiler);
        command.current_dir(build::root().join("tests/support/fixtures/unwind"));
        build::succeed(command.args(["-O2", "-g", "-o"]).arg(&output).args(arguments));
        output
    }

    pub fn run(&self, program: &Path) -> Run {
        let Some(emulator) = &self.emulator else { return Run::new(program) };
        let libraries = format!("/usr/{}-linux-gnu", self.arch.name());
        // The `max` model has pointer authentication and SVE.
        Run::new(emulator).args(["-cpu", "max", "-L", &libraries]).arg(program)
    }
}

#[derive(Clone)]
pub struct Sample {
    pub label: String,
    pub registers: Registers,
    /// The pc, then every return address.
    pub truth: Vec<Address>,
    pub stack_start: Address,
    pub stack: Vec<u8>,
}

impl Sample {
    fn parse(arch: Arch, rest: &mut &[u8]) -> Self {
        let label = String::from_utf8_lossy(rest.split_off(..32).unwrap()).replace('\0', "");
        let mut word = || u64::from_le_bytes(rest.split_off(..8).unwrap().try_into().unwrap());
        let registers = Registers { arch, values: std::array::from_fn(|_| word()) };
        let (count, stack_start, size) = (word(), Address(word()), word() as usize);
        let truth = (0..count).map(|_| Address(word())).collect();
        Self { label, registers, truth, stack_start, stack: rest.split_off(..size).unwrap().into() }
    }

    pub fn stack(&self) -> Regions {
        Regions::of(self.stack_start, self.stack.clone())
    }
}

#[derive(Clone)]
pub struct Recording {
    pub arch: Arch,
    pub samples: Vec<Sample>,
    pub modules: Vec<Module>,
    pub mappings: Vec<Mapping>,
    /// The code that has no file.
    pub code: Regions,
}

impl Recording {
    pub fn of(arch: Arch, run: Run) -> Self {
        let outcome = run.finish();
        assert_eq!(outcome.ending, Ending::Exit(0), "{}", outcome.stderr);
        let read = |name: &str| fs::read(outcome.scratch.path().join(name));
        let (mut samples, mut code) = (Vec::new(), Regions::default());
        let mut rest = &read("samples").unwrap()[..];
        while !rest.is_empty() {
            samples.push(Sample::parse(arch, &mut rest));
        }
        let maps = String::from_utf8(read("maps").unwrap()).unwrap();
        let mappings: Vec<_> =
            maps.lines().filter_map(|line| Mapping::parse(line.as_bytes())).collect();
        let mut modules: Vec<Module> = Vec::new();
        for Mapping { range, name, file_offset, .. } in &mappings {
            code.insert(
                range.start,
                read(&format!("code-{:x}", range.start.0)).unwrap_or_default(),
            );
            match modules.last_mut() {
                Some(last) if last.path == *name => last.size = range.end - last.base,
                _ if *file_offset == 0 && (name.is_absolute() || name == Path::new("[vdso]")) => {
                    modules.push(Module {
                        base: range.start,
                        size: range.end - range.start,
                        path: name.clone(),
                        mapped_file: name.is_absolute().then(|| name.clone()),
                        ..Module::default()
                    });
                }
                _ => {}
            }
        }
        Self { arch, samples, modules, mappings, code }
    }

    /// As if every file had been deleted: what was mapped is in memory, and nowhere else.
    pub fn without_files(&self) -> Self {
        let mut copy = self.clone();
        for mapping in self.mappings.iter().filter(|it| it.readable && it.name.is_absolute()) {
            let file = fs::read(&mapping.name).unwrap();
            let rest = file.get(mapping.file_offset as usize..).unwrap_or_default();
            let size = rest.len().min((mapping.range.end - mapping.range.start) as usize);
            copy.code.insert(mapping.range.start, rest[..size].into());
        }
        for module in &mut copy.modules {
            (module.path, module.mapped_file) = (module.name().into(), None);
        }
        copy
    }

    pub fn sample(&self, label: &str) -> &Sample {
        self.samples.iter().find(|sample| sample.label == label).expect(label)
    }

    /// Calls `test` with a function that walks a stack. Tables are kept between its calls.
    pub fn unwinding<T>(&self, test: impl FnOnce(&Walker) -> T) -> T {
        self.unwinding_with(&Symbolizer::new(Vec::new()), test)
    }

    pub fn unwinding_with<T>(&self, files: &Symbolizer, test: impl FnOnce(&Walker) -> T) -> T {
        let memory = Both(Default::default(), &self.code);
        let process = Process {
            mappings: &self.mappings,
            ..process(Os::Linux, self.arch, &self.modules, &memory)
        };
        let unwinder = Unwinder::new(process, files);
        test(&Walker { unwinder, memory: &memory })
    }

    pub fn walk(&self, sample: &Sample) -> Stack {
        self.unwinding(|walker| walker.walk(sample))
    }

    /// Addresses as module and offset, for a failure's message.
    pub fn describe(&self, addresses: &[Address]) -> Vec<String> {
        let describe = |&address| match crate::process::module_at(&self.modules, address) {
            Some(module) => format!("{}+{:#x}", module.name(), address - module.base),
            None => address.to_string(),
        };
        addresses.iter().map(describe).collect()
    }
}

pub struct Walker<'a> {
    unwinder: Unwinder<'a>,
    memory: &'a Both<'a>,
}

impl Walker<'_> {
    pub fn walk(&self, sample: &Sample) -> Stack {
        self.walk_over(&sample.registers, sample.stack(), None)
    }

    pub fn walk_over(&self, at: &Registers, stack: Regions, bridge: Option<&dyn Bridge>) -> Stack {
        self.memory.0.replace(stack);
        walk_one(&self.unwinder, at, bridge)
    }
}

pub fn process<'a>(
    os: Os,
    arch: Arch,
    modules: &'a [Module],
    memory: &'a dyn Memory,
) -> Process<'a> {
    Process { os, arch, modules, mappings: &[], memory, has_heap: false, command_line: &[] }
}

pub fn walk_one(unwinder: &Unwinder, at: &Registers, bridge: Option<&dyn Bridge>) -> Stack {
    let deadline = Instant::now() + Duration::from_secs(600);
    unwinder.walk(&[Some(*at)], bridge, Isolation::unguarded(deadline), deadline).remove(0)
}

/// A stack, and code.
struct Both<'a>(std::cell::RefCell<Regions>, &'a Regions);

impl Memory for Both<'_> {
    fn read_some(&self, address: Address, buffer: &mut [u8]) -> usize {
        match self.0.borrow().read_some(address, buffer) {
            0 => self.1.read_some(address, buffer),
            count => count,
        }
    }
}

/// Every frame that `stack` stands for, as a reader would unfold it; `None` for one left out.
pub fn unfold(stack: &Stack) -> Vec<Option<Address>> {
    let mut all = Vec::new();
    let same_cycle = |left: &RawFrame, right: &RawFrame| {
        left.repeat > 1 && left.repeat == right.repeat && right.skipped == 0
    };
    for cycle in stack.frames.chunk_by(same_cycle) {
        all.extend((0..cycle[0].skipped).map(|_| None));
        for _ in 0..cycle[0].repeat {
            all.extend(cycle.iter().map(|frame| Some(frame.pc)));
        }
    }
    all
}

/// The addresses of a stack from which nothing was left out.
pub fn addresses(stack: &Stack) -> Vec<Address> {
    unfold(stack).into_iter().map(Option::unwrap).collect()
}

pub fn has_guess(stack: &Stack) -> bool {
    stack.frames.iter().any(|frame| frame.found_by.is_guess())
}
