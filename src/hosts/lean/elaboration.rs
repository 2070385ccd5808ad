//! What a thread is elaborating, read from the monads' contexts that its frames point to.
//!
//! The layouts are those of `Core.Context`, `Command.Context`, `Term.Context`, `FileMap`, `Syntax`
//! and `SourceInfo` in Lean 4.33.

use std::collections::HashSet;
use std::ops::Range;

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
    pub file: Option<String>,
    pub facts: Vec<Fact>,
}

impl Elaboration {
    pub fn read(memory: &dyn Memory, frames: &[RawFrame]) -> Self {
        let mut seen = HashSet::new();
        let slots = frames.windows(2).flat_map(|pair| {
            words(memory, pair[0].sp, (pair[1].sp - pair[0].sp).min(SEARCHED_PER_FRAME))
        });
        let (mut spans, mut declarations) = (Vec::new(), Vec::new());
        for word in slots.filter(|&word| word % 8 == 0 && seen.insert(word)).take(MOST_POINTERS) {
            let object = Object::new(memory, word);
            spans.extend(span_of_ref(object).map(|span| (object, span)));
            declarations.extend(declaration(object));
        }

        let mut found = Self::default();
        let within = |(_, inner): &(_, Range<u64>), (_, outer): &(_, Range<u64>)| {
            inner != outer && outer.start <= inner.start && inner.end <= outer.end
        };
        if let Some(((context, span), mark)) = innermost(&spans, within)
            && let Some((file, line, column)) = position(*context, span.start)
        {
            found.facts.push(Fact::new("position", format!("{file}:{line}:{column}{mark}")));
            found.file = Some(file);
        }
        if let Some((name, mark)) = innermost(&declarations, String::eq) {
            found.facts.push(Fact::new("elaborating", format!("{name}{mark}")));
        }
        found
    }
}

/// A slot may be left over from earlier work, so a context is believed if one further out agrees
/// with it. Failing that, the innermost comes with a mark.
fn innermost<T>(contexts: &[T], agree: impl Fn(&T, &T) -> bool) -> Option<(&T, &'static str)> {
    let believed = contexts
        .iter()
        .enumerate()
        .find(|&(index, inner)| contexts[index + 1..].iter().any(|outer| agree(inner, outer)));
    believed.map(|(_, inner)| (inner, "")).or_else(|| Some((contexts.first()?, " (a guess)")))
}

/// File, line and column. As in Lean's messages, the column is in characters and from zero.
fn position(context: Object<'_>, offset: u64) -> Option<(String, usize, usize)> {
    let file = context.field(0)?.string(4096)?;
    let source = context.field(1)?.constructor(0, 2)?.field(0)?.string(LARGEST_SOURCE)?;
    let before = source.get(..offset as usize)?;
    let column = before.chars().rev().take_while(|&c| c != '\n').count();
    Some((file, 1 + before.matches('\n').count(), column))
}

/// The bytes of the file that a context's `ref` covers.
fn span_of_ref(context: Object<'_>) -> Option<Range<u64>> {
    let shape = context.shape()?;
    let (_, index) =
        [CORE_CONTEXT, COMMAND_CONTEXT].into_iter().find(|known| shape == (0, known.0))?;
    let token = |last| outer_token(context.field(index)?, last, &mut { MOST_SYNTAX_NODES });
    Some(token(false)?.start..token(true)?.end)
}

/// The span of the first, or the `last`, part of `syntax` that has one.
fn outer_token(syntax: Object<'_>, last: bool, budget: &mut u32) -> Option<Range<u64>> {
    *budget = budget.checked_sub(1)?;
    let is_node = match syntax.shape()? {
        (1, 3) => true,
        (2, 2) | (3, 4) => false,
        _ => return None,
    };
    let info = syntax.field(0)?;
    let span = |start, end| Some(info.field(start)?.number()?..info.field(end)?.number()?);
    match info.shape() {
        Some((0, 4)) => span(1, 3),
        Some((1, 2)) => span(0, 1),
        _ if is_node => {
            let children = syntax.field(2)?;
            let count = children.length()?;
            (0..count.min(MOST_SYNTAX_NODES.into())).find_map(|step| {
                let child = children.element(if last { count - 1 - step } else { step })?;
                outer_token(child, last, budget)
            })
        }
        _ => None,
    }
}

fn declaration(context: Object<'_>) -> Option<String> {
    let context = context.constructor(0, TERM_CONTEXT_FIELDS)?;
    let name = context.field(0)?.constructor(1, 1)?.field(0)?.name()?;
    (context.field(3)?.is_closure() && context.field(7)?.length().is_some())
        .then(|| name.origin().declaration)
        .filter(|name| name != "_eval")
}
