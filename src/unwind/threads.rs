//! Walks many threads in a limited time. Each gets its innermost frames before any is walked further.

use std::time::{Duration, Instant};

use super::walk::{OUT_OF_TIME, Walk};
use super::{Bridge, Stack, Unwinder, fold};
use crate::process::{Isolation, Registers};

/// The first pass takes this many frames of each thread. Most have fewer.
const FIRST_PASS_FRAMES: usize = 128;
/// How many it takes when the time is already up: as many as the signal handler's own report has.
const FEWEST_FRAMES: usize = 48;
/// A frame that is kept must be named and written too, so it is charged this much of the time.
const COST_OF_A_FRAME: Duration = Duration::from_micros(10);

impl Unwinder<'_> {
    /// A stack for each of `threads`, empty for one with no registers. Deep stacks share the time
    /// up to `deadline`. The work is bounded whatever the registers, stacks and tables hold.
    pub fn walk(
        &self,
        threads: &[Option<Registers>],
        bridge: Option<&dyn Bridge>,
        isolation: Isolation,
        mut deadline: Instant,
    ) -> Vec<Stack> {
        let (mut stacks, mut deep) = (vec![Stack::default(); threads.len()], Vec::new());
        let known =
            stacks.iter_mut().zip(threads).filter_map(|(stack, it)| Some((stack, it.as_ref()?)));
        for (index, (stack, registers)) in known.enumerate() {
            // Very many threads must not keep the report from being written at all.
            let wanted = match Instant::now() {
                now if now < deadline => FIRST_PASS_FRAMES,
                now if now < isolation.deadline || index == 0 => FEWEST_FRAMES,
                _ => 1,
            };
            let mut first_pass = || self.first_pass(registers, bridge, wanted, stack);
            // A module whose tables broke the first try is left out of the second.
            match isolation.run(&mut first_pass).or_else(|| isolation.run(first_pass)) {
                Some(true) => {}
                Some(false) => deep.push((stack, registers)),
                None => stack.cut_short = Some("the unwinder failed".into()),
            }
        }
        let count = deep.len() as u32;
        for ((stack, registers), left) in deep.into_iter().zip((1..=count).rev()) {
            let now = Instant::now();
            let Some(time) = deadline.checked_duration_since(now) else { break };
            let walk = Walk::new(self, registers, bridge, Some(now + time / left));
            match isolation.run(|| fold::stack(walk)) {
                Some(further) if further.depth() >= stack.depth() => *stack = further,
                Some(_) => {}
                None => stack.cut_short = Some("the unwinder failed".into()),
            }
            deadline -= time.min(COST_OF_A_FRAME * stack.frames.len() as u32);
        }
        stacks
    }

    /// Returns whether the walk ended. If it is abandoned, `stack` has the frames found until then.
    fn first_pass(
        &self,
        registers: &Registers,
        bridge: Option<&dyn Bridge>,
        wanted: usize,
        stack: &mut Stack,
    ) -> bool {
        let mut walk = Walk::new(self, registers, bridge, None);
        stack.frames = Vec::with_capacity(wanted);
        walk.by_ref().take(wanted).for_each(|frame| stack.frames.push(frame));
        let has_ended = walk.has_ended();
        stack.cut_short = if has_ended { walk.cut_short() } else { Some(OUT_OF_TIME.into()) };
        stack.frames = fold::frames(walk, &stack.frames);
        has_ended
    }
}
