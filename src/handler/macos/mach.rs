//! Threads and memory regions of this task, through Mach. None of these calls allocates.

use core::ops::Range;

use mach2::kern_return::KERN_SUCCESS;
use mach2::thread_act::{thread_get_state, thread_resume, thread_suspend};
use mach2::vm_region::vm_region_submap_short_info_64;

use crate::base::darwin::{self, ThreadState};
use crate::base::text::Text;
use crate::base::{Address, Arch, Registers};
use crate::handler::cpu::ARCH;

pub(crate) fn task() -> u32 {
    // SAFETY: it reads a global that libSystem set.
    unsafe { mach2::traps::mach_task_self() }
}

/// The size of a struct in the units that Mach counts in.
const fn words<T>() -> u32 {
    (size_of::<T>() / 4) as u32
}

/// A right to one thread. Zeros are one that names no thread.
#[repr(transparent)]
pub(crate) struct Port(pub u32);

/// Offers a right to each thread. `visit` keeps it, or calls [`Port::release`].
pub(crate) fn each_thread(mut visit: impl FnMut(Port)) {
    let (mut ports, mut count) = (core::ptr::null_mut(), 0);
    // SAFETY: on success the kernel has mapped `count` names at `ports`, which are ours to unmap.
    unsafe {
        if mach2::task::task_threads(task(), &mut ports, &mut count) == KERN_SUCCESS {
            let names = core::slice::from_raw_parts(ports, count as usize);
            names.iter().for_each(|&name| visit(Port(name)));
            mach2::vm::mach_vm_deallocate(task(), ports as u64, size_of_val(names) as u64);
        }
    }
}

impl Port {
    /// The thread's id and its table of specific data.
    pub fn identity(&self) -> Option<(u64, Address)> {
        // SAFETY: that is the flavor's struct.
        let info: libc::thread_identifier_info =
            unsafe { self.info(libc::THREAD_IDENTIFIER_INFO) }?;
        Some((info.thread_id, Address(info.thread_handle)))
    }

    pub fn name(&self) -> Text<65> {
        // SAFETY: that is the flavor's struct.
        let info: Option<libc::thread_extended_info> =
            unsafe { self.info(libc::THREAD_EXTENDED_INFO) };
        let name = info.map_or([0; 64], |info| info.pth_name.map(|byte| byte as u8));
        Text::of(name.split(|&byte| byte == 0).next().unwrap_or_default())
    }

    /// Returns once the thread runs no more of its own code. It is not told, nor is the parent.
    pub fn suspend(&self) -> bool {
        // SAFETY: any name may be passed.
        unsafe { thread_suspend(self.0) == KERN_SUCCESS }
    }

    pub fn resume(&self) {
        // SAFETY: any name may be passed.
        unsafe { thread_resume(self.0) };
    }

    pub fn registers(&self) -> Option<Registers> {
        // `x86_THREAD_STATE64` and `ARM_THREAD_STATE64`, with their counts.
        let (flavor, mut count) = if ARCH == Arch::X86_64 { (4, 42) } else { (6, 68) };
        let mut state: ThreadState = [0; 34];
        // SAFETY: `state` has room for either.
        let result =
            unsafe { thread_get_state(self.0, flavor, state.as_mut_ptr().cast(), &mut count) };
        (result == KERN_SUCCESS).then(|| darwin::registers(ARCH, &state))
    }

    pub fn release(&self) {
        // SAFETY: it gives back the one reference that `each_thread` came with.
        unsafe { mach2::mach_port::mach_port_deallocate(task(), self.0) };
    }

    /// # Safety
    /// `T` is the struct of integers that goes with `flavor`.
    unsafe fn info<T>(&self, flavor: i32) -> Option<T> {
        // SAFETY: the kernel writes no more than the count that it is given.
        unsafe {
            let mut info: T = core::mem::zeroed();
            let result =
                libc::thread_info(self.0, flavor as u32, (&raw mut info).cast(), &mut words::<T>());
            (result == KERN_SUCCESS).then_some(info)
        }
    }
}

pub(crate) struct Region {
    pub range: Range<Address>,
    /// `PROT_*` bits.
    pub protection: i32,
    /// `None` for anonymous memory.
    pub file_offset: Option<u64>,
}

/// The region that holds `address`, or else the next one.
pub(crate) fn region_from(address: Address) -> Option<Region> {
    let mut info = vm_region_submap_short_info_64::default();
    // Deeper than any nest of maps, such as the shared cache's.
    let (mut start, mut size, mut depth) = (address.0, 0, 64);
    // SAFETY: the count tells the kernel which struct it is.
    let result = unsafe {
        let count = &mut vm_region_submap_short_info_64::count();
        let info = (&raw mut info).cast();
        mach2::vm::mach_vm_region_recurse(task(), &mut start, &mut size, &mut depth, info, count)
    };
    (result == KERN_SUCCESS).then_some(Region {
        range: Address(start)..Address(start) + size,
        protection: info.protection,
        file_offset: (info.external_pager != 0).then_some(info.offset),
    })
}

/// `None` where nothing is mapped.
pub(crate) fn protection(address: Address) -> Option<i32> {
    let region = region_from(address).filter(|region| region.range.contains(&address))?;
    Some(region.protection)
}

/// The address of dyld's `dyld_all_image_infos`.
pub(crate) fn image_list() -> Address {
    use mach2::task_info::{TASK_DYLD_INFO, task_dyld_info};
    let mut info = task_dyld_info::default();
    let count = &mut words::<task_dyld_info>();
    // SAFETY: that is the flavor's struct, which stays zero on failure.
    unsafe { mach2::task::task_info(task(), TASK_DYLD_INFO, (&raw mut info).cast(), count) };
    Address(info.all_image_info_addr)
}

/// Replaces the two names of ports that libSystem remembers, which mean nothing after a bare `fork`
/// (XNU 11417, libsyscall/mach/{mach_init,mig_reply_port}.c and libsyscall/os/tsd.h).
pub(super) fn forget_parent() {
    const MIG_REPLY_SLOT: usize = 2;
    unsafe extern "C" {
        static mut mach_task_self_: u32;
        safe fn task_self_trap() -> u32;
    }
    // SAFETY: this process has one thread, and libSystem's own `fork` stores to both places.
    unsafe {
        (&raw mut mach_task_self_).write_volatile(task_self_trap());
        (super::machine::thread_pointer().0 as *mut usize).add(MIG_REPLY_SLOT).write_volatile(0);
    }
}
