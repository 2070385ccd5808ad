//! Names addresses from a memory map alone. It has no build ids, so files are matched by name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::analysis::heap::{is_allocator, name_return_address};
use crate::cli::{Result, debuginfod};
use crate::process::{Address, Mapping, Module, module_at};
use crate::report::Frame;
use crate::symbols::{Detail, Symbolizer};

const MOST_MODULES: usize = 10_000;

pub(super) struct Namer {
    modules: Vec<Module>,
    symbols: Symbolizer,
    /// The bases of the modules that a shown frame is in.
    used: BTreeSet<Address>,
}

impl Namer {
    pub fn new(mut modules: Vec<Module>, symbol_dirs: &[PathBuf]) -> Result<Self> {
        let symbols = debuginfod::symbolizer(symbol_dirs)?;
        for module in &mut modules {
            // Whatever has the path of a deleted file is another file, so only a copy will do.
            let undeleted = module.path.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
            let copy = symbols
                .files_named_like(undeleted.map_or(&module.path, Path::new))
                .into_iter()
                .next();
            module.mapped_file =
                copy.or_else(|| module.path.is_file().then(|| module.path.clone()));
        }
        Ok(Self { modules, symbols, used: BTreeSet::new() })
    }

    /// The calls that `address` returns into, innermost first.
    pub fn frames(&mut self, address: Address) -> Vec<Frame> {
        let module = module_at(&self.modules, address);
        let offset = module.map(|module| Address(address - module.base));
        let bare = Frame {
            module: module.map(Module::name),
            address: Some(address),
            offset,
            ..Frame::default()
        };
        let Some(module) = module.filter(|_| !is_allocator(&bare)) else { return vec![bare] };
        self.used.insert(module.base);
        match module.mapped_file {
            Some(_) => name_return_address(address, &self.modules, &self.symbols, Detail::Lines),
            None => vec![bare],
        }
    }

    /// Why some of the names so far are missing, or may be wrong.
    pub fn warnings(&self, dump: &Path) -> impl Iterator<Item = String> {
        let written = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
        let doubt = move |module: &Module| {
            let problem = match &module.mapped_file {
                None => "was not found; pass a directory with a copy to `--symbols`",
                Some(file) if *file == module.path && written(file)? > written(dump)? => {
                    "is newer than the dump; if it was rebuilt, its names are wrong"
                }
                Some(_) => return None,
            };
            Some(format!("{} {problem}", module.path.display()))
        };
        let used = self.modules.iter().filter(|module| self.used.contains(&module.base));
        let gaps = self.symbols.missing().into_iter().map(|gap| format!("missing {gap}"));
        used.filter_map(doubt).chain(gaps)
    }
}

/// The files with code in a copy of `/proc/self/maps`.
pub(super) fn modules(maps: &[u8]) -> Result<Vec<Module>, String> {
    let mut modules = Vec::<(Module, bool)>::new();
    for line in maps.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        let Some(Mapping { range, executable, file_offset, name, .. }) = Mapping::parse(line)
        else {
            continue;
        };
        match modules.last_mut() {
            // The second test tells a library from a plain mapping of its file just below it.
            Some((module, has_code))
                if module.path == name && (*has_code || executable || file_offset > 0) =>
            {
                module.size = range.end - module.base;
                *has_code |= executable;
            }
            _ if name.is_absolute() => {
                modules.pop_if(|(_, has_code)| !*has_code);
                let base = range.start - file_offset;
                modules.push((
                    Module { base, size: range.end - base, path: name, ..Module::default() },
                    executable,
                ));
            }
            _ => {}
        }
        if modules.len() > MOST_MODULES {
            return Err(format!("the dump is too large: the limit is {MOST_MODULES} libraries"));
        }
    }
    let mut modules: Vec<_> =
        modules.into_iter().filter_map(|(module, has_code)| has_code.then_some(module)).collect();
    modules.sort_by_key(|module| module.base);
    Ok(modules)
}
