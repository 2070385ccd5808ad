//! The files of one module, each opened when first needed and proved to belong to it.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::compression;
use super::debug_map::DebugMap;
use super::dwarf::SplitFiles;
use super::object_file::ObjectFile;
use super::search::{self, Role, SYSTEM_DEBUG_DIR, Search, with_suffix};
use crate::process::{Module, READS_MACH_O, hex, path_from};

#[derive(Default)]
pub(super) struct Files {
    pub module: Module,
    search: Rc<Search>,
    binary: OnceCell<Option<ObjectFile>>,
    separate: OnceCell<Option<ObjectFile>>,
    debug_map: OnceCell<Option<DebugMap>>,
    embedded: OnceCell<Result<Option<ObjectFile>, &'static str>>,
    /// Files that looked right and were not, each with the reason.
    pub refused: RefCell<Vec<(PathBuf, String)>>,
    pub download_error: OnceCell<String>,
}

impl Files {
    pub fn new(module: Module, search: Rc<Search>) -> Self {
        Self { module, search, ..Self::default() }
    }

    /// The file that was loaded, or a copy of it.
    #[inline(never)]
    pub fn binary(&self) -> Option<&ObjectFile> {
        let Module { path, build_id, mapped_file, .. } = &self.module;
        let find = || {
            let mapped =
                mapped_file.as_ref().and_then(|file| ObjectFile::open(file, build_id).ok());
            mapped.or_else(|| {
                let named = |_: &Search| vec![path.clone()];
                self.find(build_id, Role::Binary, &named, &|object| object.has_code)
            })
        };
        self.binary.get_or_init(find).as_ref()
    }

    /// A file with the debug info, or at least the names, that the binary lacks.
    #[inline(never)]
    pub fn separate(&self) -> Option<&ObjectFile> {
        let find = || {
            let binary = self.binary();
            if binary.is_some_and(ObjectFile::has_dwarf) {
                return None;
            }
            let id = binary.map_or(&self.module.build_id, |binary| &binary.build_id);
            let named = |search: &Search| self.named_debug_files(search);
            self.find(id, Role::Debug, &named, &ObjectFile::has_dwarf).or_else(|| {
                let names = &ObjectFile::has_full_symbol_table;
                let lacks_names = !binary.is_some_and(names);
                lacks_names.then(|| self.find_here(id, Role::Debug, &named, names))?
            })
        };
        self.separate.get_or_init(find).as_ref()
    }

    pub fn with_dwarf(&self) -> Option<&ObjectFile> {
        self.separate().or(self.binary()).filter(|object| object.has_dwarf())
    }

    /// The list of object files that a Mach-O file has in place of debug info. A dSYM comes first.
    pub fn debug_map(&self) -> Option<&DebugMap> {
        let binary = self.binary().filter(|it| READS_MACH_O && it.is_mach_o)?;
        let read = || self.with_dwarf().is_none().then(|| DebugMap::of(binary))?;
        self.debug_map.get_or_init(read).as_ref()
    }

    pub fn debug_map_if_read(&self) -> Option<&DebugMap> {
        self.debug_map.get()?.as_ref().filter(|_| READS_MACH_O)
    }

    pub fn has_debug_info(&self) -> bool {
        self.with_dwarf().is_some() || self.debug_map().is_some()
    }

    /// The symbol table that some distributions compress into a stripped file (MiniDebugInfo).
    pub fn embedded(&self) -> Result<Option<&ObjectFile>, &'static str> {
        let expand = || {
            let binary = self.binary().filter(|binary| binary.has_section(".gnu_debugdata"));
            let Some(binary) = binary.filter(|_| self.separate().is_none()) else {
                return Ok(None);
            };
            let bytes = compression::xz(binary.section(".gnu_debugdata")?)?;
            ObjectFile::parse(&binary.path, bytes).map(Some).or(Err("its MiniDebugInfo is damaged"))
        };
        self.embedded.get_or_init(expand).as_ref().map(Option::as_ref).map_err(|reason| *reason)
    }

    /// The file that `object` shares debug info with. The error is its path, if it was not found.
    pub fn shared(&self, object: &ObjectFile) -> Result<Option<ObjectFile>, PathBuf> {
        let Some((path, build_id)) = object.alt_link else { return Ok(None) };
        let path = real_directory(&object.path).join(path_from(path));
        let named = |search: &Search| [vec![path.clone()], search.named_like(&path)].concat();
        self.find(build_id, Role::Debug, &named, &|_| true).map(Some).ok_or(path)
    }

    /// Where to look for the `.dwo` and `.dwp` files of `object`.
    pub fn split_files(&self, object: &ObjectFile) -> SplitFiles {
        let mut packages = vec![with_suffix(&self.module.path, ".dwp")];
        packages
            .extend((object.path != self.module.path).then(|| with_suffix(&object.path, ".dwp")));
        SplitFiles::new(packages, Box::new(self.places()))
    }

    /// Where a file that the build left at some path may be now.
    pub fn places(&self) -> impl Fn(&Path) -> Vec<PathBuf> + use<> {
        let (search, beside) = (self.search.clone(), real_directory(&self.module.path));
        move |path: &Path| {
            let mut places =
                vec![path.to_owned(), beside.join(path.file_name().unwrap_or_default())];
            places.dedup();
            [places, search.named_like(path)].concat()
        }
    }

    /// The places that gdb and lldb would try.
    fn named_debug_files(&self, search: &Search) -> Vec<PathBuf> {
        let (path, dir) = (&self.module.path, real_directory(&self.module.path));
        let mut places = vec![with_suffix(path, ".debug")];
        places.extend(search::children(&with_suffix(path, ".dSYM").join(search::INSIDE_DSYM)));
        places.extend(search.named_like(&with_suffix(path, ".debug")));
        if let Some((name, _)) = self.binary().and_then(|binary| binary.debug_link) {
            let name = path_from(name);
            let mirror = Path::new(SYSTEM_DEBUG_DIR).join(dir.strip_prefix("/").unwrap_or(&dir));
            places.extend([dir.join(&name), dir.join(".debug").join(&name), mirror.join(&name)]);
            places.extend(search.named_like(&name));
        }
        places
    }

    fn find(&self, id: &[u8], role: Role, named: Named, wanted: Wanted) -> Option<ObjectFile> {
        self.find_here(id, role, named, wanted).or_else(|| {
            let fetched = self.search.download.get().filter(|_| !id.is_empty())?(id, role);
            let path = fetched.map_err(|reason| self.download_error.set(reason)).ok()??;
            self.check(&path, id).filter(wanted)
        })
    }

    /// Tries the cheap places first: the last one opens every file below the search directories.
    fn find_here(&self, id: &[u8], role: Role, named: Named, wanted: Wanted) -> Option<ObjectFile> {
        let first = |paths: Vec<PathBuf>| {
            let root = self.search.root.as_ref();
            let inside = paths.iter().filter_map(|it| Some(root?.join(it.strip_prefix("/").ok()?)));
            inside
                .chain(paths.iter().cloned())
                .filter(|path| path.exists())
                .find_map(|it| self.check(&it, id).filter(wanted))
        };
        first(self.search.in_trees(id, role))
            .or_else(|| first(named(&self.search)))
            .or_else(|| first(self.search.named_like(&self.module.path)))
            .or_else(|| first(self.search.with_build_id(id)))
    }

    fn check(&self, path: &Path, id: &[u8]) -> Option<ObjectFile> {
        let reason = match ObjectFile::open(path, id) {
            Ok(object) if search::is_same_build(id, &object.build_id) => return Some(object),
            Ok(object) if id.is_empty() && self.has_linked_checksum(&object) => {
                return Some(object);
            }
            Ok(_) if id.is_empty() => "the module has no build id to check it against".to_owned(),
            Ok(object) if object.build_id.is_empty() => {
                format!("it lacks the build id {}", hex(id))
            }
            Ok(object) => format!("its build id is {}, not {}", hex(&object.build_id), hex(id)),
            Err(reason) => reason,
        };
        let mut refused = self.refused.borrow_mut();
        if refused.iter().all(|(known, _)| known != path) {
            refused.push((path.to_owned(), reason));
        }
        None
    }

    /// Without a build id, the checksum in `.gnu_debuglink` is the only proof.
    fn has_linked_checksum(&self, object: &ObjectFile) -> bool {
        let link = self.binary.get().and_then(|binary| binary.as_ref()?.debug_link);
        link.is_some_and(|(_, checksum)| crc32fast::hash(object.bytes) == checksum)
    }
}

type Named<'a> = &'a dyn Fn(&Search) -> Vec<PathBuf>;
type Wanted<'a> = &'a dyn Fn(&ObjectFile) -> bool;

/// The directory of a file after links are followed, which is where relative links start.
fn real_directory(file: &Path) -> PathBuf {
    let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
    file.parent().map(Path::to_owned).unwrap_or_default()
}
