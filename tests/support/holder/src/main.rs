//! Holds memory in the way that its argument names, then ends so as to leave a report.

mod hold;
mod preloaded;

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::process::abort;
use std::sync::mpsc;
use std::thread;

use preloaded::Preloaded;

#[global_allocator]
static ALLOCATOR: lastgasp::Allocator<Preloaded> = lastgasp::Allocator::wrap(Preloaded);

const MIB: usize = 1 << 20;
/// No address space has room for it.
const IMPOSSIBLE: usize = (1 << 60) + 12_345;

fn main() {
    let scenario = std::env::args().nth(1).expect("a scenario");
    if scenario == "rest" {
        return print!("{}", std::fs::read_to_string("/proc/self/status").expect("a status"));
    }
    lastgasp::init().expect("init");
    println!("{}", preloaded::name());
    match scenario.as_str() {
        "mix" => hold::a_known_mix(),
        "paths" => (0..1024).for_each(|path| descend(path, 25)),
        "threads" => pass_between_threads(),
        "fork" => return fork_with_the_loader_locked(),
        "outgrow" => outgrow(),
        "exhaust" => (0..64).for_each(|_| std::mem::forget(black_box(vec![0u8; 16 * MIB]))),
        "handled" => {
            assert!(black_box(&mut Vec::<u8>::new()).try_reserve_exact(IMPOSSIBLE).is_err())
        }
        "grow" => {
            hold::hold_small(16 * MIB);
            lastgasp::snapshot("before").expect("a snapshot");
            hold::a_known_mix();
        }
        other => panic!("no scenario is called {other}"),
    }
    abort();
}

/// Holds 64 KiB at the end of a deep stack, which differs for each `path` in its outer frames.
#[inline(never)]
fn descend(path: usize, depth: usize) {
    #[inline(never)]
    fn by_way_of<const SIDE: usize>(path: usize, depth: usize) {
        descend(path / 2, depth - 1);
        black_box(SIDE);
    }
    match (depth, path % 2) {
        (0, _) => hold::hold_small(64 << 10),
        (_, 0) => by_way_of::<0>(path, depth),
        _ => by_way_of::<1>(path, depth),
    }
    black_box(depth);
}

/// Leaves 64 MiB with `hold_small`, half of it allocated while threads are being torn down.
fn pass_between_threads() {
    struct HoldsAtExit;
    impl Drop for HoldsAtExit {
        fn drop(&mut self) {
            hold::hold_small(8 * MIB);
        }
    }
    thread_local!(static AT_EXIT: HoldsAtExit = const { HoldsAtExit });

    let (send, receive) = mpsc::sync_channel(64);
    let start = |send: mpsc::SyncSender<Vec<u8>>| {
        thread::spawn(move || {
            AT_EXIT.with(|_| hold::hold_small(8 * MIB));
            (0..2000).for_each(|_| send.send(Vec::with_capacity(10_000)).expect("a receiver"));
            hold::let_go(8 * MIB);
        })
    };
    let threads: Vec<_> = std::iter::repeat_n(send, 4).map(start).collect();
    receive.into_iter().for_each(drop);
    threads.into_iter().for_each(|thread| thread.join().expect("no panic"));
}

/// Each child inherits the loader's lock, and samples that other threads were in the middle of.
fn fork_with_the_loader_locked() {
    unsafe extern "C" fn stay(_: *mut libc::dl_phdr_info, _: usize, inside: *mut c_void) -> c_int {
        // SAFETY: the thread below passes its sender, which outlives this call.
        unsafe { &*inside.cast::<mpsc::Sender<()>>() }.send(()).expect("a receiver");
        loop {
            thread::park();
        }
    }
    thread::spawn(|| {
        loop {
            black_box(Vec::<u8>::with_capacity(64 * MIB));
        }
    });
    let (mut inside, entered) = mpsc::channel::<()>();
    // SAFETY: `stay` expects this argument.
    thread::spawn(move || unsafe { libc::dl_iterate_phdr(Some(stay), (&raw mut inside).cast()) });
    entered.recv().expect("a sender");
    for _ in 0..20 {
        let mut status = -1;
        // SAFETY: the child only allocates, which glibc allows after a fork, and exits.
        unsafe {
            match libc::fork() {
                0 => {
                    hold::let_go(4 * MIB);
                    libc::_exit(0)
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    }
    // SAFETY: no exit hook may run, since the loader is still locked.
    unsafe { libc::_exit(0) }
}

/// Holds 64 MiB, and then asks to grow it beyond reason.
#[inline(never)]
fn outgrow() {
    let mut buffer = Vec::<u8>::with_capacity(64 * MIB);
    black_box(&mut buffer).reserve_exact(IMPOSSIBLE);
    black_box(buffer);
}
