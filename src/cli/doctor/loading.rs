//! Why a library will not load on this machine. It follows the loader's steps, and loads nothing.

use std::path::{Path, PathBuf};
use std::{env, fs};

use object::Architecture;

use super::Finding;
use super::linkage::Linkage;

const SUBJECT: &str = "loading";
const DEFAULT_DIRS: [&str; 5] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"];
const MOST_NAMED: usize = 4;
const MOST_LIBRARIES: usize = 1000;

/// Nothing for a file that is not ELF.
pub(super) fn examine(path: &Path) -> Vec<Finding> {
    let Some(library) = Linkage::read(path) else { return Vec::new() };
    let here =
        if cfg!(target_arch = "x86_64") { Architecture::X86_64 } else { Architecture::Aarch64 };
    if library.arch != here {
        let state = format!("built for {:?}, and this machine is {here:?}", library.arch);
        return vec![Finding::bad(SUBJECT, state, &["Build it for this machine's architecture."])];
    }
    let vm = library.exports.contains("nif_init").then(Vm::on_path).flatten();
    let (libraries, absent) = with_dependencies(library, vm.as_ref());
    let mut findings = Vec::new();
    if let Some(finding) = other_libc(&libraries[0], &absent) {
        return vec![finding];
    } else if !absent.is_empty() {
        let state = format!("needs {}, not found here", some_of(&absent));
        let fix = &["Install it, or name its directory in LD_LIBRARY_PATH or with -Wl,-rpath."];
        // The host may have loaded it already, from a directory of its own.
        let is_hosts = absent.iter().all(|name| name.contains("shared") && is_leans(name));
        findings.push(if is_hosts {
            Finding::note(SUBJECT, state + "; Lean brings its own", &[])
        } else {
            Finding::bad(SUBJECT, state, fix)
        });
    }
    findings.extend(newer_versions(&libraries));
    findings.extend(vm.as_ref().and_then(|vm| vm.refusal(&libraries[0])));
    // Each of those would explain a missing symbol.
    if findings.is_empty() {
        findings.extend(undefined_symbols(&libraries, vm.as_ref()));
    }
    if findings.is_empty() {
        let nif = match libraries[0].nif_version {
            _ if !libraries[0].exports.contains("nif_init") => String::new(),
            Some((major, minor)) => format!("; NIF version {major}.{minor}"),
            None => "; its NIF version could not be read".to_owned(),
        };
        let state = format!("its libraries, versions and symbols are here{nif}");
        findings.push(Finding::good(SUBJECT, state));
    }
    findings
}

fn is_leans(library: &str) -> bool {
    ["liblean", "libInit_", "libLake_"].iter().any(|start| library.starts_with(start))
}

/// The library and all that it leads to, and the names that were not found.
fn with_dependencies(library: Linkage, vm: Option<&Vm>) -> (Vec<Linkage>, Vec<String>) {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).filter_map(|text| str::from_utf8(text).ok());
    let cached: Vec<_> = cached.filter(|text| text.starts_with('/')).map(Path::new).collect();
    let chosen = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let (mut all, mut seen, mut absent) = (vec![library], Vec::new(), Vec::new());
    for index in 0..MOST_LIBRARIES {
        let Some(user) = all.get(index) else { break };
        let mut dirs = [&user.search_dirs[..], &all[0].search_dirs].concat();
        dirs.extend(env::split_paths(&chosen).filter(|dir| !dir.as_os_str().is_empty()));
        dirs.extend(vm.iter().flat_map(|vm| vm.emulator.search_dirs.clone()));
        for name in user.needed.clone() {
            if seen.contains(&name) {
                continue;
            }
            let as_given = name.contains('/').then(|| PathBuf::from(&name));
            let found = (as_given.into_iter())
                .chain(dirs.iter().map(|dir| dir.join(&name)))
                .chain(cached.iter().filter(|path| path.ends_with(&name)).map(|&path| path.into()))
                .chain(DEFAULT_DIRS.iter().map(|dir| Path::new(dir).join(&name)))
                .find_map(|path| Linkage::read(&path).filter(|it| it.arch == all[0].arch));
            match found {
                Some(found) => all.push(found),
                None => absent.push(name.clone()),
            }
            seen.push(name);
        }
    }
    (all, absent)
}

fn other_libc(library: &Linkage, absent: &[String]) -> Option<Finding> {
    let lacking = || library.needed.iter().filter(|name| absent.contains(name));
    let state = if lacking().any(|name| name == "libc.so" || name.starts_with("libc.musl")) {
        "built for musl, which is not this machine's C library"
    } else if lacking().any(|name| name == "libc.so.6") {
        "built for glibc, which is not this machine's C library"
    } else {
        return None;
    };
    Some(Finding::bad(
        SUBJECT,
        state,
        &["Build it for this C library: -gnu or -musl in the target."],
    ))
}

/// For each library that is too old, the newest version that is asked of it.
fn newer_versions(libraries: &[Linkage]) -> Vec<Finding> {
    let number = |version: &&String| -> Vec<u32> {
        version.split(['_', '.']).filter_map(|part| part.parse().ok()).collect()
    };
    let too_old = |provider: &Linkage| {
        let name = provider.path.file_name()?.to_str()?;
        let asked = libraries.iter().flat_map(|it| &it.needed_versions);
        let unmet = asked.filter(|(file, it)| file == name && !provider.versions.contains(it));
        let wanted = unmet.map(|(_, version)| version).max_by_key(number)?;
        let family = wanted.split('_').next()?;
        let alike = provider.versions.iter().filter(|it| it.starts_with(family));
        let newest = alike.max_by_key(number)?;
        let state = format!("needs {wanted}, and {name} here goes up to {newest}");
        Some(Finding::bad(
            SUBJECT,
            state,
            &["Build it on a system that is no newer than this one."],
        ))
    };
    libraries.iter().filter_map(too_old).collect()
}

fn undefined_symbols(libraries: &[Linkage], vm: Option<&Vm>) -> Option<Finding> {
    let of_host = vm.map_or(&[][..], |vm| &vm.libraries);
    let providers = || libraries.iter().chain(of_host).chain(vm.map(|vm| &vm.emulator));
    let imports = libraries[0].imports.iter();
    let undefined: Vec<_> = imports
        .filter(|name| !providers().any(|it| it.exports.contains(*name)))
        .map(|name| crate::symbols::demangle(name))
        .collect();
    let names = (!undefined.is_empty()).then(|| some_of(&undefined))?;
    Some(match vm {
        Some(vm) => Finding::bad(
            SUBJECT,
            format!("neither its libraries nor {} define {names}", vm.emulator.path.display()),
            &["Link the library that defines it. An enif_ function needs a newer OTP."],
        ),
        None => Finding::note(SUBJECT, format!("the host must define {names}"), &[]),
    })
}

fn some_of(names: &[String]) -> String {
    let first = names[..names.len().min(MOST_NAMED)].join(", ");
    match names.len().saturating_sub(MOST_NAMED) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// The Erlang VM that `erl` would start.
struct Vm {
    emulator: Linkage,
    libraries: Vec<Linkage>,
    nif_version: Option<(u32, u32)>,
}

impl Vm {
    fn on_path() -> Option<Self> {
        let path = env::var_os("PATH")?;
        let erl = env::split_paths(&path).find_map(|dir| dir.join("erl").canonicalize().ok())?;
        let dirs = erl.ancestors().nth(2)?.read_dir().ok()?.flatten().map(|entry| entry.path());
        let erts = dirs.filter(|dir| dir.join("bin/beam.smp").exists()).max()?;
        let header = fs::read_to_string(erts.join("include/erl_nif.h"))
            .or_else(|_| fs::read_to_string(erts.with_file_name("usr/include/erl_nif.h")))
            .unwrap_or_default();
        let defined = |name: &str| {
            header.lines().find_map(|line| {
                line.strip_prefix("#define ")?.strip_prefix(name)?.trim().parse().ok()
            })
        };
        let (mut libraries, _) =
            with_dependencies(Linkage::read(&erts.join("bin/beam.smp"))?, None);
        let nif_version = defined("ERL_NIF_MAJOR_VERSION").zip(defined("ERL_NIF_MINOR_VERSION"));
        Some(Self { emulator: libraries.remove(0), libraries, nif_version })
    }

    fn refusal(&self, library: &Linkage) -> Option<Finding> {
        let (wanted, has) = library.nif_version.zip(self.nif_version).filter(|(a, b)| a > b)?;
        let (wanted, has) = (format!("{}.{}", wanted.0, wanted.1), format!("{}.{}", has.0, has.1));
        let state = format!("needs NIF version {wanted}, and the `erl` on PATH has {has}");
        Some(Finding::bad(
            SUBJECT,
            state,
            &["Build it with this OTP's headers, or run a newer OTP."],
        ))
    }
}
