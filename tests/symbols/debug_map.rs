//! Lines from the object files of a Mach-O library, which is where Cargo leaves them on macOS.

use std::collections::HashMap;

use harness::{Random, hosts};

use super::agreement::answers;
use super::doctor::{examine, faults};
use super::{Run, SOURCE, Workshop, assert_complete, assert_only, functions, lastgasp};

/// Rust's own lld. Like Apple's linker it edits the code that it links, and can record times.
const LINK: &str = r#""$(rustc --print target-libdir)/../bin/gcc-ld/ld64.lld" -dylib \
    -platform_version macos 12 12 -undefined dynamic_lookup"#;

fn compile(arch: &str, flags: &str, source: &str, output: &str) -> String {
    format!(
        "clang --target={arch}-apple-macos12 -O2 -g {flags} -c \"$ROOT/{source}\" -o {output}\n"
    )
}

/// Runs `script`, which links `lib.dylib`, and aims at the start of `hidden_step`.
fn build(script: &str) -> Option<Workshop> {
    hosts::tool("clang")?;
    let mut shop = Workshop::empty();
    shop.sh(script);
    let functions = functions(&shop.path("lib.dylib"));
    let start = functions.iter().find(|it| it.name.contains("hidden_step")).unwrap().start;
    shop.addresses = (start..start + 8).map(|address| format!("{address:x}")).collect();
    Some(shop)
}

/// Compares the answers from the object files with those of llvm-symbolizer from dsymutil's dSYM.
/// Returns how many had a line.
fn compare_with_dsymutil(shop: &Workshop, addresses: &[u64]) -> usize {
    let (Some(llvm), Some(_)) = (hosts::tool("llvm-symbolizer"), hosts::tool("dsymutil")) else {
        return usize::MAX;
    };
    let library = shop.path("lib.dylib");
    let ours = answers(lastgasp("symbolize").arg("-afi"), &library, addresses);
    shop.sh("dsymutil lib.dylib");
    let llvm = Run::new(llvm).args(["--output-style=GNU", "--no-demangle", "--inlines", "-a"]);
    let theirs = answers(llvm, &library, addresses);
    shop.sh("rm -r lib.dylib.dSYM");
    let has_line = |calls: &[(String, String)]| !calls[0].1.ends_with(":0");
    let starts: HashMap<_, _> =
        functions(&library).into_iter().map(|it| (it.name, it.start)).collect();
    let start = |name: &str| starts.get(&format!("_{name}"));
    for ((address, ours), mut theirs) in addresses.iter().zip(&ours).zip(theirs) {
        // The compiler merges identical functions, which leaves several names for one.
        let (name, their_name) = (&ours.last().unwrap().0, &mut theirs.last_mut().unwrap().0);
        if start(name).is_some() && start(name) == start(their_name) {
            their_name.clone_from(name);
        }
        // Without a line, one gives a file's name from the symbol table and the other none.
        if has_line(ours) || has_line(&theirs) {
            assert_eq!(*ours, theirs, "{address:#x}");
        }
    }
    let with_lines = ours.iter().filter(|calls| has_line(calls)).count();
    println!("{with_lines} of {} addresses have lines", addresses.len());
    with_lines
}

/// The address of each instruction in the code, but not of padding or a jump table.
fn instructions(shop: &Workshop) -> Vec<u64> {
    let listing = shop.sh("llvm-objdump --macho -d --no-show-raw-insn lib.dylib");
    let lines = listing.lines().filter(|line| !line.contains("nop") && !line.contains(" KIND_"));
    lines.filter_map(|line| u64::from_str_radix(line.split_once(':')?.0.trim(), 16).ok()).collect()
}

#[test]
fn c_from_object_files_and_archives_agrees_with_dsymutil_at_every_instruction() {
    const EDITED: &str = "tests/support/fixtures/linker_edits.c";
    for (arch, dwarf) in [("arm64", 4), ("x86_64", 4), ("arm64", 5)] {
        // Two members of the archive have one name.
        let script = [
            "mkdir a b 'odd (dir)'\n",
            &compile(arch, "-DDATA", EDITED, "a/same.o"),
            &compile(arch, &format!("-gdwarf-{dwarf}"), SOURCE, "b/same.o"),
            &compile(arch, "", EDITED, "'odd (dir)'/edited.o"),
            "llvm-ar --format=darwin qcs 'odd (dir)'/lib.a a/same.o b/same.o; rm -r a b\n",
            &format!("{LINK} -arch {arch} odd*/edited.o -all_load odd*/lib.a -o lib.dylib"),
        ];
        let Some(shop) = build(&script.concat()) else { return };
        assert_complete(&shop.symbolize("lib.dylib", &[]));
        let edit = if arch == "arm64" { "\tnop" } else { "leaq\t_counter" };
        assert!(shop.sh("llvm-objdump --macho -d lib.dylib").contains(edit));
        let doctor = examine(&shop, &["lib.dylib"]).stdout;
        assert!(doctor.contains("note line tables    in the build's object files"), "{doctor}");
        // The dsymutil of LLVM 14 reads neither DWARF 5 nor two members of one name and time.
        if dwarf == 4 {
            shop.sh(&[
                &compile(arch, "-DDATA", EDITED, "data.o"),
                &compile(arch, "", SOURCE, "symbols.o"),
                "llvm-ar --format=darwin qcs lib.a data.o symbols.o\n",
                &format!("{LINK} -arch {arch} odd*/edited.o -all_load lib.a -o lib.dylib"),
            ]
            .concat());
            assert!(compare_with_dsymutil(&shop, &instructions(&shop)) > 30);
        }
    }
}

#[test]
fn rust_as_cargo_builds_it_agrees_with_dsymutil_in_the_crate_and_in_its_rlibs() {
    let Some(rustc) = hosts::installed("rust-cross", "rustc") else { return };
    for target in ["aarch64-apple-darwin", "x86_64-apple-darwin"] {
        // Empty lists stand in for the SDK's libraries.
        let script = format!(
            r#"mkdir -p sdk/usr/lib
            for name in System c m iconv; do
                printf -- '--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos, x86_64-macos]\ninstall-name: /usr/lib/libSystem.B.dylib\n...\n' >sdk/usr/lib/lib$name.tbd
            done
            SDKROOT=$PWD/sdk {rustc:?} --edition 2024 -O --crate-type cdylib --crate-name my_nif \
                --target {target} -C debuginfo=line-tables-only -C split-debuginfo=unpacked \
                -C linker="$(rustc --print target-libdir)/../bin/rust-lld" -C linker-flavor=ld64.lld \
                -C link-args='-undefined dynamic_lookup' -C link-dead-code \
                "$ROOT"/tests/support/fixtures/symbols.rs -o lib.dylib"#
        );
        let Some(shop) = build(&script) else { return };
        let outcome = shop.symbolize("lib.dylib", &["-fCips"]);
        let expected = "my_nif::store_cell at symbols.rs:5\n \
            (inlined by) my_nif::hidden_step at symbols.rs:10\n";
        assert!(outcome.stdout.contains(expected), "{outcome:?}");
        let doctor = examine(&shop, &["lib.dylib"]);
        assert_eq!(faults(&doctor), [""; 0], "{}", doctor.stdout);

        let (code, mut random) = (instructions(&shop), Random(8));
        let pick = |_| *random.pick(&code);
        assert!(compare_with_dsymutil(&shop, &Vec::from_iter((0..2000).map(pick))) > 1000);
    }
}

#[test]
fn an_object_file_that_is_not_the_one_linked_is_refused_by_name() {
    // rustc has the linker record no times.
    for zero_times in ["ZERO_AR_DATE=1", "ZERO_AR_DATE=0"] {
        let object = compile("arm64", "", SOURCE, "lib.o");
        let link = format!(
            "touch -d 2020-01-01 lib.o; {zero_times} {LINK} -arch arm64 lib.o -o lib.dylib"
        );
        let Some(shop) = build(&(object + &link)) else { return };
        assert_complete(&shop.symbolize("lib.dylib", &[]));
        let is_refused = |reason: &str| {
            assert_only(&shop.symbolize("lib.dylib", &[]), "hidden_step at ??:?", reason);
            let doctor = examine(&shop, &["lib.dylib"]);
            assert!(
                faults(&doctor) == ["line tables"] && doctor.stdout.contains(reason),
                "{doctor:?}"
            );
        };

        shop.sh("mkdir -p kept/deep; mv lib.o kept/deep");
        is_refused("lib.o is absent; pass a directory");
        assert_complete(&shop.symbolize("lib.dylib", &["--symbols", "kept"]));

        // The same code, a line further down.
        shop.sh(&format!(
            "(echo; cat \"$ROOT/{SOURCE}\") | clang --target=arm64-apple-macos12 -O2 -g -xc -c - -o lib.o
             touch -d '1 minute' lib.o"
        ));
        is_refused("lib.o was not used, because it has changed since the link");

        shop.sh(&(compile("arm64", "-Dreturn='return 1 +'", SOURCE, "lib.o")
            + "touch -d 2020-01-01 lib.o"));
        is_refused("lib.o was not used, because its code is not the code that was linked");

        shop.sh("head -c 20 kept/deep/lib.o >lib.o");
        is_refused("lib.o was not used, because it is damaged");
    }
}

#[test]
fn a_library_built_without_debug_info_is_told_how_to_get_it() {
    let script =
        compile("arm64", "-g0", SOURCE, "lib.o") + LINK + " -arch arm64 lib.o -o lib.dylib";
    let Some(shop) = build(&script) else { return };
    assert_only(&shop.symbolize("lib.dylib", &[]), "hidden_step at ??:?", "build with `-g`");
    let doctor = examine(&shop, &["lib.dylib"]);
    assert_eq!(faults(&doctor), ["line tables"]);
    assert!(doctor.stdout.contains("Compile with -g, and do not strip."), "{}", doctor.stdout);
}
