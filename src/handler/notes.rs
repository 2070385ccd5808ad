//! What a healthy process jots down for its report: annotations, breadcrumbs and panics.
//!
//! Every copy of lastgasp in a process has one [`Notes`], and the first copy reads them all, whatever
//! their version. So this layout is frozen: add fields at the end of [`Header`]'s spare room only.

use core::cell::UnsafeCell;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::base::text::copy;
use crate::base::{Address, Memory};

const SLOTS: usize = 64;
const PANIC_SLOTS: usize = 16;
pub(crate) const KEY_BYTES: usize = 64;
pub(crate) const TEXT_BYTES: usize = 256;
pub(crate) const PANIC_BYTES: usize = 1024;
/// Bounds a walk of the list of copies, which a wreck may have made circular.
const MOST_COPIES: usize = 256;

/// The annotation that lists the keys of `LASTGASP_LOGGER_METADATA`. As a note, the list reaches the
/// reporter even from a copy that did not start first.
pub(crate) const LOGGER_KEYS: &str = "lastgasp.logger_metadata";

/// This copy's notes. All zeros, so they take no memory until they are written.
// SAFETY: every field is an integer or an array of them.
pub(crate) static NOTES: Notes = unsafe { core::mem::zeroed() };

#[repr(C)]
pub(crate) struct Notes {
    pub header: Header,
    key_hashes: [AtomicU64; SLOTS],
    annotations: [Slot<KEY_BYTES, TEXT_BYTES>; SLOTS],
    breadcrumbs: [Slot<0, TEXT_BYTES>; SLOTS],
    panics: [Slot<PANIC_BYTES, PANIC_BYTES>; PANIC_SLOTS],
}

#[repr(C)]
pub(crate) struct Header {
    /// The next copy's notes. The list starts at the copy that owns the handlers.
    pub next: AtomicUsize,
    /// Nonzero in the copy that owns the handlers: its `setup::copies::SnapshotFunction`.
    pub snapshot: AtomicUsize,
    /// An `extern "C" fn() -> bool`: whether the calling thread is panicking, by this copy's `std`.
    pub is_panicking: AtomicUsize,
    /// The table of this copy's `Allocator`, if it has one.
    pub heap_profile: AtomicUsize,
    breadcrumb_count: AtomicU64,
    panic_count: AtomicU64,
    /// Annotations that found no free slot.
    dropped: AtomicU64,
    /// In the first copy to be loaded, 1 while some copy is finding out who owns the handlers.
    pub election: AtomicU64,
    /// In the copy that owns the handlers, the id of the process once it has begun to exit.
    pub exiting: AtomicU64,
    /// In the copy that owns the handlers, the directory of reports as a C string. Older ones leave 0.
    pub report_dir: AtomicUsize,
    /// In the copy that owns the handlers, the tables of `LASTGASP_HEAP_PROFILE`: `malloc`'s, then `enif_alloc`'s.
    pub guest_profiles: [AtomicUsize; 2],
    spare: [AtomicU64; 4],
}

/// One note, with two sides so that a crash in the middle of a write leaves the last one whole.
#[repr(C)]
struct Slot<const K: usize, const T: usize> {
    /// Twice the number of finished writes, plus one while a write is under way.
    turn: AtomicU64,
    sides: [UnsafeCell<Note<K, T>>; 2],
}

// SAFETY: `turn` admits one writer at a time, and readers only copy bytes out through `Memory`.
unsafe impl<const K: usize, const T: usize> Sync for Slot<K, T> {}

#[repr(C)]
pub(crate) struct Note<const K: usize, const T: usize> {
    /// Orders the notes of one ring.
    pub serial: u64,
    /// A breadcrumb's time, or a panic's thread.
    pub stamp: u64,
    key_len: u32,
    text_len: u32,
    key: [u8; K],
    text: [u8; T],
}

pub(crate) type Annotation = Note<KEY_BYTES, TEXT_BYTES>;
pub(crate) type Breadcrumb = Note<0, TEXT_BYTES>;
/// Its key holds the stack, as pairs of program counter and stack pointer.
pub(crate) type Panic = Note<PANIC_BYTES, PANIC_BYTES>;

impl<const K: usize, const T: usize> Note<K, T> {
    pub fn key(&self) -> &[u8] {
        self.key.get(..self.key_len as usize).unwrap_or_default()
    }

    pub fn text(&self) -> &[u8] {
        self.text.get(..self.text_len as usize).unwrap_or_default()
    }
}

impl<const K: usize, const T: usize> Slot<K, T> {
    /// Never waits: of two writes at the same instant, the first to start is the one that stays.
    #[inline]
    fn write(&self, serial: u64, stamp: u64, key: &[u8], text: &[u8]) {
        let turn = self.turn.fetch_or(1, Acquire);
        if turn & 1 == 1 {
            return;
        }
        let [first, second] = &self.sides;
        // SAFETY: setting the low bit of `turn` made this thread the only writer.
        let note = unsafe { &mut *(if turn & 2 == 0 { second } else { first }).get() };
        (note.serial, note.stamp) = (serial, stamp);
        note.key_len = copy(&mut note.key, key) as u32;
        note.text_len = copy(&mut note.text, text) as u32;
        self.turn.store(turn.wrapping_add(2), Release);
    }

    fn read(memory: &dyn Memory, slot: Address) -> Option<Note<K, T>> {
        let turn = memory.read_u64(slot).filter(|&turn| turn >= 2)?;
        let side = if turn & 2 == 0 { 0 } else { size_of::<Note<K, T>>() };
        // SAFETY: a note is integers only, so any bytes are a valid one.
        unsafe { read_value(memory, slot + offset_of!(Self, sides) as u64 + side as u64) }
    }
}

impl Notes {
    #[inline]
    pub fn annotate(&self, key: &str, value: &str) {
        let key = clip(key, KEY_BYTES);
        let hash = hash(key);
        let probes = (0..SLOTS).map(|step| (hash as usize).wrapping_add(step) % SLOTS);
        for index in probes {
            let (Some(owner), Some(slot)) =
                (self.key_hashes.get(index), self.annotations.get(index))
            else {
                continue;
            };
            let mut held = owner.load(Relaxed);
            if held == 0 {
                held = owner.compare_exchange(0, hash, AcqRel, Relaxed).err().unwrap_or(hash);
            }
            if held == hash {
                return slot.write(0, 0, key, clip(value, TEXT_BYTES));
            }
        }
        self.header.dropped.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn add_breadcrumb(&self, microseconds: u64, message: &str) {
        let serial = self.header.breadcrumb_count.fetch_add(1, Relaxed);
        if let Some(slot) = self.breadcrumbs.get(serial as usize % SLOTS) {
            slot.write(serial, microseconds, &[], clip(message, TEXT_BYTES));
        }
    }

    /// When this copy's library is unloaded, drops what only its code gave a meaning.
    #[cfg(all(backend = "linux", target_env = "gnu"))]
    pub fn forget_library(&self) {
        self.header.is_panicking.store(0, Release);
        self.header.heap_profile.store(0, Release);
        self.annotations.iter().for_each(|slot| slot.turn.store(0, Release));
    }

    pub fn add_panic(&self, thread: u64, stack: &[u8], message: &[u8]) {
        let serial = self.header.panic_count.fetch_add(1, Relaxed);
        if let Some(slot) = self.panics.get(serial as usize % PANIC_SLOTS) {
            slot.write(serial, thread, stack, message);
        }
    }
}

/// One copy's [`Notes`], as seen from a process that may be wrecked or may not be ours.
#[derive(Clone, Copy)]
pub(crate) struct NotesAt<'a> {
    pub memory: &'a dyn Memory,
    pub address: Address,
}

impl<'a> NotesAt<'a> {
    /// The notes at `first` and those of every copy that joined it.
    pub fn all(memory: &'a dyn Memory, first: Address) -> impl Iterator<Item = Self> {
        let next =
            move |copy: &Self| Some(Self { memory, address: copy.word(offset_of!(Header, next))? });
        core::iter::successors(Some(Self { memory, address: first }), next).take(MOST_COPIES)
    }

    pub fn annotations(self) -> impl Iterator<Item = Annotation> {
        self.slots(offset_of!(Notes, annotations), SLOTS)
    }

    /// In no order.
    pub fn breadcrumbs(self) -> impl Iterator<Item = Breadcrumb> {
        self.slots(offset_of!(Notes, breadcrumbs), SLOTS)
    }

    /// The last panic on `thread` with a serial below `before`.
    pub fn last_panic(self, thread: u64, before: u64) -> Option<Panic> {
        let panics = self.slots(offset_of!(Notes, panics), PANIC_SLOTS);
        panics
            .filter(|panic: &Panic| panic.stamp == thread && panic.serial < before)
            .max_by_key(|panic| panic.serial)
    }

    pub fn dropped_annotations(self) -> bool {
        self.word(offset_of!(Header, dropped)).is_some()
    }

    pub fn is_panicking_function(self) -> Option<Address> {
        self.word(offset_of!(Header, is_panicking))
    }

    pub fn heap_profile(self) -> Option<Address> {
        self.word(offset_of!(Header, heap_profile))
    }

    pub fn guest_profiles(self) -> [Option<Address>; 2] {
        const FIRST: usize = offset_of!(Header, guest_profiles);
        [FIRST, const { FIRST + size_of::<usize>() }].map(|offset| self.word(offset))
    }

    fn slots<const K: usize, const T: usize>(
        self,
        offset: usize,
        count: usize,
    ) -> impl Iterator<Item = Note<K, T>> {
        let (first, size) = (self.address + offset as u64, size_of::<Slot<K, T>>() as u64);
        (0..count as u64)
            .filter_map(move |nth| Slot::read(self.memory, first + nth.wrapping_mul(size)))
    }

    fn word(self, offset: usize) -> Option<Address> {
        self.memory.read_address(self.address + offset as u64).filter(|word| word.0 != 0)
    }
}

/// Copies a value out of a process.
///
/// # Safety
/// The bytes at `address` must be a valid `T` that owns nothing.
pub(crate) unsafe fn read_value<T>(memory: &dyn Memory, address: Address) -> Option<T> {
    let mut value = core::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: the slice covers exactly `value`, whose bytes are initialised.
    let bytes =
        unsafe { core::slice::from_raw_parts_mut(value.as_mut_ptr().cast(), size_of::<T>()) };
    memory.read(address, bytes)?;
    // SAFETY: the caller vouches for the bytes.
    Some(unsafe { value.assume_init() })
}

/// At most `limit` bytes, cut between characters.
#[inline]
fn clip(text: &str, limit: usize) -> &[u8] {
    let end = (0..=limit.min(text.len())).rev().find(|&end| text.is_char_boundary(end));
    text.as_bytes().get(..end.unwrap_or(0)).unwrap_or_default()
}

/// Never zero, which marks a free slot.
#[inline]
fn hash(key: &[u8]) -> u64 {
    let mix = |hash: u64, word: u64| {
        let product = u128::from(hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product as u64 ^ (product >> 64) as u64
    };
    let (words, rest) = key.as_chunks::<8>();
    let tail = rest.iter().fold(0, |word: u64, &byte| word << 8 | u64::from(byte));
    let seed = mix(0x5851_f42d_4c95_7f2d, key.len() as u64);
    mix(words.iter().fold(seed, |hash, word| mix(hash, u64::from_le_bytes(*word))), tail).max(1)
}
