//! Seeded randomness, so that a property test fails the same way twice.

use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::time::{Duration, Instant};

/// Runs `round` with each of `rounds` seeds, and names the seed that fails.
///
/// `LASTGASP_TEST_SEED` is the first seed. `LASTGASP_TEST_SECONDS` goes on with more for that long.
pub fn fuzz(rounds: u64, mut round: impl FnMut(&mut Random)) {
    let setting = |name| std::env::var(name).map_or(0, |text| text.parse::<u64>().expect(name));
    let (first, seconds) = (setting("LASTGASP_TEST_SEED"), setting("LASTGASP_TEST_SECONDS"));
    let end = Instant::now() + Duration::from_secs(seconds);
    let mut done = 0;
    while done < rounds || Instant::now() < end {
        let seed = first + done;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| round(&mut Random(seed))));
        assert!(outcome.is_ok(), "it fails with LASTGASP_TEST_SEED={seed}");
        done += 1;
    }
    println!("{done} rounds in {}", std::thread::current().name().unwrap_or("a test"));
}

/// Replaces a round's input. Writing over a file would make ext4 wait for the disk each time.
pub fn rewrite(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::remove_file(path).ok();
    fs::write(path, bytes).expect("a scratch file");
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    /// The next 64 bits.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// A number below `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    /// One of `items`.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Changes one place in binary data: a bit, a byte, or a run that makes a number extreme.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        let (at, byte) = (self.below(bytes.len()), self.word() as u8);
        match self.below(4) {
            0 => bytes[at] ^= 1 << (byte % 8),
            1 => bytes[at] = byte,
            kind => {
                let run = bytes[at..].iter_mut().take(*self.pick(&[1, 1, 2, 4, 8]));
                run.for_each(|old| *old = if kind == 2 { 0 } else { 0xff });
            }
        }
    }

    /// `text` with a few of its words or bytes removed or replaced.
    pub fn garble(&mut self, text: &[u8]) -> Vec<u8> {
        const PIECES: &str = "|0|1|ffffffffffffffff|18446744073709551615|99999999999999999999|\
            \n| |@|-|:|/|)|_|.|\\|\0|é";
        let mut pieces: Vec<_> = PIECES.split('|').map(str::as_bytes).collect();
        pieces.push(b"\xff");
        let mut text = text.to_vec();
        for _ in 0..=self.below(4) {
            let at = self.below(text.len() + 1);
            let in_word = |byte: &&u8| byte.is_ascii_alphanumeric();
            let place = match self.below(3) {
                0 => at..text.len().min(at + 1),
                _ => {
                    let start = at - text[..at].iter().rev().take_while(in_word).count();
                    start..at + text[at..].iter().take_while(in_word).count()
                }
            };
            text.splice(place, self.pick(&pieces).iter().copied());
        }
        text
    }
}
