//! What a thread is elaborating, read from the monads' contexts that its frames point to.
//!
//! `Core.Context`, `Command.Context` and `Term.Context` gain and lose fields between releases, so each is
//! known by what it holds. `FileMap`, `Syntax`, `SourceInfo` and `Message` are as in Lean 4.33.

use std::collections::HashSet;
use std::ops::Range;

use super::objects::{Object, words};
use crate::process::Memory;
use crate::report::Fact;
use crate::unwind::RawFrame;

/// How many object fields a context may have.
const CONTEXT_FIELDS: Range<u8> = 2..32;
const FEWEST_TERM_CONTEXT_FIELDS: u8 = 7;

const SEARCHED_PER_FRAME: u64 = 1024;
const MOST_POINTERS: usize = 4096;
const LARGEST_SOURCE: u64 = 16 << 20;
const MOST_SYNTAX_NODES: u32 = 256;
pub(super) const GUESS: &str = " (a guess)";

#[derive(Default)]
pub(super) struct Elaboration {
    pub file: Option<String>,
    pub facts: Vec<Fact>,
}

impl Elaboration {
    pub fn read(memory: &dyn Memory, frames: &[RawFrame]) -> Self {
        let mut seen = HashSet::new();
        let (mut spans, mut declarations, mut message) = (Vec::new(), Vec::new(), None);
        let pointers = slots(memory, frames).filter(|&word| word % 8 == 0 && seen.insert(word));
        for word in pointers.take(MOST_POINTERS) {
            let object = Object::new(memory, word);
            spans.extend(span_of_ref(object).map(|span| (object, span)));
            declarations.extend(declaration(object));
            message = message.or_else(|| message_position(object));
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
        } else if let Some(position) = message {
            found.facts.push(Fact::new("position", format!("{position}{GUESS}")));
        }
        if let Some((name, mark)) = innermost(&declarations, String::eq) {
            found.facts.push(Fact::new("elaborating", format!("{name}{mark}")));
        }
        found
    }
}

/// The words of `frames`, innermost first.
pub(super) fn slots(memory: &dyn Memory, frames: &[RawFrame]) -> impl Iterator<Item = u64> {
    frames.windows(2).flat_map(move |pair| {
        words(memory, pair[0].sp, (pair[1].sp - pair[0].sp).min(SEARCHED_PER_FRAME))
    })
}

/// A slot may be left over from earlier work, so a context is believed if one further out agrees
/// with it. Failing that, the innermost comes with a mark.
fn innermost<T>(contexts: &[T], agree: impl Fn(&T, &T) -> bool) -> Option<(&T, &'static str)> {
    let believed = contexts
        .iter()
        .enumerate()
        .find(|&(index, inner)| contexts[index + 1..].iter().any(|outer| agree(inner, outer)));
    believed.map(|(_, inner)| (inner, "")).or_else(|| Some((contexts.first()?, GUESS)))
}

/// File, line and column. As in Lean's messages, the column is in characters and from zero.
fn position(context: Object<'_>, offset: u64) -> Option<(String, usize, usize)> {
    let (file, source) = file_of(context)?;
    let source = source.string(LARGEST_SOURCE)?;
    let before = source.get(..offset as usize)?;
    let column = before.chars().rev().take_while(|&c| c != '\n').count();
    Some((file, 1 + before.matches('\n').count(), column))
}

/// The place that a `Message` is about.
fn message_position(message: Object<'_>) -> Option<String> {
    let position = message.constructor(0, 5)?.field(1)?.constructor(0, 2)?;
    let (line, column) = (position.field(0)?.number()?, position.field(1)?.number()?);
    let (file, _caption) = (message.field(0)?.string(4096)?, message.field(3)?.string(4096)?);
    Some(format!("{file}:{line}:{column}"))
}

fn field_count(context: Object<'_>) -> Option<u8> {
    let (tag, count) = context.shape()?;
    (tag == 0 && CONTEXT_FIELDS.contains(&count)).then_some(count)
}

/// The name and the text of a context's file. A context starts with `fileName` and `fileMap`, or,
/// after 4.33, with a parent structure that holds them.
fn file_of(context: Object<'_>) -> Option<(String, Object<'_>)> {
    [context, context.field(0)?].into_iter().find_map(|holder| {
        field_count(holder)?;
        let map = holder.field(1)?.constructor(0, 2)?;
        map.field(1)?.length()?;
        Some((holder.field(0)?.string(4096)?, map.field(0)?))
    })
}

/// The bytes of the file that a context's `ref` covers. No other field of it is syntax.
fn span_of_ref(context: Object<'_>) -> Option<Range<u64>> {
    let count = field_count(context)?;
    file_of(context)?;
    (1..count.into()).find_map(|index| {
        let token = |last| outer_token(context.field(index)?, last, &mut { MOST_SYNTAX_NODES });
        Some(token(false)?.start..token(true)?.end)
    })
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

/// A `Term.Context` starts with `declName?`. Its fourth or fifth field is `autoBoundImplicitForbidden`.
fn declaration(context: Object<'_>) -> Option<String> {
    field_count(context).filter(|&count| count >= FEWEST_TERM_CONTEXT_FIELDS)?;
    let name = context.field(0)?.constructor(1, 1)?.field(0)?.name()?;
    (context.field(3)?.is_closure() || context.field(4)?.is_closure())
        .then(|| name.origin().declaration)
        .filter(|name| name != "_eval")
}
