//! The `victim` executable, and the C host that loads the same steps as a library.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::{Run, build};

/// The Rust executable, with steps separated by spaces.
pub fn executable(steps: &str) -> Run {
    Run::new(build::fixture("victim")).args(steps.split_whitespace())
}

/// The C host, with steps separated by spaces. `load` loads `libvictim.so`, `load_second` a copy of it,
/// and `load_plain` a C library without lastgasp.
pub fn host(steps: &str) -> Run {
    host_under(&[], steps)
}

/// [`host`], started by another program such as `strace`.
pub fn host_under(wrapper: &[&str], steps: &str) -> Run {
    let command = [wrapper, &["./host"]].concat();
    let mut run = Run::new(command[0]).args(&command[1..]);
    // In the scratch directory, so that a step can delete them and any user can read them.
    let place = |from: &Path, name: &str| {
        let to = run.scratch().join(name);
        fs::hard_link(from, &to).or_else(|_| fs::copy(from, &to).map(drop)).expect("a fixture");
    };
    place(&c_fixture("host"), "host");
    place(&c_fixture("libplain.so"), "libplain.so");
    place(&build::fixture("libvictim.so"), "libvictim.so");
    if steps.contains("load_second") {
        fs::copy(build::fixture("libvictim.so"), run.scratch().join("libsecond.so"))
            .expect("a copy");
    }
    run.command.args(steps.split_whitespace().map(|step| match step {
        "load" => "load=./libvictim.so",
        "load_second" => "load=./libsecond.so",
        "load_plain" => "load=./libplain.so",
        _ => step,
    }));
    run
}

/// `host`, `libplain.so` or `libtripwire.so`.
pub fn c_fixture(name: &str) -> PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let prebuilt = std::env::var_os("LASTGASP_TEST_FIXTURES").map(|dir| Path::new(&dir).join(name));
    prebuilt
        .filter(|path| path.exists())
        .unwrap_or_else(|| BUILT.get_or_init(compile_all).join(name))
}

fn compile_all() -> PathBuf {
    let dir = build::target_dir().join("c-fixtures");
    fs::create_dir_all(&dir).expect("the target directory");
    // Renamed into place, since another test process may be running the earlier build.
    let compile = |source: &str, name: &str, flags: &[&str]| {
        let unfinished = dir.join(format!("{name}.{}", std::process::id()));
        build::compile(&format!("tests/support/fixtures/{source}"), &unfinished, flags);
        fs::rename(unfinished, dir.join(name)).expect("a rename");
    };
    let unfinished = dir.join(format!("host.{}", std::process::id()));
    compile_host(&unfinished, &[]);
    fs::rename(unfinished, dir.join("host")).expect("a rename");
    compile("plain_library.c", "libplain.so", &["-shared", "-fPIC"]);
    compile("tripwire.c", "libtripwire.so", &["-shared", "-fPIC", "-fno-builtin", "-ldl"]);
    dir
}

/// Compiles the C host, with more `flags`.
pub fn compile_host(output: &Path, flags: &[&str]) {
    let parts = ["wrecks", "confine", "files", "handlers", "waits", "bystanders"];
    let parts = parts
        .map(|part| format!("{}/tests/support/fixtures/host/{part}.c", build::root().display()));
    let usual = ["-fno-stack-protector", "-U_FORTIFY_SOURCE", "-ldl"];
    let flags: Vec<_> =
        parts.iter().map(String::as_str).chain(usual).chain(flags.to_vec()).collect();
    build::compile("tests/support/fixtures/host/main.c", output, &flags);
}
