//! What `/proc` says of threads.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::handler::adopt::BlockedCall;
use crate::handler::os;
use crate::process::Address;

/// The ids of the other threads, as `/proc` numbers them.
pub(super) fn other_threads() -> Vec<u64> {
    let own = os::proc_dir().to_string();
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    ids.filter(|id| own != format!("/proc/{id}")).collect()
}

/// The system call that the thread is blocked in, if it is.
pub(super) fn blocked_call(dir: &Path) -> Option<BlockedCall> {
    let mut buffer = [0; 256];
    let mut words = str::from_utf8(read_once(&dir.join("syscall"), &mut buffer)?)
        .ok()?
        .split_ascii_whitespace();
    let number = words.next()?.parse().ok()?;
    let values: Vec<u64> =
        words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    let &[first, second, third, fourth, _, _, sp, pc] = values.as_slice() else { return None };
    Some(BlockedCall {
        number,
        arguments: [first, second, third, fourth],
        sp: Address(sp),
        pc: Address(pc),
    })
}

/// Half the system calls of `fs::read`, which counts when there are many threads.
pub(super) fn read_once<'a>(path: &Path, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let len = File::open(path).ok()?.read(buffer).ok()?;
    Some(&buffer[..len])
}

pub(super) fn thread_name(dir: &Path) -> Option<String> {
    let mut buffer = [0; 64];
    let name = read_once(&dir.join("comm"), &mut buffer)?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(name)).into_owned())
}

/// A field of a `stat` file, numbered as in proc(5). The second, the name, may hold any byte.
pub(crate) fn stat_field(stat: &[u8], number: usize) -> Option<&str> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_ascii_whitespace().nth(number.checked_sub(3)?)
}

/// The value of a `Name: value` line, as in a `status` file.
pub(crate) fn status_field<'a>(status: &'a [u8], name: &str) -> Option<&'a str> {
    let mut lines = status.split(|&byte| byte == b'\n');
    let value = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
    str::from_utf8(value).ok().map(str::trim)
}
