//! Plain values that every layer shares, the signal handler included: no `std`, no heap, no system call.
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::string_slice,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

mod address;
#[cfg_attr(not(backend = "linux"), allow(dead_code))]
pub(crate) mod call;
pub(crate) mod compact;
pub(crate) mod darwin;
pub(crate) mod hosts;
mod memory;
pub(crate) mod once;
#[cfg(test)]
mod regions;
mod registers;
pub(crate) mod report;
pub(crate) mod settings;
pub(crate) mod text;
pub(crate) mod time;

pub(crate) use address::Address;
pub(crate) use memory::Memory;
#[cfg(test)]
pub(crate) use regions::Regions;
pub(crate) use registers::{Arch, Layout, Numbers, Registers};
pub(crate) use settings::{Check, Settings};
