//! General registers of either architecture, on any machine.

use super::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    /// Register names in the order of [`Registers::values`]: by DWARF number, then the flags.
    pub fn register_names(self) -> &'static [&'static str] {
        match self {
            Self::X86_64 => &[
                "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11",
                "r12", "r13", "r14", "r15", "rip", "eflags",
            ],
            Self::Aarch64 => &[
                "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12",
                "x13", "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24",
                "x25", "x26", "x27", "x28", "fp", "lr", "sp", "pc", "cpsr",
            ],
        }
    }

    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Registers {
    pub arch: Arch,
    /// In the order of [`Arch::register_names`].
    pub values: [u64; 34],
}

impl Registers {
    /// For a thread of which only pc and sp are known. The other registers are zero.
    #[inline(never)]
    pub fn at(arch: Arch, pc: Address, sp: Address) -> Self {
        let mut values = [0; 34];
        match arch {
            Arch::X86_64 => (values[16], values[7]) = (pc.0, sp.0),
            Arch::Aarch64 => (values[32], values[31]) = (pc.0, sp.0),
        }
        Self { arch, values }
    }

    pub fn pc(&self) -> Address {
        self.either(self.values[16], self.values[32])
    }

    pub fn sp(&self) -> Address {
        self.either(self.values[7], self.values[31])
    }

    pub fn fp(&self) -> Address {
        self.either(self.values[6], self.values[29])
    }

    /// The link register; zero on x86_64.
    pub fn lr(&self) -> Address {
        self.either(0, self.values[30])
    }

    pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.arch.register_names().iter().copied().zip(self.values)
    }

    /// The name and value of the register with this DWARF number.
    pub fn nth(&self, number: usize) -> Option<(&'static str, u64)> {
        Some((self.arch.register_names().get(number)?, *self.values.get(number)?))
    }

    fn either(&self, x86_64: u64, aarch64: u64) -> Address {
        Address(match self.arch {
            Arch::X86_64 => x86_64,
            Arch::Aarch64 => aarch64,
        })
    }
}

/// The DWARF numbers of the registers that have a role in unwinding.
#[derive(Clone, Copy)]
pub(crate) struct Numbers {
    pub fp: u16,
    pub sp: u16,
    pub pc: u16,
    pub return_address: u16,
}

impl Numbers {
    pub const fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => Self { fp: 6, sp: 7, pc: 16, return_address: 16 },
            Arch::Aarch64 => Self { fp: 29, sp: 31, pc: 32, return_address: 30 },
        }
    }
}

/// A frame of fixed shape: the caller's sp is `size` above sp or fp, and the other offsets are from there.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Layout {
    pub from_fp: bool,
    pub size: i64,
    /// `None` while the return address is in the link register.
    pub pc_at: Option<i64>,
    pub fp_at: Option<i64>,
}

impl Layout {
    /// The caller's fp, then its pc, at fp.
    pub const FRAME_RECORD: Self =
        Self { from_fp: true, size: 16, pc_at: Some(-8), fp_at: Some(-16) };

    /// Of a function that has not touched the stack.
    pub fn on_entry(arch: Arch) -> Self {
        let (size, pc_at) = if arch == Arch::X86_64 { (8, Some(-8)) } else { (0, None) };
        Self { from_fp: false, size, pc_at, fp_at: None }
    }
}
