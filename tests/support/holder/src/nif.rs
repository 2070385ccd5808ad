//! A NIF whose memory comes from the BEAM's own allocator.
// Rustler's macros name a target that this compiler may not know.
#![allow(unexpected_cfgs)]

mod hold;

#[global_allocator]
static ALLOCATOR: lastgasp::Allocator<rustler::EnifAllocator> =
    lastgasp::Allocator::wrap(rustler::EnifAllocator);

#[rustler::nif(schedule = "DirtyCpu")]
fn hold_and_abort() {
    lastgasp::init().expect("init");
    hold::a_known_mix();
    std::process::abort();
}

rustler::init!("holder");
