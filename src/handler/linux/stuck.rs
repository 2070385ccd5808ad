//! Faults whose handler, which is the host's, has not returned. The watcher reports them provisionally.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU64};
use core::time::Duration;

use super::blocked::Activity;
use super::hold::{self, Hold};
use super::kernel_files::{FixedPath, status_field};
use super::{machine, masks, os, signals};
use crate::base::Address;
use crate::handler::guard::OwnMemory;
use crate::handler::incident::{Incident, Plan};
use crate::handler::provisional::STUCK_HANDLER;
use crate::handler::turn::{self, Turn};
use crate::handler::{chain, dispositions, offers};

/// A handler's frames lie within this distance below its signal's.
const DEEPEST_HANDLER: u64 = 1 << 20;
/// Our own lie within this.
const OUR_FRAMES: u64 = 8 << 10;

/// Offers to the host's handlers, by a hash of where their contexts are. A new one takes an old one's
/// place, since one whose handler left by `longjmp` is never closed.
static OPEN: [Offer; 61] = [const { Offer::new() }; 61];
/// The context of the offer that a report stands for.
static REPORTED: AtomicU64 = AtomicU64::new(0);

struct Offer {
    /// 0 in a free entry.
    context: AtomicU64,
    signal: AtomicI32,
    thread: AtomicU64,
    thread_pointer: AtomicU64,
    /// The uptime, in milliseconds.
    since: AtomicU64,
}

impl Offer {
    const fn new() -> Self {
        // SAFETY: it holds nothing but atomic integers.
        unsafe { core::mem::zeroed() }
    }

    fn of(context: Address) -> Option<&'static Self> {
        OPEN.get((context.0 / 64 % 61) as usize)
    }
}

pub(super) fn open(signal: i32, context: Address) {
    if let Some(offer) = Offer::of(context) {
        offer.since.store(os::uptime().as_millis() as u64, SeqCst);
        offer.signal.store(signal, SeqCst);
        offer.thread.store(os::thread_id(), SeqCst);
        offer.thread_pointer.store(machine::thread_pointer().0, SeqCst);
        offer.context.store(context.0, SeqCst);
    }
}

pub(super) fn close(context: Address) {
    if let Some(offer) = Offer::of(context) {
        offer.context.compare_exchange(context.0, 0, SeqCst, SeqCst).ok();
    }
    if REPORTED.load(SeqCst) == context.0 {
        REPORTED.store(0, SeqCst);
        STUCK_HANDLER.withdraw();
    }
}

/// The watcher calls this about once a second. It opens nothing unless a handler is overdue.
pub(crate) fn look(plan: &Plan) {
    let patience = plan.settings.deadline.checked_div(2).unwrap_or_default();
    let is_overdue = |offer: &&Offer| {
        let since = Duration::from_millis(offer.since.load(SeqCst));
        offer.context.load(SeqCst) != 0 && os::uptime().saturating_sub(since) >= patience
    };
    let reported = Address(REPORTED.load(SeqCst));
    if reported.0 != 0 {
        // It may yet leave by `longjmp`.
        let offer = Offer::of(reported).filter(|offer| offer.context.load(SeqCst) == reported.0);
        if !offer.is_some_and(|offer| may_be_inside(offer, reported)) {
            close(reported);
        }
    } else if let Some(offer) =
        OPEN.iter().filter(is_overdue).min_by_key(|it| it.since.load(SeqCst))
    {
        let context = Address(offer.context.load(SeqCst));
        if !may_be_inside(offer, context) || !dispositions::catches_faults() {
            return close(context);
        }
        let Some(turn) = Turn::try_take() else { return };
        REPORTED.store(context.0, SeqCst);
        let (thread, mut is_inside) = (offer.thread.load(SeqCst) as u32, false);
        let stop = |(): &mut (), hold: &mut Hold| hold.add([thread], Duration::from_millis(250));
        hold::while_holding(turn::longest_report(plan), &mut (), stop, |(), (), hold| {
            let registers = hold.registers(thread);
            turn.run(|_| {
                is_inside =
                    offers::innermost(&registers).is_some_and(|sp| context - sp < OUR_FRAMES)
            });
        });
        if is_inside {
            report(&turn, offer, context, patience);
        }
        turn.give_back();
        if !is_inside || REPORTED.load(SeqCst) == 0 {
            close(context);
            STUCK_HANDLER.withdraw();
        }
    }
}

/// What `/proc` alone can tell. It spares a healthy thread, whose handler left by `longjmp`, a stop.
fn may_be_inside(offer: &Offer, context: Address) -> bool {
    let dir = FixedPath::new("/proc/self/task/").with_number(offer.thread.load(SeqCst) as u32);
    if let Activity::Blocked(call) = Activity::of(&dir) {
        return context - call.sp < DEEPEST_HANDLER;
    }
    let mut buffer = [0; 4096];
    let status = dir.with("/status").read(&mut buffer).unwrap_or_default();
    let mask = status_field(status, "SigBlk").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    mask.is_some_and(|mask| masks::suggests_handler(mask, offer.signal.load(SeqCst)))
}

fn report(turn: &Turn, offer: &Offer, context: Address, patience: Duration) {
    STUCK_HANDLER.replace(|| {
        let mut frame = None;
        turn.run(|_| frame = signals::frame_at(&OwnMemory, context));
        let (info, context) = frame.as_ref()?;
        let describe = |incident: &mut Incident, plan: &Plan| {
            let thread = offer.thread.load(SeqCst);
            (incident.thread, incident.marked_thread) = (thread, thread);
            incident.thread_pointer = Address(offer.thread_pointer.load(SeqCst));
            chain::describe_fault(incident, signals::fault(info, context, incident.pid), plan);
            incident.message.print(format_args!(
                "; the host's own handler of it has not returned after {} ms",
                patience.as_millis()
            ));
        };
        turn.report_provisionally(&context.registers(), describe)
    });
}
