//! Stacks that are cheap to take and to keep. The way out of each function is remembered, and each
//! distinct stack is stored once.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use once_cell::sync::OnceCell;

use super::redirect::{self, Row, row};
use crate::base::{Address, Check, Layout};
use crate::handler::incident::{RELATED_FRAMES as DEPTH, UNLOADED_FRAME};
use crate::handler::mapped::Mapped;
use crate::handler::modules::{self, ElfImage};
use crate::handler::{cpu, os, tables};
use crate::loader::loaded;

/// When the store is nearly full, new stacks are cut to this, so that fewer of them differ.
const SHORT_DEPTH: usize = 8;
const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
const RULES: usize = 8192;
/// No frame is believed to be larger.
const LARGEST_FRAME: u64 = 8 << 20;

/// 0 is a stack that could not be stored.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(crate) struct StackId(pub u32);

#[repr(C)]
struct Stored {
    hash: AtomicU64,
    /// Return addresses, and then zeros.
    frames: [AtomicU64; DEPTH],
}

/// How many each thread has.
pub(super) const SHORTCUTS: usize = 512;
/// One call at one depth may be reached by several paths, and this many shortcuts may share a key.
const WAYS: usize = 4;

/// Where a thread last found the return addresses above one call. Checking them is far quicker than a
/// walk, each of whose reads waits for the one before. All zeros is none.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Shortcut {
    key: u64,
    id: StackId,
    len: u32,
    /// From the call's stack pointer.
    words: [u16; DEPTH],
}

struct Store {
    /// By a hash of the address: the packed rule, and that xor the address, which shows a torn entry.
    rules: &'static [[AtomicU64; 2]],
    /// An open hash table of ids, at most half full.
    index: &'static [AtomicU32],
    stacks: &'static [Stored],
    used: AtomicUsize,
    own_code: Range<u64>,
    /// glibc's `_dl_find_object`, from 2.35 on, or 0.
    find_object: usize,
}

static STORE: OnceCell<Store> = OnceCell::new();
/// Calls [`mark_unloaded`] for stacks that are kept elsewhere.
pub(crate) static ON_UNLOAD: OnceCell<fn(&[ElfImage])> = OnceCell::new();

/// How many stacks are kept.
pub(super) fn capacity(mode: Check) -> usize {
    if mode == Check::On { 1 << 17 } else { 1 << 11 }
}

/// Memory that costs nothing until it is written.
///
/// # Safety
/// All zeros is a `T`.
pub(crate) unsafe fn zeros<T>(count: usize) -> Option<&'static [T]> {
    let start = os::map_pages(count * size_of::<T>()).ok()?;
    // SAFETY: the pages are never unmapped, and the caller vouches for their contents.
    Some(unsafe { std::slice::from_raw_parts(start as *const T, count) })
}

pub(super) fn prepare(mode: Check) -> Option<()> {
    let count = capacity(mode);
    // SAFETY: they are integers only.
    let (rules, index, stacks) = unsafe { (zeros(RULES)?, zeros(2 * count)?, zeros(count)?) };
    let find_object = redirect::definition(c"_dl_find_object").map_or(0, |(_, address)| address);
    let own_code = modules::own().map_or(0..0, |own| own.base.0..own.base.0 + own.size);
    STORE.set(Store { rules, index, stacks, used: AtomicUsize::new(1), own_code, find_object }).ok()
}

/// The stack of the calling function.
#[inline(always)]
pub(super) fn current(shortcuts: &[Cell<Shortcut>]) -> StackId {
    let frame = cpu::current_frame();
    match STORE.get() {
        Some(store) => std::hint::black_box(store.walk(frame, shortcuts)),
        None => StackId(0),
    }
}

/// The pc and sp of each caller of the calling function, which must use them before it returns.
#[inline(always)]
pub(crate) fn callers() -> impl Iterator<Item = (u64, u64)> {
    let step = |&[pc, sp, fp]: &[u64; 3]| {
        let store = STORE.get()?;
        let (_, caller) = store.rule(pc).leave(sp, fp)?;
        (store.rule(caller[0]).0 != Rule::NO_MODULE.0).then_some(caller)
    };
    std::iter::successors(step(&cpu::current_frame()), step).map(|[pc, sp, _]| (pc, sp))
}

/// Marks the return addresses whose library is gone. Says whether there were any.
pub(crate) fn mark_unloaded(frames: &[AtomicU64], loaded: &[ElfImage]) -> bool {
    let marked = frames.iter().filter(|frame| {
        let pc = frame.load(Relaxed);
        pc > UNLOADED_FRAME.0
            && !loaded.iter().any(|image| image.contains(Address(pc - 1)))
            && frame.compare_exchange(pc, UNLOADED_FRAME.0, Relaxed, Relaxed).is_ok()
    });
    marked.count() > 0
}

/// # Safety
/// The word can be read.
#[inline(always)]
unsafe fn return_address(word: u64) -> u64 {
    // SAFETY: the caller vouches for it.
    unsafe { *(word as *const u64) & !(u64::MAX << os::ADDRESS_BITS) }
}

/// A stack of one frame, at the start of a function.
pub(super) fn entry_of(function: usize) -> StackId {
    // Frames are return addresses, which are one past their instruction.
    STORE.get().map_or(StackId(0), |store| store.intern(&[function as u64 + 1]))
}

/// Innermost first, and then zeros. It is safe in a signal handler.
pub(super) fn frames(id: StackId) -> [Address; DEPTH] {
    let stored = STORE.get().and_then(|store| store.stacks.get(id.0 as usize));
    stored
        .map_or([Address(0); DEPTH], |it| it.frames.each_ref().map(|it| Address(it.load(Relaxed))))
}

/// The loaded module that holds `address`.
pub(super) fn module_at(address: Address) -> Option<ElfImage> {
    STORE.get()?.module_at(address)
}

/// Another library may take an unloaded one's addresses, with other rules and other names.
pub(super) fn rows() -> [Row; 1] {
    [row!(Everyone, c"dlclose", |real, library: usize| -> c_int {
        let before = unloads();
        let result = real(library);
        STORE.get().filter(|_| unloads() != before).inspect(|store| store.forget_unloaded());
        result
    })]
}

fn unloads() -> u64 {
    unsafe extern "C" fn first(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the count below.
        unsafe { to.cast::<u64>().write((*info).dlpi_subs) };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback is given the `u64` that it expects.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// A [`Layout`] in one word: its size and the distances down to the saved pc and fp, in words.
#[derive(Clone, Copy)]
struct Rule(u64);

impl Rule {
    const BITS: u32 = 20;
    const FROM_FP: u64 = 1 << 62;
    /// The walk ends at a function with no table, and at code in no module.
    const LAST: Self = Self(1 << 63);
    const NO_MODULE: Self = Self(1 << 63 | 1 << 61);

    fn of(layout: Layout) -> Option<Self> {
        let field = |bytes: i64| u64::try_from(bytes / 8).ok().filter(|it| it >> Self::BITS == 0);
        let (size, pc) = (field(layout.size)?, field(-layout.pc_at?)?);
        let fp = field(-layout.fp_at.unwrap_or(0))?;
        let base = if layout.from_fp { Self::FROM_FP } else { 0 };
        Some(Self(base | size | pc << Self::BITS | fp << (2 * Self::BITS)))
    }

    fn bytes(self, field: u32) -> u64 {
        (self.0 >> (field * Self::BITS) & ((1 << Self::BITS) - 1)) * 8
    }

    /// Where a running function keeps its return address, and its caller's pc, sp and fp.
    #[inline(always)]
    fn leave(self, sp: u64, fp: u64) -> Option<(u64, [u64; 3])> {
        let base = if self.0 & Self::FROM_FP == 0 { sp } else { fp };
        let above = base.wrapping_add(self.bytes(0));
        if self.0 & Self::LAST.0 != 0 || above.wrapping_sub(sp).wrapping_sub(1) > LARGEST_FRAME {
            return None;
        }
        let (pc_at, fp_at) = (above - self.bytes(1), above - self.bytes(2));
        // SAFETY: the function's unwind table says that these words are in its frame.
        unsafe {
            let fp = if fp_at == above { fp } else { *(fp_at as *const u64) };
            Some((pc_at, [return_address(pc_at), above, fp]))
        }
    }
}

impl Store {
    #[inline(never)]
    fn walk(&self, [mut pc, mut sp, mut fp]: [u64; 3], shortcuts: &[Cell<Shortcut>]) -> StackId {
        /// The wrappers' own frames are no more than this.
        const OWN_FRAMES: usize = 4;
        let is_crowded = self.used.load(Relaxed) > self.stacks.len() / 4 * 3;
        let most = if is_crowded { SHORT_DEPTH } else { DEPTH };
        let (mut frames, mut len, mut hash) = ([MaybeUninit::uninit(); DEPTH], 0, 0u64);
        // The shortcut that is being made, its places, and the stack pointer that it starts from.
        let mut making = None::<(Shortcut, &[Cell<Shortcut>], u64)>;
        let mut rule = self.rule(pc);
        while len < most {
            let Some((pc_at, caller)) = rule.leave(sp, fp) else { break };
            [pc, sp, fp] = caller;
            hash = (hash.rotate_left(23) ^ pc).wrapping_mul(ODD);
            if let Some((shortcut, _, start)) = &mut making {
                // One that does not fit leads to another word, and never matches.
                shortcut.words[len] = (pc_at.wrapping_sub(*start) / 8) as u16;
            } else if len == OWN_FRAMES || !self.own_code.contains(&pc) {
                let key = (hash ^ sp).wrapping_mul(ODD);
                let first = (key >> 56) as usize * WAYS % SHORTCUTS;
                if let Some(places) = shortcuts.get(first..first + WAYS) {
                    for place in places {
                        if place.get().key == key {
                            let known = place.get();
                            if self.is_still_true(&known, len + 1, sp) {
                                return known.id;
                            }
                        }
                    }
                    making = Some((Shortcut { key, ..places[0].get() }, places, sp));
                }
            }
            rule = self.rule(pc);
            if rule.0 == Rule::NO_MODULE.0 {
                break;
            }
            (frames[len], len) = (MaybeUninit::new(pc), len + 1);
        }
        // SAFETY: so many have been written.
        let id = self.intern(unsafe { std::slice::from_raw_parts(frames.as_ptr().cast(), len) });
        if let Some((shortcut, places, _)) = making.filter(|_| id.0 != 0) {
            // The oldest drops out.
            let newest = Shortcut { id, len: len as u32, ..shortcut };
            places.iter().fold(newest, |newer, place| place.replace(newer));
        }
        id
    }

    /// Whether the frames from `first` on are where the shortcut has them.
    #[inline(always)]
    fn is_still_true(&self, shortcut: &Shortcut, first: usize, sp: u64) -> bool {
        let stored = &self.stacks[shortcut.id.0 as usize];
        let all = stored.frames.iter().zip(&shortcut.words);
        // SAFETY: each word is in the frame of a function that the words before have shown to be running.
        let is_there = |(pc, &word): (&AtomicU64, &u16)| unsafe {
            return_address(sp + 8 * u64::from(word)) == pc.load(Relaxed)
        };
        stored.hash.load(Relaxed) != 0 && all.take(shortcut.len as usize).skip(first).all(is_there)
    }

    #[inline(always)]
    fn rule(&self, pc: u64) -> Rule {
        let entry = &self.rules[(pc ^ pc >> 13) as usize % RULES];
        let rule = entry[0].load(Relaxed);
        if rule != 0 && rule ^ entry[1].load(Relaxed) == pc {
            Rule(rule)
        } else {
            self.learn(pc, entry)
        }
    }

    #[cold]
    #[inline(never)]
    fn learn(&self, pc: u64, entry: &[AtomicU64; 2]) -> Rule {
        let call = Address(pc.wrapping_sub(1));
        let rule = self.module_at(call).map_or(Rule::NO_MODULE, |image| {
            tables::layout_in(image, call).and_then(Rule::of).unwrap_or(Rule::LAST)
        });
        entry[0].store(rule.0, Relaxed);
        entry[1].store(rule.0 ^ pc, Relaxed);
        rule
    }

    /// Without `_dl_find_object`, this takes the lock on the loader's list.
    fn module_at(&self, address: Address) -> Option<ElfImage> {
        if self.find_object == 0 {
            return (!IS_FORKED.load(Relaxed)).then(|| search_modules(address))?;
        }
        // `struct dl_find_object` (glibc 2.35, dlfcn.h): flags, then where the mapping starts.
        let mut found = [0u64; 16];
        // SAFETY: this is the function's type, and the array is larger than its result.
        let result = unsafe {
            let find: unsafe extern "C" fn(u64, *mut [u64; 16]) -> c_int =
                std::mem::transmute(self.find_object);
            find(address.0, &mut found)
        };
        let own = || modules::own().filter(|own| own.contains(address));
        (result == 0).then(|| ElfImage::at(&Mapped, Address(found[1]))).flatten().or_else(own)
    }

    #[inline(always)]
    fn intern(&self, frames: &[u64]) -> StackId {
        let hash =
            frames.iter().fold(1u64, |hash, pc| (hash.rotate_left(23) ^ pc).wrapping_mul(ODD));
        let mask = self.index.len() - 1;
        let mut place = (hash >> 32) as usize & mask;
        loop {
            match self.index[place].load(Acquire) {
                0 => return self.add(hash, frames, &self.index[place]),
                id if self.stacks[id as usize].hash.load(Relaxed) == hash => return StackId(id),
                _ => place = (place + 1) & mask,
            }
        }
    }

    /// If another thread takes the place first, the stack is merely stored again next time.
    #[cold]
    fn add(&self, hash: u64, frames: &[u64], place: &AtomicU32) -> StackId {
        let next = |used| (used < self.stacks.len()).then_some(used + 1);
        let Ok(id) = self.used.fetch_update(Relaxed, Relaxed, next) else { return StackId(0) };
        let stored = &self.stacks[id];
        stored.hash.store(hash, Relaxed);
        stored.frames.iter().zip(frames).for_each(|(slot, &pc)| slot.store(pc, Relaxed));
        place.compare_exchange(0, id as u32, Release, Relaxed).ok();
        StackId(id as u32)
    }

    /// Modules are read only under the loader's lock, since another thread may be unloading one.
    fn forget_unloaded(&self) {
        self.rules.iter().for_each(|entry| entry[0].store(0, Relaxed));
        // The list holds still through the outer visit.
        loaded::find_map(|_, _| {
            let mut images = Vec::new();
            loaded::each(|_, image| images.push(*image));
            for stored in &self.stacks[..self.used.load(Relaxed)] {
                if mark_unloaded(&stored.frames, &images) {
                    stored.hash.store(0, Relaxed);
                }
            }
            ON_UNLOAD.get().inspect(|also| also(&images));
            Some(())
        });
    }
}

/// In the child of a `fork`, the lock on the loader's list may be held for good.
pub(super) static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// For a C library with no `_dl_find_object`. [`loaded::each`] allocates, which would come back here.
fn search_modules(address: Address) -> Option<ElfImage> {
    type Search = (Address, Option<ElfImage>);
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the search below.
        let (bias, segments, (address, found)) = unsafe {
            let segments = std::slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            ((*info).dlpi_addr, segments, &mut *to.cast::<Search>())
        };
        let start = |segment: &libc::Elf64_Phdr| Address(bias) + segment.p_vaddr;
        let loads = || segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        if loads().any(|load| *address - start(load) < load.p_memsz) {
            *found = loads().next().and_then(|it| ElfImage::at(&Mapped, start(it) - it.p_offset));
        }
        found.is_some().into()
    }
    let mut search: Search = (address, None);
    // SAFETY: the callback is given the search that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}
