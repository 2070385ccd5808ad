//! lastgasp in an ordinary executable: `cargo run --example crash`.

fn main() -> Result<(), lastgasp::Error> {
    lastgasp::init()?;
    lastgasp::annotate("tenant", "acme");
    lastgasp::breadcrumb("opening index");
    store_cell(std::hint::black_box(std::ptr::null_mut()), 3);
    Ok(())
}

fn store_cell(table: *mut u64, index: usize) {
    // SAFETY: none; this is the crash.
    unsafe { *table.wrapping_add(index) = 7 };
}
