//! What a thread is elaborating, read from the monads' contexts that its frames point to.
//!
//! `Core.Context`, `Command.Context` and `Term.Context` gain and lose fields between releases, so each is
//! known by what it holds. `FileMap`, `Syntax`, `SourceInfo`, `Message` and the parser's types are as in
//! Lean 4.33.

use std::collections::HashSet;
use std::ops::Range;

use super::objects::{Object, words};
use super::source::{self, LARGEST_SOURCE};
use crate::process::Memory;
use crate::report::Fact;
use crate::unwind::RawFrame;

/// How many object fields a context may have.
const CONTEXT_FIELDS: Range<u8> = 2..32;
const FEWEST_TERM_CONTEXT_FIELDS: u8 = 7;

const SEARCHED_PER_FRAME: u64 = 1024;
const MOST_POINTERS: usize = 4096;
const MOST_SYNTAX_NODES: u32 = 256;
pub(super) const GUESS: &str = " (a guess)";

#[derive(Default)]
pub(super) struct Elaboration {
    pub file: Option<String>,
    pub facts: Vec<Fact>,
}

/// A place in a file. As in Lean's messages, the column is in characters and from zero.
struct Position {
    file: String,
    line: usize,
    column: usize,
    /// The file's text, where Lean's own copy was found.
    source: Option<String>,
}

impl Elaboration {
    pub fn read(memory: &dyn Memory, frames: &[RawFrame]) -> Self {
        let mut seen = HashSet::new();
        let (mut spans, mut declarations) = (Vec::new(), Vec::new());
        let (mut message, mut input, mut parsed) = (None, None, None);
        let pointers = slots(memory, frames).filter(|&word| word % 8 == 0 && seen.insert(word));
        for word in pointers.take(MOST_POINTERS) {
            let object = Object::new(memory, word);
            // Most words are not even structures.
            if field_count(object).is_none() {
                continue;
            }
            spans.extend(span_of_ref(object).map(|span| (object, span)));
            declarations.extend(declaration(object));
            message = message.or_else(|| message_position(object));
            input = input.or_else(|| parser_input(object));
            parsed = parsed.or_else(|| parser_offset(object));
        }

        let mut found = Self::default();
        let within = |(_, inner): &(_, Range<u64>), (_, outer): &(_, Range<u64>)| {
            inner != outer && outer.start <= inner.start && inner.end <= outer.end
        };
        let in_context = innermost(&spans, within).and_then(|((context, span), mark)| {
            Some((position(file_of(*context)?, span.start)?, mark))
        });
        found.file = in_context.as_ref().map(|(position, _)| position.file.clone());
        let elsewhere = || message.or_else(|| position(input?, parsed?)).map(|it| (it, GUESS));
        let place = in_context.or_else(elsewhere);
        if let Some((Position { file, line, column, .. }, mark)) = &place {
            found.facts.push(Fact::new("position", format!("{file}:{line}:{column}{mark}")));
        }
        if let Some((name, mark)) = innermost(&declarations, String::eq) {
            found.facts.push(Fact::new("elaborating", format!("{name}{mark}")));
        } else if let Some((position, _)) = place
            && let Some(text) = position.source.or_else(|| source::read(&position.file))
            && let Some(name) = source::declaration_at(&text, position.line)
        {
            found.facts.push(Fact::new("declaration", format!("{name}{GUESS}")));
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

fn position((file, source): (String, Object<'_>), offset: u64) -> Option<Position> {
    let source = source.string(LARGEST_SOURCE)?;
    let before = source.get(..offset as usize)?;
    let column = before.chars().rev().take_while(|&c| c != '\n').count();
    Some(Position { file, line: 1 + before.matches('\n').count(), column, source: Some(source) })
}

/// The place that a `Message` is about.
fn message_position(message: Object<'_>) -> Option<Position> {
    let position = message.constructor(0, 5)?.field(1)?.constructor(0, 2)?;
    let (line, column) = (position.field(0)?.number()?, position.field(1)?.number()?);
    let (file, _caption) = (message.field(0)?.string(4096)?, message.field(3)?.string(4096)?);
    Some(Position { file, line: line as usize, column: column as usize, source: None })
}

/// The name and the text of a `ParserContext`'s file. It starts with an `InputContext`, whose second
/// and third fields are `fileName` and `fileMap`.
fn parser_input(context: Object<'_>) -> Option<(String, Object<'_>)> {
    named_file(context.field(0)?, 1)
}

/// How far a `ParserState` has read: `stxStack`, `lhsPrec`, `pos`, `cache`, and two fields of errors.
fn parser_offset(state: Object<'_>) -> Option<u64> {
    state.constructor(0, 6)?.field(0)?.constructor(0, 2)?.field(0)?.length()?;
    state.field(1)?.number().and(state.field(5)?.length())?;
    state.field(2)?.number()
}

fn field_count(context: Object<'_>) -> Option<u8> {
    let (tag, count) = context.shape()?;
    (tag == 0 && CONTEXT_FIELDS.contains(&count)).then_some(count)
}

/// The name and the text of a context's file. A context starts with `fileName` and `fileMap`, or,
/// after 4.33, with a parent structure that holds them.
fn file_of(context: Object<'_>) -> Option<(String, Object<'_>)> {
    named_file(context, 0).or_else(|| named_file(context.field(0)?, 0))
}

/// The `fileName` at `index`, and the text of the `fileMap` after it.
fn named_file(holder: Object<'_>, index: u64) -> Option<(String, Object<'_>)> {
    field_count(holder).filter(|&count| u64::from(count) > index + 1)?;
    let map = holder.field(index + 1)?.constructor(0, 2)?;
    map.field(1)?.length()?;
    Some((holder.field(index)?.string(4096)?, map.field(0)?))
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
        .map(|name| if name == "_example" { "example".to_owned() } else { name })
}
