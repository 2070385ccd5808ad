//! Runs the ExUnit tests of packages/beam, with an archive made from the plugin that was just built.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use harness::beam::Beam;
use harness::{Ending, build};

fn archive(dir: &Path) -> PathBuf {
    let name = format!("lastgasp-{}-{}", env!("CARGO_PKG_VERSION"), env!("LASTGASP_TARGET"));
    let (library, archive) = ("liblastgasp_plugin.so", dir.join(format!("{name}.tar.gz")));
    fs::create_dir(dir.join(&name)).unwrap();
    let stripped = dir.join(&name).join(library);
    build::succeed(Command::new("strip").arg(build::fixture(library)).arg("-o").arg(stripped));
    build::succeed(Command::new("tar").current_dir(dir).arg("-czf").arg(&archive).arg(name));
    archive
}

fn mix(beam: Option<Beam>, arguments: &[&str]) {
    let Some(run) = beam.and_then(|beam| beam.elixir("mix")) else { return };
    let (archive, build_dir) = (archive(run.scratch()), run.scratch().join("build"));
    let mut run = run.env("LASTGASP_ARCHIVE", archive).env("MIX_BUILD_PATH", build_dir);
    // Unoptimised, the plugin is built in a third of the time.
    run =
        run.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").env("CARGO_PROFILE_RELEASE_DEBUG", "false");
    run =
        run.env("CARGO_TARGET_DIR", build::target_dir().join("unoptimised")).env("MIX_ENV", "test");
    run.command.current_dir(build::root().join("packages/beam"));
    let outcome = run.args(arguments).deadline(Duration::from_secs(1200)).finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}\n{}", outcome.stdout, outcome.stderr);
}

#[test]
fn on_the_oldest_release() {
    mix(Beam::system(), &["test", "--include", "rebar3"]);
}

/// Debian's rebar3 does not load on it.
#[test]
fn on_the_newest_release() {
    mix(Beam::otp(29), &["do", "format", "--check-formatted", "+", "test"]);
}

#[test]
#[ignore = "it builds the plugin again; .ci/run runs it"]
fn from_a_git_url_with_cargo() {
    mix(Beam::system(), &["test", "--only", "cargo"]);
}
