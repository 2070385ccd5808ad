//! The misuses of the NIF API that the checks stop at: how a message names each, and its cure.
#![cfg_attr(not(checks), allow(dead_code))]

const COPY: &str = "Copy it with `enif_make_copy`, into the environment that uses it.";
const COPY_FIRST: &str =
    "Copy the term out with `enif_make_copy` before its environment is freed, cleared or sent.";
const KEEP: &str = "To keep a term beyond its call, copy it with `enif_make_copy` into an environment from `enif_alloc_env`.";
const OWN_ENV: &str = "A call's environment serves only that call, on its thread. Elsewhere use one from `enif_alloc_env`.";
const NEW_BINARY: &str =
    "Other processes may share these bytes. Write into a copy, from `enif_make_new_binary`.";

macro_rules! problems {
    ($($name:ident: $text:literal => $advice:expr,)*) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Problem { $($name),* }

        /// No text holds another, so a message leads back to its advice.
        const PROBLEMS: &[(&str, &str)] = &[$(($text, $advice)),*];
    };
}

problems! {
    TermOfFreedEnv: "a term from an environment that was freed" => COPY_FIRST,
    TermOfClearedEnv: "a term from an environment that was cleared" => COPY_FIRST,
    TermOfSentEnv: "a term from an environment that was sent" => COPY_FIRST,
    TermOfOwnedEnv: "a term from another environment, one from enif_alloc_env" => COPY,
    TermOfCall: "a term from another environment, the call's own" => COPY,
    TermOfNoEnv: "a term that is not of this environment, such as one kept from another call" => KEEP,
    NoValue: "0, which is no term: an exception, or a variable that was never set"
        => "What `enif_make_badarg` and `enif_raise_exception` give may only be returned. `enif_make_double` gives it for NaN and infinity.",
    NotATerm: "a word that is no term" => "Look for a variable that was never set, or a failed call whose result was used.",
    NotRescheduled: "a term of its own after it called enif_schedule_nif" => "Return what `enif_schedule_nif` returns.",
    ExpiredEnv: "the environment of a call that has returned" => OWN_ENV,
    EnvOfOtherThread: "the environment of a call on another thread" => OWN_ENV,
    FreedEnv: "an environment that has been freed" => "Free an environment once, after its last use.",
    SentEnv: "an environment that has been sent, and not cleared since" => "Call `enif_clear_env` after each `enif_send` that succeeds.",
    NotOwnedEnv: "an environment that is not from enif_alloc_env"
        => "Only the VM may end a call's environment. To send one of its terms, pass NULL as `msg_env`.",
    NotCallEnv: "an environment from enif_alloc_env, where it needs a call's" => "Pass the environment that the NIF was called with.",
    NotLoading: "an environment that is not that of load or upgrade" => "Open resource types in `load` and `upgrade`, and keep them.",
    ReleasedResource: "a resource that was already released as often as it was allocated and kept"
        => "Release once for `enif_alloc_resource` and once for each `enif_keep_resource`. `enif_get_resource` adds no reference.",
    DeadResource: "a resource whose last reference is gone" => "Call `enif_keep_resource` while a term or an earlier reference still holds it.",
    ReleasedBinary: "a binary that the NIF no longer owns" => "Give each binary to `enif_release_binary` or to `enif_make_binary`, once.",
    NotABinary: "a term that is no binary" => "Check the term with `enif_is_binary` first.",
    BeyondBinary: "a range that ends beyond the binary" => "Check the position and the size against the binary's size.",
    InspectedChanged: "a binary that it had only inspected was changed" => NEW_BINARY,
    MadeChanged: "a binary was changed after enif_make_binary" => "Fill the binary before `enif_make_binary`, which makes it read-only.",
}

impl Problem {
    pub fn text(self) -> &'static str {
        PROBLEMS[self as usize].0
    }
}

pub(super) fn advice(message: &str) -> Option<&'static str> {
    PROBLEMS.iter().find(|(text, _)| message.contains(text)).map(|&(_, advice)| advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_text_leads_to_its_own_advice() {
        PROBLEMS.iter().for_each(|&(text, cure)| assert_eq!(advice(text), Some(cure), "{text}"));
    }
}
