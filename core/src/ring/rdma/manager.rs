//! The connection manager's identifiers and events. Only for the service thread.

use std::ffi::{CStr, c_int};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;
use zerocopy::FromZeros;

use super::bindings as cm;
use super::library::{Library, succeeded};
use crate::ring::verbs::bindings::{IBV_TRANSPORT_IWARP, ibv_context, ibv_device};
use crate::ring::verbs::context::Context;
use crate::ring::verbs::descriptor::Descriptor;
use crate::ring::verbs::library::last_error;
use crate::sys::{Errno, Result};

const RESOLVE_MS: c_int = 1000;
const BACKLOG: c_int = 4;
/// A lost packet is sent again after 4.096 µs × 2^14, or 67 ms. The default can be seconds.
const ACK_TIMEOUT: u8 = 14;
/// To Soft-RoCE, 7 would mean for ever.
const RETRIES: u8 = 6;
/// Credits rule out a missing receive buffer, and 7 would mean for ever.
const NOT_READY_RETRIES: u8 = 6;

pub enum Event {
    AddressResolved,
    RouteResolved,
    Request(Id, Vec<u8>),
    Established(Vec<u8>),
    Rejected(Vec<u8>),
    /// An error, a disconnection or the device's removal, by name.
    Ended(&'static CStr),
}

struct Events {
    library: &'static Library,
    descriptor: ManuallyDrop<Descriptor>,
    raw: NonNull<cm::rdma_event_channel>,
}

// SAFETY: librdmacm ties no object to a thread.
unsafe impl Send for Events {}
// SAFETY: only the service thread makes calls on it.
unsafe impl Sync for Events {}

impl Events {
    fn open(library: &'static Library) -> Result<Self> {
        let functions = library.functions();
        // SAFETY: the channel is new, and the descriptor is dropped before it.
        unsafe {
            let raw =
                NonNull::new((functions.rdma_create_event_channel)()).ok_or_else(last_error)?;
            let descriptor = Descriptor::adopt_events(&raw mut (*raw.as_ptr()).fd)
                .inspect_err(|_| (functions.rdma_destroy_event_channel)(raw.as_ptr()))?;
            Ok(Self {
                library,
                descriptor: ManuallyDrop::new(descriptor),
                raw,
            })
        }
    }

    fn functions(&self) -> &cm::Functions {
        self.descriptor.follow();
        self.library.functions()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // SAFETY: no identifier is left, and neither is used again.
        unsafe {
            ManuallyDrop::drop(&mut self.descriptor);
            (self.library.functions().rdma_destroy_event_channel)(self.raw.as_ptr());
        }
    }
}

/// One end of a connection, or a listener. It shares its events only with those that it accepts.
pub struct Id {
    events: Arc<Events>,
    raw: NonNull<cm::rdma_cm_id>,
}

// SAFETY: librdmacm ties no object to a thread.
unsafe impl Send for Id {}

impl Id {
    fn new() -> Result<Self> {
        let library = Library::get().map_err(|_| Errno::NODEV)?;
        let (events, mut raw) = (Arc::new(Events::open(library)?), ptr::null_mut());
        let (create, channel) = (events.functions().rdma_create_id, events.raw.as_ptr());
        // SAFETY: the channel outlives the identifier.
        succeeded(unsafe { create(channel, &mut raw, ptr::null_mut(), cm::RDMA_PS_TCP) })?;
        let raw = NonNull::new(raw).ok_or(Errno::IO)?;
        Ok(Self { events, raw })
    }

    pub fn listen(address: SocketAddr) -> Result<Self> {
        let (id, address) = (Self::new()?, address.as_any());
        let (functions, address) = (id.functions(), address.as_ptr().cast());
        // SAFETY: the identifier is alive, and the address is a sockaddr of its family's length.
        unsafe {
            succeeded((functions.rdma_bind_addr)(id.as_ptr(), address))?;
            id.context()?;
            succeeded((functions.rdma_listen)(id.as_ptr(), BACKLOG))?;
        }
        Ok(id)
    }

    /// [`Event::AddressResolved`] follows.
    pub fn resolve(mut from: SocketAddr, to: SocketAddr) -> Result<Self> {
        from.set_port(0);
        let (id, from, to) = (Self::new()?, from.as_any(), to.as_any());
        let (from, to) = (from.as_ptr().cast(), to.as_ptr().cast());
        let resolve = id.functions().rdma_resolve_addr;
        // SAFETY: as in `listen`.
        succeeded(unsafe { resolve(id.as_ptr(), from, to, RESOLVE_MS) })?;
        Ok(id)
    }

    /// [`Event::RouteResolved`] follows.
    ///
    /// For InfiniBand and RoCE the library would ask ibacm first, with no timeout, on a socket that
    /// it keeps at the lowest free number and that we cannot move. So it is shown an iWARP device
    /// during the call, and leaves the route to the kernel, which asks ibacm itself.
    pub fn resolve_route(&self) -> Result<()> {
        let resolve = self.functions().rdma_resolve_route;
        // SAFETY: the identifier is alive, only this thread uses its context, and the library reads
        // just the transport of the stand-ins, which hold only numbers and pointers.
        unsafe {
            let mut device = ibv_device {
                transport_type: IBV_TRANSPORT_IWARP,
                ..std::mem::zeroed()
            };
            let mut context = ibv_context {
                device: &mut device,
                ..std::mem::zeroed()
            };
            let field = &raw mut (*self.as_ptr()).verbs;
            let real = field.replace(&mut context);
            let code = resolve(self.as_ptr(), RESOLVE_MS);
            field.write(real);
            succeeded(code)
        }
    }

    pub fn functions(&self) -> &cm::Functions {
        self.events.functions()
    }

    pub fn as_ptr(&self) -> *mut cm::rdma_cm_id {
        self.raw.as_ptr()
    }

    /// Its own address and the other end's, once it has a route or has come with a request.
    pub fn addresses(&self) -> Result<[SocketAddr; 2]> {
        let read = |address: &libc::sockaddr_storage| {
            let len = size_of_val(address) as u32;
            // SAFETY: the library has initialised all of it.
            SocketAddr::try_from(unsafe { SocketAddrAny::read(ptr::from_ref(address).cast(), len) })
        };
        // SAFETY: the identifier is alive.
        let id = unsafe { self.raw.as_ref() };
        Ok([read(&id.src_addr)?, read(&id.dst_addr)?])
    }

    /// Readable when there is an event.
    pub fn fd(&self) -> RawFd {
        self.events.descriptor.fd.number()
    }

    pub fn context(&self) -> Result<&'static Context> {
        // SAFETY: the identifier is alive.
        let raw = NonNull::new(unsafe { (*self.as_ptr()).verbs }).ok_or(Errno::NODEV)?;
        self.events.library.device(raw.as_ptr())
    }

    pub fn keep_device_from_children(&self) -> Result<()> {
        (self.context()).map(|device| self.events.library.keep_from_children(device))
    }

    fn open_with(
        &self,
        open: unsafe extern "C" fn(*mut cm::rdma_cm_id, *mut cm::rdma_conn_param) -> c_int,
        greeting: &[u8],
    ) -> Result<()> {
        let mut terms = cm::rdma_conn_param {
            private_data: greeting.as_ptr().cast(),
            private_data_len: greeting.len() as u8,
            retry_count: RETRIES,
            rnr_retry_count: NOT_READY_RETRIES,
            ..FromZeros::new_zeroed()
        };
        let (level, name) = (cm::RDMA_OPTION_ID, cm::RDMA_OPTION_ID_ACK_TIMEOUT);
        let (set_option, mut timeout) = (self.functions().rdma_set_option, ACK_TIMEOUT);
        // SAFETY: the identifier is alive, and the library copies what the pointers lead to.
        unsafe {
            // Before Linux 5.1 the default has to do.
            set_option(self.as_ptr(), level, name, (&raw mut timeout).cast(), 1);
            succeeded(open(self.as_ptr(), &mut terms))
        }
    }

    pub fn connect(&self, greeting: &[u8]) -> Result<()> {
        self.open_with(self.functions().rdma_connect, greeting)
    }

    pub fn accept(&self, greeting: &[u8]) -> Result<()> {
        self.open_with(self.functions().rdma_accept, greeting)
    }

    pub fn reject(self, greeting: &[u8]) {
        let (reject, len) = (self.functions().rdma_reject, greeting.len() as u8);
        // SAFETY: the identifier is alive, and the library copies the bytes.
        unsafe { reject(self.as_ptr(), greeting.as_ptr().cast(), len) };
    }

    /// Also puts the queue pair into its error state.
    pub fn disconnect(&self) {
        // SAFETY: the identifier is alive.
        unsafe { (self.functions().rdma_disconnect)(self.as_ptr()) };
    }

    /// Each event is acknowledged at once, or destroying its identifier would hang.
    pub fn next_event(&self) -> Option<Event> {
        let (functions, mut raw) = (self.functions(), ptr::null_mut());
        let channel = self.events.raw.as_ptr();
        // SAFETY: the channel is alive, and the event is read before it is acknowledged.
        unsafe {
            match succeeded((functions.rdma_get_cm_event)(channel, &mut raw)) {
                Ok(()) => {}
                Err(Errno::AGAIN | Errno::INTR) => return None,
                Err(_) => return Some(Event::Ended(c"an unreadable event")),
            }
            let greeting = || match ((*raw).conn.private_data, (*raw).conn.private_data_len) {
                (start, _) if start.is_null() => Vec::new(),
                (start, len) => std::slice::from_raw_parts(start.cast(), len.into()).to_vec(),
            };
            let event = match ((*raw).event, NonNull::new((*raw).id)) {
                (cm::RDMA_CM_EVENT_ADDR_RESOLVED, _) => Event::AddressResolved,
                (cm::RDMA_CM_EVENT_ROUTE_RESOLVED, _) => Event::RouteResolved,
                (cm::RDMA_CM_EVENT_CONNECT_REQUEST, Some(raw)) => {
                    let events = Arc::clone(&self.events);
                    Event::Request(Self { events, raw }, greeting())
                }
                (cm::RDMA_CM_EVENT_ESTABLISHED, _) => Event::Established(greeting()),
                (cm::RDMA_CM_EVENT_REJECTED, _) => Event::Rejected(greeting()),
                (other, _) => Event::Ended(CStr::from_ptr((functions.rdma_event_str)(other))),
            };
            (functions.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: it is ours, its queue pair is gone, and it is not used again.
        unsafe { (self.functions().rdma_destroy_id)(self.as_ptr()) };
    }
}
