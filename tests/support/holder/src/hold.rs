//! Functions that each hold an amount which the tests know.

use std::hint::black_box;

const MIB: usize = 1 << 20;

/// Leaves 96 MiB with `hold_small`, 48 MiB with `hold_large`, and nothing with `let_go`.
pub fn a_known_mix() {
    hold_small(96 * MIB);
    let_go(64 * MIB);
    hold_large(48 * MIB);
}

#[inline(never)]
pub fn hold_small(bytes: usize) {
    for _ in 0..bytes / 128 {
        black_box(Box::leak(Box::new([1u8; 128])));
    }
}

#[inline(never)]
fn hold_large(bytes: usize) {
    black_box(vec![0u8; bytes].leak());
}

/// Allocates, grows and frees.
#[inline(never)]
pub fn let_go(bytes: usize) {
    let mut blocks: Vec<Vec<u8>> = (0..bytes / 4096).map(|_| Vec::with_capacity(1024)).collect();
    blocks.iter_mut().for_each(|block| block.reserve_exact(4096));
    black_box(blocks);
}
