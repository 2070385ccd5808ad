//! The Lake package: where it finds the plugin, and that it fails no build. `lake.rs` and `server.rs` use it
//! bundled, and scripts/test-archives from a built archive and from git.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Ending, Run, build, hosts};

use crate::lake::run_in;
use crate::{PLUGIN, SMALL_STACKS_KIB, own_calls};

const REQUIRE: &str = "[[require]]\nname = 'lastgasp'\npath = '../packages/lean'\n";
const CRASH: &str = "partial def dive (n : Nat) : Nat := dive (n + 1) + 1\n#eval dive 0\n";

/// Projects beside a copy of the package, in a directory with a space in its name.
struct Workspace {
    lake: PathBuf,
    dir: PathBuf,
}

impl Workspace {
    fn new(name: &str, files: &[(&str, &str)]) -> Option<Self> {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lake package {name}"));
        let workspace = Self { lake: hosts::installed("lean", "lake")?, dir };
        fs::remove_dir_all(&workspace.dir).ok();
        build::copy_sources(&["packages/lean"], &workspace.dir);
        for (path, text) in files {
            workspace.write(path, text);
        }
        Some(workspace)
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// Puts a shell script first on `PATH`.
    fn with_program(&self, run: Run, name: &str, script: &str) -> Run {
        let program = self.write(&format!("{name}-bin/{name}"), format!("#!/bin/sh\n{script}"));
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        let dirs = [program.parent(), self.lake.parent(), Some(Path::new("/usr/bin"))];
        run.env("PATH", std::env::join_paths(dirs.into_iter().flatten()).unwrap())
    }

    /// `lake build` in the project `app`. Any message in Lake's own log fails it.
    fn build(&self, target: &str) -> Run {
        let run = run_in(&self.dir.join("app"), &self.lake);
        run.env("LEAN_STACK_SIZE_KB", SMALL_STACKS_KIB).args(["build", "--iofail", target])
    }
}

/// What lastgasp said in a build that must succeed.
#[track_caller]
fn said(run: Run) -> Vec<String> {
    let outcome = run.finish();
    assert_eq!(outcome.ending, Ending::Exit(0), "{}{}", outcome.stdout, outcome.stderr);
    assert!(outcome.reports().is_empty());
    outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("lastgasp: "))
        .map(Into::into)
        .collect()
}

#[track_caller]
fn assert_says(run: Run, expected: &[&str]) {
    let lines = said(run);
    let agree = lines.iter().zip(expected).all(|(line, part)| line.contains(part));
    assert!(agree && lines.len() == expected.len(), "{lines:#?}");
}

#[track_caller]
fn assert_reports(run: Run) {
    let outcome = run.finish();
    assert!(outcome.stdout.contains("Lean exited with code 134"), "{}", outcome.stdout);
    let report = outcome.report();
    assert!(own_calls(&report)[0].ends_with("dive"), "{}", report.summary);
}

#[test]
fn a_dependent_builds_whatever_is_wrong_with_the_plugin() {
    let library = format!("name = 'lib'\n{REQUIRE}[[lean_lib]]\nname = 'Lib'");
    let app = "name = 'app'\nlean_lib = [{ name = 'App' }, { name = 'Crash' }]\n\
        require = [{ name = 'lib', path = '../lib' }]";
    let files = [
        ("lib/lakefile.toml", &*library),
        ("lib/Lib.lean", "import Lastgasp"),
        ("app/lakefile.toml", app),
        ("app/App.lean", "import Lib"),
        ("app/Crash.lean", &format!("import Lib\n{CRASH}")),
    ];
    let Some(workspace) = Workspace::new("dependent", &files) else { return };
    let plugin = fs::read(build::fixture(PLUGIN)).unwrap();
    let with_archive = |path: &Path| workspace.build("App").env("LASTGASP_ARCHIVE", path);
    build::succeed(&mut run_in(&workspace.dir.join("app"), &workspace.lake).arg("update").command);

    assert_says(workspace.build("App"), &["no crash reports, for want of the plugin"]);
    let elsewhere = workspace.with_program(workspace.build("App"), "uname", "echo FreeBSD amd64");
    assert_says(elsewhere, &["only on Linux and macOS"]);
    assert_says(with_archive(&workspace.dir.join("absent.tar.gz")), &["no such file"]);
    assert_says(with_archive(&workspace.write("text.tar.gz", "text")), &["gzip"]);
    // The loader dies of SIGBUS in a library that is cut short.
    let cut = workspace.write(&format!("cut/{PLUGIN}"), &plugin[..65536]);
    assert_says(with_archive(cut.parent().unwrap()), &["the library does not load"]);
    assert_says(with_archive(cut.parent().unwrap()), &[]);

    for file in ["plugin/include/lastgasp.h", "plugin/src/lib.rs", "src/lib.rs"] {
        workspace.write(file, "");
    }
    let failing = "echo 'error: no network' >&2; exit 101";
    let with_cargo = |target| workspace.with_program(workspace.build(target), "cargo", failing);
    assert_says(with_cargo("App"), &["with Cargo", "cannot use Cargo: error: no network"]);

    let name = format!("lastgasp-0.1.0-{}-unknown-linux-gnu", std::env::consts::ARCH);
    workspace.write(&format!("{name}/{PLUGIN}"), &plugin);
    let mut tar = Command::new("tar");
    tar.args(["-I", "gzip -1", "-cf", &format!("{name}.tar.gz"), &name]);
    build::succeed(tar.current_dir(&workspace.dir));
    assert_says(with_archive(Path::new("~/")).env("HOME", &workspace.dir), &[]);
    // Without the variable, as in an editor, the library that is there is kept.
    assert_reports(with_cargo("Crash"));

    workspace.write(&format!("packages/lean/.lake/build/lib/lean/Lastgasp.plugin/{PLUGIN}"), "no");
    workspace.write("app/App.lean", "import Lib -- changed");
    assert_says(workspace.build("App"), &[]);
}

#[test]
fn modules_report_and_executables_stay_small() {
    let lakefile = "import Lake\nopen Lake DSL\npackage app\n\
        require lastgasp from \"../packages/lean\"\n\
        lean_lib Base\nlean_lib Crash\nlean_exe hello where root := `Main";
    let files = [
        ("app/lakefile.lean", lakefile),
        ("app/Base.lean", "module\npublic import Lastgasp"),
        ("app/Crash.lean", &format!("module\nimport Base\n{CRASH}")),
        (
            "app/Main.lean",
            "import Base\ndef main := IO.FS.readFile \"/proc/self/maps\" >>= IO.print",
        ),
    ];
    let Some(workspace) = Workspace::new("modules", &files) else { return };
    let unpacked = build::fixture(PLUGIN).with_file_name("");
    assert_reports(workspace.build("Crash").env("LASTGASP_ARCHIVE", unpacked));

    assert_says(workspace.build("hello"), &[]);
    let app = workspace.dir.join("app");
    // With Lean's compiler in it, it would be over 100 MB.
    assert!(fs::metadata(app.join(".lake/build/bin/hello")).unwrap().len() < 20 << 20);
    let maps = run_in(&app, &workspace.lake).args(["exe", "hello"]).finish().stdout;
    assert!(maps.contains("[stack]") && !maps.contains(PLUGIN), "{maps}");
}

#[test]
fn the_module_for_older_releases_reports() {
    let lakefile = format!("name = 'app'\n{REQUIRE}[[lean_lib]]\nname = 'Crash'");
    let crash = format!("import Lastgasp\n{CRASH}");
    let files = [("app/lakefile.toml", &*lakefile), ("app/Crash.lean", &crash)];
    let Some(workspace) = Workspace::new("older", &files) else { return };
    let ours = "packages/lean/lakefile.lean";
    let text = fs::read_to_string(workspace.dir.join(ours)).unwrap();
    workspace.write(ours, text.replace("if hasModuleSystem", "if false"));
    fs::remove_file(workspace.dir.join("packages/lean/Lastgasp.lean")).unwrap();
    let unpacked = build::fixture(PLUGIN).with_file_name("");
    assert_reports(workspace.build("Crash").env("LASTGASP_ARCHIVE", unpacked));
}
