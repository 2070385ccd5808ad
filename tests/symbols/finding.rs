//! Where the debug file of a stripped library is found, and when it is refused.

use super::{Workshop, assert_complete, assert_only};

/// Leaves a stripped `lib.so`, and `kept/full` and `kept/debug`, where nothing looks by itself.
pub fn stripped(flags: &str) -> Workshop {
    let shop = Workshop::new("gcc", flags);
    shop.sh("mkdir kept; cp lib.so kept/full; objcopy --only-keep-debug lib.so kept/debug
             strip lib.so");
    shop
}

#[test]
fn by_build_id_under_any_name_at_any_depth() {
    let shop = stripped("");
    assert_only(&shop.symbolize("lib.so", &[]), "?? ??:0", "--symbols");
    assert_complete(&shop.symbolize("lib.so", &["--symbols", "kept/full"]));
    assert_complete(&shop.symbolize("kept/debug", &[]));
    shop.sh("mkdir -p 'a b/c/d' empty; cp kept/debug 'a b/c/d/x'; cp lib.so 'a b'
             mkfifo 'a b/pipe'; ln -s . 'a b/loop'");
    assert_complete(&shop.symbolize("lib.so", &["--symbols", "empty", "--symbols", "a b"]));
}

#[test]
fn in_a_build_id_tree() {
    let shop = stripped("");
    let id = shop.build_id("lib.so");
    let (first, rest) = id.split_at(2);
    shop.sh(&format!(
        "mkdir -p tree/.build-id/{first}; mv kept/debug tree/.build-id/{first}/{rest}.debug"
    ));
    assert_complete(&shop.symbolize("lib.so", &["--symbols", "tree"]));
}

#[test]
fn through_a_debug_link_proved_by_build_id_or_by_checksum() {
    for flags in ["", "-Wl,--build-id=none"] {
        let shop = stripped(flags);
        shop.sh("cp kept/debug linked; objcopy --add-gnu-debuglink=linked lib.so");
        assert_complete(&shop.symbolize("lib.so", &[]));
        shop.sh("mkdir .debug; mv linked .debug");
        assert_complete(&shop.symbolize("lib.so", &[]));

        let other = stripped(&format!("{flags} -O1"));
        std::fs::copy(other.path("kept/debug"), shop.path(".debug/linked")).unwrap();
        assert_only(&shop.symbolize("lib.so", &[]), "?? ??:0", ".debug/linked was not used");
    }
}

#[test]
fn another_build_is_refused_by_name() {
    let (shop, other) = (stripped(""), Workshop::new("gcc", "-O1"));
    let outcome = shop.symbolize("lib.so", &["--symbols", other.dir.path().to_str().unwrap()]);
    let reason = format!(
        "{} was not used, because its build id is {}, not {}",
        other.path("lib.so").display(),
        other.build_id("lib.so"),
        shop.build_id("lib.so"),
    );
    assert_only(&outcome, "?? ??:0", &reason);
}

#[test]
fn an_unstripped_copy_without_debug_info_still_gives_names() {
    let shop = stripped("");
    shop.sh("rm kept/debug; strip -g kept/full");
    assert_only(&shop.symbolize("lib.so", &["--symbols", "kept"]), "hidden_step at ??:?", "lines");
}
