//! Which parts of the arguments and the environment are secret, and how sure that is.

use super::privacy::{is_allowed, split_variable};
use crate::base::Settings;

/// A variable or option with one of these in its name holds a secret.
const SECRET_NAMES: [&[u8]; 6] = [b"KEY", b"TOKEN", b"SECRET", b"PASS", b"COOKIE", b"CREDENTIAL"];
const PATH_STARTS: [&[u8]; 5] = [b"/", b"./", b"../", b"~/", b"file://"];
const FILE_EXTENSIONS: &[u8] = b"app beam boot c cc conf config cpp csv db dylib erl ex exs h js \
    json lean log olean py rs sh so toml txt xml yaml yml";
/// Few words are this long. An Erlang cookie has 20 letters.
const SHORTEST_RANDOM_WORD: usize = 16;

/// Why a value may be a secret, from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub(super) enum Suspicion {
    /// It is an argument or the value of a variable.
    Value,
    /// It looks like a token, and not like a word, a module's name or a path.
    Token,
    /// Its name says that it is a secret.
    Named,
    /// Both of the last two.
    NamedToken,
}

impl Suspicion {
    pub const ALL: [Self; 4] = [Self::Value, Self::Token, Self::Named, Self::NamedToken];

    fn of(value: &[u8], is_named: bool) -> Self {
        match (is_named, looks_like_token(value)) {
            (false, false) => Self::Value,
            (false, true) => Self::Token,
            (true, false) => Self::Named,
            (true, true) => Self::NamedToken,
        }
    }
}

/// Calls `found` with each secret in `strings`: arguments and `NAME=value` entries, separated by NULs.
/// `program` is the executable's file name, which stays readable even if it looks like a token.
pub(super) fn find<'a>(
    strings: &'a [u8],
    program: &[u8],
    settings: &Settings,
    mut found: impl FnMut(&'a [u8], Suspicion),
) {
    let mut previous: &[u8] = &[];
    for string in strings.split(|&byte| byte == 0) {
        let is_identifier =
            |name: &[u8]| name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        // An argument of the form `name=value` cannot be told from a variable.
        let (value, is_kept) = match split_assignment(string) {
            Some((name, value)) if is_identifier(name) => {
                (value, settings.keep_environment || is_allowed(name))
            }
            Some((option, value)) if option.starts_with(b"-") => {
                (value, settings.keep_command_line)
            }
            _ => (string, settings.keep_command_line),
        };
        let named = named_secret(previous, string);
        previous = string;
        if is_kept {
            continue;
        }
        found(value, if value == program { Suspicion::Value } else { Suspicion::of(value, false) });
        named.into_iter().for_each(|secret| found(secret, Suspicion::of(secret, true)));

        // A value may be a list of options, as `ERL_FLAGS` is, or the lines of a private key.
        let mut previous_word: &[u8] = &[];
        for word in value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()) {
            let is_part = word.len() < value.len();
            let part_of_named = (named.is_some() && looks_like_token(word)).then_some(word);
            let inner = named_secret(previous_word, word).or(part_of_named).filter(|_| is_part);
            for secret in inner.into_iter().chain(url_password(word)) {
                found(secret, Suspicion::of(secret, true));
            }
            previous_word = word;
        }
    }
}

/// Splits `name=value`. The padding at the end of Base64 is not an assignment.
fn split_assignment(string: &[u8]) -> Option<(&[u8], &[u8])> {
    split_variable(string).filter(|(_, value)| value.iter().any(|&byte| byte != b'='))
}

/// The secret in `API_KEY=secret`, in `--password=secret`, or after an option such as `-setcookie`.
fn named_secret<'a>(previous: &[u8], word: &'a [u8]) -> Option<&'a [u8]> {
    let is_secret_name = |name: &[u8]| {
        let has = |part: &&[u8]| name.windows(part.len()).any(|it| it.eq_ignore_ascii_case(part));
        !name.contains(&b' ') && SECRET_NAMES.iter().any(has)
    };
    let assigned = split_assignment(word).filter(|(name, _)| is_secret_name(name));
    let follows_option =
        previous.starts_with(b"-") && !previous.contains(&b'=') && is_secret_name(previous);
    assigned
        .map(|(_, value)| value)
        .or((follows_option && !word.starts_with(b"--")).then_some(word))
}

/// The password in `scheme://user:password@host`.
fn url_password(url: &[u8]) -> Option<&[u8]> {
    let end = url.iter().rposition(|&byte| byte == b'@')?;
    let mut parts = url.get(..end)?.splitn(3, |&byte| byte == b':');
    parts.nth(1).filter(|user| user.starts_with(b"//")).and(parts.next())
}

fn looks_like_token(value: &[u8]) -> bool {
    let is_random = value.iter().any(u8::is_ascii_digit)
        || value.split(|byte| !byte.is_ascii_alphabetic()).any(is_random_word);
    is_random && !is_path(value) && !is_module_name(value)
}

/// Whether a run of letters is too long for a word, and is not several words in CamelCase.
fn is_random_word(letters: &[u8]) -> bool {
    let capitals = letters.iter().filter(|letter| letter.is_ascii_uppercase()).count();
    letters.len() >= SHORTEST_RANDOM_WORD && !(1..=letters.len() / 4).contains(&capitals)
}

fn is_path(value: &[u8]) -> bool {
    let is_path_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    let extension = value.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    let mut known = FILE_EXTENSIONS.split(|&byte| byte == b' ');
    PATH_STARTS.iter().any(|start| value.starts_with(start))
        || (value.iter().all(is_path_byte) && known.any(|known| known == extension))
}

/// As Elixir and Lean write them, such as `Shop.V2.Cart`.
fn is_module_name(value: &[u8]) -> bool {
    let is_component = |part: &[u8]| {
        let digits = part.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let letters = part.get(..part.len().saturating_sub(digits)).unwrap_or_default();
        letters.first().is_some_and(u8::is_ascii_uppercase)
            && letters.iter().all(u8::is_ascii_alphabetic)
            && !is_random_word(letters)
    };
    value.contains(&b'.') && value.split(|&byte| byte == b'.').all(is_component)
}
