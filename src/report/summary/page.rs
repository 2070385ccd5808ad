//! A summary before it is plain text, colour, Markdown or HTML.

use crate::report::Plain;

#[derive(Default)]
pub(crate) struct Page {
    /// The first is the head, which is enough to tell what happened.
    pub sections: Vec<Section>,
}

/// Every text here has been through [`Plain`].
pub(crate) struct Section {
    /// How the title begins, in our own words. The head has none.
    pub topic: &'static str,
    rest_of_title: String,
    pub lines: Vec<Vec<(Style, String)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Normal,
    Title,
    /// Labels, plumbing and other things that the eye may skip.
    Faint,
    Cause,
    OwnCode,
    Place,
    Doubt,
}

/// What goes before a span of some style, and after it.
pub(crate) type Marks = fn(Style) -> (&'static str, &'static str);

pub(crate) const NO_MARKS: Marks = |_| ("", "");

impl Page {
    /// Starts a section. One that gets no lines is dropped when the next starts.
    #[inline(never)]
    pub fn section(&mut self, topic: &'static str, rest_of_title: &str) {
        self.sections.pop_if(|section| section.lines.is_empty());
        let rest_of_title = Plain(rest_of_title).to_string();
        self.sections.push(Section { topic, rest_of_title, lines: Vec::new() });
    }

    /// Starts a line.
    #[inline(never)]
    pub fn line(&mut self, style: Style, text: &str) -> &mut Self {
        if let Some(section) = self.sections.last_mut() {
            section.lines.push(Vec::new());
        }
        self.add(style, text)
    }

    /// Adds to the last line.
    #[inline(never)]
    pub fn add(&mut self, style: Style, text: &str) -> &mut Self {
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

    pub fn text(&self, marks: Marks) -> String {
        self.sections.iter().map(|section| section.text(marks)).collect::<Vec<_>>().join("\n")
    }
}

impl Section {
    pub fn title(&self) -> String {
        format!("{} {}", self.topic, self.rest_of_title).trim().to_owned()
    }

    pub fn text(&self, marks: Marks) -> String {
        let (before, after) = marks(Style::Title);
        let mut text = format!("{before}{}{after}\n", self.title());
        for line in &self.lines {
            text.push_str("  ");
            for (style, span) in line {
                let (before, after) = marks(*style);
                text.extend([before, span, after]);
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}
