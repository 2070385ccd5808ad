//! The largest holders, as text.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::profile::{Amount, Call, Profile};
use crate::report::{Bytes, Plain};

pub(super) fn write(profile: &Profile, most: usize, out: &mut dyn Write) -> io::Result<()> {
    let size = |bytes: i64| {
        let sign = if bytes < 0 {
            "-"
        } else if profile.is_growth {
            "+"
        } else {
            ""
        };
        format!("{sign}{}", Bytes(bytes.unsigned_abs()))
    };
    let Amount { bytes, allocations } = profile.total();
    let subject = profile.subject();
    writeln!(out, "{subject}: about {} ({bytes} bytes) in {allocations} allocations", size(bytes))?;

    let holders = holders(profile);
    if holders.is_empty() {
        return Ok(());
    }
    // Growth and shrinkage may cancel out, so a share is of all the change.
    let whole: f64 = holders.iter().map(|(_, amount)| amount.bytes.abs() as f64).sum();
    writeln!(out, "\n{:>11} {:>6} {:>12}  HELD BY", "BYTES", "SHARE", "ALLOCATIONS")?;
    for (call, Amount { bytes, allocations }) in holders.iter().take(most) {
        let share = 100.0 * bytes.abs() as f64 / whole;
        write!(out, "{:>11} {share:>5.1}% {allocations:>12}  {}", size(*bytes), Plain(&call.name))?;
        match (&call.file, call.line) {
            (Some(file), Some(line)) => writeln!(out, "  {}:{line}", Plain(file))?,
            _ => writeln!(out)?,
        }
    }
    if let Some(rest @ [_, ..]) = holders.get(most..) {
        let bytes = size(rest.iter().map(|(_, amount)| amount.bytes).sum());
        writeln!(out, "{bytes:>11} in {} more; --top shows them", rest.len())?;
    }
    Ok(())
}

/// Each stack's bytes go to its innermost call that is not a container's. Largest first.
fn holders(profile: &Profile) -> Vec<(&Call, Amount)> {
    let call = |index: u32| &profile.calls[index as usize];
    let mut amounts = BTreeMap::<u32, Amount>::new();
    for (stack, &amount) in &profile.stacks {
        let holder = stack.iter().find(|&&index| !call(index).plumbing).unwrap_or(&stack[0]);
        *amounts.entry(*holder).or_default() += amount;
    }
    let holders = amounts.into_iter().filter(|(_, amount)| amount.bytes != 0);
    let mut holders: Vec<_> = holders.map(|(index, amount)| (call(index), amount)).collect();
    holders.sort_by_key(|(_, amount)| Reverse(amount.bytes));
    holders
}
