//! From the symbols of compiled Lean code back to names: Lean/Compiler/NameMangling.lean (4.33).
//!
//! A name is accepted only if mangling it gives the symbol again. The symbols of releases from before
//! late 2025 lack the `00` that marks an unclear start of a part, so it is put in first.

use std::fmt::Write;

use super::name::{Name, Part};

/// The name of the declaration that was compiled to `symbol`, and whether it is in a Lake package.
pub(super) fn demangle(symbol: &str) -> Option<(Name, bool)> {
    // C compilers add suffixes such as `.cold` and `.part.0`.
    let symbol = symbol.split(['.', ' ']).next()?;
    let symbol = symbol.strip_prefix("_init_").unwrap_or(symbol);
    if symbol == "_lean_main" {
        return Some((Name(vec![Part::Text("main".into())]), true));
    }
    if let Some(mangled) = symbol.strip_prefix("l_") {
        return Some((checked(&with_marks(mangled)).or_else(|| checked(mangled))?, false));
    }
    // The package's name is escaped like a part, so take the first split where both sides parse.
    let qualified = symbol.strip_prefix("lp_")?;
    qualified.match_indices('_').find_map(|(at, _)| {
        let (package, mangled) = (&qualified[..at], &qualified[at + 1..]);
        let mut rest = package;
        (at > 0 && escape(&take_text(&mut rest).0) == package).then_some(())?;
        Some((checked(mangled)?, true))
    })
}

/// An older release's symbol as it would be spelled today, for the unclear parts that are common.
fn with_marks(mangled: &str) -> String {
    // The `_@` that starts macro scopes.
    let mut marked = mangled.replace("____x40_", "_00___x40_");
    // The part after `_at_`. The compiler before that wrote `_at` and `_spec_1`, which are clear.
    if marked.contains("_spec__") && !marked.contains("___spec__") && !marked.contains("_at___00") {
        marked = marked.replace("___at___", "___at___00");
    }
    // A part that starts with a Greek letter. One that follows a number is left as it is.
    let greek = marked.rmatch_indices("__u03").map(|(at, _)| at);
    let greek: Vec<_> = greek.filter(|&at| !marked[..at].ends_with('_') && at > 0).collect();
    for at in greek {
        marked.insert_str(at + 1, "00");
    }
    marked
}

fn checked(mangled: &str) -> Option<Name> {
    mangled
        .is_ascii()
        .then(|| parse(mangled))?
        .filter(|name| mangle(name) == mangled && !name.0.is_empty())
}

fn parse(mut rest: &str) -> Option<Name> {
    let mut parts = Vec::new();
    let mut more = !rest.is_empty();
    while more {
        if starts_with_digit(rest) && !rest.starts_with("00") {
            let (digits, after) = rest.split_once('_')?;
            parts.push(Part::Number(digits.parse().ok()?));
            more = !after.is_empty();
            rest = after.strip_prefix('_').unwrap_or(after);
        } else {
            rest = rest.strip_prefix("00").unwrap_or(rest);
            let text;
            (text, more) = take_text(&mut rest);
            parts.push(Part::Text(text));
        }
    }
    Some(Name(parts))
}

/// Consumes one text part and its separator, and says whether there was a separator.
fn take_text(rest: &mut &str) -> (String, bool) {
    let mut text = String::new();
    loop {
        let (plain, marked) = rest.split_at(rest.find('_').unwrap_or(rest.len()));
        text += plain;
        let after = marked.trim_start_matches('_');
        let underscores = marked.len() - after.len();
        let odd = underscores % 2 == 1;
        let escaped = odd.then(|| escaped_char(after)).flatten();
        if odd && escaped.is_none() && !starts_with_digit(after) {
            // The separator comes first: a part that ends in `_` would be followed by `_00`.
            *rest = &marked[1..];
            return (text, true);
        }
        text.extend(std::iter::repeat_n('_', underscores / 2));
        *rest = after;
        if let Some((c, tail)) = escaped {
            text.push(c);
            *rest = tail;
        } else if odd || after.is_empty() {
            return (text, odd);
        }
    }
}

/// The character that `x27`, `u03b1` or `U0001d49c` stands for, and the text after it.
fn escaped_char(text: &str) -> Option<(char, &str)> {
    let (code, rest) = escape_code(text)?;
    Some((char::from_u32(code)?, rest))
}

fn escape_code(text: &str) -> Option<(u32, &str)> {
    let width = match text.bytes().next()? {
        b'x' => 2,
        b'u' => 4,
        b'U' => 8,
        _ => return None,
    };
    let (digits, rest) = text[1..].split_at_checked(width)?;
    digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')).then_some(())?;
    Some((u32::from_str_radix(digits, 16).ok()?, rest))
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

fn mangle(name: &Name) -> String {
    mangle_as(name, true)
}

/// Without `marks`, as the older releases did it.
fn mangle_as(name: &Name, marks: bool) -> String {
    let mut mangled = String::new();
    let mut after_underscore = false;
    for (index, part) in name.0.iter().enumerate() {
        if index > 0 {
            mangled.push('_');
        }
        match part {
            Part::Number(number) => mangled += &format!("{number}_"),
            Part::Text(text) => {
                let escaped = escape(text);
                let start = escaped.trim_start_matches('_');
                let unclear =
                    start.is_empty() || starts_with_digit(start) || escape_code(start).is_some();
                if marks && (unclear || after_underscore) {
                    mangled += "00";
                }
                mangled += &escaped;
            }
        }
        after_underscore = matches!(part, Part::Text(text) if text.ends_with('_'));
    }
    mangled
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match u32::from(c) {
            _ if c.is_ascii_alphanumeric() => escaped.write_char(c),
            _ if c == '_' => escaped.write_str("__"),
            code @ ..0x100 => write!(escaped, "_x{code:02x}"),
            code @ ..0x10000 => write!(escaped, "_u{code:04x}"),
            code => write!(escaped, "_U{code:08x}"),
        }
        .ok();
    }
    escaped
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use harness::{Random, build, hosts};

    use super::*;

    #[test]
    fn agrees_with_lean_on_every_constant_and_compiled_function() {
        let Some(lean) = hosts::installed("lean", "lean") else { return };
        let script = build::root().join("tests/support/fixtures/lean/Mangle.lean");
        let listing = build::succeed(Command::new(lean).arg("--run").arg(script));
        assert!(listing.lines().count() > 150_000);
        for line in listing.lines() {
            let [symbol, parts, written] = line.split('\x1e').collect::<Vec<_>>()[..] else {
                panic!("not three fields: {line}")
            };
            let (name, _) = demangle(symbol).expect(symbol);
            let found = name.0.iter().map(|part| match part {
                Part::Text(text) => text.clone(),
                Part::Number(number) => number.to_string(),
            });
            assert!(found.eq(parts.split('\x1f')), "{symbol} gave {name}");
            assert!(written.is_empty() || name.origin().declaration == written, "{name}");

            // Without marks, an `_` that ends a part cannot be told from one that starts the next.
            let is_unclear = |part: &Part| matches!(part, Part::Text(text) if text.ends_with('_') && text != "_at_");
            if !name.0.iter().rev().skip(1).any(is_unclear) {
                let old = demangle(&format!("l_{}", mangle_as(&name, false)));
                assert_eq!(old.map(|(found, _)| found.origin()), Some(name.origin()), "{name}");
            }
        }
    }

    #[test]
    fn awkward_names_survive_in_any_package() {
        const PIECES: [&str; 12] = ["_", "a", "x", "2f", "00", "0", "u", "'", "α", "𝒜", "U", "."];
        let mut random = Random(6);
        for _ in 0..4000 {
            let parts = (0..=random.below(4)).map(|_| match random.below(5) {
                0 => Part::Number(random.below(12) as u64),
                length => Part::Text((1..length).map(|_| PIECES[random.below(12)]).collect()),
            });
            let name = Name(parts.collect());
            for prefix in ["l_", "lp_pkg_", "lp_my__pkg_", "lp_my_x2dpkg_"] {
                let symbol = format!("{prefix}{}", mangle(&name));
                assert_eq!(demangle(&symbol), Some((name.clone(), prefix != "l_")), "{symbol}");
            }
        }
    }

    /// Spelled as in public backtraces and generated C files of the older releases.
    #[test]
    fn the_symbols_of_older_releases_read_the_same() {
        for (symbol, declaration, specialized_in) in [
            ("l_Lean_profileitIOUnsafe___rarg___lambda__1___boxed", "Lean.profileitIOUnsafe", None),
            ("l_List_firstM___at_My_delabFor___spec__1", "List.firstM", Some("My.delabFor")),
            ("l_List_map___at___private_A_0__My_f___spec__1___rarg", "List.map", Some("My.f")),
            ("l_List_map___at___My_f_spec__0___redArg___lam__0", "List.map", Some("My.f")),
            ("l_List_map___at_____private_A_0__My_f_x3f_spec__0", "List.map", Some("My.f?")),
            ("l_List_map___at___My_g___at___My_f_spec__0_spec__0", "List.map", Some("My.f")),
            ("l_List_map___at___00My_f_spec__0", "List.map", Some("My.f")),
            ("l_My_initFn____x40_My_File___hyg_123____lambda__2", "My.initFn", None),
            ("l_My__u03b1Rule___elambda__1", "My.αRule", None),
        ] {
            let origin = demangle(symbol).expect(symbol).0.origin();
            assert_eq!(origin.declaration, declaration);
            assert_eq!(origin.specialized_in.as_deref(), specialized_in, "{symbol}");
        }
    }

    #[test]
    fn other_symbols_are_left_alone() {
        for symbol in ["lean_apply_1", "l_", "lp_", "lp_solve", "l_a_", "l_a_7", "l_é", "l_a::b"] {
            assert_eq!(demangle(symbol), None, "{symbol}");
        }
    }
}
