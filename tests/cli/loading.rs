//! `lastgasp doctor` on libraries that will not load.

use std::process::Command;

use harness::beam::Beam;

use super::*;

/// Builds `name` in `dir` from C source.
fn library(dir: &Path, name: &str, source: &str, flags: &[&str]) -> PathBuf {
    fs::write(dir.join("source.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "source.c", "-L.", "-Wl,--no-as-needed", "-o", name]);
    build::succeed(cc.args(flags).current_dir(dir));
    dir.join(name)
}

#[track_caller]
fn assert_doctor_says(library: &Path, parts: &[&str]) {
    let stdout = lastgasp("doctor").arg(library).finish().stdout;
    assert_has(stdout.lines().find(|line| line.contains(" loading ")).expect(&stdout), parts);
}

#[test]
fn a_missing_library_a_newer_glibc_another_libc_and_another_cpu_are_named() {
    let dir = harness::tempdir().unwrap();
    let (dir, stub) = (dir.path(), "int helper(void) { return 1; }");
    let user = |flags: &[&str]| {
        library(dir, "user.so", "int helper(void); int f(void) { return helper(); }", flags)
    };
    library(dir, "libhelper.so", stub, &[]);
    assert_doctor_says(&user(&["-lhelper"]), &["FIX", "needs libhelper.so"]);
    assert_doctor_says(&user(&["-lhelper", "-Wl,-rpath,$ORIGIN"]), &["  ok "]);
    assert_doctor_says(&user(&[]), &["note", "the host must define helper"]);

    fs::write(dir.join("versions"), "GLIBC_2.99 { helper; };").unwrap();
    let as_glibc = ["-nostdlib", "-Wl,-soname,libc.so.6,--version-script=versions"];
    library(dir, "libnewer.so", stub, &as_glibc);
    assert_doctor_says(&user(&["-nostdlib", "-lnewer"]), &["FIX", "needs GLIBC_2.99"]);

    library(dir, "libmusl.so", stub, &["-nostdlib", "-Wl,-soname,libc.musl-none.so.1"]);
    assert_doctor_says(&user(&["-nostdlib", "-lmusl"]), &["FIX", "built for musl"]);

    let mut bytes = fs::read(user(&[])).unwrap();
    bytes[18] = if cfg!(target_arch = "x86_64") { 183 } else { 62 };
    fs::write(dir.join("other.so"), bytes).unwrap();
    assert_doctor_says(&dir.join("other.so"), &["FIX", "and this machine is"]);
}

#[test]
fn a_nif_is_held_to_the_vm_on_the_path() {
    let (Some(_), dir) = (Beam::system(), harness::tempdir().unwrap()) else { return };
    let nif = |minor: u32, call: &str| {
        let source = format!(
            "static int entry[2] = {{2, {minor}}}; void *nif_init(void) {{ return entry; }}
             void {call}(void); void f(void) {{ {call}(); }}"
        );
        library(dir.path(), "nif.so", &source, &[])
    };
    assert_doctor_says(&nif(15, "enif_alloc_env"), &["  ok "]);
    assert_doctor_says(&nif(15, "enif_unheard_of"), &["FIX", "enif_unheard_of"]);
    if cfg!(target_arch = "x86_64") {
        assert_doctor_says(&nif(99, "enif_alloc_env"), &["FIX", "NIF version 2.99"]);
    }
}

#[test]
fn a_rustler_nifs_version_is_read_from_its_code_or_its_oldest_otp() {
    let (Some(_), dir) = (Beam::system(), harness::tempdir().unwrap()) else { return };
    let (original, edited) = (build::fixture("libcrashy.so"), dir.path().join("edited.so"));
    assert_doctor_says(&original, &["  ok ", "NIF version 2.15"]);
    let edit = |changes: &[(&[u8], &[u8])]| {
        let mut bytes = fs::read(&original).unwrap();
        for (old, new) in changes {
            let places: Vec<_> = memchr::memmem::find_iter(&bytes, old).collect();
            places.into_iter().for_each(|at| bytes[at..at + old.len()].copy_from_slice(new));
        }
        fs::write(&edited, bytes).unwrap();
    };
    let (stored, named) = (&b"\xb9\x02\0\0\0\x0f\0\0\0"[..], &b"OTP-22.0\0"[..]);
    edit(&[(stored, &[0x90; 9]), (named, b"OTP-29.0\0")]);
    assert_doctor_says(&edited, &["FIX", "needs NIF version 2.18"]);
    edit(&[(stored, &[0x90; 9]), (named, &[0; 9])]);
    assert_doctor_says(&edited, &["could not be read"]);
}
