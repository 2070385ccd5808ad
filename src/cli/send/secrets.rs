//! Keeps keys out of what is printed.

use std::ffi::{OsStr, OsString};

const HIDDEN: &str = "<hidden>";
/// Anything shorter is no key, and hiding it would garble the message.
const SHORTEST: usize = 6;

/// The keys in a request, which a server may quote in its refusal.
#[derive(Default)]
pub(super) struct Secrets(Vec<String>);

impl Secrets {
    /// Each word counts, as the token in `Bearer TOKEN` does.
    pub fn add(&mut self, text: &str) {
        let words = text.split_whitespace().filter(|word| word.len() >= SHORTEST);
        self.0.extend(words.map(str::to_owned));
    }

    pub fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN))
    }
}

/// An argument as an error may quote it: a DSN or URL may have been typed in the wrong place.
pub(in crate::cli) fn without_addresses(argument: &OsStr) -> OsString {
    let text = argument.to_string_lossy();
    let is_address = |text: &str| text.contains("://") || text.contains('@');
    match text.split_once('=') {
        _ if !is_address(&text) => argument.to_owned(),
        Some((name, _)) if !is_address(name) => format!("{name}={HIDDEN}").into(),
        _ => HIDDEN.into(),
    }
}
