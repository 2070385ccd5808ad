//! The `logger` metadata of a process, which Elixir's `Logger` keeps in the same place.

use super::process::ErlangProcess;
use super::terms::{self, NIL, Terms};
use super::{arguments, words};
use crate::report::Fact;

const MOST_DICTIONARY_SLOTS: usize = 16 << 10;
/// Bounds the walk of a large map, which a wreck may have made circular.
const MOST_NODES: usize = 4096;
const MOST_FLAT_KEYS: u64 = 32;
const LONGEST_VALUE: usize = 256;

/// One `key=value` for each of `keys` that the process has. Commas or spaces separate them.
pub(super) fn facts(terms: &Terms<'_>, process: &ErlangProcess<'_>, keys: &str) -> Vec<Fact> {
    let map = process.dictionary_value("$logger_metadata$", MOST_DICTIONARY_SLOTS);
    let pairs = map.and_then(|map| pairs(terms, map)).unwrap_or_default();
    let mut named: Vec<_> =
        pairs.into_iter().filter_map(|[key, value]| Some((terms.atom(key)?, value))).collect();
    let fact = |key: &str| {
        let key = key.trim_start_matches(':');
        let (key, value) = named.swap_remove(named.iter().position(|(name, _)| name == key)?);
        let value = text(terms, value)
            .unwrap_or_else(|| arguments::describe_one(terms, process.address(), value));
        Some(Fact::new("logger_metadata", format!("{key}={value}")))
    };
    keys.split([',', ' ']).filter_map(fact).collect()
}

/// A string, unescaped and cut only at its end, which is how redaction finds a secret.
fn text(terms: &Terms<'_>, term: u64) -> Option<String> {
    let Some((start, size)) = terms.binary(term) else {
        let is_printable = |text: &String| term != NIL && !text.contains(char::is_control);
        let text = terms.string(term).filter(is_printable)?;
        return Some(text.chars().take(LONGEST_VALUE).collect());
    };
    let mut bytes = vec![0; LONGEST_VALUE.min(size as usize)];
    terms.memory.read(start, &mut bytes)?;
    let whole = match str::from_utf8(&bytes) {
        Err(cut) if cut.error_len().is_none() && size > bytes.len() as u64 => cut.valid_up_to(),
        _ => bytes.len(),
    };
    bytes.truncate(whole);
    String::from_utf8(bytes).ok()
}

/// The keys and values of a map (`erl_map.h`). A small one is flat. A large one is a trie, whose leaves
/// are list cells and whose nodes say in a bitmap how many children they have.
fn pairs(terms: &Terms<'_>, map: u64) -> Option<Vec<[u64; 2]>> {
    const FLAT: u64 = 0;
    const INNER_NODE: u64 = 1;
    let (mut pairs, mut nodes) = (Vec::new(), vec![map]);
    for _ in 0..MOST_NODES {
        let Some(node) = nodes.pop() else { break };
        let Some(start) = terms::boxed(node) else {
            pairs.extend(terms.cons(node));
            continue;
        };
        let header = terms.memory.read_u64(start)?;
        let children = |offset| {
            let count = ((header >> 16) as u16).count_ones();
            words::read_up_to(terms.memory, start + offset, count as usize)
        };
        match terms.is_map(header).then_some(header >> 6 & 3) {
            Some(FLAT) => {
                let [size, keys] = words::read(terms.memory, start + 8)?;
                let read = |at| words::read_up_to(terms.memory, at, size.min(MOST_FLAT_KEYS) as _);
                let (keys, values) = (read(terms::boxed(keys)? + 8), read(start + 24));
                return Some(keys.into_iter().zip(values).map(<[u64; 2]>::from).collect());
            }
            Some(INNER_NODE) => nodes.extend(children(8)),
            Some(_) => nodes.extend(children(16)),
            None => {}
        }
    }
    Some(pairs)
}
