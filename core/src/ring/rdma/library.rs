//! librdmacm, loaded at first use, and the devices that it opens. Only for the service thread.

use std::ffi::c_int;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Mutex, OnceLock};

use super::bindings::Functions;
use crate::ring::verbs::bindings::ibv_context;
use crate::ring::verbs::context::Context;
use crate::ring::verbs::device_pages::Mappings;
use crate::ring::verbs::library::{self as verbs, last_error};
use crate::stats::Reason;
use crate::sys::per_process::PerProcess;
use crate::sys::{Errno, Result, lock};

const NAME: &str = "librdmacm.so.1";

static LIBRARY: PerProcess<OnceLock<Result<Library, Reason>>> = PerProcess::new();
/// Unlike `LIBRARY`, a forked child sees it.
static LOADED: AtomicPtr<libloading::Library> = AtomicPtr::new(std::ptr::null_mut());

pub struct Library {
    functions: Functions,
    verbs: &'static verbs::Library,
    /// They stay open as long as the process lives.
    devices: Mutex<Vec<&'static Context>>,
    older_mappings: Option<Mappings>,
}

impl Library {
    pub fn get() -> Result<&'static Self, Reason> {
        let library = LIBRARY.get().get_or_init(Self::load);
        library.as_ref().map_err(|&reason| reason)
    }

    fn load() -> Result<Self, Reason> {
        // The library keeps its devices in globals. In a forked child they are the parent's, with
        // their descriptors closed, and only loading it afresh forgets them.
        let inherited = LOADED.swap(std::ptr::null_mut(), AcqRel);
        if !inherited.is_null() {
            // SAFETY: it came from `Box::into_raw` below, and the parent's users are never called.
            drop(unsafe { Box::from_raw(inherited) });
        }
        let if_loaded = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: it runs no initialiser.
        if unsafe { libloading::os::unix::Library::open(Some(NAME), if_loaded) }.is_ok() {
            return Err(Reason::RdmaLibraryInUse);
        }
        let verbs = verbs::Library::get()?;
        let missing = |error| {
            log::info!("rdma: cannot load librdmacm: {error}");
            Reason::NoRdmaLibrary
        };
        // SAFETY: its initialisers are harmless, and this process never unloads it.
        let functions = unsafe {
            let loaded = libloading::Library::new(NAME).map_err(missing)?;
            let functions = Functions::find(&loaded).map_err(missing)?;
            LOADED.swap(Box::into_raw(Box::new(loaded)), AcqRel);
            functions
        };
        let library = Self {
            functions,
            verbs,
            devices: Mutex::default(),
            older_mappings: Mappings::now(),
        };
        library.adopt_devices().map_err(|error| {
            log::info!("rdma: cannot open the devices: {error}");
            Reason::NoRdmaDevice
        })?;
        Ok(library)
    }

    /// For a call that may use any device's descriptors.
    pub fn functions(&self) -> &Functions {
        (lock(&self.devices).iter()).for_each(|device| device.follow_descriptors());
        &self.functions
    }

    /// The list is never freed, which keeps the library from closing a device under us.
    fn adopt_devices(&self) -> Result<()> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { (self.functions().rdma_get_devices)(&mut count) };
        if list.is_null() {
            return Err(last_error());
        }
        // SAFETY: the list has this length.
        for &raw in unsafe { std::slice::from_raw_parts(list, count as usize) } {
            if self.known_device(raw).is_none() {
                // SAFETY: it stays open, and is adopted only once.
                let device = Box::leak(Box::new(unsafe { Context::borrow(self.verbs, raw) }?));
                self.keep_from_children(device);
                lock(&self.devices).push(device);
            }
        }
        Ok(())
    }

    fn known_device(&self, raw: *mut ibv_context) -> Option<&'static Context> {
        (lock(&self.devices).iter().copied()).find(|device| device.as_ptr() == raw)
    }

    pub fn device(&self, raw: *mut ibv_context) -> Result<&'static Context> {
        if self.known_device(raw).is_none() {
            self.adopt_devices()?;
        }
        self.known_device(raw).ok_or(Errno::NODEV)
    }

    /// Called after making objects for which the provider may have mapped pages of the device.
    pub fn keep_from_children(&self, device: &Context) {
        if let Some(older) = &self.older_mappings
            && let Err(error) = older.keep_newer_from_children(&device.commands.fd)
        {
            log::info!("rdma: a forked child will hold the device open: {error}");
        }
    }
}

/// Reads the result of a function that sets errno.
pub fn succeeded(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(last_error()) }
}
