//! A library's call of its own function, which the loader bound to another module's of the same name.

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol, RelocationTarget};

use crate::process::{self, Module, Process};
use crate::report::{Fact, guest_modules};
use crate::symbols::{Symbolizer, demangle};
use crate::unwind::{RawFrame, Stack};

/// The wrong function has faulted within this many frames of the top.
const NEAR_TOP: usize = 8;

/// The fact `name_clash`: which function, and which two modules.
pub(super) fn find(process: &Process<'_>, stack: &Stack, symbols: &Symbolizer) -> Option<Fact> {
    let module = |frame: &RawFrame| process::module_at(process.modules, frame.code_address());
    let open = |module: &Module| ElfFile64::<LittleEndian>::parse(symbols.binary(module)?).ok();
    let pairs = stack.frames.windows(2).take(NEAR_TOP);
    pairs.take_while(|pair| !pair[1].found_by.is_guess()).find_map(|pair| {
        let (callee, caller) = (module(&pair[0])?, module(&pair[1])?);
        // The C and C++ libraries mean their `malloc` and `new` to be replaced.
        let is_guest = || !guest_modules(std::slice::from_ref(caller)).is_empty();
        (callee.base != caller.base && is_guest()).then_some(())?;
        let (theirs, ours) = (open(callee)?, open(caller)?);
        let linked_base = theirs.segments().next()?.address();
        let linked = (pair[0].code_address() - callee.base).wrapping_add(linked_base);
        let running = theirs
            .dynamic_symbols()
            .filter(|it| it.is_definition() && linked.wrapping_sub(it.address()) < it.size());
        let names: Vec<_> = running.filter_map(|it| it.name().ok()).collect();
        // C++'s inline functions are weak, and are meant to be shared.
        let own = ours.dynamic_symbols().find(|it| {
            it.is_definition() && !it.is_weak() && it.name().is_ok_and(|it| names.contains(&it))
        })?;
        // A wrapper that looks the real function up has no relocation for it.
        let target = RelocationTarget::Symbol(own.index());
        ours.dynamic_relocations()?.find(|(_, it)| it.target() == target)?;
        let (name, ours, theirs) = (demangle(own.name().ok()?), caller.name(), callee.name());
        Some(Fact::new(
            "name_clash",
            format!("{ours} defines {name}, but its call went to the one in {theirs}"),
        ))
    })
}
