//! A crash reporter for code that is a guest in someone else's process.
#![allow(dead_code, unused_imports)]

mod analysis;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod error;
mod hosts;
mod process;
mod report;
mod symbols;
mod unwind;

pub use config::Config;
pub use error::Error;
