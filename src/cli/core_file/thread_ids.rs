//! The threads' ids as the process knew them, which is how its locks name their owners.

use std::collections::BTreeSet;

use crate::process::{Arch, Process, Thread};
use crate::symbols::Symbolizer;

/// gdb outside a container writes the ids that it sees. glibc has the inner ones in each thread's
/// record, whose layout it publishes for debuggers (2.36, nptl_db/structs.def).
pub(super) fn renumber(
    threads: &mut [Thread],
    process: &Process<'_>,
    symbols: &Symbolizer,
) -> Option<()> {
    let Process { arch, modules, memory, .. } = *process;
    let published = |name, offset| {
        let is_glibc = |name: String| name.starts_with("libc.so") || name.starts_with("libpthread");
        let mut holders = modules.iter().filter(|module| is_glibc(module.name()));
        let (address, _) = holders.find_map(|module| symbols.find(module, name))?;
        memory.read_u32(address + offset).map(u64::from)
    };
    // A field is described by its size, its count and its offset.
    let field = published("_thread_db_pthread_tid", 8)?;
    let below = if arch == Arch::Aarch64 { published("_thread_db_sizeof_pthread", 0)? } else { 0 };
    let id = |thread: &Thread| memory.read_u32(thread.thread_pointer? - below + field);
    let ids: Vec<_> = threads.iter().map(id).collect::<Option<_>>()?;
    // A thread that glibc did not start shares another's record, and one that is ending has no id.
    let distinct: BTreeSet<_> = ids.iter().filter(|&&id| id as i32 > 0).collect();
    (distinct.len() == ids.len()).then_some(())?;
    threads.iter_mut().zip(ids).for_each(|(thread, id)| thread.id = id.into());
    Some(())
}
