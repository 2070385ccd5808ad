//! The C library's locks, from the futex that a thread waits on.
//!
//! The layouts are those of `struct_mutex.h` and `struct_rwlock.h` in glibc 2.17 to 2.41, and of
//! `pthread_impl.h` in musl 1.2, on both 64-bit CPUs.

use crate::process::{Address, Memory};

// Linux 6.1, include/uapi/linux/futex.h and include/linux/threads.h.
const PRIVATE: u32 = 128;
const CLOCK_REALTIME: u32 = 256;
const WAITS: [u32; 2] = [0, 9];
const LOCKS_WITH_PRIORITY: [u32; 2] = [6, 13];
const HAS_WAITERS: u32 = 1 << 31;
const THREAD_IDS: std::ops::RangeInclusive<u32> = 1..=4 << 20;

/// A word that a thread is waiting on.
#[derive(Clone, Copy)]
pub(crate) struct Futex {
    pub address: Address,
    value: u32,
    is_private: bool,
}

/// Where a lock starts, and the thread that holds it if it records one.
pub(crate) type Lock = (Address, Option<u64>);

impl Futex {
    /// `None` unless these can be the arguments of a wait that is still going on.
    pub fn of([address, operation, expected]: [u64; 3], memory: &dyn Memory) -> Option<Self> {
        let (address, operation) = (Address(address), u32::try_from(operation).ok()?);
        let value = memory.read_u32(address).filter(|_| address.0.is_multiple_of(4))?;
        let command = operation & !(PRIVATE | CLOCK_REALTIME);
        // With all zeros it is more likely a short `nanosleep`.
        let waits = WAITS.contains(&command) && value == expected as u32 && operation | value != 0;
        let locks = LOCKS_WITH_PRIORITY.contains(&command) && value & HAS_WAITERS != 0;
        (waits || locks).then_some(Self { address, value, is_private: operation & PRIVATE != 0 })
    }

    /// The `pthread_mutex_t` that the word is part of, if it looks like one.
    pub fn mutex(self, memory: &dyn Memory) -> Option<Lock> {
        const GLIBC_CONTENDED: u32 = 2;
        const GLIBC_ROBUST_OR_INHERITING: u32 = 16 | 32;
        const MUSL_BUSY: u32 = 16;
        let field = |offset: i64| memory.read_u32(self.address + offset as u64);
        let in_word = self.value.checked_sub(HAS_WAITERS).and_then(thread_id);
        if self.address.0.is_multiple_of(8) {
            let (owner, users, kind) = (field(8)?, field(12)?, field(16)?);
            (1..1 << 16).contains(&users).then_some(())?;
            let owner = match kind & GLIBC_ROBUST_OR_INHERITING {
                0 if self.value == GLIBC_CONTENDED && kind < 1 << 10 => thread_id(owner),
                0 => None,
                _ => in_word,
            };
            return Some((self.address, Some(owner?)));
        }
        // musl's plain mutex has a constant where the other types have their owner.
        let kind = field(-4).filter(|&kind| kind < 256)?;
        match in_word? {
            owner if kind & 15 != 0 => Some((self.address - 4, Some(owner))),
            constant => (constant == u64::from(MUSL_BUSY)).then_some((self.address - 4, None)),
        }
    }

    /// For a thread in glibc's `pthread_rwlock_*`. Only a writer is recorded.
    pub fn glibc_rwlock(self, memory: &dyn Memory) -> Lock {
        const WRITER: u64 = 24;
        // Writers queue on the fourth word. The third, or for a large value the first, is the phase.
        let start = match self.address.0 % 8 {
            4 => self.address - 12,
            _ if self.value < 4 => self.address - 8,
            _ => return (self.address, None),
        };
        (start, memory.read_u32(start + WRITER).and_then(thread_id))
    }

    /// The thread that is being joined, if any has this id. The kernel clears the word when it ends.
    pub fn joined_thread(self) -> Option<u64> {
        thread_id(self.value).filter(|_| !self.is_private)
    }
}

fn thread_id(value: u32) -> Option<u64> {
    THREAD_IDS.contains(&value).then_some(value.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Regions;

    /// The owner that is found in a lock with these words, by a thread that waits on one of them.
    fn owner(words: &[u32], index: usize) -> Option<Option<u64>> {
        let bytes = words.iter().chain(&[0; 8]).flat_map(|word| word.to_le_bytes());
        let memory = Regions::of(Address(0x1000), bytes.collect());
        let arguments = [0x1000 + 4 * index as u64, 128, words[index].into()];
        let (start, owner) = Futex::of(arguments, &memory)?.mutex(&memory)?;
        assert_eq!(start, Address(0x1000));
        Some(owner)
    }

    #[test]
    fn only_a_mutex_gives_an_owner() {
        assert_eq!(owner(&[2, 0, 4711, 1, 0], 0), Some(Some(4711)), "glibc");
        assert_eq!(owner(&[HAS_WAITERS | 4711, 1, 4711, 1, 144], 0), Some(Some(4711)), "robust");
        assert_eq!(owner(&[1, HAS_WAITERS | 4711, 1], 1), Some(Some(4711)), "musl, recursive");
        assert_eq!(owner(&[0, HAS_WAITERS | 16, 1], 1), Some(None), "musl, plain");
        assert_eq!(owner(&[2, 0, 1, 0, 0], 0), None, "an arena of malloc");
        assert_eq!(owner(&[HAS_WAITERS | 3, 1], 0), None, "musl's rwlock with three readers");
    }
}
