//! Folded stacks, and the flame graph that is drawn from them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{self, Options};

use super::profile::Profile;
use crate::report::{Bytes, Plain};

/// In pixels. A call that would be under half a pixel wide is not drawn.
const WIDTH: usize = 1200;
const DEEPEST_DRAWN: usize = 256;
const LONGEST_NAME: usize = 300;

/// Stacks of function names, outermost first and sorted. Only those that hold or gained bytes.
struct Folded {
    names: Vec<String>,
    stacks: Vec<(Vec<u32>, u64)>,
}

impl Folded {
    fn new(profile: &Profile) -> Self {
        let of_calls: Vec<_> = profile.calls.iter().map(|call| folded_name(&call.name)).collect();
        let mut names = of_calls.clone();
        names.sort_unstable();
        names.dedup();
        let rank = |name: &String| names.partition_point(|other| other < name) as u32;
        let ranks: Vec<_> = of_calls.iter().map(rank).collect();

        let mut stacks = BTreeMap::<Vec<u32>, i64>::new();
        for (calls, amount) in &profile.stacks {
            let stack = calls.iter().rev().map(|&call| ranks[call as usize]).collect();
            *stacks.entry(stack).or_default() += amount.bytes;
        }
        let held = stacks.into_iter().filter(|&(_, bytes)| bytes > 0);
        Self { names, stacks: held.map(|(stack, bytes)| (stack, bytes as u64)).collect() }
    }

    /// Lines for `stacks`, which agree up to `path`, with calls below `least` bytes cut off.
    fn visible<'a>(
        &'a self,
        stacks: &[(Vec<u32>, u64)],
        least: u64,
        path: &mut Vec<&'a str>,
        lines: &mut Vec<String>,
    ) {
        let depth = path.len();
        let mut own = 0;
        for group in stacks.chunk_by(|one, other| one.0.get(depth) == other.0.get(depth)) {
            match group[0].0.get(depth) {
                Some(&name) if total(group) >= least && depth < DEEPEST_DRAWN => {
                    path.push(&self.names[name as usize]);
                    self.visible(group, least, path, lines);
                    path.pop();
                }
                _ => own += total(group),
            }
        }
        if own > 0 {
            let path = if path.is_empty() { "(small stacks)".to_owned() } else { path.join(";") };
            lines.push(format!("{path} {own}"));
        }
    }
}

fn total(stacks: &[(Vec<u32>, u64)]) -> u64 {
    stacks.iter().map(|(_, bytes)| bytes).sum()
}

/// The format has no escapes: `;` parts frames, a last word that is a number is a count, and `#` starts
/// a comment.
fn folded_name(name: &str) -> String {
    let name = Plain(name.trim()).to_string();
    let name = name.chars().take(LONGEST_NAME).collect::<String>().replace(';', ",");
    let ends_in_number =
        name.split_whitespace().last().is_some_and(|word| word.parse::<f64>().is_ok());
    if ends_in_number || name.is_empty() || name.starts_with('#') {
        format!("[{name}]")
    } else {
        name
    }
}

pub(super) fn write_folded(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let Folded { names, stacks } = Folded::new(profile);
    stacks.iter().try_for_each(|(stack, bytes)| {
        let path: Vec<_> = stack.iter().map(|&name| names[name as usize].as_str()).collect();
        writeln!(out, "{} {bytes}", path.join(";"))
    })
}

/// A whole document, which zooms on a click and searches.
pub(super) fn write_svg(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let folded = Folded::new(profile);
    let bytes = total(&folded.stacks);
    let title = format!("{}: about {}", profile.subject(), Bytes(bytes));
    if bytes == 0 {
        let text = format!(
            r#"<text x="10" y="25" font-family="monospace">{}: none</text>"#,
            profile.subject()
        );
        return writeln!(out, r#"<svg xmlns="{SVG}" viewBox="0 0 {WIDTH} 40">{text}</svg>"#);
    }
    let mut lines = Vec::new();
    folded.visible(&folded.stacks, bytes / (2 * WIDTH as u64), &mut Vec::new(), &mut lines);

    let mut options = Options::default();
    options.title = title;
    options.count_name = "bytes".to_owned();
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

const SVG: &str = "http://www.w3.org/2000/svg";

/// The boxes alone: the document's script and style sheet would act on the page around them.
pub(super) fn inline_svg(profile: &Profile) -> io::Result<String> {
    let mut document = Vec::new();
    write_svg(profile, &mut document)?;
    let document = String::from_utf8_lossy(&document);
    let Some((head, boxes)) = document.split_once(r#"<svg id="frames""#) else {
        return Ok(document.into_owned());
    };
    let view = head.split(r#"viewBox=""#).nth(1).and_then(|rest| rest.split('"').next());
    let view = view.ok_or_else(|| io::Error::other("the flame graph has no size"))?;
    Ok(format!(
        r#"<svg xmlns="{SVG}" xmlns:fg="urn:flamegraph" viewBox="{view}" font-family="monospace" font-size="12" fill="black"><svg{boxes}"#
    ))
}

#[cfg(test)]
mod tests {
    use crate::report::{Frame, HeapStack};

    #[test]
    fn the_graph_for_a_page_has_names_but_nothing_that_runs() {
        let frame = Frame { function: Some("</svg><script>x".to_owned()), ..Frame::default() };
        let stack = HeapStack { bytes: 4096, frames: vec![frame], ..HeapStack::default() };
        let svg = super::super::report_svg(&[stack]).unwrap();
        assert!(svg.starts_with("<svg ") && svg.contains("&lt;script&gt;x (4,096 bytes"), "{svg}");
        assert_eq!(svg.matches("<svg").count(), svg.matches("</svg>").count());
        assert!(["<script", "<style", "onload"].iter().all(|markup| !svg.contains(markup)));
    }
}
