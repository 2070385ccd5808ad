//! lastgasp for people who write no Rust. One library serves `lean --plugin`, `LD_PRELOAD`, the BEAM
//! package as its NIF, and C or C++ through `include/lastgasp.h`.

mod c_api;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod late_start;
#[cfg(unix)]
mod nif;
#[cfg(target_os = "linux")]
mod preload;
mod start;

use start::start;

/// The `IO` result `.ok ()`, as lean.h (4.33) lays it out: a header that says one field and no
/// reference count, then `()`. A constant needs no symbol from Lean, which other hosts lack.
static IO_SUCCESS: [u64; 2] = [1 << 48, 1];

/// Lean calls `initialize_<name of the library>` when it loads a plugin.
#[unsafe(no_mangle)]
pub extern "C" fn initialize_lastgasp_plugin(_builtin: u8) -> *const [u64; 2] {
    start(lastgasp::Config::new());
    &IO_SUCCESS
}
