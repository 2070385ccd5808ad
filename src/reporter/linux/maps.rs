//! The memory map in `/proc`, and the modules in it.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::handler::modules::ElfImage;
use crate::process::{Mapping, Memory, Module, path_from};
use crate::report::Missing;

/// Each mapping, with the inode of its file.
pub(super) fn parse(maps: &[u8]) -> impl Iterator<Item = (Mapping, u64)> {
    maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let inode = str::from_utf8(line.split(|&byte| byte == b' ').nth(4)?).ok()?;
        Some((Mapping::parse(line)?, inode.parse().ok()?))
    })
}

/// The ELF files that are mapped to be run, as opposed to read. Any that cannot be trusted go in `missing`.
pub(super) fn modules(
    maps: &[u8],
    memory: &dyn Memory,
    proc_dir: &Path,
    missing: &mut Vec<Missing>,
) -> Vec<Module> {
    let named: Vec<_> = parse(maps)
        .filter(|(mapping, inode)| *inode != 0 || mapping.name == Path::new("[vdso]"))
        .collect();
    // musl's loader leaves no mark of its work, and `attach` may meet it whatever we were built with.
    let is_musl = named.iter().any(|(mapping, _)| mapping.name.to_string_lossy().contains("-musl"));
    let (mut modules, mut last_inode) = (Vec::<Module>::new(), 0);
    for (index, (first, inode)) in named.iter().enumerate() {
        let is_new = *inode != last_inode
            || modules.last().is_none_or(|last| last.range().end <= first.range.start);
        let mut same_file = named[index..]
            .iter()
            .take_while(|(_, other)| other == inode)
            .map(|(mapping, _)| mapping);
        // Reading a mapped device, or a data file on a dead server, could do harm or block.
        let code = same_file
            .find(|mapping| mapping.executable)
            .filter(|_| is_new && first.file_offset == 0 && (first.readable || first.executable));
        let image = code.and_then(|code| {
            ElfImage::at(memory, first.range.start)
                .filter(|image| code.range.start - image.base < image.size)
        });
        if image.is_some_and(|image| !is_musl && image.was_overwritten(memory)) {
            missing.push(Missing::OverwrittenLibrary { path: first.name.display().to_string() });
        } else if let Some(image) = image {
            // The kernel leaves the holes between segments unmapped. On aarch64 the loader's is wide
            // enough for the vDSO.
            if let Some(outer) = modules.last_mut() {
                outer.size = outer.size.min(image.base - outer.base);
            }
            last_inode = *inode;
            let name = first.name.as_os_str().as_bytes();
            let path = name.strip_suffix(b" (deleted)").unwrap_or(name);
            modules.push(Module {
                mapped_file: mapped_file(first, *inode, proc_dir),
                ..module(&image, path)
            });
        }
    }
    modules
}

pub(super) fn module(image: &ElfImage, path: &[u8]) -> Module {
    let (path, build_id) = (path_from(path), image.build_id.as_bytes().to_vec());
    Module { base: image.base, size: image.size, path, build_id, mapped_file: None }
}

/// The path itself while it names the same inode, here or in the process's container; else a link to
/// the mapping, which only the privileged may open unless it is the executable.
fn mapped_file(mapping: &Mapping, inode: u64, proc_dir: &Path) -> Option<PathBuf> {
    let link = format!("map_files/{:x}-{:x}", mapping.range.start.0, mapping.range.end.0);
    // Two file systems may give the same path the same inode number.
    let device =
        |path: &Path| fs::metadata(path).ok().filter(|it| it.ino() == inode).map(|it| it.dev());
    let inside = proc_dir.join("root").join(mapping.name.strip_prefix("/").ok()?);
    let named = match (device(&inside), device(&mapping.name)) {
        (Some(theirs), ours) if ours != Some(theirs) => Some(inside),
        (_, ours) => ours.map(|_| mapping.name.clone()),
    };
    named
        .or_else(|| Some(proc_dir.join("exe")).filter(|exe| device(exe).is_some()))
        .or_else(|| Some(proc_dir.join(link)).filter(|link| File::open(link).is_ok()))
}
