//! Binaries that a NIF fills.
//!
//! While a NIF owns a binary, its `data` is a checked block, which is copied to the VM's when the term is
//! made. One from `enif_make_new_binary` is a term from the start, so it only gets red zones.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CStr, c_int, c_uint};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::allocator::{Caller, block_around, live_block};
use super::block::{Block, Family, Placed, RED, State, changed, fill};
use super::errors;
use crate::check::origin::Origin;
use crate::check::redirect::{self, Real, Row, row};
use crate::check::thread::{self, Thread};

/// `ERL_ONHEAP_BIN_LIMIT` (`erl_binary.h`, OTP 25 to 29). Up to this size the bytes are in the term itself.
const SMALL: usize = 64;
const FRONT: usize = 32;
const BACK: usize = 256;
/// How many blocks [`park`] keeps for a call, and for all that is outside calls.
const MOST_PARKED: usize = 256;

static MAKE_SUB_BINARY: Real = Real::new();
static MAKE_TUPLE: Real = Real::new();
/// The binaries in each environment from `enif_alloc_env`, spread by its address.
static INDEPENDENT: [Mutex<BTreeMap<usize, Vec<Made>>>; 16] =
    [const { Mutex::new(BTreeMap::new()) }; 16];
static PARKED: Mutex<VecDeque<usize>> = Mutex::new(VecDeque::new());

/// The start of an `ErlNifBinary`.
#[repr(C)]
struct Binary {
    size: usize,
    data: usize,
    /// Zero unless the NIF owns it.
    owned: usize,
}

/// A binary that has become a term. The NIF may use its pointer until the environment ends.
enum Made {
    /// Our block, and a checksum of it as it was copied.
    Copied { start: usize, sum: u64 },
    /// The VM's memory. After a small one comes a term of ours as its red zone, with this header.
    New { start: usize, size: usize, header: Option<[u64; 2]>, origin: Origin },
}

/// A thread's NIF call.
#[derive(Default)]
pub(super) struct Call {
    env: Cell<usize>,
    made: RefCell<Vec<Made>>,
    parked: RefCell<VecDeque<usize>>,
}

impl Call {
    #[inline]
    pub fn begin(&self, env: usize) {
        self.env.set(env);
    }

    #[inline]
    pub fn end(&self, thread: &'static Thread) {
        self.env.set(0);
        let mut made = self.made.borrow_mut();
        if !made.is_empty() {
            made.iter().for_each(|made| made.settle("when the NIF returned"));
            release(made.drain(..).filter_map(Made::block), thread);
            made.shrink_to(1024);
        }
        let mut parked = self.parked.borrow_mut();
        if !parked.is_empty() {
            release(parked.drain(..), thread);
        }
    }
}

fn independent(env: usize) -> MutexGuard<'static, BTreeMap<usize, Vec<Made>>> {
    let map = &INDEPENDENT[(env >> 4).wrapping_mul(0x9e37_79b9) >> 16 & 15];
    map.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `None` for an environment whose end we would not see.
#[inline]
fn with_made<T>(thread: &Thread, env: usize, work: impl FnOnce(&mut Vec<Made>) -> T) -> Option<T> {
    let call = &thread.heap.call;
    match env != 0 && env == call.env.get() {
        true => Some(work(&mut call.made.borrow_mut())),
        false => independent(env).get_mut(&env).map(work),
    }
}

fn checksum(bytes: Range<usize>) -> u64 {
    // SAFETY: they are a live block's.
    let bytes = unsafe { std::slice::from_raw_parts(bytes.start as *const u8, bytes.len()) };
    if bytes.len() <= SMALL { 0 } else { crc32fast::hash(bytes).into() }
}

impl Made {
    fn block(self) -> Option<usize> {
        if let Self::Copied { start, .. } = self { Some(start) } else { None }
    }

    /// Looks for damage, while the VM's memory is still there.
    fn settle(&self, when: &str) {
        match *self {
            Self::Copied { start, sum } => {
                let placed = live_block(start, "the end of an environment");
                // The manual forbids a write after `enif_make_binary`, but without us it would count.
                if checksum(start..placed.end()) != sum {
                    copy_out(&placed);
                }
            }
            Self::New { start, size, header, origin } => {
                // SAFETY: `make_new` laid these zones, and the environment still holds them.
                let damage = unsafe { damage_beside(start, size, header) };
                if let Some(bytes) = damage {
                    let (state, family, size) = (State::Live, Family::Binary, size as u32);
                    let block =
                        Block { state, family, size, allocated: origin, ..Block::default() };
                    errors::damaged(start, &block, bytes, when);
                }
            }
        }
    }
}

/// # Safety
/// The binary is one that [`make_new`] made.
unsafe fn damage_beside(
    start: usize,
    size: usize,
    header: Option<[u64; 2]>,
) -> Option<Range<usize>> {
    let (end, next) = (start + size, (start + size).next_multiple_of(8));
    // SAFETY: the caller vouches for the zones.
    unsafe {
        let Some(header) = header else {
            return changed(end..end + BACK, RED).or_else(|| changed(start - FRONT..start, RED));
        };
        let expected = header.map(u64::to_ne_bytes);
        let differs = |at: &usize| match expected.as_flattened().get(at.wrapping_sub(next)) {
            Some(&byte) => (*at as *const u8).read() != byte,
            None => (*at as *const u8).read() != RED,
        };
        let is_whole = (next as *const [u64; 2]).read() == header
            && changed(end..next, RED)
                .or_else(|| changed(next + 16..next + 16 + SMALL, RED))
                .is_none();
        let zone = Some(end..next + 16 + SMALL).filter(|_| !is_whole)?;
        Some(zone.clone().find(differs)?..zone.rev().find(differs)? + 1)
    }
}

fn release(blocks: impl Iterator<Item = usize>, thread: &'static Thread) {
    let mut caller = None;
    for start in blocks {
        let caller = caller.get_or_insert_with(|| Caller { thread, origin: Origin::here(thread) });
        caller.free(start, "the end of an environment", State::Freed, |_| {});
    }
}

/// Frees a block a little later. The manual lets a NIF read a binary that it gave away for the rest of its
/// call, and outside a call we do not know when that ends.
fn park(start: usize, thread: &'static Thread) {
    let add = |parked: &mut VecDeque<usize>| {
        parked.push_back(start);
        (parked.len() > MOST_PARKED).then(|| parked.pop_front()).flatten()
    };
    let oldest = match thread.heap.call.env.get() {
        0 => add(&mut PARKED.lock().unwrap_or_else(PoisonError::into_inner)),
        _ => add(&mut thread.heap.call.parked.borrow_mut()),
    };
    release(oldest.into_iter(), thread);
}

fn copy_out(placed: &Placed) {
    // SAFETY: the VM's binary has the block's size, and is alive.
    unsafe { (placed.block.link as *mut u8).copy_from(placed.start as _, placed.size()) };
}

/// Our block behind a binary that the NIF owns. It may have advanced `data`, even to the end of the
/// block's slot. The byte before a block is always in that slot.
fn staged(binary: &Binary, function: &str) -> Option<Placed> {
    let placed = block_around(binary.data.wrapping_sub(1)).filter(|_| binary.owned != 0)?;
    let placed = Some(placed).filter(|placed| placed.block.family == Family::Binary)?;
    Some(live_block(placed.start, function))
}

/// Makes the binary the VM's again. Our block stays until `env` ends.
fn hand_over(binary: &mut Binary, env: Option<usize>, function: &str) {
    let (Some(placed), Some(thread)) = (staged(binary, function), thread::current()) else {
        return;
    };
    errors::verify(&placed, "when it was handed to the VM");
    if binary.data.saturating_add(binary.size) > placed.end() {
        errors::too_long(&placed, binary.size, function);
    }
    copy_out(&placed);
    binary.data = placed.block.link.wrapping_add(binary.data.wrapping_sub(placed.start));
    let made = Made::Copied { start: placed.start, sum: checksum(placed.start..placed.end()) };
    if env.and_then(|env| with_made(thread, env, |all| all.push(made))).is_none() {
        park(placed.start, thread);
    }
}

type MakeNew = crate::handler::host_fn!((usize, usize, *mut usize) -> usize);

/// # Safety
/// That of `enif_make_new_binary`, which `real` is.
unsafe fn make_new(
    real: MakeNew,
    env: usize,
    size: usize,
    term: *mut usize,
) -> (usize, Option<Option<[u64; 2]>>) {
    // SAFETY: the functions have these types, and each zone is in a binary that was made here.
    unsafe {
        if size > SMALL {
            let part: unsafe extern "C" fn(usize, usize, usize, usize) -> usize =
                std::mem::transmute(MAKE_SUB_BINARY.get());
            let start = real(env, FRONT + size + BACK, term) + FRONT;
            *term = part(env, *term, FRONT, size);
            [start - FRONT..start, start + size..start + size + BACK]
                .into_iter()
                .for_each(|zone| fill(zone, RED));
            return (start, Some(None));
        }
        // A small part of a binary would be a copy, so the red zone is a second binary.
        for _ in 0..2 {
            let start = real(env, size, term);
            let (next, zone) = ((start + size).next_multiple_of(8), real(env, SMALL, &mut 0));
            if zone == next + 16 {
                [start + size..next, zone..zone + SMALL]
                    .into_iter()
                    .for_each(|zone| fill(zone, RED));
                return (start, Some(Some((next as *const [u64; 2]).read())));
            }
            // The heap is full. A binary gets a fragment of its exact size, and a tuple one with room.
            let tuple: unsafe extern "C" fn(usize, *const usize, c_uint) -> usize =
                std::mem::transmute(MAKE_TUPLE.get());
            tuple(env, term, 1);
        }
        (real(env, size, term), None)
    }
}

/// Runs `end`, which says whether it ended the environment's terms.
pub(super) fn end_terms(env: usize, when: &str, end: impl FnOnce() -> bool) {
    let made = independent(env).get_mut(&env).map(std::mem::take).unwrap_or_default();
    made.iter().for_each(|made| made.settle(when));
    let has_ended = end();
    if let Some(thread) = thread::current().filter(|_| !made.is_empty()) {
        match has_ended {
            true if thread.heap.call.env.get() == 0 => {
                release(made.into_iter().filter_map(Made::block), thread);
            }
            true => made.into_iter().filter_map(Made::block).for_each(|it| park(it, thread)),
            false => drop(with_made(thread, env, |all| all.extend(made))),
        }
    }
}

pub(super) fn rows() -> Option<Vec<Row>> {
    let find = |name: &CStr| redirect::definition(name).map(|(_, address)| address);
    MAKE_SUB_BINARY.set(find(c"enif_make_sub_binary")?);
    MAKE_TUPLE.set(find(c"enif_make_tuple_from_array")?);
    Some(vec![
        row!(Guests, c"enif_make_binary", |real, env: usize, binary: &mut Binary| -> usize {
            hand_over(binary, Some(env), "enif_make_binary");
            real(env, binary)
        }),
        row!(Guests, c"enif_ioq_enq_binary", |real,
                                              queue: usize,
                                              binary: &mut Binary,
                                              skip: usize|
         -> c_int {
            hand_over(binary, None, "enif_ioq_enq_binary");
            real(queue, binary, skip)
        }),
        row!(Guests, c"enif_release_binary", |real, binary: &mut Binary| {
            if let Some((placed, caller)) =
                staged(binary, "enif_release_binary").zip(Caller::here())
            {
                caller.free(placed.start, "enif_release_binary", State::Freed, |_| {});
            }
            real(binary)
        }),
        row!(Guests, c"enif_realloc_binary", |real, binary: &mut Binary, size: usize| -> c_int {
            let Some((old, caller)) = staged(binary, "enif_realloc_binary").zip(Caller::here())
            else {
                return real(binary, size);
            };
            let result = real(binary, size);
            if result != 0 {
                let theirs = binary.data;
                binary.data = caller.resize(old, size, || theirs);
                block_around(binary.data)
                    .inspect(|new| new.slot.record().with(|it| it.link = theirs));
            }
            result
        }),
        row!(Guests, c"enif_alloc_binary", |real, size: usize, binary: *mut Binary| -> c_int {
            let result = real(size, binary);
            // On a scheduler, outside a call that we see, its term would be made in an unknown environment.
            let caller = Caller::here()
                .filter(|it| it.thread.heap.call.env.get() != 0 || !it.thread.is_scheduler());
            if let Some(placed) =
                caller.filter(|_| result != 0).and_then(|it| it.allocate(size, 8, Family::Binary))
            {
                let theirs = std::mem::replace(&mut (*binary).data, placed.start);
                placed.slot.record().with(|block| block.link = theirs);
            }
            result
        }),
        row!(Guests, c"enif_make_new_binary", |real,
                                               env: usize,
                                               size: usize,
                                               term: *mut usize|
         -> usize {
            let caller = Caller::here().filter(|_| size >> 31 == 0);
            let checked = caller.and_then(|Caller { thread, origin }| {
                with_made(thread, env, |all| {
                    let (start, zones) = make_new(real, env, size, term);
                    all.extend(zones.map(|header| Made::New { start, size, header, origin }));
                    start
                })
            });
            checked.unwrap_or_else(|| real(env, size, term))
        }),
        row!(Guests, c"enif_free_env", |real, env: usize| {
            end_terms(env, "when its environment was freed", || {
                independent(env).remove(&env).is_some()
            });
            real(env)
        }),
        row!(Guests, c"enif_clear_env", |real, env: usize| {
            end_terms(env, "when its environment was cleared", || true);
            real(env)
        }),
        row!(Guests, c"enif_send", |real,
                                    from: usize,
                                    to: usize,
                                    env: usize,
                                    term: usize|
         -> c_int {
            let mut result = 0;
            end_terms(env, "when it was sent", || {
                result = real(from, to, env, term);
                result != 0
            });
            result
        }),
        row!(Guests, c"enif_port_command", |real,
                                            from: usize,
                                            to: usize,
                                            env: usize,
                                            term: usize|
         -> c_int {
            let mut result = 0;
            end_terms(env, "when it was sent", || {
                result = real(from, to, env, term);
                result != 0
            });
            result
        }),
        row!(Guests, c"enif_alloc_env", |real| -> usize {
            let env = real();
            independent(env).insert(env, Vec::new());
            env
        }),
    ])
}
