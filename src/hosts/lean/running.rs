//! The declaration that a thread is working on, read while Lean runs. Nothing here allocates.
//!
//! Lean gives a thread new standard streams over a buffer for each command, and for each proof or
//! kernel check that it runs as a task (`IO.FS.withIsolatedStreams`, in Lean/Language/Lean.lean and
//! Lean/CoreM.lean, 4.33). So such a stream is there just while a declaration is being worked on.

use super::objects::Object;
use crate::base::call::Call;
use crate::process::{Address, Memory};

/// `IO.FS.Stream` has this many fields, all closures. The second is `read`.
const STREAM_FIELDS: u8 = 6;
const REF_TAG: u8 = 253;

/// `holder` is a word of Lean's thread-local data. Those of the streams point to a pointer to one.
pub(crate) fn declaration(memory: &dyn Memory, holder: Address) -> Option<Call> {
    (holder.0 >= 1 << 16 && holder.0.is_multiple_of(8)).then_some(())?;
    let record = memory.read_address(holder)?;
    let stream = Object::new(memory, record.0).constructor(0, STREAM_FIELDS)?;
    // A closure's first argument follows its function and its arity. A file's stream has a handle there.
    let (captured, _) = stream.field(1).filter(|read| read.is_closure())?.field(2)?.shape()?;
    (captured == REF_TAG).then_some(())?;
    let mut words = [[0; 8]; 1 + STREAM_FIELDS as usize];
    memory.read(record, words.as_flattened_mut())?;
    // The header has a count of references, which changes.
    Some(Call::new(holder, record, &words.map(u64::from_le_bytes), 0b111_1110))
}
