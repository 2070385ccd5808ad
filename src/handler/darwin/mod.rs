//! What macOS keeps in a process's memory. Nothing here calls the system, so it is tested anywhere.

pub(crate) mod dump;
pub(crate) mod dyld;
pub(crate) mod fault;
pub(crate) mod image;
pub(crate) mod symbols;
#[cfg(test)]
mod tests;
pub(crate) mod waits;
