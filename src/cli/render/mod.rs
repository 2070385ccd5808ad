//! A summary for a terminal, a bug tracker, a browser or a program.

mod curve;
mod html;
mod markdown;

use std::io::IsTerminal;

use clap::ColorChoice;
use serde::Serialize;

pub(super) use self::html::html;
pub(super) use self::markdown::markdown;
use crate::report::summary::{NO_MARKS, Page, Section, Style};

const RESET: &str = "\x1b[0m";

#[derive(clap::Args)]
pub(super) struct Colour {
    /// When to use colour; `auto` means on a terminal, unless NO_COLOR is set
    #[arg(long, alias = "colour", value_name = "WHEN", default_value = "auto", ignore_case = true)]
    color: ColorChoice,
}

impl Colour {
    pub fn paint(&self, page: &Page, to_stdout: bool) -> String {
        let variable = |name| std::env::var_os(name).unwrap_or_default();
        let welcome = variable("NO_COLOR").is_empty() && variable("TERM") != "dumb";
        let coloured = match self.color {
            ColorChoice::Auto => welcome && to_stdout && std::io::stdout().is_terminal(),
            choice => choice == ColorChoice::Always,
        };
        page.text(if coloured { ansi } else { NO_MARKS })
    }
}

fn ansi(style: Style) -> (&'static str, &'static str) {
    match style {
        Style::Normal => ("", ""),
        Style::Title => ("\x1b[1m", RESET),
        Style::Faint => ("\x1b[2m", RESET),
        Style::Cause => ("\x1b[1;31m", RESET),
        Style::OwnCode => ("\x1b[1;32m", RESET),
        Style::Place => ("\x1b[36m", RESET),
        Style::Doubt => ("\x1b[33m", RESET),
    }
}

/// Whether a section is in view at first, where the others fold away.
fn is_essential(section: &Section) -> bool {
    ["Message", "Source", "Stack", "Missing"].contains(&section.topic)
}

pub(super) fn json(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).expect("maps have text keys");
    crate::report::terminal_safe_json(json)
}
