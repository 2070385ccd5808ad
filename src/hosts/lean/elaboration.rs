//! What a thread is elaborating, read from the monads' contexts that its frames point to.
//!
//! The layouts are those of `Core.Context`, `Command.Context`, `Term.Context`, `FileMap`, `Syntax`
//! and `SourceInfo` in Lean 4.33.

use std::collections::BTreeSet;

use super::objects::{Object, words};
use crate::process::Memory;
use crate::report::Fact;
use crate::unwind::RawFrame;

/// The number of object fields, and the index of `ref`. Both start with `fileName` and `fileMap`.
const CORE_CONTEXT: (u8, u64) = (14, 5);
const COMMAND_CONTEXT: (u8, u64) = (10, 7);
const TERM_CONTEXT_FIELDS: u8 = 8;

const SEARCHED_PER_FRAME: u64 = 1024;
const MOST_POINTERS: usize = 4096;
const LARGEST_SOURCE: u64 = 16 << 20;
const MOST_SYNTAX_NODES: u32 = 256;

#[derive(Default)]
pub(super) struct Elaboration {
    pub position: Option<Position>,
    declaration: Option<String>,
}

pub(super) struct Position {
    pub file: String,
    line: usize,
    /// In characters and from zero, as in Lean's messages.
    column: usize,
}

impl Elaboration {
    /// The innermost contexts are the most precise.
    pub fn read(memory: &dyn Memory, frames: &[RawFrame]) -> Self {
        let mut found = Self::default();
        let mut seen = BTreeSet::new();
        let slots = frames.windows(2).flat_map(|pair| {
            words(memory, pair[0].sp, (pair[1].sp - pair[0].sp).min(SEARCHED_PER_FRAME))
        });
        for word in slots.filter(|&word| word % 8 == 0 && seen.insert(word)).take(MOST_POINTERS) {
            let object = Object::new(memory, word);
            found.position = found.position.or_else(|| position(object));
            found.declaration = found.declaration.or_else(|| declaration(object));
            if found.position.is_some() && found.declaration.is_some() {
                break;
            }
        }
        found
    }

    pub fn facts(&self) -> Vec<Fact> {
        let position = self.position.iter().map(|Position { file, line, column }| {
            Fact::new("position", format!("{file}:{line}:{column}"))
        });
        position.chain(self.declaration.iter().map(|name| Fact::new("elaborating", name))).collect()
    }
}

fn position(context: Object<'_>) -> Option<Position> {
    let shape = context.shape()?;
    let (_, syntax) =
        [CORE_CONTEXT, COMMAND_CONTEXT].into_iter().find(|known| shape == (0, known.0))?;
    let file = context.field(0)?.string(4096)?;
    let offset = start_of(context.field(syntax)?, &mut { MOST_SYNTAX_NODES })?;
    let source = context.field(1)?.constructor(0, 2)?.field(0)?.string(LARGEST_SOURCE)?;
    let before = source.get(..offset as usize)?;
    let column = before.chars().rev().take_while(|&c| c != '\n').count();
    Some(Position { file, line: 1 + before.matches('\n').count(), column })
}

/// The offset in bytes of the first part of `syntax` that has one.
fn start_of(syntax: Object<'_>, budget: &mut u32) -> Option<u64> {
    *budget = budget.checked_sub(1)?;
    let is_node = match syntax.shape()? {
        (1, 3) => true,
        (2, 2) | (3, 4) => false,
        _ => return None,
    };
    let info = syntax.field(0)?;
    match info.shape() {
        Some((0, 4)) => info.field(1)?.number(),
        Some((1, 2)) => info.field(0)?.number(),
        _ if is_node => {
            let mut children = syntax.field(2)?.elements(MOST_SYNTAX_NODES.into())?;
            children.find_map(|child| start_of(child, budget))
        }
        _ => None,
    }
}

fn declaration(context: Object<'_>) -> Option<String> {
    let context = context.constructor(0, TERM_CONTEXT_FIELDS)?;
    let name = context.field(0)?.constructor(1, 1)?.field(0)?.name()?;
    (context.field(3)?.is_closure() && context.field(7)?.elements(0).is_some())
        .then(|| name.origin().declaration)
}
