//! The one crash that every handler gets.

use std::fs::File;
use std::hint::black_box;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::time::{Duration, SystemTime};

/// Says `ready`, waits for the end of standard input, prints the time and writes to address 0x18.
pub fn when_told() {
    hold_until_death();
    println!("ready");
    std::io::stdin().read_to_end(&mut Vec::new()).expect("standard input");
    // Lets the benchmark go to sleep first.
    std::thread::sleep(Duration::from_millis(5));
    println!("fault {}", SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_nanos());
    store_cell(black_box(0x18));
}

#[inline(never)]
fn store_cell(address: usize) {
    // SAFETY: none; this is the crash.
    unsafe { (address as *mut u64).write_volatile(1) };
    black_box(address);
}

/// Takes the benchmark's robust mutex, which the kernel releases before it frees our memory.
fn hold_until_death() {
    let file = File::options().read(true).write(true).open("mutex").expect("the benchmark's mutex");
    let (size, access) = (size_of::<libc::pthread_mutex_t>(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the benchmark made a mutex in this file, and the mapping is never removed.
    unsafe {
        let mutex =
            libc::mmap(std::ptr::null_mut(), size, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_ne!(mutex, libc::MAP_FAILED);
        assert_eq!(libc::pthread_mutex_lock(mutex.cast()), 0);
    }
}
