//! The `lastgasp` command.

fn main() -> std::process::ExitCode {
    lastgasp::cli::main()
}
