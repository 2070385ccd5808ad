//! Split DWARF: the functions of a unit are in a `.dwo` file, or in a `.dwp` package of those.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use gimli::{DwarfPackage, SectionId};

use super::units::Units;
use super::{Dwarf, Reader, Unit};
use crate::process::path_from;
use crate::symbols::object_file::ObjectFile;

/// Lists the paths at which a file of this name may be.
pub(in crate::symbols) type Places = Box<dyn Fn(&Path) -> Vec<PathBuf>>;

pub(in crate::symbols) struct SplitFiles {
    package_names: Vec<PathBuf>,
    places: Places,
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
}

impl SplitFiles {
    pub fn new(package_names: Vec<PathBuf>, places: Places) -> Self {
        Self { package_names, places, packages: OnceCell::new() }
    }

    /// The unit with the id of `skeleton`. The error is the file that should hold it.
    pub(super) fn unit(&self, parent: &Dwarf, skeleton: &Unit) -> Result<(Units, Unit), PathBuf> {
        let matching = |dwarf: Dwarf| {
            let mut headers = dwarf.units();
            let headers = std::iter::from_fn(|| headers.next().ok()?);
            let mut units = headers.filter_map(|header| dwarf.unit(header).ok());
            let mut unit = units.find(|unit| unit.dwo_id == skeleton.dwo_id)?;
            unit.copy_relocated_attributes(skeleton);
            Some((Units::new(dwarf), unit))
        };
        let packages = self.packages.get_or_init(|| {
            let objects = self.package_names.iter().flat_map(|name| self.objects(name));
            let load = |object| DwarfPackage::load(|id| part(&object, id), Reader::default()).ok();
            objects.filter_map(load).collect()
        });
        let packed = packages
            .iter()
            .find_map(|package| matching(package.find_cu(skeleton.dwo_id?, parent).ok()??));

        let name = skeleton.dwo_name().ok().flatten();
        let name = name.and_then(|name| parent.attr_string(skeleton, name).ok());
        let path = path_from(&skeleton.comp_dir.unwrap_or_default())
            .join(path_from(&name.unwrap_or_default()));
        let loose = || {
            self.objects(&path).find_map(|object| {
                let mut dwarf = Dwarf::load(|id| part(&object, id)).ok()?;
                dwarf.make_dwo(parent);
                matching(dwarf)
            })
        };
        packed.or_else(loose).ok_or(path)
    }

    fn objects(&self, name: &Path) -> impl Iterator<Item = ObjectFile> {
        (self.places)(name).into_iter().filter_map(|path| ObjectFile::open(&path, &[]).ok())
    }
}

/// A section that cannot be read counts as empty, so the file fails to match and is named.
#[inline(never)]
fn part(object: &ObjectFile, id: SectionId) -> gimli::Result<Reader> {
    let bytes = id.dwo_name().and_then(|name| object.section(name).ok());
    Ok(Reader::new(bytes.unwrap_or_default(), gimli::LittleEndian))
}
