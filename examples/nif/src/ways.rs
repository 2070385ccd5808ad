//! One function for each way to die. Each is wrong on purpose.

use std::hint::black_box;
use std::os::fd::AsRawFd;
use std::{fs, ptr, thread, time};

use rustler::NifUnitEnum;

#[derive(Clone, Copy, Debug, NifUnitEnum)]
pub enum Way {
    NullWrite,
    NullCall,
    Overflow,
    PastEndOfFile,
    IllegalInstruction,
    Breakpoint,
    DivisionByZero,
    ForbiddenCall,
    FailedAssert,
    DoubleFree,
    Abort,
    FatalPanic,
    HugeAllocation,
    Leak,
    /// Rustler turns this into an exception. The VM lives, and there is no report.
    CaughtPanic,
    /// The VM lives, and there is a report.
    Snapshot,
}

pub fn die(way: Way) {
    lastgasp::breadcrumb(format!("about to try {way:?}"));
    match way {
        Way::NullWrite => null_write(),
        Way::NullCall => null_call(),
        Way::Overflow => _ = black_box(overflow(0)),
        Way::PastEndOfFile => past_end_of_file(),
        Way::IllegalInstruction => illegal_instruction(),
        Way::Breakpoint => raise(libc::SIGTRAP),
        Way::DivisionByZero => division_by_zero(),
        Way::ForbiddenCall => raise(libc::SIGSYS),
        Way::FailedAssert => failed_assert(),
        Way::DoubleFree => double_free(),
        Way::Abort => std::process::abort(),
        Way::FatalPanic => black_box(fatal_panic as extern "C" fn())(),
        Way::HugeAllocation => drop(black_box(Vec::<u8>::with_capacity(1 << 60))),
        Way::Leak => leak(),
        Way::CaughtPanic => panic!("Rustler catches this"),
        Way::Snapshot => drop(lastgasp::snapshot("asked for by the example").expect("a snapshot")),
    }
    // Keeps this frame on the stack: the calls above would be jumps otherwise.
    black_box(way);
}

#[repr(C)]
struct Row {
    key: [u64; 3],
    cell: u64,
}

#[inline(never)]
fn null_write() {
    let row: *mut Row = black_box(ptr::null_mut());
    store_cell(row, 42);
}

#[inline(always)]
fn store_cell(row: *mut Row, value: u64) {
    // SAFETY: none; `row` is null.
    unsafe { (*row).cell = value };
}

#[inline(never)]
fn null_call() {
    // SAFETY: none; there is no function at address zero.
    let callback: extern "C" fn() -> u64 = unsafe { std::mem::transmute(black_box(0_usize)) };
    black_box(callback());
}

#[inline(never)]
fn overflow(depth: u64) -> u64 {
    let scratch = black_box([depth; 8]);
    if black_box(false) { depth } else { black_box(overflow(depth + 1)) + scratch[7] }
}

#[inline(never)]
fn past_end_of_file() {
    let path = std::env::temp_dir().join(format!("crashy-{}", std::process::id()));
    let empty = fs::File::create_new(&path).expect("a temporary file");
    fs::remove_file(path).expect("a temporary file");
    // SAFETY: none; the mapping is longer than the file.
    unsafe {
        let (access, sharing) = (libc::PROT_READ, libc::MAP_SHARED);
        let page = libc::mmap(ptr::null_mut(), 1, access, sharing, empty.as_raw_fd(), 0);
        black_box(*page.cast::<u8>());
    }
}

#[inline(never)]
fn double_free() {
    // SAFETY: none; the block is freed twice.
    let block = unsafe {
        let block = libc::malloc(24);
        libc::free(black_box(block));
        libc::free(black_box(block));
        block
    };
    black_box(block);
}

/// A panic cannot unwind out of a C function.
extern "C" fn fatal_panic() {
    panic!("the index is out of date");
}

/// Takes memory until something stops it, so run it under a limit: `LASTGASP_MEMORY_LIMIT=500M`.
#[inline(never)]
fn leak() {
    loop {
        std::mem::forget(black_box(vec![1_u8; 1 << 20]));
        thread::sleep(time::Duration::from_millis(2));
    }
}

#[inline(never)]
fn illegal_instruction() {
    // SAFETY: none; this is the crash. Both x86_64 and aarch64 leave these bytes undefined.
    unsafe { std::arch::asm!(".byte 0x0f, 0x0b, 0, 0") };
}

/// Rust checks its own divisions, and aarch64's do not trap.
#[inline(never)]
fn division_by_zero() {
    // SAFETY: none; this is the crash.
    black_box(unsafe { black_box(div as unsafe extern "C" fn(_, _) -> _)(7, 0) });
}

/// As a C library that the NIF wraps would.
#[inline(never)]
fn failed_assert() {
    let (test, function) = (c"rows > 0".as_ptr(), c"resize".as_ptr());
    let (first, last) = if cfg!(target_os = "macos") { (function, test) } else { (test, function) };
    // SAFETY: the arguments are C strings.
    unsafe { __assert_fail(first, c"table.c".as_ptr(), 42, last) }
}

#[inline(never)]
fn raise(signal: i32) {
    // SAFETY: it has no preconditions.
    black_box(unsafe { libc::raise(signal) });
}

unsafe extern "C" {
    fn div(dividend: i32, divisor: i32) -> u64;
    /// Apple's takes the function first, and the test last.
    #[cfg_attr(target_os = "macos", link_name = "__assert_rtn")]
    fn __assert_fail(
        test: *const libc::c_char,
        file: *const libc::c_char,
        line: u32,
        function: *const libc::c_char,
    ) -> !;
}
