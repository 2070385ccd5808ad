//! The Rust half of the tactic in `Prime.lean`. From the root of the repository:
//!
//! ```text
//! cargo build --release -p prime-tactic
//! lean --plugin=target/release/libprime_tactic.so examples/lean-rust-tactic/Prime.lean
//! ```

/// A `lean_object *`. A small number `n` is stored in the pointer itself, as `2n + 1`.
type Object = usize;

const PRIMES: [u32; 10] = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29];

/// Lean calls `initialize_<name of the library>` when it loads a plugin.
#[unsafe(no_mangle)]
pub extern "C" fn initialize_prime_tactic(_builtin: u8) -> *const [u64; 2] {
    if let Err(error) = lastgasp::init() {
        eprintln!("no crash reports: {error}");
    }
    // The `IO` result `.ok ()`: a header that says one field and no reference count, then `()`.
    &[1 << 48, 1]
}

/// `Prime.nth`.
///
/// # Safety
/// `index` must be below ten. The bug is that the tactic does not see to that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn prime_nth(index: Object) -> Object {
    lastgasp::annotate("index", (index >> 1).to_string());
    // SAFETY: the caller's promise.
    let prime = unsafe { *PRIMES.get_unchecked(index >> 1) };
    (prime as usize) << 1 | 1
}
