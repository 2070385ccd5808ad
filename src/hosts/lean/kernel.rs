//! The declaration that the kernel is checking. It often does so on a thread of its own, which has no
//! elaborator's context to say so.

use std::iter::successors;
use std::ops::Range;

use super::elaboration::{GUESS, slots};
use super::objects::Object;
use crate::process::{Address, Memory};
use crate::unwind::RawFrame;

/// The frames that are searched, around the kernel's entry. Those further in point to the constants
/// that the declaration uses, which have the same shape.
const CALLEES: usize = 3;
const CALLERS: usize = 4;
const MOST_MEMBERS: usize = 4;

/// `entries` are the functions through which Lean gives the kernel a declaration.
pub(super) fn declaration(
    memory: &dyn Memory,
    frames: &[RawFrame],
    entries: &[Range<Address>],
) -> Option<String> {
    let is_entry = |frame: &RawFrame| entries.iter().any(|it| it.contains(&frame.code_address()));
    let entry = frames.iter().position(is_entry)?;
    let near = &frames[entry.saturating_sub(CALLEES)..frames.len().min(entry + CALLERS + 2)];
    let names: Vec<_> =
        slots(memory, near).filter_map(|word| name_of(Object::new(memory, word))).collect();
    // A slot may be left over from an earlier check, but each frame passes this declaration on.
    let count = |name: &String| names.iter().filter(|other| *other == name).count();
    let name = names.iter().max_by_key(|name| count(name))?;
    let is_clear = count(name) > 1 && 2 * count(name) > names.len();
    Some(format!("{name}{}", if is_clear { "" } else { GUESS }))
}

/// `Declaration` is in Lean/Declaration.lean (4.33). Of a mutual block, each member is named.
fn name_of(declaration: Object<'_>) -> Option<String> {
    // A `ConstantVal` and an `InductiveType` both have three fields, and start with the name.
    let name = |it: Object<'_>| Some(it.constructor(0, 3)?.field(0)?.name()?.origin().declaration);
    let names = match declaration.shape()? {
        // An axiom, definition, theorem or opaque constant, which extends `ConstantVal`.
        (0..=3, 1) => return name(declaration.field(0)?.field(0)?),
        // Mutual definitions.
        (5, 1) => members(declaration.field(0)?).map(|it| name(it.field(0)?)).collect(),
        // Inductive types.
        (6, 3) => members(declaration.field(2)?).map(name).collect::<Option<Vec<_>>>(),
        _ => None,
    };
    names.filter(|names| !names.is_empty()).map(|names| names.join(" and "))
}

/// The first elements of a `List`.
fn members(list: Object<'_>) -> impl Iterator<Item = Object<'_>> {
    let cells = successors(list.constructor(1, 2), |cell| cell.field(1)?.constructor(1, 2));
    cells.take(MOST_MEMBERS).filter_map(|cell| cell.field(0))
}
