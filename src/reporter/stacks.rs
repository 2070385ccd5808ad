//! Which pieces of a thread's stack go into the dump.

use std::ops::Range;

use crate::handler::incident::Landmarks;
use crate::handler::privacy;
use crate::handler::small_dump::start_of_stack;
use crate::process::{self, Address, Process};
use crate::unwind::Stack;

/// Enough of the outermost frame for another unwinder to finish on.
const LAST_FRAME: u64 = 512;

/// The pieces, innermost first, `limit` bytes at most in each. A thread has several stacks when a signal
/// or a JIT switched them, and a deep stack gives its two ends.
pub(super) fn pieces(
    stack: &Stack,
    limit: u64,
    process: &Process<'_>,
    landmarks: &Landmarks,
) -> Vec<Range<Address>> {
    let mapping =
        |address| process::mapping_at(process.mappings, address).map(|mapping| mapping.range.end);
    let mut spans: Vec<Range<Address>> = Vec::new();
    for frame in &stack.frames {
        match spans.last_mut() {
            Some(span)
                if frame.sp >= span.start
                    && mapping(span.start).is_none_or(|end| frame.sp <= end) =>
            {
                span.end = span.end.max(frame.sp + LAST_FRAME);
            }
            _ => spans.extend(
                start_of_stack(process.memory, frame.sp).map(|start| start..start + LAST_FRAME),
            ),
        }
    }
    // Where our walk ended early or guessed, a reader with better tables may get further.
    let is_unsure =
        stack.cut_short.is_some() || stack.frames.iter().any(|frame| frame.found_by.is_guess());
    let (count, mut pieces) = (spans.len(), Vec::new());
    for (index, Range { start, mut end }) in spans.into_iter().enumerate().take(4) {
        if is_unsure || index + 1 < count {
            end = end + limit.min(16 << 10);
        }
        end = privacy::end_of_stack_copy(start, end.min(mapping(start).unwrap_or(end)), landmarks);
        match end - start > 2 * limit {
            true => pieces.extend([start..start + limit, Address((end - limit).0 & !7)..end]),
            false => pieces.push(start..end),
        }
    }
    pieces
}
