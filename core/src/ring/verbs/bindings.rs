//! Parts of <infiniband/verbs.h>, from rdma-core (GPL-2.0 or the OpenIB.org BSD licence).
//! Written by generate-bindings.sh: do not edit.

#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use zerocopy::FromZeros;

pub const IBV_TRANSPORT_IWARP: c_int = 1;
pub const IBV_DEVICE_UD_IP_CSUM: c_uint = 262144;
pub const IBV_DEVICE_RAW_IP_CSUM: c_uint = 67108864;
pub const IBV_DEVICE_MANAGED_FLOW_STEERING: c_uint = 536870912;
pub const IBV_FORK_DISABLED: c_uint = 0;
pub const IBV_RAW_PACKET_CAP_IP_CSUM: c_uint = 4;
pub const IBV_PORT_ACTIVE: c_uint = 4;
pub const IBV_LINK_LAYER_ETHERNET: c_uint = 2;
pub const IBV_EVENT_CQ_ERR: c_uint = 0;
pub const IBV_EVENT_QP_FATAL: c_uint = 1;
pub const IBV_EVENT_QP_REQ_ERR: c_uint = 2;
pub const IBV_EVENT_QP_ACCESS_ERR: c_uint = 3;
pub const IBV_EVENT_DEVICE_FATAL: c_uint = 8;
pub const IBV_EVENT_PORT_ERR: c_uint = 10;
pub const IBV_EVENT_LID_CHANGE: c_uint = 11;
pub const IBV_EVENT_PKEY_CHANGE: c_uint = 12;
pub const IBV_EVENT_SM_CHANGE: c_uint = 13;
pub const IBV_EVENT_CLIENT_REREGISTER: c_uint = 17;
pub const IBV_EVENT_GID_CHANGE: c_uint = 18;
pub const IBV_WC_SUCCESS: c_uint = 0;
pub const IBV_WC_LOC_LEN_ERR: c_uint = 1;
pub const IBV_WC_LOC_PROT_ERR: c_uint = 4;
pub const IBV_WC_WR_FLUSH_ERR: c_uint = 5;
pub const IBV_WC_LOC_ACCESS_ERR: c_uint = 8;
pub const IBV_WC_REM_INV_REQ_ERR: c_uint = 9;
pub const IBV_WC_REM_ACCESS_ERR: c_uint = 10;
pub const IBV_WC_REM_OP_ERR: c_uint = 11;
pub const IBV_WC_RETRY_EXC_ERR: c_uint = 12;
pub const IBV_WC_RNR_RETRY_EXC_ERR: c_uint = 13;
pub const IBV_WC_EX_WITH_BYTE_LEN: c_uint = 1;
pub const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP: c_uint = 128;
pub const IBV_WC_EX_WITH_FLOW_TAG: c_uint = 512;
pub const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK: c_uint = 2048;
pub const IBV_WC_GRH: c_uint = 1;
pub const IBV_WC_IP_CSUM_OK: c_uint = 4;
pub const IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
pub const IBV_ACCESS_REMOTE_WRITE: c_uint = 2;
pub const IBV_QPT_RC: c_uint = 2;
pub const IBV_QPT_UD: c_uint = 4;
pub const IBV_QPT_RAW_PACKET: c_uint = 8;
pub const IBV_QP_INIT_ATTR_PD: c_uint = 1;
pub const IBV_QP_INIT_ATTR_CREATE_FLAGS: c_uint = 4;
pub const IBV_QP_CREATE_SOURCE_QPN: c_uint = 1024;
pub const IBV_QP_STATE: c_uint = 1;
pub const IBV_QP_PKEY_INDEX: c_uint = 16;
pub const IBV_QP_PORT: c_uint = 32;
pub const IBV_QP_QKEY: c_uint = 64;
pub const IBV_QP_SQ_PSN: c_uint = 65536;
pub const IBV_QPS_INIT: c_uint = 1;
pub const IBV_QPS_RTR: c_uint = 2;
pub const IBV_QPS_RTS: c_uint = 3;
pub const IBV_QPS_ERR: c_uint = 6;
pub const IBV_WR_RDMA_WRITE: c_uint = 0;
pub const IBV_WR_SEND: c_uint = 2;
pub const IBV_SEND_SIGNALED: c_uint = 2;
pub const IBV_SEND_INLINE: c_uint = 8;
pub const IBV_SEND_IP_CSUM: c_uint = 16;
pub const IBV_FLOW_ATTR_FLAGS_DONT_TRAP: c_uint = 2;
pub const IBV_FLOW_ATTR_NORMAL: c_uint = 0;
pub const IBV_FLOW_SPEC_ETH: c_uint = 32;
pub const IBV_FLOW_SPEC_IPV4: c_uint = 48;
pub const IBV_FLOW_SPEC_IPV6: c_uint = 49;
pub const IBV_FLOW_SPEC_TCP: c_uint = 64;
pub const IBV_FLOW_SPEC_UDP: c_uint = 65;
pub const IBV_FLOW_SPEC_ACTION_TAG: c_uint = 4096;
pub const IBV_CQ_INIT_ATTR_MASK_FLAGS: c_uint = 1;
pub const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: c_uint = 1;

pub type ibv_get_device_list = unsafe extern "C" fn(num_devices: *mut c_int) -> *mut *mut ibv_device;
pub type ibv_free_device_list = unsafe extern "C" fn(list: *mut *mut ibv_device);
pub type ibv_open_device = unsafe extern "C" fn(device: *mut ibv_device) -> *mut ibv_context;
pub type ibv_close_device = unsafe extern "C" fn(context: *mut ibv_context) -> c_int;
pub type ibv_import_device = unsafe extern "C" fn(cmd_fd: c_int) -> *mut ibv_context;
pub type ibv_get_async_event = unsafe extern "C" fn(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
pub type ibv_ack_async_event = unsafe extern "C" fn(event: *mut ibv_async_event);
pub type ibv_query_device = unsafe extern "C" fn(context: *mut ibv_context, device_attr: *mut ibv_device_attr) -> c_int;
pub type ibv_query_port = unsafe extern "C" fn(context: *mut ibv_context, port_num: u8, port_attr: *mut c_void) -> c_int;
pub type ibv_query_gid = unsafe extern "C" fn(context: *mut ibv_context, port_num: u8, index: c_int, gid: *mut ibv_gid) -> c_int;
pub type _ibv_query_gid_table = unsafe extern "C" fn(context: *mut ibv_context, entries: *mut ibv_gid_entry, max_entries: usize, flags: c_uint, entry_size: usize) -> isize;
pub type ibv_query_pkey = unsafe extern "C" fn(context: *mut ibv_context, port_num: u8, index: c_int, pkey: *mut u16) -> c_int;
pub type ibv_alloc_pd = unsafe extern "C" fn(context: *mut ibv_context) -> *mut ibv_pd;
pub type ibv_dealloc_pd = unsafe extern "C" fn(pd: *mut ibv_pd) -> c_int;
pub type ibv_reg_mr = unsafe extern "C" fn(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr;
pub type ibv_dereg_mr = unsafe extern "C" fn(mr: *mut ibv_mr) -> c_int;
pub type ibv_create_comp_channel = unsafe extern "C" fn(context: *mut ibv_context) -> *mut ibv_comp_channel;
pub type ibv_destroy_comp_channel = unsafe extern "C" fn(channel: *mut ibv_comp_channel) -> c_int;
pub type ibv_create_cq = unsafe extern "C" fn(context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: c_int) -> *mut ibv_cq;
pub type ibv_destroy_cq = unsafe extern "C" fn(cq: *mut ibv_cq) -> c_int;
pub type ibv_get_cq_event = unsafe extern "C" fn(channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void) -> c_int;
pub type ibv_ack_cq_events = unsafe extern "C" fn(cq: *mut ibv_cq, nevents: c_uint);
pub type ibv_create_qp = unsafe extern "C" fn(pd: *mut ibv_pd, qp_init_attr: *mut ibv_qp_init_attr) -> *mut ibv_qp;
pub type ibv_modify_qp = unsafe extern "C" fn(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, attr_mask: c_int) -> c_int;
pub type ibv_destroy_qp = unsafe extern "C" fn(qp: *mut ibv_qp) -> c_int;
pub type ibv_create_ah = unsafe extern "C" fn(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah;
pub type ibv_destroy_ah = unsafe extern "C" fn(ah: *mut ibv_ah) -> c_int;
pub type ibv_attach_mcast = unsafe extern "C" fn(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
pub type ibv_detach_mcast = unsafe extern "C" fn(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int;
pub type ibv_fork_init = unsafe extern "C" fn() -> c_int;
pub type ibv_is_fork_initialized = unsafe extern "C" fn() -> c_uint;

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_gid {
    pub raw: [u8; 16usize],
    pub global: ibv_gid__bindgen_ty_1,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_gid__bindgen_ty_1 {
    pub subnet_prefix: u64,
    pub interface_id: u64,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_gid_entry {
    pub gid: ibv_gid,
    pub gid_index: c_uint,
    pub port_num: c_uint,
    pub gid_type: c_uint,
    pub ndev_ifindex: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_device_attr {
    pub fw_ver: [c_char; 64usize],
    pub node_guid: u64,
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: c_uint,
    pub vendor_part_id: c_uint,
    pub hw_ver: c_uint,
    pub max_qp: c_int,
    pub max_qp_wr: c_int,
    pub device_cap_flags: c_uint,
    pub max_sge: c_int,
    pub max_sge_rd: c_int,
    pub max_cq: c_int,
    pub max_cqe: c_int,
    pub max_mr: c_int,
    pub max_pd: c_int,
    pub max_qp_rd_atom: c_int,
    pub max_ee_rd_atom: c_int,
    pub max_res_rd_atom: c_int,
    pub max_qp_init_rd_atom: c_int,
    pub max_ee_init_rd_atom: c_int,
    pub atomic_cap: c_uint,
    pub max_ee: c_int,
    pub max_rdd: c_int,
    pub max_mw: c_int,
    pub max_raw_ipv6_qp: c_int,
    pub max_raw_ethy_qp: c_int,
    pub max_mcast_grp: c_int,
    pub max_mcast_qp_attach: c_int,
    pub max_total_mcast_qp_attach: c_int,
    pub max_ah: c_int,
    pub max_fmr: c_int,
    pub max_map_per_fmr: c_int,
    pub max_srq: c_int,
    pub max_srq_wr: c_int,
    pub max_srq_sge: c_int,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_odp_caps {
    pub general_caps: u64,
    pub per_transport_caps: ibv_odp_caps__bindgen_ty_1,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_odp_caps__bindgen_ty_1 {
    pub rc_odp_caps: c_uint,
    pub uc_odp_caps: c_uint,
    pub ud_odp_caps: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_tso_caps {
    pub max_tso: c_uint,
    pub supported_qpts: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_rss_caps {
    pub supported_qpts: c_uint,
    pub max_rwq_indirection_tables: c_uint,
    pub max_rwq_indirection_table_size: c_uint,
    pub rx_hash_fields_mask: u64,
    pub rx_hash_function: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_packet_pacing_caps {
    pub qp_rate_limit_min: c_uint,
    pub qp_rate_limit_max: c_uint,
    pub supported_qpts: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_tm_caps {
    pub max_rndv_hdr_size: c_uint,
    pub max_num_tags: c_uint,
    pub flags: c_uint,
    pub max_ops: c_uint,
    pub max_sge: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_cq_moderation_caps {
    pub max_cq_count: u16,
    pub max_cq_period: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_pci_atomic_caps {
    pub fetch_add: u16,
    pub swap: u16,
    pub compare_swap: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_device_attr_ex {
    pub orig_attr: ibv_device_attr,
    pub comp_mask: c_uint,
    pub odp_caps: ibv_odp_caps,
    pub completion_timestamp_mask: u64,
    pub hca_core_clock: u64,
    pub device_cap_flags_ex: u64,
    pub tso_caps: ibv_tso_caps,
    pub rss_caps: ibv_rss_caps,
    pub max_wq_type_rq: c_uint,
    pub packet_pacing_caps: ibv_packet_pacing_caps,
    pub raw_packet_caps: c_uint,
    pub tm_caps: ibv_tm_caps,
    pub cq_mod_caps: ibv_cq_moderation_caps,
    pub max_dm_size: u64,
    pub pci_atomic_caps: ibv_pci_atomic_caps,
    pub xrc_odp_caps: c_uint,
    pub phys_port_cnt_ex: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_port_attr {
    pub state: c_uint,
    pub max_mtu: c_uint,
    pub active_mtu: c_uint,
    pub gid_tbl_len: c_int,
    pub port_cap_flags: c_uint,
    pub max_msg_sz: c_uint,
    pub bad_pkey_cntr: c_uint,
    pub qkey_viol_cntr: c_uint,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    pub port_cap_flags2: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_async_event {
    pub element: ibv_async_event__bindgen_ty_1,
    pub event_type: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_async_event__bindgen_ty_1 {
    pub cq: *mut ibv_cq,
    pub qp: *mut ibv_qp,
    pub srq: *mut c_void,
    pub wq: *mut c_void,
    pub port_num: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: c_uint,
    pub opcode: c_uint,
    pub vendor_err: c_uint,
    pub byte_len: c_uint,
    pub __bindgen_anon_1: ibv_wc__bindgen_ty_1,
    pub qp_num: c_uint,
    pub src_qp: c_uint,
    pub wc_flags: c_uint,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_wc__bindgen_ty_1 {
    pub imm_data: c_uint,
    pub invalidated_rkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_mw_bind_info {
    pub mr: *mut ibv_mr,
    pub addr: u64,
    pub length: u64,
    pub mw_access_flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_pd {
    pub context: *mut ibv_context,
    pub handle: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_mr {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub addr: *mut c_void,
    pub length: usize,
    pub handle: c_uint,
    pub lkey: c_uint,
    pub rkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_global_route {
    pub dgid: ibv_gid,
    pub flow_label: c_uint,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_qp_cap {
    pub max_send_wr: c_uint,
    pub max_recv_wr: c_uint,
    pub max_send_sge: c_uint,
    pub max_recv_sge: c_uint,
    pub max_inline_data: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_qp_init_attr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_rx_hash_conf {
    pub rx_hash_function: u8,
    pub rx_hash_key_len: u8,
    pub rx_hash_key: *mut u8,
    pub rx_hash_fields_mask: u64,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_qp_init_attr_ex {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
    pub comp_mask: c_uint,
    pub pd: *mut ibv_pd,
    pub xrcd: *mut c_void,
    pub create_flags: c_uint,
    pub max_tso_header: u16,
    pub rwq_ind_tbl: *mut c_void,
    pub rx_hash_conf: ibv_rx_hash_conf,
    pub source_qpn: c_uint,
    pub send_ops_flags: u64,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_qp_attr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    pub path_mtu: c_uint,
    pub path_mig_state: c_uint,
    pub qkey: c_uint,
    pub rq_psn: c_uint,
    pub sq_psn: c_uint,
    pub dest_qp_num: c_uint,
    pub qp_access_flags: c_uint,
    pub cap: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    pub alt_ah_attr: ibv_ah_attr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: c_uint,
    pub lkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    pub next: *mut ibv_send_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub __bindgen_anon_1: ibv_send_wr__bindgen_ty_1,
    pub wr: ibv_send_wr__bindgen_ty_2,
    pub qp_type: ibv_send_wr__bindgen_ty_3,
    pub __bindgen_anon_2: ibv_send_wr__bindgen_ty_4,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_send_wr__bindgen_ty_1 {
    pub imm_data: c_uint,
    pub invalidate_rkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_send_wr__bindgen_ty_2 {
    pub rdma: ibv_send_wr__bindgen_ty_2__bindgen_ty_1,
    pub atomic: ibv_send_wr__bindgen_ty_2__bindgen_ty_2,
    pub ud: ibv_send_wr__bindgen_ty_2__bindgen_ty_3,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
    pub remote_addr: u64,
    pub rkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
    pub ah: *mut ibv_ah,
    pub remote_qpn: c_uint,
    pub remote_qkey: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_send_wr__bindgen_ty_3 {
    pub xrc: ibv_send_wr__bindgen_ty_3__bindgen_ty_1,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_3__bindgen_ty_1 {
    pub remote_srqn: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub union ibv_send_wr__bindgen_ty_4 {
    pub bind_mw: ibv_send_wr__bindgen_ty_4__bindgen_ty_1,
    pub tso: ibv_send_wr__bindgen_ty_4__bindgen_ty_2,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_4__bindgen_ty_1 {
    pub mw: *mut c_void,
    pub rkey: c_uint,
    pub bind_info: ibv_mw_bind_info,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_send_wr__bindgen_ty_4__bindgen_ty_2 {
    pub hdr: *mut c_void,
    pub hdr_sz: u16,
    pub mss: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

#[repr(C)]
pub struct ibv_qp {
    pub context: *mut ibv_context,
    pub qp_context: *mut c_void,
    pub pd: *mut ibv_pd,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub handle: c_uint,
    pub qp_num: c_uint,
    pub state: c_uint,
    pub qp_type: c_uint,
    pub mutex: libc::pthread_mutex_t,
    pub cond: libc::pthread_cond_t,
    pub events_completed: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_comp_channel {
    pub context: *mut ibv_context,
    pub fd: c_int,
    pub refcnt: c_int,
}

#[repr(C)]
pub struct ibv_cq {
    pub context: *mut ibv_context,
    pub channel: *mut ibv_comp_channel,
    pub cq_context: *mut c_void,
    pub handle: c_uint,
    pub cqe: c_int,
    pub mutex: libc::pthread_mutex_t,
    pub cond: libc::pthread_cond_t,
    pub comp_events_completed: c_uint,
    pub async_events_completed: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_poll_cq_attr {
    pub comp_mask: c_uint,
}

#[repr(C)]
pub struct ibv_cq_ex {
    pub context: *mut ibv_context,
    pub channel: *mut ibv_comp_channel,
    pub cq_context: *mut c_void,
    pub handle: c_uint,
    pub cqe: c_int,
    pub mutex: libc::pthread_mutex_t,
    pub cond: libc::pthread_cond_t,
    pub comp_events_completed: c_uint,
    pub async_events_completed: c_uint,
    pub comp_mask: c_uint,
    pub status: c_uint,
    pub wr_id: u64,
    pub start_poll: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int>,
    pub next_poll: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> c_int>,
    pub end_poll: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex)>,
    pub read_opcode: usize,
    pub read_vendor_err: usize,
    pub read_byte_len: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> c_uint>,
    pub read_imm_data: usize,
    pub read_qp_num: usize,
    pub read_src_qp: usize,
    pub read_wc_flags: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> c_uint>,
    pub read_slid: usize,
    pub read_sl: usize,
    pub read_dlid_path_bits: usize,
    pub read_completion_ts: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> u64>,
    pub read_cvlan: usize,
    pub read_flow_tag: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> c_uint>,
    pub read_tm_info: usize,
    pub read_completion_wallclock_ns: Option<unsafe extern "C" fn(current: *mut ibv_cq_ex) -> u64>,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_ah {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub handle: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_eth_filter {
    pub dst_mac: [u8; 6usize],
    pub src_mac: [u8; 6usize],
    pub ether_type: u16,
    pub vlan_tag: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_spec_eth {
    pub type_: c_uint,
    pub size: u16,
    pub val: ibv_flow_eth_filter,
    pub mask: ibv_flow_eth_filter,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_ipv4_filter {
    pub src_ip: c_uint,
    pub dst_ip: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_spec_ipv4 {
    pub type_: c_uint,
    pub size: u16,
    pub val: ibv_flow_ipv4_filter,
    pub mask: ibv_flow_ipv4_filter,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_ipv6_filter {
    pub src_ip: [u8; 16usize],
    pub dst_ip: [u8; 16usize],
    pub flow_label: c_uint,
    pub next_hdr: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_spec_ipv6 {
    pub type_: c_uint,
    pub size: u16,
    pub val: ibv_flow_ipv6_filter,
    pub mask: ibv_flow_ipv6_filter,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_tcp_udp_filter {
    pub dst_port: u16,
    pub src_port: u16,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_spec_tcp_udp {
    pub type_: c_uint,
    pub size: u16,
    pub val: ibv_flow_tcp_udp_filter,
    pub mask: ibv_flow_tcp_udp_filter,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_spec_action_tag {
    pub type_: c_uint,
    pub size: u16,
    pub tag_id: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow_attr {
    pub comp_mask: c_uint,
    pub type_: c_uint,
    pub size: u16,
    pub priority: u16,
    pub num_of_specs: u8,
    pub port: u8,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_flow {
    pub comp_mask: c_uint,
    pub context: *mut ibv_context,
    pub handle: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct _ibv_device_ops {
    pub _dummy1: usize,
    pub _dummy2: usize,
}

#[repr(C)]
pub struct ibv_device {
    pub _ops: _ibv_device_ops,
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [c_char; 64usize],
    pub dev_name: [c_char; 64usize],
    pub dev_path: [c_char; 256usize],
    pub ibdev_path: [c_char; 256usize],
}

#[repr(C)]
pub struct ibv_context_ops {
    pub _compat_query_device: usize,
    pub _compat_query_port: usize,
    pub _compat_alloc_pd: usize,
    pub _compat_dealloc_pd: usize,
    pub _compat_reg_mr: usize,
    pub _compat_rereg_mr: usize,
    pub _compat_dereg_mr: usize,
    pub alloc_mw: usize,
    pub bind_mw: usize,
    pub dealloc_mw: usize,
    pub _compat_create_cq: usize,
    pub poll_cq: Option<unsafe extern "C" fn(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int>,
    pub req_notify_cq: Option<unsafe extern "C" fn(cq: *mut ibv_cq, solicited_only: c_int) -> c_int>,
    pub _compat_cq_event: usize,
    pub _compat_resize_cq: usize,
    pub _compat_destroy_cq: usize,
    pub _compat_create_srq: usize,
    pub _compat_modify_srq: usize,
    pub _compat_query_srq: usize,
    pub _compat_destroy_srq: usize,
    pub post_srq_recv: usize,
    pub _compat_create_qp: usize,
    pub _compat_query_qp: usize,
    pub _compat_modify_qp: usize,
    pub _compat_destroy_qp: usize,
    pub post_send: Option<unsafe extern "C" fn(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad_wr: *mut *mut ibv_send_wr) -> c_int>,
    pub post_recv: Option<unsafe extern "C" fn(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad_wr: *mut *mut ibv_recv_wr) -> c_int>,
    pub _compat_create_ah: usize,
    pub _compat_destroy_ah: usize,
    pub _compat_attach_mcast: usize,
    pub _compat_detach_mcast: usize,
    pub _compat_async_event: usize,
}

#[repr(C)]
pub struct ibv_context {
    pub device: *mut ibv_device,
    pub ops: ibv_context_ops,
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
    pub mutex: libc::pthread_mutex_t,
    pub abi_compat: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy, FromZeros)]
pub struct ibv_cq_init_attr_ex {
    pub cqe: c_uint,
    pub cq_context: *mut c_void,
    pub channel: *mut ibv_comp_channel,
    pub comp_vector: c_uint,
    pub wc_flags: u64,
    pub comp_mask: c_uint,
    pub flags: c_uint,
    pub parent_domain: *mut ibv_pd,
}

#[repr(C)]
pub struct verbs_context {
    pub query_port: Option<unsafe extern "C" fn(context: *mut ibv_context, port_num: u8, port_attr: *mut ibv_port_attr, port_attr_len: usize) -> c_int>,
    pub advise_mr: usize,
    pub alloc_null_mr: usize,
    pub read_counters: usize,
    pub attach_counters_point_flow: usize,
    pub create_counters: usize,
    pub destroy_counters: usize,
    pub reg_dm_mr: usize,
    pub alloc_dm: usize,
    pub free_dm: usize,
    pub modify_flow_action_esp: usize,
    pub destroy_flow_action: usize,
    pub create_flow_action_esp: usize,
    pub modify_qp_rate_limit: usize,
    pub alloc_parent_domain: usize,
    pub dealloc_td: usize,
    pub alloc_td: usize,
    pub modify_cq: usize,
    pub post_srq_ops: usize,
    pub destroy_rwq_ind_table: usize,
    pub create_rwq_ind_table: usize,
    pub destroy_wq: usize,
    pub modify_wq: usize,
    pub create_wq: usize,
    pub query_rt_values: usize,
    pub create_cq_ex: Option<unsafe extern "C" fn(context: *mut ibv_context, init_attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex>,
    pub priv_: *mut c_void,
    pub query_device_ex: Option<unsafe extern "C" fn(context: *mut ibv_context, input: *const c_void, attr: *mut ibv_device_attr_ex, attr_size: usize) -> c_int>,
    pub ibv_destroy_flow: Option<unsafe extern "C" fn(flow: *mut ibv_flow) -> c_int>,
    pub ABI_placeholder2: usize,
    pub ibv_create_flow: Option<unsafe extern "C" fn(qp: *mut ibv_qp, flow_attr: *mut ibv_flow_attr) -> *mut ibv_flow>,
    pub ABI_placeholder1: usize,
    pub open_qp: usize,
    pub create_qp_ex: Option<unsafe extern "C" fn(context: *mut ibv_context, qp_init_attr_ex: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp>,
    pub get_srq_num: usize,
    pub create_srq_ex: usize,
    pub open_xrcd: usize,
    pub close_xrcd: usize,
    pub _ABI_placeholder3: u64,
    pub sz: usize,
    pub context: ibv_context,
}
