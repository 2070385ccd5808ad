//! Markdown for a bug report. Text from the process appears only as code, where no markup is obeyed.

use std::fmt::Write;

use crate::report::summary::{NO_MARKS, Page, Section};

/// The head, the source line, the stack and what is missing are in view; the rest folds away.
pub(in crate::cli) fn markdown(page: &Page) -> String {
    let mut text = String::new();
    for (index, section) in page.sections.iter().enumerate() {
        let block = code_block(section);
        match section.topic {
            _ if index == 0 => write!(text, "### Crash report\n\n{block}"),
            _ if super::is_essential(section) => write!(text, "\n{block}"),
            topic => write!(text, "\n<details><summary>{topic}</summary>\n\n{block}\n</details>\n"),
        }
        .ok();
    }
    text
}

fn code_block(section: &Section) -> String {
    let body = section.text(NO_MARKS);
    let longest_run = body.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}text\n{body}{fence}\n")
}
