//! Has glibc's loader run the plugin's constructor before any other. musl's does so for a preload anyway.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Zig's linker refuses the option. scripts/build-archives sets the flag in the file instead.
    let is_zig = env::var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zigcc"));
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") && !is_zig {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst");
    }
}
