//! Small minidumps for the systems that this machine cannot run, laid out as Breakpad's format says.

pub const LINUX: u32 = 0x8201;
pub const MACOS: u32 = 0x8101;
pub const WINDOWS: u32 = 2;
pub const X86: u16 = 0;
pub const X86_64: u16 = 9;
pub const ARM64: u16 = 12;

pub const BASE: u64 = 0x1_0000_0000;
const STACK: u64 = 0x7_0000_0000;
const THREAD: u32 = 77;
const CRASHPAD_INFO: u32 = 0x4350_0001;
const HEADER_SIZE: usize = 32;

/// One thread, stopped at the first instruction of a function of one module.
#[derive(Clone, Default)]
pub struct FakeDump {
    pub os: u32,
    pub cpu: u16,
    /// The exception's code and flags, and the address.
    pub exception: (u32, u32, u64),
    pub pc: u64,
    pub return_address: u64,
    pub build_id: Vec<u8>,
    /// The module's path, if not `/gone/cells`.
    pub path: Option<&'static str>,
    /// The module's annotations that have no key, for a stream of Crashpad's.
    pub list_annotations: Vec<&'static str>,
    /// Further streams, by type.
    pub streams: Vec<(u32, Vec<u8>)>,
}

/// A structure of `size` bytes, zero but for `fields` at their offsets.
fn record(size: usize, fields: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for (offset, value) in fields {
        bytes[*offset..][..value.len()].copy_from_slice(value);
    }
    bytes
}

/// Appends `bytes`, and returns their location: size, then offset.
fn append(file: &mut Vec<u8>, bytes: &[u8]) -> Vec<u8> {
    let location = [bytes.len() as u32, file.len() as u32].map(u32::to_le_bytes).concat();
    file.extend(bytes);
    location
}

impl FakeDump {
    pub fn segfault(os: u32, cpu: u16) -> Self {
        let exception = (if os == MACOS { 1 } else { 11 }, 1, 0x18);
        Self { os, cpu, exception, pc: BASE + 64, build_id: vec![7; 16], ..Self::default() }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut file = vec![0; HEADER_SIZE];
        let context = append(&mut file, &self.context());
        // Where the call left it, and in the record that the frame pointer leads to.
        let caller = self.return_address.to_le_bytes();
        let stack = append(&mut file, &record(256, &[(0, &caller), (72, &caller)]));
        let name: Vec<u8> =
            self.path.unwrap_or("/gone/cells").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let name = append(&mut file, &[&(name.len() as u32).to_le_bytes()[..], &name].concat());
        let identity = append(&mut file, &self.identity());

        let (thread, (code, flags, address)) = (THREAD.to_le_bytes(), self.exception);
        let threads =
            [(0, &[1][..]), (4, &thread), (28, &STACK.to_le_bytes()), (36, &stack), (44, &context)];
        let size = 0x10_0000u32.to_le_bytes();
        let modules = [
            (0, &[1][..]),
            (4, &BASE.to_le_bytes()),
            (12, &size),
            (24, &name[4..]),
            (80, &identity),
        ];
        let (code, flags, address) =
            (code.to_le_bytes(), flags.to_le_bytes(), address.to_le_bytes());
        let exception =
            [(0, &thread[..]), (8, &code), (12, &flags), (24, &address), (160, &context)];
        let system = [(0, &self.cpu.to_le_bytes()[..]), (20, &self.os.to_le_bytes())];
        let mut streams = vec![
            (3, record(52, &threads)),
            (4, record(112, &modules)),
            (6, record(168, &exception)),
            (7, record(56, &system)),
        ];
        streams.extend(self.streams.clone());
        if !self.list_annotations.is_empty() {
            streams.push((CRASHPAD_INFO, self.crashpad_info(&mut file)));
        }

        let mut directory = Vec::new();
        for (kind, bytes) in &streams {
            directory.extend(kind.to_le_bytes());
            directory.extend(append(&mut file, bytes));
        }
        let directory = append(&mut file, &directory);
        let header =
            [(0, &b"MDMP\x93\xa7"[..]), (8, &[streams.len() as u8]), (12, &directory[4..])];
        file[..HEADER_SIZE].copy_from_slice(&record(HEADER_SIZE, &header));
        file
    }

    /// The stream leads to a list of modules, a module to a list of offsets, and each to a text.
    fn crashpad_info(&self, file: &mut Vec<u8>) -> Vec<u8> {
        let mut list = (self.list_annotations.len() as u32).to_le_bytes().to_vec();
        for text in &self.list_annotations {
            let counted = [&(text.len() as u32).to_le_bytes(), text.as_bytes(), b"\0"].concat();
            list.extend(&append(file, &counted)[4..]);
        }
        let list = append(file, &list);
        let module = append(file, &record(28, &[(0, &[1]), (4, &list)]));
        let modules = append(file, &record(16, &[(0, &[1]), (8, &module)]));
        record(52, &[(0, &[1]), (44, &modules)])
    }

    fn context(&self) -> Vec<u8> {
        let [pc, sp, fp, lr] =
            [self.pc, STACK, STACK + 64, self.return_address].map(u64::to_le_bytes);
        match self.cpu {
            ARM64 => record(
                912,
                &[(0, &0x40_0003u32.to_le_bytes()), (240, &fp), (248, &lr), (256, &sp), (264, &pc)],
            ),
            _ => record(
                1232,
                &[(48, &0x10_0003u32.to_le_bytes()), (152, &sp), (160, &fp), (248, &pc)],
            ),
        }
    }

    /// The module's CodeView record. A UUID is stored as a little-endian GUID.
    fn identity(&self) -> Vec<u8> {
        let mut id = self.build_id.clone();
        if self.os != MACOS {
            return [&b"LEpB"[..], &id].concat();
        }
        [0..4, 4..6, 6..8].into_iter().for_each(|field| id[field].reverse());
        [&b"RSDS"[..], &id, &[0; 4], b"cells\0"].concat()
    }
}
