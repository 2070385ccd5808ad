//! The declaration around a line of a Lean file, for the phases whose contexts do not name it.
//!
//! Only Lean can parse Lean. This goes by how files are usually laid out, so its answer is a guess.

use std::fs;

pub(super) const LARGEST_SOURCE: u64 = 16 << 20;

const KEYWORDS: &str =
    "abbrev axiom class def example inductive instance lemma opaque structure theorem";
const MODIFIERS: &str =
    "local meta noncomputable nonrec partial private protected public scoped unsafe";
/// How a line that is not indented may start, and still belong to the command above it.
const CONTINUATIONS: &str = "| -- ) ] } ⟩ by decreasing_by deriving termination_by where";

/// The text of a Lean file, as it is on disk now.
pub(super) fn read(file: &str) -> Option<String> {
    let is_small_file = |it: fs::Metadata| it.is_file() && it.len() <= LARGEST_SOURCE;
    (file.ends_with(".lean") && fs::metadata(file).is_ok_and(is_small_file))
        .then(|| fs::read_to_string(file).ok())?
}

/// Its name as written, without the namespace. Lines count from one.
pub(super) fn declaration_at(source: &str, line: usize) -> Option<String> {
    let lines: Vec<_> = source.lines().take(line).collect();
    (lines.len() == line).then_some(())?;
    let starts_command = |line: &str| {
        line.starts_with(|c: char| !c.is_whitespace())
            && !CONTINUATIONS.split(' ').any(|start| line.starts_with(start))
    };
    declared_by(
        lines.into_iter().rfind(|line| starts_command(line) || declared_by(line).is_some())?,
    )
}

/// An `example`, and an `instance` without a name, go by their keyword.
fn declared_by(line: &str) -> Option<String> {
    let line = line.trim_start();
    let line = if line.starts_with("@[") { line.split_once(']')?.1 } else { line };
    let is_among = |list: &str, word: &str| list.split(' ').any(|it| it == word);
    let mut words = line.split_whitespace().skip_while(|word| is_among(MODIFIERS, word));
    let keyword = words.next().filter(|word| is_among(KEYWORDS, word))?;
    let rest = words.find(|word| !is_among(KEYWORDS, word)).unwrap_or_default();
    let name = rest.split([':', '(', '[', '{', '⦃']).next()?.trim_end_matches('.');
    let is_named = keyword != "example" && !name.is_empty() && name.len() < 256;
    Some(if is_named { name } else { keyword }.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_belongs_to_the_command_that_it_is_in() {
        let lines = [
            ("import Lean", None),
            ("@[simp] private theorem Row.size_pos.{u} (r : Row) :", Some("Row.size_pos")),
            ("    0 < r.size := by", Some("Row.size_pos")),
            ("", Some("Row.size_pos")),
            ("-- def commented", Some("Row.size_pos")),
            ("/-- The next one's. -/", None),
            ("def half: Nat → Nat", Some("half")),
            ("| n => n / 2", Some("half")),
            ("#eval", None),
            ("  half 2", None),
            ("mutual", None),
            ("  partial def ping := pong", Some("ping")),
            ("instance : Inhabited Row where", Some("instance")),
            ("class inductive Kind", Some("Kind")),
            ("example n : n = n := rfl", Some("example")),
        ];
        let source = lines.map(|(line, _)| line).join("\r\n");
        for (index, (line, name)) in lines.into_iter().enumerate() {
            assert_eq!(declaration_at(&source, index + 1).as_deref(), name, "{line}");
        }
        assert_eq!(declaration_at(&source, 0), None);
        assert_eq!(declaration_at(&source, lines.len() + 1), None);
    }
}
