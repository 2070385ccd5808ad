//! Builds the plugin for the command to carry, so that `lastgasp run` needs no other file.
//!
//! Cargo has no stable way to depend on a `cdylib`, so this runs a second Cargo. That takes as long as
//! the library's own build, so a debug build goes without, and reads a plugin that is beside it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const LIBRARY: &str = "liblastgasp_plugin.so";

/// Leaves the library in `OUT_DIR`, or an empty file of its name.
pub fn provide() -> io::Result<()> {
    let variable = |name| env::var(name).unwrap_or_default();
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let mut library = Vec::new();
    // scripts/build-archives has one ready, linked for older systems.
    println!("cargo::rerun-if-env-changed=LASTGASP_CARRIED_PLUGIN");
    if let Some(ready) = env::var_os("LASTGASP_CARRIED_PLUGIN") {
        println!("cargo::rerun-if-changed={}", ready.display());
        library = fs::read(ready)?;
    } else if variable("PROFILE") == "release" {
        for input in ["src", "build", "Cargo.toml"] {
            println!("cargo::rerun-if-changed={input}");
        }
        match build(&out.join("plugin"), &variable("TARGET")) {
            Ok(built) => library = built,
            Err(cause) => {
                println!("cargo::warning=`lastgasp run` will need {LIBRARY} beside it: {cause}")
            }
        }
    }
    fs::write(out.join(LIBRARY), library)
}

fn build(dir: &Path, target: &str) -> io::Result<Vec<u8>> {
    // `plugin/` is a package of its own, so a packaged crate has its source only through this link.
    let root = env::current_dir()?;
    let source = root.join("build/plugin-source/lib.rs");
    let manifest = format!(
        "package = {{ name = 'lastgasp-plugin', edition = '2024' }}\n\
         lib = {{ path = {source:?}, crate-type = ['cdylib'] }}\n\
         dependencies = {{ lastgasp = {{ path = {root:?}, features = ['check'] }}, libc = '0.2' }}\n\
         [workspace]\n"
    );
    fs::create_dir_all(dir)?;
    fs::write(dir.join("Cargo.toml"), manifest)?;
    fs::write(dir.join("Cargo.lock"), fs::read(root.join("Cargo.lock"))?)?;

    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_default());
    cargo.args(["rustc", "--release", "--target", target, "--manifest-path"]);
    cargo.arg(dir.join("Cargo.toml")).args(["--", "-Clink-arg=-Wl,-z,initfirst"]);
    // The outer Cargo holds the locks on its own directories.
    cargo.env("CARGO_TARGET_DIR", dir).env("CARGO_BUILD_BUILD_DIR", dir);
    cargo.env_remove("CARGO_FEATURE_CLI").env_remove("RUSTC_WORKSPACE_WRAPPER");
    let output = cargo.output()?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let error = errors.lines().find(|line| line.starts_with("error"));
        return Err(io::Error::other(error.unwrap_or("Cargo failed")));
    }
    fs::read(dir.join(target).join("release").join(LIBRARY))
}
