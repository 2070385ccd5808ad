//! A file that the user names on the command line, with no process around it.

use std::path::Path;

use super::files::Files;
use super::lookup::{Located, Lookup};
use super::object_file::{self, ObjectFile};
use super::search::{self, Download};
use super::{Detail, Symbolizer, advice};
use crate::process::Module;
use crate::report::Missing;

/// An executable, library or debug file, with the debug files that belong to it.
pub(crate) struct Standalone(pub(super) Lookup);

impl Symbolizer {
    /// Asks `download` for each file that is not on this machine.
    pub fn downloading(self, download: Download) -> Self {
        self.search.download.set(download).ok();
        self
    }

    /// `arch` picks one part of a universal Mach-O file.
    pub fn open(&self, path: &Path, arch: Option<&str>) -> Result<Standalone, String> {
        let in_bundle = search::children(&path.join(search::INSIDE_DSYM)).next();
        let path = in_bundle.as_deref().unwrap_or(path);
        let parts = object_file::identities(path);
        let names = parts.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" and ");
        let wanted = arch.map(|arch| arch.to_lowercase().replace("aarch64", "arm64"));
        let part = parts.iter().find(|(name, _)| wanted.as_ref().is_none_or(|arch| arch == name));
        if parts.len() > 1 && arch.is_none() || !parts.is_empty() && part.is_none() {
            return Err(format!("it holds code for {names}; choose with --arch"));
        }
        let object = ObjectFile::open(path, part.map_or(&[], |(_, id)| id))?;
        if object.is_relocatable {
            return Err("it is an object file, whose addresses are not final; link it first".into());
        }
        let module = Module {
            path: path.to_owned(),
            mapped_file: Some(path.to_owned()),
            build_id: object.build_id,
            ..Module::default()
        };
        Ok(Standalone(Lookup::new(Files::new(module, self.search.clone()), None)))
    }
}

impl Standalone {
    /// The functions at an address of the file, innermost first.
    pub fn at(&self, address: u64) -> Vec<Located> {
        self.0.at(address, Detail::Lines)
    }

    /// The address of the file's first byte, if it is the module `name` or its debug file.
    pub fn base_if_named(&self, name: &str) -> Option<u64> {
        let own = self.0.files.module.name();
        let is_ours = matches!(own.strip_prefix(name), Some("" | ".debug"));
        // In a program called `main`, `main+0x12` may count from the function.
        (is_ours && self.0.find(name).is_none()).then(|| self.0.base())
    }

    /// Why debug info that exists could not be used.
    pub fn obstacle(&self) -> Option<String> {
        advice::obstacle(&self.0)
            .map(|(_, why)| why)
            .or_else(|| advice::refusal(&self.0, false).filter(|_| !self.0.files.has_debug_info()))
    }

    /// As [`Symbolizer::missing`].
    pub fn missing(&self) -> Vec<Missing> {
        advice::missing([&self.0].into_iter())
    }
}

/// Whether the file at `path` is the build with this id.
pub(crate) fn has_build_id(path: &Path, build_id: &[u8]) -> bool {
    object_file::identities(path).iter().any(|(_, id)| search::is_same_build(build_id, id))
}
