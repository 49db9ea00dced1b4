//! Parts of <rdma/rdma_cma.h>. Structures that only the library makes end after the last field
//! that we read.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use zerocopy::FromZeros;

use crate::ring::verbs::bindings::{ibv_context, ibv_pd, ibv_qp, ibv_qp_init_attr};

pub const RDMA_CM_EVENT_ADDR_RESOLVED: c_uint = 0;
pub const RDMA_CM_EVENT_ROUTE_RESOLVED: c_uint = 2;
pub const RDMA_CM_EVENT_CONNECT_REQUEST: c_uint = 4;
pub const RDMA_CM_EVENT_REJECTED: c_uint = 8;
pub const RDMA_CM_EVENT_ESTABLISHED: c_uint = 9;
pub const RDMA_PS_TCP: c_uint = 0x0106;
pub const RDMA_OPTION_ID: c_int = 0;
pub const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;

#[repr(C)]
pub struct rdma_event_channel {
    pub fd: c_int,
}

#[repr(C)]
pub struct rdma_cm_id {
    pub verbs: *mut ibv_context,
    pub channel: *mut rdma_event_channel,
    pub context: *mut c_void,
    pub qp: *mut ibv_qp,
    /// These two begin `route.addr`.
    pub src_addr: libc::sockaddr_storage,
    pub dst_addr: libc::sockaddr_storage,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct rdma_conn_param {
    pub private_data: *const c_void,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[repr(C)]
pub struct rdma_cm_event {
    pub id: *mut rdma_cm_id,
    pub listen_id: *mut rdma_cm_id,
    pub event: c_uint,
    pub status: c_int,
    pub conn: rdma_conn_param,
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            /// `library` must be librdmacm, and outlive every call.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the header's for that name.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

type Id = *mut rdma_cm_id;
type Address = *const libc::sockaddr;

functions! {
    fn rdma_get_devices(*mut c_int) -> *mut *mut ibv_context;
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(*mut rdma_event_channel);
    fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    fn rdma_event_str(c_uint) -> *const c_char;
    fn rdma_create_id(*mut rdma_event_channel, *mut Id, *mut c_void, c_uint) -> c_int;
    fn rdma_destroy_id(Id) -> c_int;
    fn rdma_set_option(Id, c_int, c_int, *mut c_void, usize) -> c_int;
    fn rdma_bind_addr(Id, Address) -> c_int;
    fn rdma_listen(Id, c_int) -> c_int;
    fn rdma_resolve_addr(Id, Address, Address, c_int) -> c_int;
    fn rdma_resolve_route(Id, c_int) -> c_int;
    fn rdma_create_qp(Id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
    fn rdma_destroy_qp(Id);
    fn rdma_connect(Id, *mut rdma_conn_param) -> c_int;
    fn rdma_accept(Id, *mut rdma_conn_param) -> c_int;
    fn rdma_reject(Id, *const c_void, u8) -> c_int;
    fn rdma_disconnect(Id) -> c_int;
}
