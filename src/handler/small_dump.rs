//! The handler's minidump: one thread, its stack, and the modules.

use super::guard::{self, OwnMemory};
use super::incident::{Incident, Plan};
use super::minidump::{Module, Region, Writer, stream};
use super::privacy::{self, Content, Secrets};
use super::{modules, os};
use crate::base::report::Kind;
use crate::base::text::Text;
use crate::base::{Address, Memory};

const CAPACITY: usize = 1 << 20;
/// How much is copied of each end of the stack.
const STACK_COPY: u64 = 32 << 10;
/// Leaf functions keep data this far below the stack pointer.
pub(crate) const RED_ZONE: u64 = 128;
const MOST_MODULES: usize = 2048;

/// The buffers for a dump. All zeros is valid.
pub(super) struct SmallDump {
    file: Text<CAPACITY>,
    modules: [Module; MOST_MODULES],
    stack: [u8; STACK_COPY as usize],
}

impl SmallDump {
    pub fn as_bytes(&self) -> &[u8] {
        self.file.as_bytes()
    }

    /// `facts` is a report in JSON whose thread has no frames. A step that faults costs only its streams.
    pub fn write(&mut self, incident: &Incident, plan: &Plan, secrets: &Secrets, facts: &[u8]) {
        self.file.truncate(0);
        let dump = &mut Writer::new(&mut self.file, (incident.time.0 / 1_000_000) as u32, &[]);
        dump.system_info(incident.registers.arch, os::MINIDUMP_PLATFORM, &[]);
        dump.process_id(incident.pid);
        let mut count = 0;
        guard::attempt(|| count = add_modules(dump, &mut self.modules, plan, secrets));
        let modules = self.modules.get(..count).unwrap_or_default();
        guard::attempt(|| {
            let starts = stack_ends(incident, plan).map(|it| it.filter(|_| secrets.is_complete()));
            let stacks = starts.map(|start| {
                let start = start?;
                let copy = copy_stack(&mut self.stack, start, modules, plan, secrets);
                (!copy.is_empty()).then(|| Region { start, bytes: dump.bytes(copy) })
            });
            add_thread(dump, incident, stacks);
        });
        dump.raw_stream(stream::EVIDENCE, &[br#"{"stacks":{},"facts":"#, facts, b"}"]);
    }
}

/// Returns how many of `entries` it filled.
fn add_modules(
    dump: &mut Writer<'_>,
    entries: &mut [Module],
    plan: &Plan,
    secrets: &Secrets,
) -> usize {
    // Half of the cap is left for the stack and the facts.
    let limit = plan.settings.max_dump_size.min(CAPACITY as u64) / 2;
    let mut count = 0;
    for (image, mut path) in modules::loaded(&OwnMemory, &plan.landmarks) {
        let Some((earlier, [entry, ..])) = entries.split_at_mut_checked(count) else { break };
        if dump.size_with(count) > limit {
            break;
        }
        secrets.blank(path.as_bytes_mut(), Content::Path);
        let path = path.as_bytes();
        // Readers drop a module that overlaps another, and the vDSO can lie in a hole in the loader.
        let size = earlier.iter().map(|it| it.base - image.base).fold(image.size, u64::min);
        let code_view = os::code_view(image.build_id.as_bytes(), path);
        let code_view = if image.build_id.is_empty() { &[] } else { code_view.as_bytes() };
        *entry = dump.module(image.base, size, path, code_view);
        count = count.wrapping_add(1);
    }
    dump.module_list(entries.get(..count).unwrap_or_default());
    count
}

fn add_thread(dump: &mut Writer<'_>, incident: &Incident, [inner, outer]: [Option<Region>; 2]) {
    let thread = dump.thread(incident.thread, &incident.registers, inner.unwrap_or_default());
    dump.thread_list(&[thread]);
    match (inner, outer) {
        (Some(inner), Some(outer)) => dump.memory_list(&[inner, outer]),
        _ => dump.memory_list(inner.or(outer).as_slice()),
    }
    let address = incident.fault.known_address().unwrap_or_default();
    dump.exception(&thread, os::exception_code(incident), address);
}

/// The stack from `start` on, without its secrets.
fn copy_stack<'a>(
    buffer: &'a mut [u8],
    start: Address,
    modules: &[Module],
    plan: &Plan,
    secrets: &Secrets,
) -> &'a [u8] {
    let end = privacy::end_of_stack_copy(start, start + STACK_COPY, &plan.landmarks);
    let size =
        OwnMemory.read_some(start, buffer.get_mut(..(end - start) as usize).unwrap_or_default());
    let copy = buffer.get_mut(..size).unwrap_or_default();
    secrets.blank(copy, Content::Stack);
    if plan.settings.scrub_stacks {
        let is_code = |word: Address| modules.iter().any(|it| word - it.base < it.size.into());
        privacy::scrub(copy, |word| (start..end).contains(&word) || is_code(word));
    }
    copy
}

/// The first readable address of the stack at `sp`, which after an overflow is above `sp`.
pub(crate) fn start_of_stack(memory: &dyn Memory, sp: Address) -> Option<Address> {
    let pages = (1..=256u64).map(|page| Address(sp.0 & !4095) + page.wrapping_mul(4096));
    let starts = [Address((sp - RED_ZONE).0 & !7), Address(sp.0 & !7)].into_iter().chain(pages);
    starts.into_iter().find(|&start| memory.read_u32(start).is_some())
}

/// Where the copies of the inner end and, after an overflow, the outer end begin.
fn stack_ends(incident: &Incident, plan: &Plan) -> [Option<Address>; 2] {
    let inner = start_of_stack(&OwnMemory, incident.registers.sp());
    let top = os::top_of_stack(incident, &plan.landmarks);
    let outer = inner.filter(|_| incident.kind == Kind::StackOverflow).and_then(|inner| {
        let start = Address((top - STACK_COPY).0 & !7).max(inner + STACK_COPY);
        (start < top).then_some(start)
    });
    [inner, outer]
}
