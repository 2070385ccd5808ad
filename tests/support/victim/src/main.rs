//! An ordinary Rust executable that takes each of its arguments as a step: `victim init null_write`.

fn main() {
    std::env::args().skip(1).for_each(|step| victim::take(&step));
}
