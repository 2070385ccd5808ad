//! Real programs of both architectures are sampled, then unwound here. The truth comes from libgcc
//! or from a record of calls and returns: see tests/support/fixtures/unwind.

mod fuzz;
mod mach_o;
mod programs;
mod recording;
mod stacks;
mod tables;
