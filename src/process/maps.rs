//! The text of Linux's `/proc/PID/maps`.

use super::{Address, Mapping, path_from};

impl Mapping {
    /// Reads `START-END PERMISSIONS OFFSET DEVICE INODE NAME`, where the name may have spaces.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let number = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let permissions = field()?;
        Some(Self {
            range: Address(number(start)?)..Address(number(end)?),
            readable: permissions.contains('r'),
            writable: permissions.contains('w'),
            executable: permissions.contains('x'),
            file_offset: number(field()?)?,
            name: path_from(fields.nth(2).unwrap_or_default().trim_ascii_start()),
        })
    }
}
