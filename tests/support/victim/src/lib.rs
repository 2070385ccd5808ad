//! Steps for the tests to put a process through. `tests/support/fixtures/host` loads this as a library.

mod deaths;

use std::ffi::{CStr, c_char};

/// Adds a mark to the file `constructed by victim`, if a test has made that.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        use std::io::Write;
        let marks = std::fs::File::options().append(true).open("constructed by victim");
        marks.and_then(|mut marks| marks.write_all(b"x")).ok();
    }
    construct
};

/// Takes one step by name. Text after a `=` is its argument.
pub fn take(step: &str) {
    let (name, argument) = step.split_once('=').unwrap_or((step, ""));
    match name {
        "init" => {
            if let Err(error) = lastgasp::init() {
                println!("init failed: {error}");
                std::process::exit(3);
            }
        }
        "init_in" => lastgasp::Config::new().dir(argument).init().expect("a usable directory"),
        "annotate" => {
            let (key, value) = argument.split_once('=').expect("key=value");
            lastgasp::annotate(key, value);
        }
        "breadcrumb" => lastgasp::breadcrumb(argument),
        "snapshot" => match lastgasp::snapshot(argument) {
            Ok(dir) => println!("snapshot in {}", dir.display()),
            Err(error) => println!("snapshot failed: {error}"),
        },
        "await_end_of_input" => std::io::stdin().lines().for_each(drop),
        "panic_hook" => std::panic::set_hook(Box::new(|info| println!("hook saw {info}"))),
        "on_thread" => std::thread::scope(|scope| {
            let worker = std::thread::Builder::new().name("worker".into());
            worker.spawn_scoped(scope, || take(argument)).expect("a thread");
        }),
        _ => deaths::by_name(name, argument),
    }
}

/// Makes `System.load` in a JVM start lastgasp. Returns the version of JNI, 1.8.
#[unsafe(no_mangle)]
pub extern "C" fn JNI_OnLoad() -> i32 {
    take("init");
    0x1_0008
}

/// [`take`], for C.
///
/// # Safety
/// `step` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn victim_take(step: *const c_char) {
    // SAFETY: the caller passes a C string.
    take(&unsafe { CStr::from_ptr(step) }.to_string_lossy());
}
