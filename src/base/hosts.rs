//! How the Erlang VM and Lean announce that they are about to end with status 1.

use super::report::Kind;

/// The function that prints `INTERNAL PANIC` and calls `exit(1)`.
pub(crate) const LEAN_INTERNAL_PANIC: &core::ffi::CStr = c"lean_internal_panic";

/// What a line of the Erlang VM's on standard error says of its death, if anything.
pub(crate) fn announced_death(line: &[u8]) -> Option<Kind> {
    let line = str::from_utf8(line).ok()?;
    // From `index.c`, OTP 25 to 29: the table of atoms, modules or exports is full.
    let is_table_full = line.starts_with("no more index entries in ") && line.contains(" (max=");
    failed_allocation(line).map(|_| Kind::OutOfMemory).or(is_table_full.then_some(Kind::Abort))
}

/// The size in the message of `erts_alc_fatal_error` (`erl_alloc.c`, OTP 25 to 29).
pub(crate) fn failed_allocation(line: &str) -> Option<u64> {
    let (allocator, rest) = line.split_once(": Cannot ")?;
    let rest = rest.strip_prefix("re").unwrap_or(rest).strip_prefix("allocate ")?;
    let (size, _) = rest.split_once(" bytes of memory (of type \"")?;
    size.parse().ok().filter(|_| allocator.ends_with("_alloc") && !allocator.contains(' '))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_vms_own_words_announce_a_death() {
        let line = r#"ll_alloc: Cannot reallocate 96 bytes of memory (of type "x")."#;
        assert_eq!(failed_allocation(line), Some(96));
        assert_eq!(announced_death(line.as_bytes()), Some(Kind::OutOfMemory));
        assert_eq!(announced_death(format!("peer said {line}").as_bytes()), None);
        assert_eq!(announced_death(b"Kernel pid terminated (application_controller)"), None);
    }
}
