//! Each way in which compilers and linkers write debug info.

use harness::{Ending, hosts};

use super::{SOURCE, Workshop, assert_complete, assert_only, functions};

#[test]
fn dwarf_2_to_5_from_both_compilers_with_and_without_aranges() {
    let Some(_) = hosts::tool("clang") else { return };
    for compiler in ["gcc", "clang -gdwarf-aranges"] {
        for version in 2..=5 {
            let shop = Workshop::new(compiler, &format!("-gdwarf-{version} -ffunction-sections"));
            assert_complete(&shop.symbolize("lib.so", &[]));
            shop.sh("objcopy -R .debug_aranges lib.so");
            assert_complete(&shop.symbolize("lib.so", &[]));
        }
    }
}

#[test]
fn dwarf_64_link_time_optimization_and_old_compression() {
    for flags in ["-gdwarf64", "-flto", "-gz=zlib-gnu"] {
        assert_complete(&Workshop::new("gcc", flags).symbolize("lib.so", &[]));
    }
}

#[test]
fn sections_compressed_with_zlib_and_zstd() {
    let shop = Workshop::new("gcc", "");
    for method in ["zlib", "zstd"] {
        shop.sh(&format!("objcopy --compress-debug-sections={method} lib.so {method}.so"));
        assert!(shop.sh(&format!("readelf -t {method}.so")).contains(&method.to_uppercase()));
        assert_complete(&shop.symbolize(&format!("{method}.so"), &[]));
    }
}

#[test]
fn an_executable_at_a_fixed_address_and_another_architecture() {
    let mut shop = Workshop::empty();
    shop.sh(r#"cc -O2 -g -no-pie "$ROOT"/tests/support/fixtures/symbols_main.c "$ROOT"/tests/support/fixtures/symbols.c"#);
    shop.aim_at("a.out");
    assert_complete(&shop.symbolize("a.out", &[]));

    let Some(_) = hosts::tool("clang") else { return };
    let shop = Workshop::new("clang", "--target=aarch64-linux-gnu -nostdlib -fuse-ld=lld");
    assert_complete(&shop.symbolize("lib.so", &[]));
}

#[test]
fn split_dwarf_loose_moved_packed_and_lost() {
    let Some(_) = hosts::tool("clang") else { return };
    // The packers of Debian 12 each read the DWARF of their own compiler.
    for (compiler, version, packer) in [
        ("gcc", 4, Some("dwp")),
        ("gcc", 5, None),
        ("clang", 4, Some("llvm-dwp")),
        ("clang", 5, Some("llvm-dwp")),
    ] {
        let shop = Workshop::new(compiler, &format!("-gsplit-dwarf -gdwarf-{version}"));
        assert_complete(&shop.symbolize("lib.so", &[]));

        shop.sh("mkdir -p moved/deep; mv lib.dwo moved/deep");
        let lost = shop.symbolize("lib.so", &[]);
        assert!(lost.stdout.starts_with("hidden_step at /"), "{}", lost.stdout);
        assert!(lost.stderr.contains("lib.dwo is absent"), "{}", lost.stderr);
        assert_complete(&shop.symbolize("lib.so", &["--symbols", "moved"]));

        shop.sh(&format!(
            "{compiler} -g -gsplit-dwarf -c \"$ROOT\"/tests/support/fixtures/symbols_main.c -o lib.o"
        ));
        assert_eq!(shop.symbolize("lib.so", &[]).stdout, lost.stdout, "another build's .dwo");
        if let Some(packer) = packer {
            shop.sh(&format!("{packer} moved/deep/lib.dwo -o lib.so.dwp"));
            assert_complete(&shop.symbolize("lib.so", &[]));
        }
    }
}

#[test]
fn debug_info_that_dwz_moved_to_a_shared_file() {
    let Some(_) = hosts::tool("dwz") else { return };
    let shop = Workshop::new("gcc", "");
    shop.sh("cp lib.so twin.so; dwz -m common.debug lib.so twin.so");
    assert_complete(&shop.symbolize("lib.so", &[]));

    shop.sh("mkdir moved; mv common.debug moved/renamed");
    let lost = shop.symbolize("lib.so", &[]);
    assert!(lost.stderr.contains("common.debug is absent"), "{}", lost.stderr);
    assert_complete(&shop.symbolize("lib.so", &["--symbols", "moved"]));
}

#[test]
fn names_from_mini_debug_info() {
    let shop = Workshop::new("gcc", "");
    shop.sh("objcopy --only-keep-debug lib.so mini; objcopy -S -K hidden_step mini; xz mini
             strip lib.so; objcopy --add-section .gnu_debugdata=mini.xz lib.so");
    assert_only(&shop.symbolize("lib.so", &[]), "hidden_step at ??:?", "missing lines in lib.so");
}

#[test]
fn a_stripped_function_never_takes_the_name_of_its_neighbour() {
    let shop = Workshop::new("gcc", "-fno-toplevel-reorder");
    shop.sh("strip -g lib.so");
    assert_only(&shop.symbolize("lib.so", &[]), "hidden_step at ??:?", "build with `-g`");
    shop.sh("strip lib.so");
    assert_only(&shop.symbolize("lib.so", &[]), "?? ??:0", "missing names and lines in lib.so");
}

#[test]
fn code_that_the_linker_dropped_claims_no_address() {
    let mut shop = Workshop::empty();
    let flags = "-O2 -g -ffunction-sections -Wl,--gc-sections";
    shop.sh(&format!(
        "cc {flags} \"$ROOT\"/tests/support/fixtures/symbols_main.c \"$ROOT/{SOURCE}\""
    ));
    shop.addresses = vec!["0".into(), "1".into(), "2".into()];
    assert_only(&shop.symbolize("a.out", &[]), "?? ??:0", "");
}

#[test]
fn cpp_names_are_demangled() {
    let mut shop = Workshop::empty();
    shop.sh(r#"c++ -O2 -g -shared -fPIC "$ROOT"/tests/support/fixtures/symbols.cpp -o lib.so"#);
    shop.aim_at("lib.so");
    let text = shop.symbolize("lib.so", &["-fCips"]).stdout;
    let expected = "store::Cell<long>::put(long) at symbols.cpp:7\n \
        (inlined by) store::hidden_step(store::Cell<long>*, int) at symbols.cpp:11\n";
    assert!(text.contains(expected), "{text}");
}

#[test]
fn rust_names_have_their_path_and_no_hash_at_every_level_of_debug_info() {
    let mut shop = Workshop::empty();
    let rustc = r#"rustc --edition 2024 -O --crate-type cdylib --crate-name my_nif \
        "$ROOT"/tests/support/fixtures/symbols.rs -o lib.so"#;
    for flags in [
        "-C debuginfo=line-tables-only",
        "-C debuginfo=line-tables-only -C incremental=cache",
        "-C debuginfo=1 -C symbol-mangling-version=v0",
        "-C debuginfo=2 -C split-debuginfo=packed",
    ] {
        shop.sh(&format!("{rustc} {flags}"));
        shop.aim_at("lib.so");
        let text = shop.symbolize("lib.so", &["-fCips"]).stdout;
        let expected = "my_nif::store_cell at symbols.rs:5\n \
            (inlined by) my_nif::hidden_step at symbols.rs:10\n";
        assert!(text.contains(expected), "{flags}: {text}");
    }
    // The standard library's debug info is still there, and must not hide that ours is not.
    shop.sh(rustc);
    shop.aim_at("lib.so");
    let advice = r#"debug = "line-tables-only""#;
    assert_only(&shop.symbolize("lib.so", &[]), "my_nif::hidden_step at ??:?", advice);
}

/// Cross-links `ARCH.dylib` and its dSYM, and aims at `hidden_step`, which ends where `entry` begins.
fn link_for_macos(shop: &mut Workshop, arch: &str) {
    shop.sh(&format!(
        "clang --target={arch}-apple-macos11 -O2 -g -c \"$ROOT/{SOURCE}\" -o {arch}.o
         \"$(clang -print-prog-name=ld64.lld)\" -dylib -arch {arch} -platform_version macos 11 11 \
             {arch}.o -o {arch}.dylib
         dsymutil {arch}.dylib"
    ));
    let functions = functions(&shop.path(&format!("{arch}.dylib")));
    let start = functions.iter().find(|it| it.name == "_hidden_step").unwrap().start;
    shop.addresses = (start..start + 8).map(|address| format!("{address:x}")).collect();
}

#[test]
fn mach_o_with_a_dsym_without_one_stripped_and_universal() {
    let Some(_) = hosts::tool("clang") else { return };
    let mut shop = Workshop::empty();
    for arch in ["x86_64", "arm64"] {
        link_for_macos(&mut shop, arch);
        let file = format!("{arch}.dylib");
        assert_complete(&shop.symbolize(&file, &[]));
        assert_complete(&shop.symbolize(&format!("{file}.dSYM"), &[]));
        shop.sh(&format!("mkdir -p kept; mv {file}.dSYM kept; llvm-strip -x {file} -o stripped"));
        shop.sh(&format!("rm {arch}.o"));
        assert_only(&shop.symbolize(&file, &[]), "hidden_step at ??:?", "dSYM");
        assert_only(&shop.symbolize("stripped", &[]), "?? ??:0", "names and lines");
        assert_complete(&shop.symbolize("stripped", &["--symbols", "kept"]));
    }
    shop.sh(
        "\"$(clang -print-prog-name=llvm-lipo)\" -create x86_64.dylib arm64.dylib -output both",
    );
    assert_complete(&shop.symbolize("both", &["--symbols", "kept", "--arch", "ARM64"]));
    let unsure = shop.command("both", &[]).finish();
    assert_eq!(unsure.ending, Ending::Exit(1));
    assert!(unsure.stderr.contains("x86_64 and arm64; choose with --arch"), "{}", unsure.stderr);
}
