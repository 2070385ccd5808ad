//! What the checks need done before the VM asks a NIF library for its functions, and so before `init`.

use super::config::Config;
use crate::base::Check;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = prepare_checks;

extern "C" fn prepare_checks() {
    crate::check::nif::wrap_own_library(|| Config::check_in_environment() == Some(Check::On));
}
