//! From an address to function, file and line, and from a name to an address.

mod advice;
#[cfg(feature = "cli")]
mod audit;
mod compression;
mod debug_map;
mod dwarf;
mod files;
#[cfg(all(test, feature = "cli", backend = "linux"))]
mod fuzz;
mod kept;
mod linked_object;
mod lookup;
mod names;
mod object_file;
mod pages;
mod ranges;
mod search;
#[cfg(feature = "cli")]
mod standalone;
mod table;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use files::Files;
use lookup::Lookup;
pub(crate) use names::demangle;
use search::Search;
#[cfg(feature = "cli")]
pub(crate) use {
    audit::Audit,
    kept::share_files,
    lookup::Located,
    search::Role,
    standalone::{Standalone, has_build_id},
};

use crate::process::{Address, Module};
use crate::report::{Missing, SymbolGap};

/// One function at an address. Inlining makes several.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Symbol {
    /// Demangled.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// How much work a lookup may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Detail {
    /// The symbol table only: quick at any size.
    Names,
    /// Debug info too: inlined calls, file and line.
    Lines,
}

/// Gives the linker's name for the function at an address.
type NameOf = fn(&Module, Address) -> Option<String>;

/// Finds, checks and caches the files of modules.
#[derive(Default)]
pub(crate) struct Symbolizer {
    search: Rc<Search>,
    deadline: Option<Instant>,
    without_file: Option<NameOf>,
    modules: RefCell<BTreeMap<(Address, PathBuf), Rc<CachedModule>>>,
}

/// A module that has been asked about. Threads share most of their frames, so answers are kept.
struct CachedModule {
    lookup: Lookup,
    answers: Cell<HashMap<(Address, Detail), Vec<Symbol>>>,
    /// The lookup in progress. It stays set if that was abandoned, and then none like it is tried.
    unfinished: Cell<Option<Detail>>,
}

impl Symbolizer {
    /// Looks in `dirs` as well as at each module's own path and in the system's debug directories.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { search: Rc::new(Search { dirs, ..Search::default() }), ..Self::default() }
    }

    /// For the reporter, which a process is waiting on. It takes only names from large compressed
    /// debug files, and from every file once `deadline` has passed.
    pub fn until(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..Self::default() }
    }

    /// For a process whose paths start at `root`.
    #[cfg(all(feature = "cli", backend = "linux"))]
    pub fn also_below(self, root: Option<PathBuf>) -> Self {
        let dirs = self.search.dirs.clone();
        Self { search: Rc::new(Search { dirs, root, ..Search::default() }), ..self }
    }

    /// One that looks in the same places, and has read nothing yet.
    #[cfg(backend = "linux")]
    pub fn anew(&self) -> Self {
        let Search { dirs, root, .. } = &*self.search;
        let search =
            Rc::new(Search { dirs: dirs.clone(), root: root.clone(), ..Search::default() });
        Self { search, modules: RefCell::default(), ..*self }
    }

    /// Asks `name_of` about modules that have no file, as the system libraries of macOS have none.
    #[cfg(backend = "macos")]
    pub fn or_else(self, name_of: NameOf) -> Self {
        Self { without_file: Some(name_of), ..self }
    }

    /// The functions at `address`, innermost first; all but the last were inlined. Empty if unknown.
    pub fn resolve(&self, module: &Module, address: Address, detail: Detail) -> Vec<Symbol> {
        let CachedModule { lookup, answers, unfinished } = &*self.cached(module);
        let abandoned = unfinished.get();
        let detail = match abandoned {
            Some(Detail::Names) => return Vec::new(),
            Some(Detail::Lines) => Detail::Names,
            None => detail,
        };
        let look_up = || {
            let name_of = self.without_file.filter(|_| lookup.files.binary().is_none());
            if let Some(name) = name_of.and_then(|name_of| name_of(module, address)) {
                return vec![Symbol {
                    function: Some(names::demangle(&name)),
                    ..Symbol::default()
                }];
            }
            let found = lookup.at(lookup.base().wrapping_add(address - module.base), detail);
            found.into_iter().map(|located| located.symbol).collect()
        };
        unfinished.set(Some(detail));
        let mut all = answers.take();
        let answer = all.entry((address, detail)).or_insert_with(look_up).clone();
        answers.set(all);
        unfinished.set(abandoned);
        answer
    }

    /// The size of the file that lines are read from, as a measure of how long that may take.
    pub fn debug_info_size(&self, module: &Module) -> usize {
        self.cached(module).lookup.files.with_dwarf().map_or(0, |file| file.bytes.len())
    }

    /// Where the function or variable with this linker name is in the process, and its size.
    pub fn find(&self, module: &Module, name: &str) -> Option<(Address, u64)> {
        let lookup = &self.cached(module).lookup;
        let (address, size) = lookup.find(name)?;
        Some((module.base + address - lookup.base(), size))
    }

    /// The module's own file, proved to be the one that was loaded.
    pub fn binary(&self, module: &Module) -> Option<&'static [u8]> {
        self.cached(module).lookup.files.binary().map(|file| file.bytes)
    }

    /// The linked address and the bytes of a section, from the module's file or else its debug file.
    pub fn section(&self, module: &Module, name: &str) -> Option<(u64, &'static [u8])> {
        let files = &self.cached(module).lookup.files;
        let file =
            files.binary().filter(|file| file.has_section(name)).or_else(|| files.separate())?;
        Some((file.address_of(name), file.section(name).ok().filter(|bytes| !bytes.is_empty())?))
    }

    /// The files below the search directories that have the file name of `path`, whatever they hold.
    #[cfg(feature = "cli")]
    pub fn files_named_like(&self, path: &std::path::Path) -> Vec<PathBuf> {
        self.search.named_like(path)
    }

    /// Why modules that were asked about gave no names or no lines, each with how to get more.
    pub fn missing(&self) -> Vec<Missing> {
        let modules = self.modules.borrow();
        let sound = modules.values().filter(|it| it.unfinished.get().is_none());
        let abandoned = modules.values().filter_map(|known| {
            let what = if known.unfinished.get()? == Detail::Names { "names" } else { "lines" };
            let modules = vec![known.lookup.files.module.name()];
            let (what, why) = (what.into(), "reading its symbols failed or took too long".into());
            Some(Missing::Symbols(SymbolGap { what, modules, why, ..SymbolGap::default() }))
        });
        advice::missing(sound.map(|it| &it.lookup)).into_iter().chain(abandoned).collect()
    }

    fn cached(&self, module: &Module) -> Rc<CachedModule> {
        let new = || {
            let files = Files::new(module.clone(), self.search.clone());
            Rc::new(CachedModule {
                lookup: Lookup::new(files, self.deadline),
                answers: Cell::default(),
                unfinished: Cell::default(),
            })
        };
        let key = (module.base, module.path.clone());
        self.modules.borrow_mut().entry(key).or_insert_with(new).clone()
    }
}

#[cfg(all(test, backend = "linux"))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[unsafe(no_mangle)]
    static LASTGASP_SYMBOLS_TEST: [u8; 24] = [1; 24];

    /// The module of this process that holds `pointer`, and `pointer` as an address.
    fn own_module(pointer: *const ()) -> (Module, Address) {
        let address = Address(pointer as u64);
        let maps = std::fs::read("/proc/self/maps").unwrap();
        let lines = maps.split(|&byte| byte == b'\n');
        let maps: Vec<_> = lines.filter_map(crate::process::Mapping::parse).collect();
        let path = crate::process::mapping_at(&maps, address).unwrap().name.clone();
        let base = maps.iter().find(|mapping| mapping.name == path).unwrap().range.start;
        (Module { base, mapped_file: Some(path.clone()), path, ..Module::default() }, address)
    }

    #[test]
    fn finds_exported_and_private_names_where_the_loader_put_them() {
        let symbols = Symbolizer::default();
        let (libc, getpid) = own_module(libc::getpid as *const ());
        assert_eq!(symbols.find(&libc, "getpid").unwrap().0, getpid);
        assert_eq!(symbols.find(&libc, "getpi"), None);
        let (own, variable) = own_module((&raw const LASTGASP_SYMBOLS_TEST).cast());
        assert_eq!(symbols.find(&own, "LASTGASP_SYMBOLS_TEST"), Some((variable, 24)));
        assert_eq!(symbols.find(&own, "getpid"), None, "an import has no address here");
    }

    #[test]
    fn after_the_deadline_there_are_names_and_a_word_on_the_lines() {
        let (module, address) = own_module(own_module as *const ());
        for (allowed, has_lines) in [(Duration::from_secs(600), true), (Duration::ZERO, false)] {
            let symbols = Symbolizer::until(Instant::now() + allowed);
            let symbol = symbols.resolve(&module, address, Detail::Lines).pop().unwrap();
            assert_eq!(symbol.function.unwrap(), "lastgasp::symbols::tests::own_module");
            assert_eq!(symbol.line.is_some(), has_lines);
            assert_eq!(
                format!("{:?}", symbols.missing()).contains("`lastgasp show` adds"),
                !has_lines
            );
        }
    }

    #[test]
    fn a_path_alone_proves_nothing() {
        let (module, address) = own_module(own_module as *const ());
        let (module, symbols) = (Module { mapped_file: None, ..module }, Symbolizer::default());
        assert_eq!(symbols.resolve(&module, address, Detail::Lines), []);
        assert!(
            symbols.missing()[0].to_string().contains("no build id"),
            "{:?}",
            symbols.missing()
        );
    }
}
