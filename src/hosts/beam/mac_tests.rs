//! A Mac's real `beam.smp`, laid out as dyld would, against LLVM's readers. It is never run, so the
//! tests fill in its tables and stacks, at the places that its own symbols and code give.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use harness::{build, hosts};
use memchr::memmem;
use object::{Object, ObjectSegment};

use super::Inspector;
use super::scheduler::{SchedulerKind, Schedulers};
use crate::handler::darwin::image::MachOImage;
use crate::handler::darwin::symbols::Symbols;
use crate::process::{
    Address, Arch, Isolation, Memory, MemoryExt, Module, Os, Process, Regions, Registers,
};
use crate::symbols::{Detail, Symbolizer};
use crate::unwind::{FoundBy, Stack, Unwinder};

const LINKED_AT: u64 = 0x1_0000_0000;
const BASE: Address = Address(0x1_0290_4000);
const HEAP: Address = Address(0x1_4000_0000);
const STACK: Address = Address(0x1_6f00_0000);

struct Vm {
    module: Module,
    memory: Regions,
    /// Every symbol that llvm-nm lists, in memory.
    symbols: HashMap<String, Address>,
    functions: Vec<(Address, String)>,
}

fn llvm(tool: &str, arguments: &[&str], file: &Path) -> Option<String> {
    Some(build::succeed(Command::new(hosts::tool(tool)?).args(arguments).arg(file)))
}

fn in_memory(linked: &str) -> Address {
    BASE + (u64::from_str_radix(linked.trim_start_matches("0x"), 16).unwrap() - LINKED_AT)
}

fn load(path: PathBuf, base: Address, memory: &mut Regions) -> Module {
    let bytes = fs::read(&path).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let segments = || file.segments().filter(|it| it.name() != Ok(Some("__PAGEZERO")));
    for segment in segments() {
        let mut data = segment.data().unwrap().to_vec();
        data.resize(segment.size() as usize, 0);
        memory.insert(base + (segment.address() - segments().next().unwrap().address()), data);
    }
    let image = MachOImage::at(memory, base).unwrap();
    let build_id = image.build_id.as_bytes().into();
    Module { base, size: image.size, path, build_id, mapped_file: None }
}

impl Vm {
    fn load() -> Option<Self> {
        let erl = hosts::installed("otp-macos", "erl")?;
        let path = harness::beam::Beam::at(erl).emulator();
        let (mut symbols, mut functions) = (HashMap::new(), Vec::new());
        for line in llvm("llvm-nm", &["-n", "--defined-only"], &path)?.lines() {
            let [address, kind, name] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let (address, name) = (in_memory(address), name.strip_prefix('_').unwrap_or(name));
            symbols.insert(name.to_owned(), address);
            functions.extend(
                (matches!(kind, "t" | "T") && address != BASE).then(|| (address, name.into())),
            );
        }
        let mut memory = Regions::default();
        memory.insert(HEAP, vec![0; 4096]);
        memory.insert(STACK, vec![0; 32 << 10]);
        Some(Self { module: load(path, BASE, &mut memory), memory, symbols, functions })
    }

    fn inspector(&self) -> Inspector {
        let modules = std::slice::from_ref(&self.module);
        Inspector::prepare(modules, &self.memory, &Symbolizer::default()).expect("a VM")
    }

    fn put(&mut self, at: Address, words: &[u64]) {
        let (start, bytes) =
            self.memory.iter_mut().filter(|(start, _)| *start <= at).last().unwrap();
        let new: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes[(at - start) as usize..][..new.len()].copy_from_slice(&new);
    }

    fn string(&self, text: &str) -> u64 {
        let found =
            memmem::find(self.memory.bytes_from(BASE).unwrap(), format!("\0{text}\0").as_bytes());
        BASE.0 + found.expect(text) as u64 + 1
    }

    /// The address of the first instruction of `function` that has `text`, and what follows `text`.
    fn instruction(&self, function: &str, text: &str) -> (Address, String) {
        let only = format!("--disassemble-symbols=_{function}");
        let listing =
            llvm("llvm-objdump", &["--no-show-raw-insn", &only], &self.module.path).unwrap();
        let line = listing.lines().find(|line| line.contains(text)).expect(&listing);
        let address = in_memory(line.split(':').next().unwrap().trim());
        (address, line.split_once(text).unwrap().1.to_owned())
    }

    /// The number that follows `text`, which newer releases of LLVM write in hexadecimal.
    fn operand(&self, function: &str, text: &str) -> u64 {
        let rest = self.instruction(function, text).1;
        let number = rest.split([']', ' ']).next().unwrap();
        number.strip_prefix("0x").map_or(number.parse(), |it| u64::from_str_radix(it, 16)).unwrap()
    }

    /// Walks from a pc, a link register and a frame pointer.
    fn walker<'a>(
        &'a self,
        symbols: &'a Symbolizer,
        vm: &'a Inspector,
    ) -> impl Fn(Address, Address, Address) -> Stack {
        let (os, arch, modules) = (Os::MacOs, Arch::Aarch64, std::slice::from_ref(&self.module));
        let memory = &self.memory;
        let process =
            Process { os, arch, modules, mappings: &[], memory, has_heap: true, command_line: &[] };
        let unwinder = Unwinder::new(process, symbols);
        move |pc, lr, fp| {
            let mut registers = Registers { arch, values: [0; 34] };
            registers.values[29..33].copy_from_slice(&[fp.0, lr.0, STACK.0, pc.0]);
            let deadline = Instant::now() + Duration::from_secs(600);
            unwinder
                .walk(&[Some(registers)], vm.bridge(), Isolation::unguarded(deadline), deadline)
                .remove(0)
        }
    }
}

#[test]
fn the_vm_its_release_and_its_nifs_are_recognised_even_if_it_is_stripped() {
    let Some(mut vm) = Vm::load() else { return };
    let dir = harness::tempdir().unwrap();
    let stripped = dir.path().join("beam.smp");
    let Some(_) = llvm("llvm-strip", &["-o", stripped.to_str().unwrap()], &vm.module.path) else {
        return;
    };
    let mut modules = vec![vm.module.clone()];
    for (index, (name, entry)) in
        (1..).zip([("a.so", "nif_init"), ("b.dylib", "nif_init"), ("c.so", "other")])
    {
        let (path, flag) = (dir.path().join(name), format!("-Dentry={entry}"));
        let Some(()) =
            build::mach_o("aarch64", "tests/support/fixtures/symbols.c", &path, &[&flag])
        else {
            return;
        };
        modules.push(load(path, BASE + (index << 24), &mut vm.memory));
    }
    let erts = vm.module.path.iter().find_map(|part| part.to_str()?.strip_prefix("erts-")).unwrap();
    let nif = |name| format!("nif_library={}", dir.path().join(name).display());
    let expected = format!("otp=28 erts={erts} flavor=jit {} {}", nif("a.so"), nif("b.dylib"));
    for path in [vm.module.path.clone(), stripped] {
        modules[0].path = path;
        let inspector = Inspector::prepare(&modules, &vm.memory, &Symbolizer::default()).unwrap();
        let facts = inspector.facts(None).into_iter().map(|it| format!("{}={}", it.name, it.value));
        assert_eq!(facts.collect::<Vec<_>>().join(" "), expected);
        assert_eq!(inspector.emulator.build.unrecognised(), None);
    }
}

#[test]
fn each_table_is_found_where_the_vms_symbols_and_code_put_it() {
    const NODE_NAME: u64 = 77 << 6 | 0xb;
    let Some(mut vm) = Vm::load() else { return };
    let empty = vm.inspector().globals;
    assert!(empty.atoms.is_none() && empty.node.is_none() && empty.id_tables.is_empty());

    for (table, prefix, name) in
        [("erts_atom_table", "atom", "atom_tab"), ("erts_node_table", "node_table", "node_table")]
    {
        let [a, b, c, d] =
            ["hash", "cmp", "alloc", "free"].map(|it| vm.symbols[&format!("{prefix}_{it}")].0);
        vm.put(vm.symbols[table], &[a, b, c, d, 0, 0, 0, 0, vm.string(name), 63, 0, 0, HEAP.0]);
    }
    vm.put(HEAP, &[0, HEAP.0 + 16, 0, 0, 1, NODE_NAME]);
    vm.put(vm.symbols["erts_this_node"], &[HEAP.0 + 16]);
    let slots_at = vm.operand("erts_ptab_init_table", "str\tx0, [x19, #");
    for (table, size) in [("erts_proc", 1 << 20), ("erts_port", 1 << 16)] {
        vm.put(vm.symbols[table] + slots_at, &[HEAP.0, 0, size, size - 1, size / 8 - 1, 7]);
    }
    // The ranges are in a block of variables that the compiler merged, and have no symbol.
    let [page, offset] =
        ["adrp\tx8, ", "add\tx8, x8, #"].map(|it| vm.operand("erts_init_ranges", it));
    let ranges = BASE + (page - LINKED_AT) + offset;
    vm.put(ranges, &[HEAP.0, 2, 4, HEAP.0 + 16]);

    let globals = vm.inspector().globals;
    assert_eq!(
        (globals.atoms, globals.node),
        (Some(vm.symbols["erts_atom_table"]), Some(NODE_NAME))
    );
    assert_eq!(globals.id_tables.iter().map(|it| it.size).collect::<Vec<_>>(), [1 << 20, 1 << 16]);
    assert!(globals.code_ranges.contains(&ranges), "{:?}", globals.code_ranges);
}

#[test]
fn a_scheduler_is_found_under_any_key_with_its_fields_where_the_vms_code_has_them() {
    let Some(mut vm) = Vm::load() else { return };
    let (pthread, thread_pointer) = (STACK, STACK + 224);
    vm.put(HEAP + 32, &[pthread.0]);
    let kind = HEAP + vm.operand("enif_thread_type", "ldr\tw8, [x0, #");
    let numbers = ["sched_thread_func", "sched_dirty_cpu_thread_func"]
        .map(|function| HEAP + vm.operand(function, "ldr\tx19, [x0, #"));
    for (key, index, expected) in
        [(256, 0, SchedulerKind::Normal), (767, 1, SchedulerKind::DirtyCpu)]
    {
        vm.put(kind, &[index as u64]);
        vm.put(numbers[index], &[3]);
        vm.put(thread_pointer + 8 * key, &[HEAP.0]);
        let found = Schedulers::default().of_thread(Os::MacOs, &vm.memory, thread_pointer);
        assert!(found.is_some_and(|scheduler| scheduler.kind == expected), "{key}");
        vm.put(numbers[index], &[0]);
        vm.put(thread_pointer + 8 * key, &[0]);
    }
}

#[test]
fn the_imports_that_tell_of_a_death_are_where_llvm_objdump_finds_them() {
    let Some(vm) = Vm::load() else { return };
    let flags = ["--macho", "--indirect-symbols"];
    let Some(listing) = llvm("llvm-objdump", &flags, &vm.module.path) else { return };
    let image = MachOImage::at(&vm.memory, BASE).unwrap();
    let imports = Symbols::of(&vm.memory, &image).unwrap().imports();
    let imports: HashMap<_, _> =
        imports.map(|(slot, name)| (vm.memory.read_c_string(name, 256).unwrap(), slot)).collect();
    for name in ["_write", "_fprintf", "_sigaction", "_exit", "__exit"] {
        // Its stub is listed first.
        let line = listing.lines().rfind(|line| line.ends_with(&format!(" {name}"))).expect(name);
        assert_eq!(imports[name.as_bytes()], in_memory(&line[..18]), "{name}");
    }
}

#[test]
fn every_function_is_named_and_left_by_its_unwind_table() {
    let Some(mut vm) = Vm::load() else { return };
    let (record, caller) = (STACK + (16 << 10), vm.instruction("thr_wrapper", "blr\tx23").0 + 4);
    vm.put(record, &[record.0 + 256, caller.0]);
    let (symbols, inspector) = (Symbolizer::default(), vm.inspector());
    let (walk, mut walked) = (vm.walker(&symbols, &inspector), 0);
    for pair in vm.functions.windows(2).filter(|pair| pair[0].0 != pair[1].0) {
        let [(start, name), (end, _)] = pair else { unreachable!() };
        let found =
            symbols.resolve(&vm.module, *end - 4, Detail::Names).pop().and_then(|it| it.function);
        let is_alias = found.as_ref().is_some_and(|it| vm.symbols.get(it) == Some(start));
        assert!(is_alias || found == Some(crate::symbols::demangle(name)), "{name}: {found:?}");

        // The first `bl` after `add x29, sp`, which is in the function's body.
        let word = |at: &Address| vm.memory.read_u32(*at).unwrap();
        let code = (start.0..end.0).step_by(4).map(Address);
        let mut body = code.skip_while(|at| word(at) & 0xff80_03ff != 0x9100_03fd);
        if let Some(call) = body.find(|at| word(at) >> 26 == 0x25) {
            let stack = walk(call, Address(0), record);
            let found = stack.frames.get(1).map(|frame| (frame.pc, frame.found_by));
            assert_eq!(found, Some((caller, FoundBy::UnwindTable)), "{name}");
            walked += 1;
        }
    }
    assert!(walked > 3000, "{walked}");
}

#[test]
fn the_walk_goes_on_from_the_jits_code_to_the_schedulers_thread() {
    const JIT: Address = Address(0x1_1000_0000);
    let Some(mut vm) = Vm::load() else { return };
    let returns = [
        ("process_main", "blr"),
        ("sched_thread_func", "<_process_main>"),
        ("thr_wrapper", "blr\tx23"),
    ];
    let returns = returns.map(|(function, call)| vm.instruction(function, call).0 + 4);
    // The JIT's frame record is above the room that this build's `emit_process_main` makes.
    let mut record = STACK + 16_592;
    for (function, pc) in
        ["process_main", "sched_thread_func", "thr_wrapper"].into_iter().zip(returns)
    {
        let next = record + vm.operand(function, "sub\tsp, sp, #");
        vm.put(record, &[next.0, pc.0]);
        record = next;
    }
    vm.memory.insert(JIT, vec![0; 64]);
    let (symbols, inspector) = (Symbolizer::default(), vm.inspector());
    let stack = vm.walker(&symbols, &inspector)(JIT + 8, Address(0), Address(0));
    let found: Vec<_> = stack.frames[1..].iter().map(|frame| (frame.pc, frame.found_by)).collect();
    assert_eq!(found, [(returns[1], FoundBy::Host), (returns[2], FoundBy::UnwindTable)]);
}
