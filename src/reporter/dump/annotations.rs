//! The annotations and the cause as Crashpad's stream, which other readers of minidumps show.
//!
//! The layout is `MINIDUMP_CRASHPAD_INFO` in minidump-common 0.26, src/format.rs.

use crate::handler::minidump::Writer;
use crate::report::Report;

const CRASHPAD_INFO: u32 = 0x4350_0001;
/// More than the stream takes beside its texts, and than each entry does.
const OVERHEAD: usize = 80;

/// Writes nothing if the file would pass `cap`: the report inside has the same facts.
pub(super) fn write(dump: &mut Writer<'_>, report: &Report, cap: u64) {
    let ours = [
        ("lastgasp.kind", report.kind.name()),
        ("lastgasp.cause", &report.message),
        ("lastgasp.signature", &report.signature),
    ];
    let users = report.annotations.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let entries: Vec<_> = users.chain(ours).collect();
    let size: usize = entries.iter().map(|(key, value)| key.len() + value.len() + OVERHEAD).sum();
    if dump.size_with(0) + (size + OVERHEAD) as u64 > cap {
        return;
    }
    let mut table = (entries.len() as u32).to_le_bytes().to_vec();
    for text in entries.iter().flat_map(|&(key, value)| [key, value]) {
        let string = [&(text.len() as u32).to_le_bytes(), text.as_bytes(), &[0]].concat();
        table.extend(dump.bytes(&string).offset.to_le_bytes());
    }
    let table = dump.bytes(&table);
    let (version, ids, no_modules) = (1u32.to_le_bytes(), [0; 32], [0; 8]);
    let (size, offset) = (table.size.to_le_bytes(), table.offset.to_le_bytes());
    dump.raw_stream(CRASHPAD_INFO, &[&version, &ids, &size, &offset, &no_modules]);
}
