//! Stage 0's minidump: one thread, its stack, and the modules.
//!
//! The layouts are those of minidump-common 0.26, src/format.rs.

use super::guard::OwnMemory;
use super::incident::{Incident, Plan};
use super::privacy::{self, Content, Secrets};
use super::text::{Text, characters, copy};
use super::{context, modules, os};
use crate::analysis::EVIDENCE_STREAM;
use crate::process::{Address, Memory};
use crate::report::Kind;

const CAPACITY: usize = 1 << 20;
const STREAMS: u32 = 7;
const HEADER_BYTES: usize = 32;
const END_OF_STACK: u64 = 32 << 10;
/// Leaf functions keep data this far below the stack pointer.
pub(crate) const RED_ZONE: u64 = 128;
const MOST_MODULES: usize = 2048;

/// A size and an offset in the file.
type Location = [u32; 2];

pub(super) struct SmallDump {
    bytes: Text<CAPACITY>,
    streams: usize,
    /// Base, size, name and build id of each module.
    modules: [(Address, u32, u32, Location); MOST_MODULES],
    module_count: usize,
}

impl SmallDump {
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.as_bytes()
    }

    /// Writes the header. From here on the dump is valid after each further step.
    pub fn begin(&mut self, incident: &Incident) {
        (self.streams, self.module_count) = (0, 0);
        self.bytes.truncate(0);
        self.bytes.push(b"MDMP");
        self.words(&[
            0xa793,
            STREAMS,
            HEADER_BYTES as u32,
            0,
            (incident.time.0 / 1_000_000) as u32,
            0,
            0,
        ]);
        (0..STREAMS).for_each(|_| self.words(&[0; 3]));

        let no_text = self.string(&[]);
        self.stream(7, |dump| {
            let architecture = context::architecture(incident.registers.arch).into();
            dump.words(&[architecture, 1 << 16, 0, 0, 0, os::MINIDUMP_PLATFORM, no_text, 0]);
            dump.words(&[0; 6]);
        });
        self.stream(15, |dump| dump.words(&[24, 1, incident.pid, 0, 0, 0]));
    }

    pub fn add_modules(&mut self, plan: &Plan, secrets: &Secrets) {
        // Half of the cap is left for the stack and the facts.
        let limit = (plan.settings.max_dump_size as usize).min(CAPACITY) / 2;
        for mut module in modules::loaded(&OwnMemory, &plan.landmarks) {
            secrets.blank(module.path.as_bytes_mut(), Content::Path);
            if self.bytes.len().saturating_add(self.module_count.saturating_mul(108)) > limit {
                break;
            }
            let name = self.string(module.path.as_bytes());
            let build_id = self.place(|dump| {
                if !module.image.build_id.is_empty() {
                    let (id, path) = (module.image.build_id.as_bytes(), module.path.as_bytes());
                    dump.bytes.push(os::code_view(id, path).as_bytes());
                }
            });
            // Readers drop a module that overlaps another, and the vDSO can lie in a hole in the loader.
            let earlier = self.modules.iter().take(self.module_count);
            let size = earlier.map(|it| it.0 - module.image.base).fold(module.image.size, u64::min);
            if let Some(slot) = self.modules.get_mut(self.module_count) {
                *slot = (module.image.base, size as u32, name, build_id);
                self.module_count = self.module_count.wrapping_add(1);
            }
        }
        self.stream(4, |dump| {
            dump.words(&[dump.module_count as u32]);
            for index in 0..dump.module_count {
                let (base, size, name, build_id) =
                    dump.modules.get(index).copied().unwrap_or_default();
                dump.address(base);
                dump.words(&[size, 0, 0, name]);
                dump.words(&[0; 13]);
                dump.words(&build_id);
                dump.words(&[0; 6]);
            }
        });
    }

    /// No memory is copied unless all the secrets are known.
    pub fn add_thread(&mut self, incident: &Incident, plan: &Plan, secrets: &Secrets) {
        let context =
            self.place(|dump| dump.bytes.push(context::encode(&incident.registers).as_bytes()));
        let [inner, outer] = stack_ends(incident, plan).map(|start| {
            let copied = start
                .filter(|_| secrets.is_complete())
                .map(|start| self.stack(start, plan, secrets));
            (start.unwrap_or_default(), copied.unwrap_or_default())
        });
        let descriptor = |dump: &mut Self, (start, location): (Address, Location)| {
            dump.address(start);
            dump.words(&location);
        };
        self.stream(3, |dump| {
            dump.words(&[1, incident.thread as u32, 0, 0, 0, 0, 0]);
            descriptor(dump, inner);
            dump.words(&context);
        });
        self.stream(5, |dump| {
            let pieces = [inner, outer].into_iter().filter(|(_, [size, _])| *size > 0);
            dump.words(&[pieces.clone().count() as u32]);
            pieces.for_each(|piece| descriptor(dump, piece));
        });
        self.stream(6, |dump| {
            let (code, flags) = os::exception_code(incident);
            dump.words(&[incident.thread as u32, 0, code, flags, 0, 0]);
            dump.address(incident.fault.known_address().unwrap_or_default());
            dump.words(&[0; 32]);
            dump.words(&context);
        });
    }

    /// `facts` is a report in JSON whose thread has no frames.
    pub fn add_evidence(&mut self, facts: &[u8]) {
        self.stream(EVIDENCE_STREAM, |dump| {
            [br#"{"stacks":{},"facts":"#, facts, b"}"]
                .into_iter()
                .for_each(|part| dump.bytes.push(part));
        });
    }

    fn stack(&mut self, start: Address, plan: &Plan, secrets: &Secrets) -> Location {
        let end = privacy::end_of_stack_copy(start, start + END_OF_STACK, &plan.landmarks);
        let modules = self.modules.get(..self.module_count).unwrap_or_default();
        let is_address = |word: Address| {
            (start..end).contains(&word)
                || modules.iter().any(|&(base, size, ..)| word - base < size.into())
        };
        let offset = self.bytes.len();
        let size = self.bytes.fill((end - start) as usize, |room| {
            let size = OwnMemory.read_some(start, room);
            secrets.blank(room, Content::Stack);
            if plan.settings.scrub_stacks {
                privacy::scrub(room, is_address);
            }
            size
        });
        [size as u32, offset as u32]
    }

    fn stream(&mut self, kind: u32, write: impl FnOnce(&mut Self)) {
        let [size, offset] = self.place(write);
        for (index, word) in [kind, size, offset].into_iter().enumerate() {
            let at = self
                .streams
                .wrapping_mul(3)
                .wrapping_add(index)
                .wrapping_mul(4)
                .wrapping_add(HEADER_BYTES);
            copy(self.bytes.as_bytes_mut().get_mut(at..).unwrap_or_default(), &word.to_le_bytes());
        }
        self.streams = self.streams.wrapping_add(1);
    }

    fn string(&mut self, text: &[u8]) -> u32 {
        let [_, offset] = self.place(|dump| {
            dump.words(&[
                (characters(text).map(char::len_utf16).sum::<usize>() as u32).wrapping_mul(2)
            ]);
            for character in characters(text).chain(['\0']) {
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| dump.bytes.push(&unit.to_le_bytes()));
            }
        });
        offset
    }

    fn place(&mut self, write: impl FnOnce(&mut Self)) -> Location {
        let padding = self.bytes.len().wrapping_neg() % 8;
        self.bytes.push([0; 8].get(..padding).unwrap_or_default());
        let offset = self.bytes.len();
        write(self);
        [self.bytes.len().wrapping_sub(offset) as u32, offset as u32]
    }

    fn words(&mut self, words: &[u32]) {
        words.iter().for_each(|word| self.bytes.push(&word.to_le_bytes()));
    }

    fn address(&mut self, address: Address) {
        self.bytes.push(&address.0.to_le_bytes());
    }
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
        let start = Address((top - END_OF_STACK).0 & !7).max(inner + END_OF_STACK);
        (start < top).then_some(start)
    });
    [inner, outer]
}
