//! Compressed sections. The rarer decoders stay out of the library that users link.

use object::{CompressedData, CompressionFormat};

use super::kept::{self, Source};

/// The most that one section may expand to.
const MAX_SIZE: u64 = 4 << 30;
/// No deflate stream expands further (zlib's technical notes), so a larger claim is damage.
const MAX_DEFLATE_RATIO: u64 = 1032;

const DAMAGED: &str = "a compressed section is damaged";

/// The plain bytes of a section. Like the file's mapping, they are kept until the process ends.
pub(super) fn expand(section: CompressedData<'static>) -> Result<&'static [u8], &'static str> {
    kept::once(source(section.data), || expand_anew(section))
}

fn source(data: &'static [u8]) -> Source {
    Source::Compressed(data.as_ptr() as usize, data.len())
}

fn expand_anew(section: CompressedData<'static>) -> Result<&'static [u8], &'static str> {
    let bytes = match section.format {
        CompressionFormat::None => return Ok(section.data),
        _ if section.uncompressed_size > MAX_SIZE => Err("a compressed section is over 4 GiB"),
        CompressionFormat::Zlib => zlib(section.data, section.uncompressed_size),
        CompressionFormat::Zstandard => zstd(section.data, section.uncompressed_size),
        _ => Err("a section is compressed in an unknown way"),
    }?;
    if bytes.len() as u64 == section.uncompressed_size { Ok(bytes.leak()) } else { Err(DAMAGED) }
}

fn zlib(data: &[u8], size: u64) -> Result<Vec<u8>, &'static str> {
    if size / MAX_DEFLATE_RATIO > data.len() as u64 {
        return Err(DAMAGED);
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size as usize).map_err(|_| "there is no memory to expand it")?;
    bytes.resize(size as usize, 0);
    let input = std::iter::once(data);
    let count = miniz_oxide::inflate::decompress_slice_iter_to_slice(&mut bytes, input, true, true);
    bytes.truncate(count.map_err(|_| DAMAGED)?);
    Ok(bytes)
}

#[cfg(feature = "cli")]
fn zstd(mut data: &[u8], size: u64) -> Result<Vec<u8>, &'static str> {
    use std::io::Read;

    let mut bytes = Vec::new();
    // A linker that compresses in parallel writes several frames.
    while !data.is_empty() && (bytes.len() as u64) < size {
        let frame = ruzstd::decoding::StreamingDecoder::new(&mut data).map_err(|_| DAMAGED)?;
        frame.take(size - bytes.len() as u64).read_to_end(&mut bytes).map_err(|_| DAMAGED)?;
    }
    Ok(bytes)
}

#[cfg(not(feature = "cli"))]
fn zstd(_: &[u8], _: u64) -> Result<Vec<u8>, &'static str> {
    Err("it is compressed with zstd, which only `lastgasp show` reads")
}

/// The object file inside a `.gnu_debugdata` section (MiniDebugInfo).
#[cfg(feature = "cli")]
pub(super) fn xz(data: &'static [u8]) -> Result<&'static [u8], &'static str> {
    kept::once(source(data), || {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut lzma_rust2::XzReader::new(data, false), &mut bytes)
            .map_err(|_| DAMAGED)?;
        Ok(bytes.leak())
    })
}

#[cfg(not(feature = "cli"))]
pub(super) fn xz(_: &[u8]) -> Result<&'static [u8], &'static str> {
    Err("its names are in MiniDebugInfo, which only `lastgasp show` reads")
}
