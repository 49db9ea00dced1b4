//! An open device, and the header's inline functions over its operation tables.

use std::mem::offset_of;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};
use std::ptr;

use zerocopy::FromZeros;

use super::bindings as c;
use super::descriptor::Descriptor;
use super::library::{Library, Owned, check, explain};
use crate::proto::ipoib::{Gid, is_same_port};
use crate::ring::nic::Obstacle;
use crate::sys::{Errno, Result};

/// Looks up an extended operation. The table lies before the context and grows at its front, so an
/// older library has only its tail.
macro_rules! extended {
    ($context:expr, $name:ident) => {{
        let needed = size_of::<c::verbs_context>() - offset_of!(c::verbs_context, $name);
        let table = $context.extended_table(needed);
        table
            // SAFETY: the table reaches back as far as this field.
            .and_then(|table| unsafe { (*table).$name })
            .ok_or(Errno::OPNOTSUPP)
    }};
}

/// The fields are in the order in which they have to be destroyed.
pub struct Context {
    pub library: &'static Library,
    pub commands: Descriptor,
    /// Readable when there is an asynchronous event.
    pub events: Descriptor,
    raw: Owned<c::ibv_context>,
}

// SAFETY: libibverbs lets any threads use a context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// `device` must be in a device list that has not been freed.
    pub unsafe fn open(library: &'static Library, device: *mut c::ibv_device) -> Result<Self> {
        // SAFETY: the caller vouches for `device`.
        unsafe {
            let make = || (library.ibv_open_device)(device);
            Self::adopt(library, Owned::new(make, library.ibv_close_device)?)
        }
    }

    /// A second handle on a context of another process's. The library checks that it is one.
    pub fn import(library: &'static Library, commands: OwnedFd) -> Result<Self> {
        let import = library.ibv_import_device.ok_or(Errno::OPNOTSUPP)?;
        // SAFETY: the descriptor is open, and is the library's if this succeeds.
        let raw = unsafe { Owned::new(|| import(commands.as_raw_fd()), library.ibv_close_device) }?;
        let _ = commands.into_raw_fd();
        Self::adopt(library, raw)
    }

    /// A context that another library has opened.
    ///
    /// # Safety
    /// It must stay open, and not have been borrowed before.
    pub unsafe fn borrow(library: &'static Library, raw: *mut c::ibv_context) -> Result<Self> {
        extern "C" fn leave_open(_: *mut c::ibv_context) -> std::ffi::c_int {
            0
        }
        // SAFETY: the caller vouches for `raw`.
        Self::adopt(library, unsafe { Owned::new(|| raw, leave_open) }?)
    }

    fn adopt(library: &'static Library, raw: Owned<c::ibv_context>) -> Result<Self> {
        // SAFETY: the context is open, and the descriptors are dropped first.
        unsafe {
            Ok(Self {
                library,
                commands: Descriptor::adopt(&raw mut (*raw.as_ptr()).cmd_fd)?,
                events: Descriptor::adopt_events(&raw mut (*raw.as_ptr()).async_fd)?,
                raw,
            })
        }
    }

    /// For a call that may enter the kernel.
    pub fn as_ptr(&self) -> *mut c::ibv_context {
        self.follow_descriptors();
        self.raw.as_ptr()
    }

    /// Precedes such a call on one of the context's objects.
    pub fn follow_descriptors(&self) {
        self.commands.follow();
        self.events.follow();
    }

    /// The operations of the data path.
    #[inline]
    pub fn operations(&self) -> &c::ibv_context_ops {
        // SAFETY: the table does not change while the context is open.
        unsafe { &(*self.raw.as_ptr()).ops }
    }

    fn extended_table(&self, needed: usize) -> Option<*const c::verbs_context> {
        let table: *const c::verbs_context = (self.as_ptr())
            .wrapping_byte_sub(offset_of!(c::verbs_context, context))
            .cast();
        // SAFETY: an `abi_compat` of all ones promises that the table's size precedes the context.
        let is_there =
            unsafe { (*self.as_ptr()).abi_compat.addr() == usize::MAX && (*table).sz >= needed };
        is_there.then_some(table)
    }

    /// Where the device has no extended attributes, they are zero.
    pub fn query_device(&self) -> Result<c::ibv_device_attr_ex> {
        let mut found = c::ibv_device_attr_ex::new_zeroed();
        let (size, query_plain) = (size_of_val(&found), self.library.ibv_query_device);
        extended!(self, query_device_ex)
            // SAFETY: `found` has the size given.
            .and_then(|query| check(unsafe { query(self.as_ptr(), ptr::null(), &mut found, size) }))
            // SAFETY: the context is open.
            .or_else(|_| check(unsafe { query_plain(self.as_ptr(), &mut found.orig_attr) }))?;
        Ok(found)
    }

    pub fn query_port(&self, port: u8) -> Result<c::ibv_port_attr> {
        let mut found = c::ibv_port_attr::new_zeroed();
        let size = size_of_val(&found);
        let code = match extended!(self, query_port) {
            // SAFETY: `found` has the size given.
            Ok(query) => unsafe { query(self.as_ptr(), port, &mut found, size) },
            // SAFETY: the exported function fills a prefix of the same structure.
            Err(_) => unsafe {
                (self.library.ibv_query_port)(self.as_ptr(), port, (&raw mut found).cast())
            },
        };
        check(code).map(|()| found)
    }

    /// The index and the value of the port's GID that `wanted` stands for.
    pub fn find_gid(&self, port: u8, wanted: &Gid) -> Option<(u8, Gid)> {
        let len = self.query_port(port).ok()?.gid_tbl_len;
        (0..=u8::MAX).take(len.try_into().ok()?).find_map(|index| {
            let (query, mut gid) = (self.library.ibv_query_gid, c::ibv_gid::new_zeroed());
            // SAFETY: the context is open, and every bit pattern is a valid GID.
            let (code, gid) =
                unsafe { (query(self.as_ptr(), port, index.into(), &mut gid), gid.raw) };
            (code == 0 && is_same_port(&gid, wanted)).then_some((index, gid))
        })
    }

    pub fn create_domain(&self) -> Result<Owned<c::ibv_pd>, Obstacle> {
        let make = self.library.ibv_alloc_pd;
        // SAFETY: the context is open.
        unsafe { Owned::new(|| make(self.as_ptr()), self.library.ibv_dealloc_pd) }
            .map_err(explain("make a protection domain"))
    }

    /// # Safety
    /// `domain` must be this context's. It and `bytes` must outlive the result.
    pub unsafe fn register(
        &self,
        domain: *mut c::ibv_pd,
        bytes: *mut [u8],
        access: u32,
    ) -> Result<Owned<c::ibv_mr>> {
        self.follow_descriptors();
        let (register, destroy) = (self.library.ibv_reg_mr, self.library.ibv_dereg_mr);
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            let make = || register(domain, bytes.cast(), bytes.len(), access as _);
            Owned::new(make, destroy)
        }
    }

    /// # Safety
    /// The domain and the completion queues in `wanted` must be this context's.
    pub unsafe fn create_qp(
        &self,
        wanted: &mut c::ibv_qp_init_attr_ex,
    ) -> Result<Owned<c::ibv_qp>> {
        let (plain, destroy) = (self.library.ibv_create_qp, self.library.ibv_destroy_qp);
        if wanted.comp_mask == 0 {
            // SAFETY: the caller vouches for `wanted`. Extended attributes begin like plain ones.
            return unsafe { Owned::new(|| plain(wanted.pd, (&raw mut *wanted).cast()), destroy) };
        }
        let create = extended!(self, create_qp_ex)?;
        // SAFETY: the caller vouches for `wanted`.
        unsafe { Owned::new(|| create(self.as_ptr(), wanted), destroy) }
    }

    /// # Safety
    /// The channel in `wanted` must be this context's.
    pub unsafe fn create_cq_ex(
        &self,
        wanted: &mut c::ibv_cq_init_attr_ex,
    ) -> Result<Owned<c::ibv_cq>> {
        let create = extended!(self, create_cq_ex)?;
        let destroy = self.library.ibv_destroy_cq;
        // SAFETY: an extended queue begins like a plain one, and is destroyed as one.
        unsafe { Owned::new(|| create(self.as_ptr(), wanted).cast(), destroy) }
    }

    /// # Safety
    /// `pair` must be this context's, and `rule` must be followed by the specifications it counts.
    pub unsafe fn create_flow(
        &self,
        pair: *mut c::ibv_qp,
        rule: *mut c::ibv_flow_attr,
    ) -> Result<Owned<c::ibv_flow>> {
        let create = extended!(self, ibv_create_flow)?;
        let destroy = extended!(self, ibv_destroy_flow)?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { Owned::new(|| create(pair, rule), destroy) }
    }
}

/// From Connect-IB on, and BlueField. udev may have changed the device's name.
pub fn is_mlx5(device: &c::ibv_device_attr) -> bool {
    const MELLANOX: u32 = 0x02c9;
    device.vendor_id == MELLANOX && matches!(device.vendor_part_id, 0x1011..0x2000 | 0xa2d0..)
}
