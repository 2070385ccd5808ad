//! Builds the programs that get crashed, as a user would: in release mode.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("tests/support/harness has a root")
}

/// A file of the release build of the workspace's fixtures, such as `liblastgasp_plugin.so`.
///
/// `LASTGASP_TEST_FIXTURES` names a directory of files built earlier, for a machine without Cargo.
pub fn fixture(name: &str) -> PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let dir = BUILT.get_or_init(|| {
        if let Some(dir) = env::var_os("LASTGASP_TEST_FIXTURES") {
            return dir.into();
        }
        // One command for all, so that features unify once and the library is compiled once.
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.args(["build", "--release", "--workspace", "--exclude", "harness"]);
        succeed(cargo.current_dir(root()));
        target_dir().join("release")
    });
    let path = dir.join(name);
    assert!(path.exists(), "{} was not built", path.display());
    path
}

/// Cargo's output directory.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Copies directories of the repository to the same places under `dir`, without what Lake has built in them.
pub fn copy_sources(sources: &[&str], dir: &Path) {
    let script = r#"mkdir -p "$0" && tar -c --exclude=.lake "$@" | tar -xC "$0""#;
    succeed(Command::new("sh").args(["-c", script]).arg(dir).args(sources).current_dir(root()));
}

/// Compiles one C or C++ file, given from the root of the repository, with `-O2 -g` and `flags`.
pub fn compile(source: &str, output: &Path, flags: &[&str]) {
    let compiler = if source.ends_with(".cpp") { "c++" } else { "cc" };
    let mut command = Command::new(if crate::hosts::is_musl() { "musl-gcc" } else { compiler });
    if crate::hosts::is_musl() {
        // The kernel's headers.
        let for_cpu = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);
        command.args(["-idirafter", "/usr/include", "-idirafter", &for_cpu, "-Wl,--eh-frame-hdr"]);
    }
    command.args(["-O2", "-g", "-pthread"]).arg(root().join(source));
    succeed(command.arg("-o").arg(output).args(flags));
}

/// Compiles one Rust file, given from the root of the repository, against a `library` of the release build.
pub fn link_rust(source: &str, library: &str, output: &Path, flags: &[&str]) {
    let rlib = fixture(&format!("lib{library}.rlib"));
    // A test program is in `debug/deps`.
    let program = env::current_exe().expect("our own path");
    let dependencies = program.ancestors().nth(3).expect("a build directory").join("release/deps");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--extern", &format!("{library}={}", rlib.display()), "-L"]);
    succeed(rustc.arg(dependencies).arg(root().join(source)).args(flags).arg("-o").arg(output));
}

/// Cross-links one C file into a library for macOS on `x86_64` or `aarch64`. It needs no SDK.
pub fn mach_o(arch: &str, source: &str, output: &Path, flags: &[&str]) -> Option<()> {
    // Rust's own lld is much newer than most systems', and older ones leave out `__eh_frame`.
    let libraries =
        succeed(Command::new(crate::hosts::tool("rustc")?).args(["--print", "target-libdir"]));
    let linker = Path::new(libraries.trim()).with_file_name("bin/gcc-ld/ld64.lld");
    let mut command = Command::new(crate::hosts::tool("clang")?);
    command.arg(format!("--target={}-apple-macos13", arch.replace("aarch64", "arm64")));
    command.args(["-O2", "-fno-stack-protector", "-funwind-tables", "-shared", "-nostdlib"]);
    command.args(["-mlinker-version=700", "-Wl,-undefined,dynamic_lookup"]);
    command.arg(format!("--ld-path={}", linker.display())).args(flags);
    succeed(command.arg(root().join(source)).arg("-o").arg(output));
    Some(())
}

/// Runs a build step or a tool, and returns its standard output. Panics with its errors if it fails.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (stdout, stderr) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?}: {}\n{stdout}\n{stderr}", output.status);
    stdout.into_owned()
}
