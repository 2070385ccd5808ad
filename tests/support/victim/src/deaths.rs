//! The ways to die. `black_box` after a call keeps it from becoming a jump.

use std::arch::asm;
use std::hint::black_box;
use std::os::fd::AsRawFd;

pub(crate) fn by_name(name: &str, argument: &str) {
    match name {
        "null_write" => update_table(black_box(0)),
        "wild_read" => read_at(0x1234_5678_9000),
        "impossible_read" => read_at(0xdead_beef_dead_beef),
        "call_null" => call_at(0),
        "call_data" => call_at(Box::leak(Box::new([0u64; 8])).as_ptr() as usize),
        "read_past_file" => read_past_file(),
        "illegal_instruction" => illegal_instruction(),
        "breakpoint" => breakpoint(),
        "abort" => give_up(),
        "overflow" => enter_recursion(descend),
        "mutual_overflow" => enter_recursion(ping),
        "panic" => cross_boundary(argument),
        "double_panic" => assert!(std::panic::catch_unwind(panic_twice).is_err()),
        "caught_panic" => assert!(std::panic::catch_unwind(|| check_index("caught")).is_err()),
        _ => panic!("no step is called {name}"),
    }
    black_box(());
}

#[inline(never)]
fn update_table(table: usize) {
    store_cell(table as *mut u64, 3);
    black_box(());
}

#[inline(always)]
fn store_cell(table: *mut u64, index: usize) {
    // SAFETY: none; this is the crash.
    unsafe { *table.wrapping_add(black_box(index)) = 7 }; // The faulting line.
}

#[inline(never)]
fn read_at(address: usize) {
    // SAFETY: none; this is the crash.
    black_box(unsafe { *(black_box(address) as *const u8) });
}

#[inline(never)]
fn call_at(address: usize) {
    // SAFETY: none; this is the crash.
    unsafe { (*black_box(&raw const address).cast::<extern "C" fn()>())() };
    black_box(());
}

#[inline(never)]
fn read_past_file() {
    let file = std::fs::File::create_new("empty.db").expect("a new file");
    // SAFETY: it makes a new mapping.
    let start = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            4096,
            libc::PROT_READ,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    };
    read_at(start as usize);
    black_box(());
}

#[inline(never)]
fn illegal_instruction() {
    // SAFETY: none; this is the crash. Both x86_64 and aarch64 leave these bytes undefined.
    unsafe { asm!(".byte 0x0f, 0x0b, 0, 0") };
}

#[inline(never)]
fn breakpoint() {
    // SAFETY: none; this is the crash.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("int3", "nop");
        #[cfg(target_arch = "aarch64")]
        asm!("brk #1");
    }
}

#[inline(never)]
fn give_up() {
    std::process::abort()
}

#[inline(never)]
fn enter_recursion(recurse: fn(u64) -> u64) {
    black_box(black_box(recurse)(0));
}

#[inline(never)]
fn descend(depth: u64) -> u64 {
    if black_box(true) { black_box(descend(depth + 1)) + 1 } else { depth }
}

#[inline(never)]
fn ping(depth: u64) -> u64 {
    if black_box(true) { black_box(pong(depth + 1)) + 2 } else { depth }
}

#[inline(never)]
fn pong(depth: u64) -> u64 {
    if black_box(true) { black_box(ping(depth + 1)) + 3 } else { depth }
}

#[inline(never)]
#[allow(improper_ctypes_definitions, reason = "only the ban on unwinding matters here")]
extern "C" fn cross_boundary(message: &str) {
    check_index(message);
    black_box(());
}

#[inline(never)]
fn check_index(message: &str) {
    assert!(black_box(false), "{message}");
}

#[inline(never)]
fn panic_twice() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            check_index("the second");
        }
    }
    let _bomb = Bomb;
    check_index("the first");
}
