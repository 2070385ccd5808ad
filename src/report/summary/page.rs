//! A summary before it is plain text, colour, Markdown or HTML.

use std::fmt::Write;

use crate::report::Plain;

#[derive(Default)]
pub(crate) struct Page {
    /// The first is the head, which alone answers what happened.
    pub sections: Vec<Section>,
}

/// Every text here has been through [`Plain`].
pub(crate) struct Section {
    pub title: String,
    pub lines: Vec<Vec<(Style, String)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Normal,
    /// Labels, plumbing and other things that the eye may skip.
    Faint,
    Cause,
    OwnCode,
    Place,
    Doubt,
}

impl Page {
    pub(super) fn section(&mut self, title: &str) {
        self.sections.pop_if(|section| section.lines.is_empty());
        self.sections.push(Section { title: Plain(title).to_string(), lines: Vec::new() });
    }

    /// Starts a line.
    pub(super) fn line(&mut self, style: Style, text: &str) -> &mut Self {
        if let Some(section) = self.sections.last_mut() {
            section.lines.push(Vec::new());
        }
        self.add(style, text)
    }

    /// Adds to the last line.
    pub(super) fn add(&mut self, style: Style, text: &str) -> &mut Self {
        if let Some(line) = self.sections.last_mut().and_then(|section| section.lines.last_mut()) {
            line.push((style, Plain(text).to_string()));
        }
        self
    }

    /// Names and values in two columns.
    pub(super) fn table(&mut self, rows: &[(String, String)]) {
        let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(32);
        for (name, value) in rows {
            self.line(Style::Faint, &format!("{name:width$}  ")).add(Style::Normal, value);
        }
    }

    pub fn text(&self) -> String {
        self.render(("", ""), &|_| ("", ""))
    }

    /// Text with what `marks` gives around each span, and `title` around each title.
    pub fn render(&self, title: Marks, marks: &dyn Fn(Style) -> Marks) -> String {
        let mut text = String::new();
        for section in &self.sections {
            let gap = if text.is_empty() { "" } else { "\n" };
            writeln!(text, "{gap}{}{}{}", title.0, section.title, title.1).ok();
            for line in &section.lines {
                text.push_str("  ");
                for (style, span) in line {
                    let (before, after) = marks(*style);
                    text.extend([before, span, after]);
                }
                text.truncate(text.trim_end_matches(' ').len());
                text.push('\n');
            }
        }
        text
    }
}

/// What goes before a span, and after it.
pub(crate) type Marks = (&'static str, &'static str);
