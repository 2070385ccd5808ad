//! `program THREADS MODULES RESIDENT_MIB` grows to that size and crashes. `program notes` times
//! lastgasp's `breadcrumb` and `annotate`.

mod fault;
mod handler;
#[cfg(feature = "lastgasp")]
mod notes;

use std::ffi::CString;
use std::sync::{Arc, Barrier};
use std::{env, thread};

fn main() {
    #[cfg(any(feature = "minidumper", feature = "datadog"))]
    if env::var_os("IS_HELPER").is_some() {
        return handler::help();
    }
    handler::install();
    #[cfg(feature = "lastgasp")]
    if env::args().any(|argument| argument == "notes") {
        return notes::measure();
    }
    let sizes: Vec<usize> =
        env::args().skip(1).map(|size| size.parse().expect("a number")).collect();
    let [threads, modules, resident] = sizes[..] else { panic!("three sizes") };
    start_threads(threads);
    (0..modules).for_each(load_module);
    std::hint::black_box(vec![1u8; resident << 20].leak());
    fault::when_told();
}

/// Counting this one.
fn start_threads(count: usize) {
    let started = Arc::new(Barrier::new(count));
    for started in std::iter::repeat_n(started.clone(), count - 1) {
        thread::spawn(move || {
            started.wait();
            loop {
                thread::park();
            }
        });
    }
    started.wait();
}

fn load_module(number: usize) {
    let dir = env::var("SUBJECT_MODULES").expect("a directory of modules");
    let path = CString::new(format!("{dir}/lib{number}.so")).expect("a path");
    // SAFETY: the library is the benchmark's own, and has no constructor.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null(), "{path:?}");
}
