//! `lastgasp completions`

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Result};

const EXAMPLES: &str = "\
Examples:
  lastgasp completions bash > ~/.local/share/bash-completion/completions/lastgasp
  lastgasp completions zsh > ~/.zfunc/_lastgasp
  lastgasp completions fish > ~/.config/fish/completions/lastgasp.fish";

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> Result {
    // `generate` panics when a write fails, so it never sees the pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "lastgasp", &mut script);
    Ok(out.write_all(&script)?)
}
