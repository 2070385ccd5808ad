//! Why Lean ended itself, where the signal or the exit status does not say.

use serde::Serialize;

use super::objects::words;
use super::runtime::Runtime;
use crate::process::{Address, MemoryExt, Process};
use crate::report::Kind;
use crate::unwind::{MachineCode, RawFrame};

/// The frames between `exit` or `abort` and the code that gave up are fewer than this.
const NEAR_TOP: usize = 24;
const LONGEST_MESSAGE: usize = 512;

/// Prefixes of the texts in runtime/exception.cpp (4.33). Uncaught, they end in `std::terminate`.
const LIMIT_EXCEPTIONS: [(&str, Kind); 2] = [
    ("deep recursion was detected at '", Kind::StackOverflow),
    ("excessive memory consumption detected at '", Kind::OutOfMemory),
];

#[derive(Clone, Debug, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(super) struct Death {
    pub kind: Kind,
    pub message: String,
}

impl Death {
    /// `frames` are those of a thread that called `exit` or `abort`.
    pub fn read(process: &Process<'_>, frames: &[RawFrame], runtime: &Runtime) -> Option<Self> {
        let frames = &frames[..frames.len().min(NEAR_TOP)];
        internal_panic(process, frames, runtime).or_else(|| uncaught_limit(process, frames))
    }
}

/// The text is gone from the registers by now, but the caller's code shows which one it passed.
fn internal_panic(process: &Process<'_>, frames: &[RawFrame], runtime: &Runtime) -> Option<Death> {
    let code = MachineCode::of(process);
    let text = frames.iter().find_map(|frame| {
        let callee = code.callee(frame)?;
        if callee == runtime.internal_panic.start {
            let text =
                process.memory.read_c_string(code.constant_argument(frame)?, LONGEST_MESSAGE);
            return String::from_utf8(text?).ok();
        }
        let fixed = runtime.fixed_panics.iter().find(|(function, _)| *function == callee);
        fixed.map(|(_, text)| text.to_string())
    });
    let panicking =
        frames.iter().any(|frame| runtime.internal_panic.contains(&frame.code_address()));
    let text =
        text.or_else(|| panicking.then(|| "see Lean's standard error for the text".into()))?;
    let kind = if text.starts_with("out of memory") { Kind::OutOfMemory } else { Kind::Abort };
    Some(Death { kind, message: format!("INTERNAL PANIC: {text}") })
}

/// The frames from `std::terminate` to the thrower still point to the exception's text.
fn uncaught_limit(process: &Process<'_>, frames: &[RawFrame]) -> Option<Death> {
    let (start, end) = (frames.first()?.sp, frames.last()?.sp);
    words(process.memory, start, (end - start).min(16 << 10)).into_iter().find_map(|word| {
        let bytes = process.memory.read_up_to(Address(word), 96);
        let text = String::from_utf8_lossy(&bytes);
        LIMIT_EXCEPTIONS.iter().find_map(|&(opening, kind)| {
            let (place, _) = text.strip_prefix(opening)?.split_once('\'')?;
            Some(Death { kind, message: format!("{opening}{place}', and nothing caught it") })
        })
    })
}
