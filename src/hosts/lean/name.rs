//! Lean's hierarchical names, and how the compiler's variants of one read to its author.

use std::fmt::{self, Write};

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
#[serde(untagged)]
pub(super) enum Part {
    Text(String),
    Number(u64),
}

impl Part {
    fn is(&self, text: &str) -> bool {
        matches!(self, Self::Text(own) if own == text)
    }

    /// Whether this is `stem` and then an index, as in `_lam_3`.
    #[inline(never)]
    fn is_indexed(&self, stem: &str) -> bool {
        let Self::Text(text) = self else { return false };
        text.strip_prefix(stem).is_some_and(|index| index.parse::<u64>().is_ok())
    }

    fn is_lambda(&self) -> bool {
        ["_lam_", "_elam_", "_lambda_", "_elambda_"].iter().any(|stem| self.is_indexed(stem))
    }

    /// Marks the copy of a function that lacks its unused arguments.
    fn is_reduced(&self) -> bool {
        self.is("_redArg") || self.is("_rarg")
    }

    /// What the passes in Lean/Compiler/LCNF (4.33) append to the name of a declaration, and what
    /// the C++ compiler before them did.
    fn is_compiler_suffix(&self) -> bool {
        self.is_lambda()
            || self.is_reduced()
            || ["_boxed", "_override", "_unsafe_rec"].iter().any(|text| self.is(text))
            || ["_closed_", "_boxed_const_", "_spec_"].iter().any(|stem| self.is_indexed(stem))
    }
}

/// Outermost part first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(any(test, feature = "cli"), derive(serde::Deserialize))]
pub(super) struct Name(pub Vec<Part>);

/// The declaration that a piece of generated code came from.
#[derive(Debug, PartialEq)]
pub(super) struct Origin {
    pub declaration: String,
    /// The declaration that this copy was specialized for, whose code may be inlined in it.
    pub specialized_in: Option<String>,
    /// A `fun` or `do` block inside the declaration.
    pub lambda: bool,
    /// The wrapper that unpacks a closure's arguments.
    pub boxed: bool,
    /// A constant expression, moved out of the declaration. Others may share it.
    pub extracted: bool,
}

impl Name {
    /// Whether this function only drops its unused arguments and calls `callee`.
    pub fn forwards_to(&self, callee: &Self) -> bool {
        callee.0.split_last().is_some_and(|(last, stem)| last.is_reduced() && stem == self.0)
    }

    pub fn origin(&self) -> Origin {
        // `f._at_.g._at_.h.spec_1.spec_2` is `f`, specialized in a `g` that was specialized in `h`.
        let mut names = self.0.split(|part| part.is("_at_") || part.is("_at"));
        let own = names.next().unwrap_or_default();
        Origin {
            declaration: as_written(own, false),
            specialized_in: names.next_back().map(|caller| as_written(caller, true)),
            lambda: own.iter().any(Part::is_lambda),
            boxed: self.0.last().is_some_and(|part| part.is("_boxed")),
            extracted: self.0.iter().any(|part| part.is_indexed("_closed_")),
        }
    }
}

/// Without the private prefix, macro scopes and the compiler's suffixes.
fn as_written(mut parts: &[Part], specialized: bool) -> String {
    if parts.first().is_some_and(|part| part.is("_private"))
        && let Some(zero) = parts.iter().position(|part| *part == Part::Number(0))
        && zero + 1 < parts.len()
    {
        parts = &parts[zero + 1..];
    }
    let is_added = |part: &Part| {
        part.is("_@") || part.is_compiler_suffix() || specialized && part.is_indexed("spec_")
    };
    let written = parts.iter().skip(1).position(is_added).map_or(parts.len(), |index| index + 1);
    Name(parts[..written].to_vec()).to_string()
}

/// As Lean prints it, with `«»` around a part that is not an identifier.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, part) in self.0.iter().enumerate() {
            if index > 0 {
                f.write_char('.')?;
            }
            match part {
                Part::Number(number) => write!(f, "{number}")?,
                Part::Text(text) if is_identifier(text) || text.contains('»') => {
                    f.write_str(text)?
                }
                Part::Text(text) => write!(f, "«{text}»")?,
            }
        }
        Ok(())
    }
}

/// The character classes are those of Init/Meta/Defs.lean (4.33).
fn is_identifier(text: &str) -> bool {
    let may_start = |c: char| {
        !"λΠΣ×÷".contains(c)
            && matches!(c, 'a'..='z' | 'A'..='Z' | '_' | '\u{c0}'..='\u{17f}' | '\u{391}'..='\u{3a9}'
                | '\u{3b1}'..='\u{3fb}' | '\u{1f00}'..='\u{1ffe}' | '\u{2100}'..='\u{214f}'
                | '\u{1d49c}'..='\u{1d59f}')
    };
    let may_follow = |c: char| {
        may_start(c)
            || matches!(c, '0'..='9' | '\'' | '!' | '?' | '₀'..='₉' | '\u{2090}'..='\u{209c}'
                | '\u{1d62}'..='\u{1d6a}' | '\u{2c7c}')
    };
    text.starts_with(may_start) && text.chars().all(may_follow)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin(dotted: &str) -> Origin {
        let part = |text: &str| text.parse().map_or(Part::Text(text.to_owned()), Part::Number);
        Name(dotted.split('.').map(part).collect()).origin()
    }

    #[test]
    fn generated_names_read_as_the_author_wrote_them() {
        for (generated, written) in [
            ("My.Tactic.grow", "My.Tactic.grow"),
            ("_private.My.File.0.My.grow._redArg._boxed", "My.grow"),
            ("My.grow._lam_2._closed_0", "My.grow"),
            ("_private.A.0.initFn._lam_6._@.A.12._hygCtx._hyg.2", "initFn"),
            ("My.größe₁?", "My.größe₁?"),
            ("My.two words", "My.«two words»"),
            ("My.spec_1", "My.spec_1"),
            ("_eval._closed_1", "_eval"),
        ] {
            assert_eq!(origin(generated).declaration, written);
        }
    }

    #[test]
    fn a_specialization_names_the_declaration_it_was_made_for() {
        let found =
            origin("List.foldl._at_.List.sum._at_._private.A.0.My.total.spec_0.spec_1._boxed");
        let expected = Origin {
            declaration: "List.foldl".into(),
            specialized_in: Some("My.total".into()),
            lambda: false,
            boxed: true,
            extracted: false,
        };
        assert_eq!(found, expected);
    }
}
