//! Puts the reporter's minidump together, within its cap on size.
//!
//! minidump-writer cannot do this on Linux: it stops the process with SIGSTOP, which the parent sees,
//! and it copies the whole environment and stacks of any size.

use super::{Dump, THREAD_BYTES, annotations};
use crate::analysis::Evidence;
use crate::handler::minidump::{Region, Sink, Writer, stream};
use crate::handler::os;
use crate::report::Report;

impl Sink for Vec<u8> {
    fn append(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }

    fn written(&mut self) -> &mut [u8] {
        self
    }
}

impl Dump {
    /// The file, and a line for `missing` if the cap kept anything out. What goes in first matters most.
    pub fn encode(
        &self,
        evidence: &Evidence,
        report: &Report,
        json: &[u8],
        cap: u64,
    ) -> (Vec<u8>, Option<String>) {
        let evidence = serde_json::to_vec(evidence).unwrap_or_default();
        let stacks: usize = self.stacks.iter().map(|(_, bytes)| bytes.len()).sum();
        let threads = self.threads.len() * THREAD_BYTES as usize;
        let size = stacks + threads + evidence.len() + json.len() + self.maps.len() + (32 << 10);
        let mut file = Vec::with_capacity(size.min(cap as usize));
        let body = self.system_streams.as_ref().map_or(&[][..], |streams| streams.body());
        let dump = &mut Writer::new(&mut file, (self.incident.time.0 / 1_000_000) as u32, body);
        dump.process_id(self.incident.pid);
        self.write_threads(dump);
        let mut is_whole = self.has_every_thread;
        if let Some(system) = &self.system_streams {
            system.streams.iter().for_each(|&(kind, location)| dump.register(kind, location));
        } else {
            let arch = self.incident.registers.arch;
            dump.system_info(arch, os::MINIDUMP_PLATFORM, self.os_version.as_bytes());
            is_whole &= self.write_modules(dump, cap * 3 / 4);
        }

        let ours = [(stream::EVIDENCE, evidence.as_slice()), (stream::REPORT, json)];
        // Breakpad's stream. That of the environment is left out on purpose.
        const LINUX_MAPS: u32 = 0x4767_0009;
        let maps = (!self.maps.is_empty()).then_some((LINUX_MAPS, self.maps.as_slice()));
        for (kind, bytes) in ours.into_iter().chain(maps) {
            const MOST_PADDING: u64 = 8;
            match dump.size_with(0) + bytes.len() as u64 + MOST_PADDING <= cap {
                true => dump.raw_stream(kind, &[bytes]),
                false => is_whole = false,
            }
        }
        annotations::write(dump, report, cap);
        let left_out = "part of crash.dmp: it would have passed LASTGASP_MAX_DUMP_SIZE";
        (file, (!is_whole).then(|| left_out.into()))
    }

    fn write_threads(&self, dump: &mut Writer<'_>) {
        let code = self.code.iter().filter(|(_, bytes)| !bytes.is_empty());
        let mut regions: Vec<_> = (self.stacks.iter().chain(code))
            .map(|(start, bytes)| Region { start: *start, bytes: dump.bytes(bytes) })
            .collect();
        regions.sort_by_cached_key(|region| region.start.0);
        let (mut threads, mut names) = (Vec::new(), Vec::new());
        for (thread, stack) in &self.threads {
            let Some(registers) = &thread.registers else { continue };
            let stack = regions.binary_search_by_key(stack, |region| Some(region.start));
            let stack = stack.map(|index| regions[index]).unwrap_or_default();
            threads.push(dump.thread(thread.id, registers, stack));
            let name = thread.name.as_ref().map(|name| dump.string(name.as_bytes()));
            names.extend(name.map(|name| (thread.id as u32, name)));
        }
        if let Some(marked) = threads.first() {
            let address = self.incident.fault.known_address().unwrap_or_default();
            dump.exception(marked, os::exception_code(&self.incident), address);
        }
        dump.thread_list(&threads);
        dump.thread_names(&names);
        dump.memory_list(&regions);
    }

    /// Returns whether all of them fitted below the offset `limit`.
    fn write_modules(&self, dump: &mut Writer<'_>, limit: u64) -> bool {
        let mut entries = Vec::new();
        for module in &self.modules {
            if dump.size_with(entries.len()) > limit {
                break;
            }
            let path = module.path.as_os_str().as_encoded_bytes();
            let code_view = os::code_view(&module.build_id, path);
            let code_view = if module.build_id.is_empty() { &[] } else { code_view.as_bytes() };
            entries.push(dump.module(module.base, module.size, path, code_view));
        }
        dump.module_list(&entries);
        entries.len() == self.modules.len()
    }
}
