//! The size of this process.

use crate::base::text::Text;
use crate::handler::kernel_files::{FixedPath, OpenFile, field, number, stat_field, sum, words};
use crate::handler::os;

/// `/proc/self` would read zero once the main thread ends.
const STATUS: &str = "/proc/thread-self/status";

/// What this process holds that the kernel cannot drop.
#[derive(Default)]
pub(crate) struct Footprint {
    status: OpenFile,
    statm: OpenFile,
}

impl Footprint {
    /// Anonymous, shared and swapped bytes.
    pub fn held(&mut self) -> Option<u64> {
        let mut buffer = [0; 4096];
        let status = self.status.read(|| FixedPath::new(STATUS), &mut buffer)?;
        Some(sum(status, &["RssAnon", "RssShmem", "VmSwap"]))
    }

    /// Anonymous bytes and all resident bytes, at a fraction of the cost of [`held`](Self::held).
    pub fn glance(&mut self) -> Option<[u64; 2]> {
        let mut buffer = [0; 128];
        let statm = self.statm.read(|| FixedPath::new("/proc/thread-self/statm"), &mut buffer)?;
        let mut pages = words(statm).skip(1).filter_map(number);
        let (resident, not_anonymous) = (pages.next()?, pages.next()?);
        let page = os::page_size();
        Some([resident.saturating_sub(not_anonymous) * page, resident * page])
    }
}

/// Resident pages that were given back by `MADV_FREE` and not written to since.
pub(super) fn lazily_freed() -> Option<u64> {
    field(FixedPath::new("/proc/thread-self/smaps_rollup").read(&mut [0; 4096])?, "LazyFree")
}

/// Resident bytes by the report's name for each kind, from the text of a `status` file.
pub(crate) fn resident(status: &[u8]) -> impl Iterator<Item = (&'static str, u64)> + use<> {
    let kinds =
        [("anonymous", "RssAnon"), ("file", "RssFile"), ("shared", "RssShmem"), ("swap", "VmSwap")];
    kinds.map(|(kind, name)| Some((kind, field(status, name)?))).into_iter().flatten()
}

pub(crate) fn own_resident() -> impl Iterator<Item = (&'static str, u64)> {
    resident(FixedPath::new(STATUS).read(&mut [0; 4096]).unwrap_or_default())
}

/// As [`instance_from`] gives it.
pub(crate) fn own_instance() -> Option<Text<64>> {
    instance_from(FixedPath::new("/proc/self/stat").read(&mut [0; 1024])?)
}

/// Makes this process's allocations fail after `bytes` more, before the kernel has to kill for them.
pub(crate) fn limit_own_growth(bytes: u64) {
    let status = FixedPath::new(STATUS);
    if let Some(data) = status.read(&mut [0; 4096]).and_then(|text| field(text, "VmData")) {
        let [soft, hard] = os::limit(libc::RLIMIT_DATA as _);
        os::set_limit(libc::RLIMIT_DATA as _, [soft.min(data.saturating_add(bytes)), hard]);
    }
}

/// The boot and the start time of a process, from its `stat` file; `None` once it has ended.
pub(crate) fn instance_from(stat: &[u8]) -> Option<Text<64>> {
    let has_ended = ["Z", "X"].contains(&stat_field(stat, 3)?) && stat_field(stat, 20)? == "1";
    let mut buffer = [0; 64];
    let boot = FixedPath::new("/proc/sys/kernel/random/boot_id").read(&mut buffer)?;
    let boot = str::from_utf8(boot).ok().filter(|_| !has_ended)?;
    Some(Text::formatted(format_args!("{}/{}", boot.trim(), stat_field(stat, 22)?)))
}
