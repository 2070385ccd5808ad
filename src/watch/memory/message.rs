//! The words of a report of memory pressure. They are in the raw record too, so they must say it all.

use std::fmt::{self, Display};

use crate::handler::limits::Reading;
use crate::handler::pressure::{Neighbour, Share};

/// Sentences on who else has a large part of a limit. It is empty where this process is alone.
pub(super) struct Others<'a> {
    pub reading: &'a Reading,
    pub share: &'a Share,
}

impl Display for Others<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Reading { limit, headroom, kernel, files, .. } = *self.reading;
        let Share { own, own_grown, others, others_grown, count, neighbour, is_outgrown, .. } =
            *self.share;
        let used = limit.saturating_sub(headroom).max(1);
        let is_large = |bytes: u64| bytes >= used / 4;
        let (percent, own, own_grown) = ((own * 100 / used).min(100), own >> 20, own_grown >> 20);
        if is_outgrown || is_large(others) {
            let verdict = if is_outgrown { " is not the cause: it" } else { "" };
            write!(
                out,
                ". This process{verdict} holds {own} MiB ({percent}%) and of late grew by {own_grown} MiB"
            )?;
            match neighbour {
                Some(Neighbour { id, name, bytes, grown: Some(grown @ 1..) }) if is_outgrown => {
                    write!(
                        out,
                        "; its neighbour {name} (pid {id}) holds {} MiB and grew by {} MiB",
                        bytes >> 20,
                        grown >> 20
                    )?;
                }
                _ => {
                    match count {
                        0 => write!(out, "; processes that it cannot see hold")?,
                        1 => write!(out, "; 1 other process holds")?,
                        _ => write!(out, "; {count} other processes hold")?,
                    }
                    write!(out, " {} MiB and grew by {} MiB", others >> 20, others_grown >> 20)?;
                    if let Some(Neighbour { id, name, bytes, grown: None }) = neighbour {
                        write!(
                            out,
                            ". The largest is {name} (pid {id}), with {} MiB",
                            bytes >> 20
                        )?;
                    }
                }
            }
        }
        if is_large(kernel) {
            write!(
                out,
                ". The kernel holds {} MiB, as for pipes, sockets and page tables",
                kernel >> 20
            )?;
        }
        if is_large(files) {
            write!(out, ". Files in memory (tmpfs, shared memory) hold {} MiB", files >> 20)?;
        }
        Ok(())
    }
}
