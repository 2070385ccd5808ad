//! The `enif_` functions that are checked, each with its rule, and some with a quick test before it.
//!
//! A wrapper is a preamble. Where nothing has to follow the real function, that is jumped to, and finds the
//! stack as the NIF left it.

use std::ffi::CStr;

use super::judge::Judge;
use super::quick::{self, Arguments};
use super::rules::{self, Rule};
use super::thread::Thread;
use super::{binary_rules, env_rules};
use crate::check::redirect::{Callers, Real, Row, row};
use crate::handler::cpu::{self, Call, Preamble};

/// What a rule leaves to be done.
pub(super) enum Next {
    Real,
    Return(usize),
}

/// A NIF's call of an `enif_` function.
pub(super) struct Request<'a> {
    pub call: &'a Call,
    real: usize,
}

impl Request<'_> {
    /// # Safety
    /// That of the function, which takes at most seven arguments, all integers.
    #[inline]
    pub unsafe fn run(&self) -> usize {
        // SAFETY: the caller vouches for it.
        unsafe { self.run_with(self.call.arguments) }
    }

    /// The same with other arguments.
    #[inline]
    pub unsafe fn run_with(&self, [a, b, c, d, e, f]: [usize; 6]) -> usize {
        type Function =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
        // SAFETY: a function ignores the arguments that it does not take, and the seventh's place is there.
        unsafe {
            std::mem::transmute::<usize, Function>(self.real)(
                a,
                b,
                c,
                d,
                e,
                f,
                self.call.argument(6),
            )
        }
    }
}

/// Gives the function to go on to.
#[inline(never)]
fn check(call: &mut Call, real: &Real, rule: Rule, name: &'static str) -> usize {
    extern "C" fn give_back(result: usize) -> usize {
        result
    }
    let real = real.get();
    let Some(mut judge) = Judge::new() else { return real };
    // SAFETY: the table below pairs each function with its rule.
    match unsafe { rule(&mut judge, &Request { call, real }) } {
        Ok(Next::Real) => real,
        Ok(Next::Return(result)) => {
            call.arguments[0] = result;
            give_back as *const () as usize
        }
        Err(misuse) => misuse.stop(format_args!("{name} was given")),
    }
}

/// Goes straight on to the real function if `is_usual`, and otherwise to `preamble`.
///
/// # Safety
/// That of the function, which takes at most five arguments, all integers.
#[inline(always)]
unsafe fn try_quickly(
    arguments @ [a, b, c, d, e]: Arguments,
    is_usual: impl Fn(&mut super::call::Call, Arguments) -> bool,
    real: &Real,
    preamble: usize,
) -> usize {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> usize;
    // SAFETY: the record is this thread's, and both ways lead to the function.
    unsafe {
        let is_done = match Thread::of_scheduler() {
            Some(thread) => (*thread).call.is_open() && is_usual(&mut (*thread).call, arguments),
            None => false,
        };
        std::mem::transmute::<usize, Function>(if is_done { real.get() } else { preamble })(
            a, b, c, d, e,
        )
    }
}

macro_rules! table {
    ($($rule:path $(| $quick:path)?: $($name:ident)+;)*) => {
        [$(&table!(@ [$rule, $($quick)?] $($name)+)[..]),*].concat()
    };
    (@ $checks:tt $($name:ident)+) => { [$(table!(# $checks $name)),+] };
    (# [$rule:path, $($quick:path)?] $name:ident) => {{
        static REAL: Real = Real::new();
        #[allow(non_camel_case_types)]
        struct $name;
        impl Preamble for $name {
            extern "C" fn run(call: &mut Call) -> usize {
                check(call, &REAL, $rule, stringify!($name))
            }
        }
        fn preamble() -> usize {
            cpu::after_preamble::<$name> as *const () as usize
        }
        let wrappers = [preamble(), $({
            unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize) -> usize {
                // SAFETY: it is called as the function is.
                unsafe { try_quickly([a, b, c, d, e], $quick, &REAL, preamble()) }
            }
            wrapper as *const () as usize
        })?];
        (concat!(stringify!($name), "\0"), wrappers[wrappers.len() - 1], &REAL)
    }};
}

/// Every function of OTP 29's `erl_nif_api_funcs.h` that takes an environment or a term is here, but for the
/// `printf` family. So are those that pass the ownership of a binary or a resource.
pub(super) fn rows() -> Vec<Row> {
    let table = table! {
        rules::takes_env | quick::takes_env:
            enif_is_exception enif_has_pending_exception enif_make_badarg enif_make_int enif_make_uint
            enif_make_atom enif_make_atom_len enif_make_new_atom enif_make_new_atom_len
            enif_make_existing_atom enif_make_existing_atom_len enif_self enif_is_process_alive
            enif_is_port_alive enif_demonitor_process enif_set_option;
        rules::reads | quick::reads:
            enif_is_atom enif_is_binary enif_is_empty_list enif_is_fun enif_is_list enif_is_map
            enif_is_number enif_is_pid enif_is_port enif_is_ref enif_is_tuple enif_term_type
            enif_get_atom enif_get_atom_length enif_get_atom_cache_index enif_get_double enif_get_int
            enif_get_uint enif_get_long enif_get_ulong enif_get_list_length enif_get_local_pid
            enif_get_local_port enif_get_map_size enif_get_resource enif_get_string
            enif_get_string_length enif_map_iterator_create enif_whereis_pid enif_whereis_port;
        rules::reads_first: enif_term_size;
        rules::reads_second: enif_hash;
        rules::compares | quick::compares: enif_compare enif_is_identical;
        rules::get_list_cell | quick::takes_apart: enif_get_list_cell;
        rules::get_tuple | quick::takes_apart: enif_get_tuple;
        rules::get_map_value: enif_get_map_value;
        rules::iterates:
            enif_map_iterator_destroy enif_map_iterator_is_head enif_map_iterator_is_tail
            enif_map_iterator_next enif_map_iterator_prev;
        rules::get_pair: enif_map_iterator_get_pair;
        rules::makes | quick::takes_env:
            enif_make_long enif_make_ulong enif_make_string enif_make_string_len enif_make_ref
            enif_make_new_map enif_make_unique_integer enif_make_monitor_term enif_now_time
            enif_cpu_time enif_binary_to_term enif_ioq_peek_head;
        rules::make_copy: enif_make_copy;
        rules::make_list_cell | quick::make_list_cell: enif_make_list_cell;
        rules::make_reverse_list: enif_make_reverse_list;
        rules::makes_from_array: enif_make_list_from_array enif_make_tuple_from_array;
        rules::make_tuple: enif_make_tuple;
        rules::make_list: enif_make_list;
        rules::make_map_from_arrays: enif_make_map_from_arrays;
        rules::changes_map: enif_make_map_put enif_make_map_update;
        rules::make_map_remove: enif_make_map_remove;
        rules::raise_exception: enif_raise_exception;
        rules::needs_call | quick::takes_env: enif_priv_data enif_consume_timeslice enif_is_current_process_alive;
        rules::schedule_nif: enif_schedule_nif;
        rules::opens_resource_type: enif_open_resource_type enif_open_resource_type_x enif_init_resource_type;
        rules::alloc_resource: enif_alloc_resource;
        rules::keep_resource: enif_keep_resource;
        rules::release_resource: enif_release_resource;
        rules::make_resource: enif_make_resource;
        rules::make_resource_binary: enif_make_resource_binary;
        rules::monitor_process: enif_monitor_process;
        rules::dynamic_resource_call: enif_dynamic_resource_call;
        env_rules::alloc_env: enif_alloc_env;
        env_rules::clear_env: enif_clear_env;
        env_rules::free_env: enif_free_env;
        env_rules::send: enif_send;
        env_rules::port_command: enif_port_command;
        env_rules::select: enif_select;
        env_rules::select_with_message: enif_select_x;
        binary_rules::inspects: enif_inspect_binary enif_inspect_iolist_as_binary;
        binary_rules::inspect_iovec: enif_inspect_iovec;
        binary_rules::make_new_binary: enif_make_new_binary;
        binary_rules::make_sub_binary | quick::make_sub_binary: enif_make_sub_binary;
        binary_rules::alloc_binary: enif_alloc_binary;
        binary_rules::term_to_binary: enif_term_to_binary;
        binary_rules::realloc_binary: enif_realloc_binary;
        binary_rules::release_binary: enif_release_binary;
        binary_rules::enqueue_binary: enif_ioq_enq_binary;
        binary_rules::make_binary: enif_make_binary;
    };
    let row = |(name, wrapper, real): (&'static str, _, _)| {
        let name = CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default();
        Row { name, callers: Callers::Guests, wrapper, real }
    };
    let mut rows: Vec<_> = table.into_iter().map(row).collect();
    // A preamble would lose the number, which is in another kind of register.
    rows.push(row!(Guests, c"enif_make_double", |real, env: usize, number: f64| -> usize {
        let Some(mut judge) = Judge::new() else {
            return real(env, number);
        };
        judge.enter(env).unwrap_or_else(|it| it.stop(format_args!("enif_make_double was given")));
        let term = real(env, number);
        judge.note_made();
        term
    }));
    rows
}
