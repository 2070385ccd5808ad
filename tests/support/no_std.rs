//! Compiles `handler/` and `base/` with neither `std` nor `alloc`, and without the layers above them.
#![no_std]
#![cfg(backend)]
#![allow(dead_code, unused_imports)]

#[path = "../../src/base/mod.rs"]
mod base;
#[path = "../../src/handler/mod.rs"]
mod handler;
