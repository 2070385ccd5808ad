//! Finds the BEAM's schedulers, and looks at what each is calling.

use std::ffi::{CStr, c_char};
use std::ops::Range;

use super::Slot;
use crate::handler::mapped::Mapped;
use crate::hosts::beam::running::{nif_call, scheduler_at};
use crate::loader::{interpose, loaded};
use crate::process::{Address, Memory};

/// `ErtsSchedulerData` is some tens of KiB, in whole cache lines.
const LARGEST_SCHEDULER: u64 = 128 << 10;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(super) struct Beam {
    /// The emulator's writable segments.
    variables: Vec<Range<Address>>,
    system_info: Address,
    /// The start and the length of the arrays of normal, dirty CPU and dirty IO schedulers.
    arrays: Option<[(Address, u64); 3]>,
    stride: u64,
    /// They are made ever more seldom while the VM has not started, since it may never.
    searches: u32,
}

impl Beam {
    pub fn find() -> Option<Self> {
        let vm = interpose::module_defining(c"enif_thread_type")?;
        let writable =
            vm.segments(&Mapped, libc::PT_LOAD).filter(|it| it.p_flags & libc::PF_W != 0);
        // What comes before the variables is only written by the loader, and may be megabytes.
        let constants = vm.segments(&Mapped, libc::PT_GNU_RELRO).next();
        let first = constants.map_or(Address(0), |it| vm.start_of(&it) + it.p_memsz);
        let variables =
            writable.map(|it| vm.start_of(&it).max(first)..vm.start_of(&it) + it.p_memsz);
        let (system_info, _) = loaded::exported(c"enif_system_info")?;
        Some(Self { variables: variables.collect(), system_info, ..Self::default() })
    }

    fn release(&self) -> Option<u32> {
        /// `ErlNifSysInfo`, in erl_drv_nif.h.
        #[repr(C)]
        struct Info {
            versions: [usize; 2],
            otp_release: *const c_char,
            threads: [u32; 4],
        }
        let mut info = Info { versions: [0; 2], otp_release: c"".as_ptr(), threads: [0; 4] };
        // SAFETY: it only copies constants and two counts, on any thread, and the release is a C string.
        let release = unsafe {
            let describe: extern "C" fn(*mut Info, usize) = std::mem::transmute(self.system_info);
            describe(&mut info, size_of::<Info>());
            CStr::from_ptr(info.otp_release)
        };
        release.to_str().ok()?.parse().ok()
    }

    pub fn look(&mut self, memory: &dyn Memory, slots: &mut Vec<Slot>) {
        if self.arrays.is_none() {
            self.searches = self.searches.wrapping_add(1);
            if self.searches < 16 || self.searches.is_power_of_two() {
                self.search(memory);
            }
        }
        let all = self.arrays.iter().flatten().enumerate().flat_map(|(kind, &(start, count))| {
            let stride = self.stride;
            (0..count).map(move |index| (kind, start + index * stride))
        });
        slots.resize(all.clone().count(), Slot::default());
        for ((kind, scheduler), slot) in all.zip(slots) {
            slot.seen.call = nif_call(&Mapped, memory, scheduler..scheduler + self.stride, kind);
            if slot.seen.call.is_some() && slot.thread == 0 {
                slot.thread = thread_of(scheduler, memory).unwrap_or(0);
                slot.seen.call.take_if(|_| slot.thread == 0);
            }
        }
    }

    /// OTP 29 exports no variable, so they are known by what they point to.
    fn search(&mut self, memory: &dyn Memory) -> Option<()> {
        self.release().filter(|release| (25..=29).contains(release))?;
        let places = self
            .variables
            .iter()
            .flat_map(|it| (it.start.0.next_multiple_of(8)..it.end.0.saturating_sub(7)).step_by(8));
        let mut starts = [None; 3];
        for pointer in places.filter_map(|place| Mapped.read_address(Address(place))) {
            // The VM fills in every scheduler's data before it starts the first thread.
            if let Some((kind, 1, pthread)) = scheduler_at(memory, pointer)
                && memory.read_u64(pthread).is_some()
            {
                starts[kind] = Some(pointer);
            }
        }
        let starts = [(0, starts[0]?), (1, starts[1]?), (2, starts[2]?)];
        let is_nth =
            |kind, at, nth| scheduler_at(memory, at).is_some_and(|it| (it.0, it.1) == (kind, nth));
        // The dirty IO array is tried first, since it has ten even on one core.
        let stride = starts.iter().rev().find_map(|&(kind, start)| {
            (0..LARGEST_SCHEDULER).step_by(CACHE_LINE).find(|&size| is_nth(kind, start + size, 2))
        });
        let stride = stride.unwrap_or(0);
        let count = |kind, start: Address| {
            (0..).take_while(|&index| is_nth(kind, start + index * stride, index + 1)).count()
                as u64
        };
        (self.arrays, self.stride) =
            (Some(starts.map(|(kind, start)| (start, count(kind, start)))), stride);
        Some(())
    }
}

/// The id of a scheduler's thread, which never ends.
fn thread_of(scheduler: Address, memory: &dyn Memory) -> Option<u32> {
    /// The C library's record of a thread has its id within this many bytes.
    const RECORD: usize = if cfg!(target_env = "gnu") { 1024 } else { 64 };
    let (_, _, pthread) = scheduler_at(memory, scheduler)?;
    memory.read(pthread, &mut [0; RECORD])?;
    let mut clock = 0;
    // SAFETY: it only reads that id, from memory that was just shown to be readable.
    let error = unsafe { libc::pthread_getcpuclockid(pthread.0 as _, &mut clock) };
    // `CPUCLOCK_PID`: Linux 6.1, include/linux/posix-timers.h.
    (error == 0).then_some(!(clock >> 3) as u32)
}
