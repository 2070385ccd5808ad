//! Which check failed, when a process aborted.

use super::{Kind, Report};

/// The check that called `abort` is within this many frames of the top.
const NEAR_TOP: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailedCheck {
    /// One of the allocator's checks of its own records.
    Heap,
    StackCanary,
    /// One that `_FORTIFY_SOURCE` adds.
    Bounds,
    Assertion,
}

impl FailedCheck {
    /// The stack decides. The message counts only where the check's function has no name, as in a
    /// stripped C library.
    pub fn of(report: &Report) -> Option<Self> {
        let frames = report.crashed_frames().iter().take(NEAR_TOP);
        let on_stack = frames.filter_map(|frame| frame.function.as_deref()).find_map(Self::made_by);
        on_stack
            .or_else(|| Self::announced_by(&report.message))
            .filter(|_| report.kind == Kind::Abort)
    }

    fn made_by(function: &str) -> Option<Self> {
        let name = function.trim_start_matches("__GI_").trim_start_matches('_');
        match name.split(['@', '.']).next()? {
            "malloc_printerr" => Some(Self::Heap),
            "stack_chk_fail" => Some(Self::StackCanary),
            "chk_fail" | "fdelt_chk" => Some(Self::Bounds),
            "assert_fail" | "assert_rtn" => Some(Self::Assertion),
            _ => None,
        }
    }

    /// Whether the allocator's complaint is of the very block that it was given.
    pub fn blames_argument(message: &str) -> bool {
        let words = ["invalid pointer", "double free", "free(): invalid size", "was not allocated"];
        words.iter().any(|it| message.contains(it))
    }

    /// Knows the forms that the allocators of glibc and macOS print, and those of assertions.
    fn announced_by(message: &str) -> Option<Self> {
        const GLIBC_HEAP: [&str; 6] = [
            "munmap_chunk(): ",
            "free(): ",
            "malloc(): ",
            "realloc(): ",
            "double free ",
            "corrupted ",
        ];
        const ASSERTION: [&str; 4] =
            ["Assertion `", "Assertion '", "Assertion failed", "assertion failed"];
        if GLIBC_HEAP.iter().any(|start| message.starts_with(start))
            || message.contains(") malloc: ")
        {
            Some(Self::Heap)
        } else {
            ASSERTION.iter().any(|form| message.contains(form)).then_some(Self::Assertion)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{crash, native};
    use super::FailedCheck::*;
    use super::*;

    #[test]
    fn words_inside_a_message_do_not_name_a_check() {
        for (function, message, check) in [
            (
                "__assert_fail",
                "a.c:1: f: Assertion `!corrupted && free() == 0' failed.",
                Some(Assertion),
            ),
            ("__GI___assert_fail", "(withheld)", Some(Assertion)),
            ("malloc_printerr", "munmap_chunk(): invalid pointer", Some(Heap)),
            ("abort", "double free or corruption (!prev)", Some(Heap)),
            ("__stack_chk_fail", "*** stack smashing detected ***", Some(StackCanary)),
            ("abort", "the Erlang VM aborted after printing: corrupted index", None),
        ] {
            let report = crash(Kind::Abort, message, vec![native(function, "libc.so.6")]);
            assert_eq!(FailedCheck::of(&report), check, "{message}");
        }
    }
}
