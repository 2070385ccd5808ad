//! What `LASTGASP_CHECK` costs and finds, beside valgrind and ASan, and what `LASTGASP_HEAP_PROFILE` costs.
//!
//! `cargo bench --bench checks`, or `-- cost` or `-- finds` for one half.

#[cfg(target_os = "linux")]
#[allow(dead_code)]
#[path = "../../tests/heap_checks/bugs.rs"]
mod bugs;
#[cfg(target_os = "linux")]
mod cost;
#[cfg(target_os = "linux")]
mod finds;

fn main() {
    #[cfg(target_os = "linux")]
    {
        let is_named = |name| std::env::args().any(|argument| argument == name);
        let beam = harness::beam::Beam::system().expect("the system's OTP");
        if !is_named("finds") {
            cost::print(&beam);
        }
        if !is_named("cost") {
            finds::print(&beam);
        }
    }
}

/// The same VM under memcheck.
#[cfg(target_os = "linux")]
fn under_valgrind(beam: &harness::beam::Beam) -> harness::beam::Beam {
    let options = "-q --smc-check=all --undef-value-errors=no --fair-sched=yes";
    let script =
        format!("#!/bin/sh\nexec valgrind {options} {} \"$@\"\n", beam.emulator().display());
    beam.with_emulator(script.as_bytes(), &bugs::workshop().join("valgrind"))
}
