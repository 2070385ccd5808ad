//! Runs its arguments in order, such as `glutton take=200 wait free`. Sizes are in MiB.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::fd::IntoRawFd;
use std::thread;
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;
const PAGE: usize = 4096;

fn main() {
    lastgasp::init().unwrap_or_else(|error| {
        eprintln!("{error}");
        std::process::exit(2)
    });
    let mut held = Vec::new();
    for step in std::env::args().skip(1) {
        let (name, text) = step.split_once('=').unwrap_or((&step, "1"));
        let number = || text.parse::<usize>().expect("a number");
        match name {
            "take" => held.push(take(number() * MIB)),
            "free" => held.clear(),
            "grow" => on_threads(number(), || grow_without_end(false)),
            "grow-huge" => on_threads(number(), || grow_without_end(true)),
            "grow-nodes" => on_threads(number(), grow_by_small_nodes),
            "leak" => on_threads(1, || serve_requests(number())),
            "churn" => drop(thread::spawn(work_and_keep_nothing)),
            "creep" => (0..number()).for_each(|_| {
                leak_a_little(MIB);
                thread::sleep(Duration::from_millis(150));
            }),
            "free-lazily" => held.iter_mut().for_each(free_lazily),
            "reuse" => held.iter_mut().for_each(touch),
            "pipes" => fill_pipes(),
            "look-up" => {
                (0..number()).for_each(|name| drop(File::open(format!("absent-{name:0200}"))))
            }
            "read" => drop(io::copy(&mut File::open(text).unwrap(), &mut io::sink())),
            "write" => write_file(number()),
            "ask" => drop(black_box(ask_for(number() * MIB))),
            "try" => assert!(black_box(Vec::<u8>::new().try_reserve(number() * MIB)).is_err()),
            "exhaust" => on_threads(1, exhaust),
            "sleep" => thread::sleep(Duration::from_millis(number() as u64)),
            "spin" => spin(Duration::from_millis(number() as u64)),
            "threads" => (0..number()).for_each(|_| drop(thread::spawn(idle))),
            "wait" => wait(text),
            "snapshot" => drop(lastgasp::snapshot("asked for")),
            "abort" => std::process::abort(),
            _ => misbehave(name),
        }
    }
}

/// What hosts do to a library behind its back.
fn misbehave(name: &str) {
    // SAFETY: none of these calls takes a pointer to anything but a local. Harm is the point.
    unsafe {
        match name {
            "segfault" => black_box(std::ptr::null_mut::<u8>()).write_volatile(1),
            "_exit" => libc::_exit(0),
            "end-main-thread" => _ = libc::syscall(libc::SYS_exit, 0),
            "block-signals" => {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
            }
            "reuse-descriptors" => {
                (3..1024).for_each(|fd| _ = libc::close(fd));
                (3..64).for_each(|_| _ = File::open("/dev/zero").unwrap().into_raw_fd());
            }
            "child-exits" => match libc::fork() {
                0 => libc::exit(0),
                child => _ = libc::waitpid(child, &mut 0, 0),
            },
            "continue-in-child" => match libc::fork() {
                0 => lastgasp::init().unwrap(),
                child => libc::_exit((libc::waitpid(child, &mut 0, 0) != child).into()),
            },
            _ => panic!("no such step: {name}"),
        }
    }
}

fn on_threads(count: usize, work: impl Fn() + Sync) {
    thread::scope(|scope| {
        for _ in 0..count {
            thread::Builder::new().name("eater".into()).spawn_scoped(scope, &work).unwrap();
        }
    });
}

fn idle() {
    loop {
        thread::park();
    }
}

/// Prints `label`, and waits for a line or for the end of the input.
fn wait(label: &str) {
    println!("{label}");
    io::stdin().read_exact(&mut [0]).ok();
}

fn spin(time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {}
}

/// One write a page is the fastest way to take memory.
#[inline(always)]
fn touch(block: &mut Vec<u8>) {
    for page in block.spare_capacity_mut().chunks_mut(PAGE) {
        black_box(page[0].write(1));
    }
}

#[inline(never)]
fn take(bytes: usize) -> Vec<u8> {
    let mut block = Vec::with_capacity(bytes);
    touch(&mut block);
    block
}

#[inline(never)]
fn grow_without_end(huge_pages: bool) {
    loop {
        let mut block = Vec::<u8>::with_capacity(64 * MIB);
        if huge_pages {
            let start = block.as_mut_ptr().map_addr(|address| address & !(PAGE - 1));
            // SAFETY: this is advice about the block's own pages.
            unsafe { libc::madvise(start.cast(), 64 * MIB, libc::MADV_HUGEPAGE) };
        }
        touch(&mut block);
        std::mem::forget(block);
    }
}

/// Its page faults come inside `malloc`, with the allocator's lock held.
#[inline(never)]
fn grow_by_small_nodes() {
    loop {
        black_box(Box::leak(Box::new([1u8; 200])));
    }
}

#[inline(never)]
fn work_and_keep_nothing() {
    loop {
        // Too large for `malloc` to keep.
        let mut block = Vec::with_capacity(40 * MIB);
        block.resize(2 * MIB, 1u8);
        black_box(block);
    }
}

/// Asleep nearly always, and outside the function that leaks.
#[inline(never)]
fn serve_requests(mib_a_second: usize) {
    loop {
        leak_a_little(MIB / 2);
        thread::sleep(Duration::from_secs(1) / (2 * mib_a_second as u32));
    }
}

#[inline(never)]
fn leak_a_little(bytes: usize) {
    let mut block = Vec::with_capacity(bytes);
    touch(&mut block);
    std::mem::forget(block);
}

fn free_lazily(block: &mut Vec<u8>) {
    let start = block.as_mut_ptr().map_addr(|address| address.next_multiple_of(PAGE));
    // SAFETY: the pages are the block's own, and it has no contents.
    unsafe { libc::madvise(start.cast(), block.capacity() - PAGE, libc::MADV_FREE) };
}

/// The memory is the kernel's, and in no figure of the process's.
fn fill_pipes() {
    loop {
        let (reader, mut writer) = io::pipe().unwrap();
        // SAFETY: it takes no pointer.
        let size = unsafe { libc::fcntl(reader.into_raw_fd(), libc::F_SETPIPE_SZ, MIB) };
        writer.write_all(&vec![1; size.max(PAGE as i32) as usize]).unwrap();
        thread::sleep(Duration::from_millis(10));
    }
}

fn write_file(mib: usize) {
    let (mut file, block) = (File::create("stream").unwrap(), vec![1; MIB]);
    (0..mib).for_each(|_| file.write_all(&block).unwrap());
}

#[inline(never)]
fn ask_for(bytes: usize) -> Vec<u8> {
    Vec::with_capacity(bytes)
}

/// Leaves not one page for the crash path.
#[inline(never)]
fn exhaust() {
    for shift in (4..30).rev() {
        // SAFETY: the blocks are leaked, and never touched.
        while !black_box(unsafe { libc::malloc(1 << shift) }).is_null() {}
    }
    let (access, flags) = (libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: as above.
    while unsafe { libc::mmap(std::ptr::null_mut(), PAGE, access, flags, -1, 0) }
        != libc::MAP_FAILED
    {}
    loop {
        std::mem::forget(black_box(ask_for(black_box(64))));
    }
}
