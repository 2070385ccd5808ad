//! Seeded random damage to symbols and debug info. A panic or a hang is the failure.

use std::fs;
use std::ops::Range;
use std::path::Path;

use harness::{build, fuzz};
use object::{Object, ObjectSection, ObjectSymbol};

use super::{Symbolizer, names};

const SOURCE: &str = "tests/support/fixtures/symbols.c";

/// Damages a file of `library` in every part, each as often as any other however small it is.
fn damage(path: &Path, library: &Path) {
    let (whole, linked) = (fs::read(path).unwrap(), fs::read(library).unwrap());
    let [file, linked] = [&whole, &linked].map(|bytes| object::File::parse(&**bytes).unwrap());
    let written = path.metadata().unwrap().modified().unwrap();
    let step = linked.symbols().find(|it| it.name().unwrap().contains("hidden_step")).unwrap();
    let sections = file.sections().filter_map(|section| section.file_range());
    let sections = sections.map(|(at, size)| at as usize..(at + size) as usize);
    let parts: Vec<Range<usize>> =
        sections.chain([0..512, 0..whole.len()]).filter(|part| !part.is_empty()).collect();
    let read = |bytes: &[u8]| {
        harness::rewrite(path, bytes);
        fs::File::open(path).unwrap().set_modified(written).unwrap();
        let opened = Symbolizer::default().open(library, None).ok()?;
        let found = (0..12).flat_map(|offset| opened.at(step.address() + offset));
        let found: Vec<_> = found.map(|located| located.symbol).collect();
        Some((found, opened.obstacle(), opened.missing()))
    };
    let (sound, mut changed) = (read(&whole), 0);
    assert!(!sound.as_ref().unwrap().0.is_empty());
    fuzz(150, |random| {
        let mut bytes = whole.clone();
        for _ in 0..1 << random.below(5) {
            let part = random.pick(&parts).clone();
            random.damage(&mut bytes[part]);
        }
        changed += usize::from(read(&bytes) != sound);
    });
    assert_eq!(read(&whole), sound);
    assert!(changed > 0, "no damage had any effect");
}

#[test]
fn elf_files() {
    let dir = harness::tempdir().unwrap();
    let library = dir.path().join("lib.so");
    for flag in ["-gdwarf-5", "-gdwarf-2", "-gz", "-flto"] {
        let bare = ["-shared", "-fPIC", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro", flag];
        build::compile(SOURCE, &library, &bare);
        damage(&library, &library);
    }
}

#[test]
fn mach_o_files() {
    let dir = harness::tempdir().unwrap();
    let library = dir.path().join("lib.dylib");
    if build::mach_o("aarch64", SOURCE, &library, &[]).is_some() {
        damage(&library, &library);
    }
}

#[test]
fn a_debug_map_and_its_object_file() {
    let dir = harness::tempdir().unwrap();
    let (object, library) = (dir.path().join("lib.o"), dir.path().join("lib.dylib"));
    if build::mach_o("aarch64", SOURCE, &object, &["-g", "-c"]).is_some() {
        build::mach_o("aarch64", object.to_str().unwrap(), &library, &[]);
        damage(&object, &library);
        damage(&library, &library);
    }
}

#[test]
fn linker_names() {
    let names = [
        "_ZN20$LT$a..cold..Map$GT$3get17h0123456789abcdefE.llvm.123",
        "_RNvCs1234_7mycrate3foo",
        "_ZN4lean2ir11interpreter4callEi.cold",
        "put<[u8; 4], fn() -> a::B>",
    ];
    let unit = names::RustCrate::of_unit("src/lib.rs/@/my_nif.1a2b-cgu.0", "/app");
    fuzz(1000, |random| {
        let name = *random.pick(&names);
        let [name, file] = [name, "/h/.cargo/registry/src/index-1/my-dep-0.3.1/src/a/mod.rs"]
            .map(|text| String::from_utf8_lossy(&random.garble(text.as_bytes())).into_owned());
        let qualified = names::qualify(&name, Some(&file), unit.as_ref());
        names::name_crate(&file, &qualified, &name);
        assert!(name.starts_with(names::original(&name)));
        names::demangle(&name);
    });
}
