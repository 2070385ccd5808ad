//! Whether an environment and its terms may be used here and now.
//!
//! A term that goes into another, or is returned or sent, must be of that very environment. A term that is
//! only read may be of any that is alive. What we did not see being made is never blamed.

use super::lent::{self, Loan};
use super::misuse::{Misuse, Verdict};
use super::owned::{self, Ending, Status};
use super::thread::Thread;
use super::vm::{Env, NO_VALUE, Shape, Term, Vm, shape};
use crate::report::misuse::Problem;

/// What an environment is to us.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Home {
    /// That of the call that this thread is in.
    Call,
    Owned(usize),
    /// A callback's, or one that is older than the checks.
    Unknown,
    /// The function takes none, or was given null.
    Absent,
}

/// The checks of one call of an `enif_` function.
pub(super) struct Judge {
    pub vm: &'static Vm,
    thread: *mut Thread,
    /// The environment that terms are judged against.
    pub home: Home,
}

impl Judge {
    /// `None` where the checks are off.
    #[inline]
    pub fn new() -> Option<Self> {
        let thread = Thread::current()?;
        // SAFETY: it is this thread's own.
        Some(Self { vm: unsafe { (*thread).vm }, thread, home: Home::Absent })
    }

    /// The VM may call a NIF from inside an `enif_` function, so this must not be held across one.
    #[inline]
    pub fn thread(&mut self) -> &mut Thread {
        // SAFETY: it is this thread's own, and no caller holds it across a call of a NIF.
        unsafe { &mut *self.thread }
    }

    /// Checks an environment, and judges terms against it from here on.
    #[inline]
    pub fn enter(&mut self, env: usize) -> Verdict {
        self.home = match env {
            0 => Home::Absent,
            _ if env == self.thread().call.env => Home::Call,
            _ => self.home_of(env)?,
        };
        Ok(())
    }

    #[inline(never)]
    fn home_of(&mut self, env: usize) -> Verdict<Home> {
        let thread = self.thread();
        match lent::loan_of(env) {
            Some(Loan::Over) => Err(Problem::ExpiredEnv.into()),
            // It is that of an outer call.
            Some(Loan::Open(ring)) if thread.ring.is_some_and(|own| std::ptr::eq(own, ring)) => {
                Ok(Home::Unknown)
            }
            Some(Loan::Open(_)) => Err(Problem::EnvOfOtherThread.into()),
            None => match thread.owned.status(env) {
                Status::Usable => Ok(Home::Owned(env)),
                Status::Unknown => Ok(Home::Unknown),
                Status::Ended(loss @ (Ending::Sent, _)) => {
                    Err(Misuse::from(Problem::SentEnv).after(loss))
                }
                Status::Ended(loss) => Err(Misuse::from(Problem::FreedEnv).after(loss)),
            },
        }
    }

    /// The same, for an environment that must be from `enif_alloc_env`.
    pub fn enter_owned(&mut self, env: usize) -> Verdict {
        // SAFETY: the VM is about to read it too.
        let is_bound = || unsafe { (*(env as *const Env)).library } != 0;
        self.enter(env)?;
        match self.home {
            Home::Call => Err(Problem::NotOwnedEnv.into()),
            Home::Unknown if is_bound() => Err(Problem::NotOwnedEnv.into()),
            _ => Ok(()),
        }
    }

    /// Follows each call that may have made a term.
    #[inline]
    pub fn note_made(&mut self) {
        match self.home {
            // SAFETY: the NIF has just made a term in it, and it was the last to be looked up.
            Home::Owned(env) => unsafe { self.thread().owned.note_fragments(env) },
            Home::Unknown => {
                self.thread().has_met_stranger = true;
                owned::note_stranger();
            }
            Home::Call | Home::Absent => {}
        }
    }

    /// Checks a term that must be of the present environment.
    #[inline(always)]
    pub fn keep(&mut self, term: Term) -> Verdict {
        let is_usual = self.home == Home::Call && self.thread().call.surely_holds(term);
        if is_usual { Ok(()) } else { self.keep_unusual(term) }
    }

    #[inline(never)]
    fn keep_unusual(&mut self, term: Term) -> Verdict {
        // The call's terms are dropped with the exception. Rustler encodes `(ok, NaN)` this way.
        let may_have_raised = match self.home {
            Home::Call => self.thread().call.env().has_exception != 0,
            home => home == Home::Unknown,
        };
        if term == NO_VALUE && may_have_raised {
            return Ok(());
        }
        match address_of(term)? {
            Some(at) if !(self.home == Home::Call && self.thread().call.holds(at)) => {
                self.keep_other(at)
            }
            _ => Ok(()),
        }
    }

    pub fn keep_all(&mut self, noun: &str, terms: impl Iterator<Item = Term>) -> Verdict {
        let mut numbered = (1usize..).zip(terms);
        numbered.try_for_each(|(number, term)| {
            self.keep(term).map_err(|it| it.noting(format_args!("{noun} {number}")))
        })
    }

    fn keep_other(&mut self, address: usize) -> Verdict {
        let (vm, home) = (self.vm, self.home);
        if matches!(home, Home::Unknown | Home::Absent) || self.is_surely_valid(address) {
            return Ok(());
        }
        let Thread { call, owned, .. } = self.thread();
        match owned.owner(address) {
            Some(env) if home == Home::Owned(env) => Ok(()),
            Some(_) => Err(Problem::TermOfOwnedEnv.into()),
            None if call.is_open() && (call.holds(address) || call.can_reach(vm, address)) => {
                if home == Home::Call {
                    Ok(())
                } else {
                    Err(Problem::TermOfCall.into())
                }
            }
            None => Err(stale_term(address)),
        }
    }

    /// Checks a term that is only read, and says whether it is the call's.
    #[inline]
    pub fn read(&mut self, term: Term) -> Verdict<bool> {
        let Some(address) = address_of(term)? else { return Ok(false) };
        let call = &mut self.thread().call;
        if call.is_open() && call.holds(address) { Ok(true) } else { self.read_other(address) }
    }

    #[inline(never)]
    fn read_other(&mut self, address: usize) -> Verdict<bool> {
        if self.home == Home::Unknown
            || self.is_surely_valid(address)
            || self.thread().owned.owner(address).is_some()
            || self.may_be_unseen(address)
        {
            return Ok(false);
        }
        let (vm, call) = (self.vm, &mut self.thread().call);
        if call.is_open() && call.can_reach(vm, address) {
            return Ok(true);
        }
        Err(stale_term(address))
    }

    #[inline]
    fn is_surely_valid(&mut self, address: usize) -> bool {
        // SAFETY: `enter` found it usable.
        let is_in = |env| unsafe { &*(env as *const Env) }.newest_fragment().contains(&address);
        matches!(self.home, Home::Owned(env) if is_in(env))
            || self.vm.literals.contains(&address)
            || {
                let call = &self.thread().call;
                call.is_open() && call.is_tracer
            }
    }

    /// Whether the term could be of a live environment whose terms this thread does not know.
    fn may_be_unseen(&mut self, address: usize) -> bool {
        let (vm, home, thread) = (self.vm, self.home, self.thread());
        // SAFETY: any thread may ask.
        let is_scheduler = || unsafe { (vm.api.thread_type)() } != 0;
        // A call's term may be read by a helper thread, or by a function that takes no environment.
        if (home == Home::Absent || !thread.call.is_open()) && lent::is_any_other_open(thread.ring)
        {
            true
        } else if super::libraries::are_all_seen() {
            thread.has_met_stranger || (!thread.call.is_open() && is_scheduler())
        } else {
            !thread.call.is_open() || !owned::loss_at(address).is_some_and(|(_, is_sure)| is_sure)
        }
    }
}

/// `None` for a term that needs no environment.
#[inline]
fn address_of(term: Term) -> Verdict<Option<usize>> {
    match shape(term) {
        Shape::Immediate => Ok(None),
        Shape::At(address) => Ok(Some(address)),
        Shape::NotATerm if term == NO_VALUE => Err(Problem::NoValue.into()),
        Shape::NotATerm => Err(Problem::NotATerm.into()),
    }
}

#[cold]
fn stale_term(address: usize) -> Misuse {
    match owned::loss_at(address) {
        Some((loss @ (Ending::Cleared, _), _)) => {
            Misuse::from(Problem::TermOfClearedEnv).after(loss)
        }
        Some((loss @ (Ending::Sent, _), _)) => Misuse::from(Problem::TermOfSentEnv).after(loss),
        Some((loss @ (Ending::Freed, _), _)) => Misuse::from(Problem::TermOfFreedEnv).after(loss),
        None => Problem::TermOfNoEnv.into(),
    }
}
