//! A compressed core, as systemd-coredump stores it. A stream cannot be read out of order and may be
//! larger than this machine's memory, so it is unpacked into a sparse file that has no name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use crate::cli::Progress;
use crate::cli::locate::{Packing, is_core};

/// The largest window that `xz -9` needs, and some room.
const XZ_MEMORY_KIB: u32 = 80 << 10;
const CHUNK: usize = 1 << 20;
const PAGE: usize = 4096;

impl Packing {
    /// Reads one frame, of which a file may have several.
    fn decoder<'a>(self, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Zstd => {
                Box::new(ruzstd::decoding::StreamingDecoder::new(input).map_err(io::Error::other)?)
            }
            Self::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, XZ_MEMORY_KIB)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(input)),
        })
    }
}

/// The plain core, and the decoder's error if that ended it early.
pub(super) fn unpack(packed: File, packing: Packing) -> Result<(File, Option<String>), String> {
    // `/tmp` is often in memory.
    let dir = std::env::var_os("TMPDIR").filter(|dir| !dir.is_empty());
    let dir = PathBuf::from(dir.unwrap_or("/var/tmp".into()));
    let no_room = |error| {
        format!("it cannot be unpacked in {} ({error}); set TMPDIR to another place", dir.display())
    };
    let file = tempfile::tempfile_in(&dir).map_err(no_room)?;
    let _progress = Progress::start("Unpacking", None);
    let (mut input, mut output) = (BufReader::new(packed), BufWriter::with_capacity(CHUNK, &file));
    let (mut chunk, mut size, mut damage) = (Vec::with_capacity(CHUNK), 0, None);
    while damage.is_none() && input.fill_buf().is_ok_and(|rest| !rest.is_empty()) {
        let frame = packing.decoder(&mut input);
        let Ok(mut frame) = frame.map_err(|error| damage = Some(error.to_string())) else { break };
        loop {
            chunk.clear();
            let read = frame.by_ref().take(CHUNK as u64).read_to_end(&mut chunk);
            damage = read.err().map(|error| error.to_string());
            if size == 0 && !chunk.is_empty() && !is_core(&chunk) {
                return Err("this is compressed, and is not a core file; unpack it first".into());
            }
            write_sparsely(&mut output, &chunk).map_err(no_room)?;
            size += chunk.len() as u64;
            if damage.is_some() || chunk.len() < CHUNK {
                break;
            }
        }
    }
    output.flush().and_then(|()| file.set_len(size)).map_err(no_room)?;
    drop(output);
    match damage {
        Some(error) if size == 0 => Err(format!("it is cut off or damaged ({error})")),
        _ => Ok((file, damage)),
    }
}

fn write_sparsely(output: &mut BufWriter<&File>, bytes: &[u8]) -> io::Result<()> {
    let mut hole = 0;
    for page in bytes.chunks(PAGE) {
        if page == [0; PAGE] {
            hole += PAGE as i64;
            continue;
        } else if hole > 0 {
            output.seek_relative(std::mem::take(&mut hole))?;
        }
        output.write_all(page)?;
    }
    output.seek_relative(hole)
}
