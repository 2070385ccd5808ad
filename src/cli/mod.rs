//! The command line, with a module for each command. Not part of the library's API.

mod attach;
mod completions;
#[cfg(backend = "linux")]
mod core_file;
mod debuginfod;
mod disassemble;
mod doctor;
mod dump;
mod failure;
mod fate;
mod heap;
mod input;
mod json;
mod list;
mod load;
mod locate;
mod output;
mod progress;
mod render;
mod run;
mod send;
mod show;
mod symbolize;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use failure::{Context, Failure, Result};
use progress::Progress;

const EXAMPLES: &str = "\
Examples:
  lastgasp list                              What has crashed, and how often
  lastgasp show                              The newest report
  lastgasp show crash.dmp --symbols debug/   A dump from a stripped build

Exit status: 0 done, 1 bad input or failure, 2 bad usage.";

/// Reads the crash reports that the lastgasp library leaves
#[derive(Parser)]
#[command(name = "lastgasp", version, after_help = EXAMPLES, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    List(list::Args),
    Show(show::Args),
    Attach(attach::Args),
    Run(run::Args),
    Send(send::Args),
    Symbolize(symbolize::Args),
    Heap(heap::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
}

/// Runs the command named by the process's arguments.
pub fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // Through a link with that name, it stands in for addr2line in jeprof and the like.
    if arguments.first().is_some_and(|name| name.as_encoded_bytes().ends_with(b"addr2line")) {
        arguments.insert(1, "symbolize".into());
    }
    let Cli { command } = Cli::try_parse_from(&arguments).unwrap_or_else(|error| {
        // The error would quote the argument, which may be a DSN.
        let quotable = arguments.iter().map(|argument| send::without_addresses(argument));
        Cli::try_parse_from(quotable).err().unwrap_or(error).exit()
    });
    let mut out = BufWriter::new(io::stdout().lock());
    let result = match command {
        Command::List(args) => list::run(args, &mut out),
        Command::Show(args) => show::run(args, &mut out),
        Command::Attach(args) => attach::run(args, &mut out),
        Command::Run(args) => return run::run(args).unwrap_or_else(Failure::announce),
        Command::Send(args) => send::run(args, &mut out),
        Command::Symbolize(args) => symbolize::run(args, &mut out),
        Command::Heap(args) => heap::run(args, &mut out),
        Command::Doctor(args) => doctor::run(args, &mut out),
        Command::Completions(args) => completions::run(args, &mut out),
    };
    let flushed = out.flush().map_err(Failure::from);
    result.and(flushed).map_or_else(Failure::announce, |()| ExitCode::SUCCESS)
}

/// Says something on standard error, which may be closed.
fn warn(message: impl std::fmt::Display) {
    let message = message.to_string();
    writeln!(io::stderr(), "lastgasp: {}", crate::report::Plain(&message)).ok();
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_has_examples_in_its_help() {
        let cli = super::Cli::command();
        for command in cli.get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains(&format!("lastgasp {}", command.get_name())), "{command}");
        }
        cli.debug_assert();
    }
}
