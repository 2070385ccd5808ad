//! `lastgasp symbolize`, which has the options and the output of GNU addr2line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use super::{Context, Failure, Progress, Result, debuginfod, input, warn};
use crate::report::Plain;
use crate::symbols::{Located, Standalone};

const EXAMPLES: &str = "\
With none of -a -f -C -i -p -s it acts as `addr2line -f -C -i -p`. With any, it prints what
addr2line prints for the same flags.

Examples:
  lastgasp symbolize -e libmy_nif.so 0x1a2b 1A40
  lastgasp symbolize -e stripped.so --symbols debug/ < addresses.txt
  ln -s \"$(command -v lastgasp)\" addr2line; jeprof --tools=addr2line:./addr2line,/usr/bin/ app heap.prof";

/// The longest line of standard input, and the most that is read ahead.
const MAX_LINE: usize = 1 << 20;

/// Turn addresses in a binary into function, file and line
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub(super) struct Args {
    /// An executable, library or debug file: ELF or Mach-O
    #[arg(short, long, value_name = "BINARY", value_parser = input::path())]
    exe: PathBuf,
    /// Also look for debug files here; may be repeated
    #[arg(long, value_name = "DIR", value_parser = input::path())]
    symbols: Vec<PathBuf>,
    /// The part of a universal Mach-O file: arm64 or x86_64
    #[arg(long)]
    arch: Option<String>,
    #[command(flatten)]
    format: Format,
    /// In hexadecimal, with or without 0x [default: read standard input]
    #[arg(value_name = "ADDRESS")]
    words: Vec<String>,
}

#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
struct Format {
    /// Print each address before its answer
    #[arg(short, long)]
    addresses: bool,
    /// Print function names
    #[arg(short, long)]
    functions: bool,
    /// Demangle Rust and C++ names
    #[arg(short = 'C', long)]
    demangle: bool,
    /// Print the callers that a function was inlined into
    #[arg(short, long)]
    inlines: bool,
    /// Print each function and its place on one line
    #[arg(short, long)]
    pretty_print: bool,
    /// Print file names without their directories
    #[arg(short = 's', long)]
    basenames: bool,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    let symbolizer = debuginfod::symbolizer(&args.symbols)?;
    let file = symbolizer.open(&args.exe, args.arch.as_deref()).about(&args.exe)?;
    let mut format = args.format;
    if format == Format::default() {
        format =
            Format { functions: true, demangle: true, inlines: true, pretty_print: true, ..format };
    }
    let mut session = Session { file, format, first_mistake: None };
    if args.words.is_empty() {
        session.answer_input(out)?;
    } else {
        session.answer(&args.words.join(" "), out)?;
    }
    session.file.missing().iter().for_each(|gap| warn(format_args!("missing {gap}")));
    let expected = "a 64-bit address in hexadecimal, nor this file's name and an offset";
    let failure = |word| Err(Failure::new(format_args!("`{word}` is not {expected}")));
    session.first_mistake.map_or(Ok(()), failure)
}

struct Session {
    file: Standalone,
    format: Format,
    first_mistake: Option<String>,
}

impl Session {
    /// Answers all the lines that have arrived before it waits for more.
    fn answer_input(&mut self, out: &mut dyn Write) -> Result {
        let unreadable = |error| Failure::new(format_args!("cannot read standard input: {error}"));
        let mut input = BufReader::with_capacity(MAX_LINE, io::stdin().lock());
        loop {
            let mut lines = Vec::new();
            let limit = MAX_LINE as u64 + 1;
            match input.by_ref().take(limit).read_until(b'\n', &mut lines).map_err(unreadable)? {
                0 => return Ok(()),
                1..=MAX_LINE => {}
                _ => return Err(Failure::new("a line of standard input is longer than 1 MiB")),
            }
            let whole = input.buffer().iter().rposition(|&byte| byte == b'\n').map_or(0, |i| i + 1);
            lines.extend(&input.buffer()[..whole]);
            input.consume(whole);
            self.answer(&String::from_utf8_lossy(&lines), out)?;
        }
    }

    /// A word that is no address gets the answer for an unknown one, so that a reader stays in step.
    fn answer(&mut self, text: &str, out: &mut dyn Write) -> Result {
        let words =
            text.split(|letter: char| letter.is_whitespace() || ",;\u{feff}".contains(letter));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        let progress = Progress::start("Reading debug info", Some(words.len() as u64));
        let mut answers = Vec::new();
        for word in words {
            let address = parse_address(word).or_else(|| self.parse_place(word));
            if address.is_none() {
                self.first_mistake.get_or_insert_with(|| word.chars().take(40).collect());
            }
            let calls = address.map(|address| self.file.at(address)).unwrap_or_default();
            self.format.write(address.unwrap_or(0), &calls, &mut answers)?;
            progress.advance(1);
        }
        drop(progress);
        out.write_all(&answers)?;
        Ok(out.flush()?)
    }

    /// Takes `libmy_nif.so+0x1a2b`, as a summary writes a frame without a name.
    fn parse_place(&self, word: &str) -> Option<u64> {
        let (module, offset) = word.rsplit_once('+')?;
        self.file.base_if_named(module)?.checked_add(parse_address(offset)?)
    }
}

/// Takes `0x1A2B`, `1a2b`, and the `[0x1a2b]`, `(+0x1a2b)` or `1a2b:` of other tools' output.
fn parse_address(word: &str) -> Option<u64> {
    let word = word.trim_start_matches(['[', '(', '<', '+', '"']);
    let word = word.trim_end_matches([']', ')', '>', ':', '"']);
    let digits = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
    u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
}

impl Format {
    fn write(self, address: u64, calls: &[Located], out: &mut dyn Write) -> io::Result<()> {
        let either = |pretty, plain| if self.pretty_print { pretty } else { plain };
        if self.addresses {
            write!(out, "{address:#018x}{}", either(": ", "\n"))?;
        }
        if calls.is_empty() {
            return writeln!(
                out,
                "{}??:0",
                if self.functions { either("?? ", "??\n") } else { "" }
            );
        }
        let shown = if self.inlines { calls } else { &calls[..1] };
        for (depth, Located { symbol, linker_name }) in shown.iter().enumerate() {
            if depth > 0 {
                write!(out, "{}", either(" (inlined by) ", ""))?;
            }
            if self.functions {
                let name = if self.demangle { &symbol.function } else { linker_name };
                write!(out, "{}{}", Plain(name.as_deref().unwrap_or("??")), either(" at ", "\n"))?;
            }
            let file = symbol.file.as_deref().unwrap_or("??");
            let file = file.rsplit_once('/').filter(|_| self.basenames).map_or(file, |(_, it)| it);
            let line = symbol.line.map_or("?".to_owned(), |line| line.to_string());
            writeln!(out, "{}:{line}", Plain(file))?;
        }
        Ok(())
    }
}
