//! A Mach-O file's debug map. Apple's linker leaves debug info in the object files, and lists in the
//! symbol table which one each function came from. Cargo keeps it so unless it is asked for a dSYM.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use object::read::macho::Nlist;
use object::{LittleEndian, macho};

use super::dwarf::Call;
use super::files::Files;
use super::linked_object::LinkedObject;
use super::object_file::{MachO, ObjectFile};
use super::ranges::RangeMap;
use crate::process::path_from;

pub(super) struct DebugMap {
    binary: MachO<'static>,
    /// When the linked file was last written.
    linked_at: Option<SystemTime>,
    objects: Vec<(Listed, OnceCell<Option<LinkedObject>>)>,
    /// The index of the object that each function came from.
    by_address: RangeMap,
    /// Why the first object that was needed could not be used.
    pub obstacle: OnceCell<String>,
}

/// What the map says of one object file.
pub(super) struct Listed {
    pub path: PathBuf,
    /// Its name within `path`, if that is an archive such as an `.rlib`.
    pub member: Option<&'static [u8]>,
    /// In seconds since 1970. Zero in a reproducible build, which rustc always asks for.
    pub modified: u64,
    /// The linker's name for each, and its addresses in the linked file.
    pub functions: Vec<(&'static [u8], Range<u64>)>,
}

impl DebugMap {
    /// `None` if the file lists no function: it was built without debug info, or stripped.
    pub fn of(file: &ObjectFile) -> Option<Self> {
        let binary = MachO::parse(file.bytes).ok()?;
        let (mut objects, mut by_address) = (Vec::new(), RangeMap::default());
        // The object crate's own reader of the map drops the times.
        let (table, mut started) = (binary.macho_symbol_table(), None);
        for entry in table.iter().filter(|entry| entry.is_stab()) {
            let name = entry.name(LittleEndian, table.strings()).unwrap_or_default();
            let value = entry.n_value(LittleEndian);
            match entry.stab() {
                Some(macho::N_OSO) => objects.push((Listed::new(name, value), OnceCell::new())),
                // A function has two entries: its name and address, then its size.
                Some(macho::N_FUN) if !name.is_empty() => started = Some((name, value)),
                Some(macho::N_FUN) => {
                    let count = objects.len();
                    if let Some(((name, start), (listed, _))) =
                        started.take().zip(objects.last_mut())
                    {
                        let extent = start..start.saturating_add(value);
                        by_address.insert(extent.clone(), count - 1);
                        listed.functions.push((name, extent));
                    }
                }
                _ => {}
            }
        }
        by_address.sort();
        let linked_at = file.path.metadata().and_then(|it| it.modified()).ok();
        let has_functions = objects.iter().any(|(listed, _)| !listed.functions.is_empty());
        has_functions.then(|| Self {
            binary,
            linked_at,
            objects,
            by_address,
            obstacle: OnceCell::new(),
        })
    }

    /// The functions at an address of the linked file, innermost first.
    pub fn calls_at(
        &self,
        files: &Files,
        address: u64,
        out_of_time: &dyn Fn() -> bool,
    ) -> Vec<Call> {
        let object = self.by_address.at(address).find_map(|index| self.object(files, index));
        object.map(|object| object.calls_at(address, out_of_time)).unwrap_or_default()
    }

    /// The objects that have been opened.
    pub fn opened(&self) -> impl Iterator<Item = &LinkedObject> {
        self.objects.iter().filter_map(|(_, object)| object.get()?.as_ref())
    }

    /// Finds the [`Self::obstacle`] that any lookup could meet.
    #[cfg(feature = "cli")]
    pub fn open_all(&self, files: &Files) {
        let has_code = |&index: &usize| !self.objects[index].0.functions.is_empty();
        (0..self.objects.len()).filter(has_code).for_each(|index| _ = self.object(files, index));
    }

    fn object(&self, files: &Files, index: usize) -> Option<&LinkedObject> {
        let (listed, object) = &self.objects[index];
        let find = || {
            let mut why = None;
            for path in files.places()(&listed.path).into_iter().filter(|path| path.exists()) {
                match LinkedObject::open(&path, listed, &self.binary, self.linked_at, files) {
                    Ok(object) => return Some(object),
                    Err(reason) => {
                        why = Some(format!("{} was not used, because {reason}", path.display()));
                    }
                }
            }
            let why = why.unwrap_or_else(|| format!("{} is absent", listed.path.display()));
            let fix = "pass a directory with the build's object files or its dSYM to `--symbols`";
            self.obstacle.set(format!("{why}; {fix}")).ok();
            None
        };
        object.get_or_init(find).as_ref()
    }
}

impl Listed {
    /// `name` is a path, or `PATH(MEMBER)`.
    fn new(name: &'static [u8], modified: u64) -> Self {
        let in_archive = name.strip_suffix(b")").and_then(|name| {
            let bracket = memchr::memrchr(b'(', name)?;
            Some((&name[..bracket], &name[bracket + 1..]))
        });
        let (path, member) = in_archive.unzip();
        Self { path: path_from(path.unwrap_or(name)), member, modified, functions: Vec::new() }
    }
}
