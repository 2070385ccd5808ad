//! One page that needs no other file, no network and no script.

use std::fmt::Write;

use super::curve;
use crate::cli::{Result, heap};
use crate::report::Report;
use crate::report::summary::{self, Options, Section, Style};

const STYLE: &str = include_str!("page.css");

pub(in crate::cli) fn html(report: &Report, options: Options) -> Result<String> {
    let page = summary::page(report, options);
    let mut body = String::new();
    for (index, section) in page.sections.iter().enumerate() {
        let (title, lines) = (escape(&section.title()), lines(section));
        let figure = match section.topic {
            "Memory" => curve::svg(&report.memory),
            "Heap" => Some(heap::report_svg(&report.memory.heap)?),
            _ => None,
        };
        let open = if super::is_essential(section) || figure.is_some() { " open" } else { "" };
        let figure = figure.map_or(String::new(), |svg| format!("<figure>{svg}</figure>"));
        let id = section.topic.to_lowercase().replace(' ', "-");
        match index {
            0 => writeln!(body, "<header><h1>{title}</h1>{lines}</header>"),
            _ => writeln!(
                body,
                "<details id=\"{id}\"{open}><summary>{title}</summary>{figure}{lines}</details>"
            ),
        }
        .ok();
    }
    let title = escape(&page.sections[0].title());
    Ok(format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n{body}</body>\n</html>\n"
    ))
}

fn lines(section: &Section) -> String {
    let mut html = String::from("<pre>");
    for line in &section.lines {
        for (style, text) in line {
            let class = match style {
                Style::Normal | Style::Title => "normal",
                Style::Faint => "faint",
                Style::Cause => "cause",
                Style::OwnCode => "own",
                Style::Place => "place",
                Style::Doubt => "doubt",
            };
            write!(html, "<span class=\"{class}\">{}</span>", escape(text)).ok();
        }
        html.push('\n');
    }
    html + "</pre>"
}

/// For the text of an element. No text from the process is ever put in an attribute.
fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
