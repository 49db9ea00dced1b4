/* What the device says about itself, its port and its GID table. */
#include "model.h"

/* Each interface has a RoCE v1 entry and a v2 entry. */
enum { GID_TABLE_LENGTH = 2 * (1 + MAX_UPPERS), PHYSICAL_DISABLED = 3, PHYSICAL_UP = 5 };

enum { MELLANOX = 0x02c9, CONNECTX_3 = 0x1003, CONNECTX_5 = 0x1017 };

/* Limited membership of the interface's partition comes before full membership. */
static const uint16_t PARTITION_KEYS[] = {
    0xffff, PARTITION_KEY & 0x7fff, [PARTITION_INDEX] = PARTITION_KEY};

/* The caller's structure may be older or newer than the header's. */
static void copy_out(void *target, size_t target_size, const void *source, size_t source_size) {
    memset(target, 0, target_size);
    memcpy(target, source, MIN(target_size, source_size));
}

int query_device_ex(struct ibv_context *public, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size) {
    ENTER(public);
    REQUIRE(!input || !input->comp_mask, "query_device_ex: the input's comp_mask is not 0");
    REQUIRE(size >= sizeof attr->orig_attr, "query_device_ex: %zu bytes are too few", size);
    bool has_checksums = !refuses(REFUSE_CHECKSUMS), has_clock = !refuses(REFUSE_TIMESTAMPS);
    unsigned flags = (refuses(REFUSE_STEERING) ? 0 : IBV_DEVICE_MANAGED_FLOW_STEERING) |
                     (has_checksums ? IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_UD_IP_CSUM : 0);
    struct ibv_device_attr_ex device = {
        .orig_attr = {.fw_ver = "model",
                      .vendor_id = MELLANOX,
                      .vendor_part_id = refuses(REFUSE_SOURCE_QPN) ? CONNECTX_3 : CONNECTX_5,
                      .max_mr_size = UINT64_MAX,
                      .page_size_cap = ~0xfffull,
                      .max_qp = 1024,
                      .max_qp_wr = MAX_QUEUE_LENGTH,
                      .device_cap_flags = flags,
                      .max_sge = MAX_SGE,
                      .max_cq = 1024,
                      .max_cqe = MAX_CQE - 1,
                      .max_mr = 1024,
                      .max_pd = 1024,
                      .max_mcast_grp = 1024,
                      .max_total_mcast_qp_attach = 1024,
                      .phys_port_cnt = 1},
        .completion_timestamp_mask = has_clock ? INT64_MAX : 0,
        .hca_core_clock = has_clock ? CLOCK_KHZ : 0,
        .device_cap_flags_ex = flags,
        .raw_packet_caps = has_checksums ? IBV_RAW_PACKET_CAP_IP_CSUM : 0,
        .phys_port_cnt_ex = 1,
    };
    copy_out(attr, size, &device, sizeof device);
    return context->is_dead ? EIO : 0;
}

int ibv_query_device(struct ibv_context *public, struct ibv_device_attr *attr) {
    return query_device_ex(public, NULL, (struct ibv_device_attr_ex *)attr, sizeof *attr);
}

int query_port(struct ibv_context *public, uint8_t port, struct ibv_port_attr *attr, size_t size) {
    ENTER(public);
    if (port != PORT)
        return EINVAL;
    follow_link(context);
    struct ibv_port_attr state = {
        .state = context->is_port_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_1024,
        .gid_tbl_len = GID_TABLE_LENGTH,
        .max_msg_sz = 1 << 30,
        .pkey_tbl_len = 1,
        .phys_state = context->is_port_up ? PHYSICAL_UP : PHYSICAL_DISABLED,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
    };
    if (is_infiniband()) {
        state.link_layer = IBV_LINK_LAYER_INFINIBAND;
        state.active_mtu = IBV_MTU_2048;
        state.pkey_tbl_len = COUNT_OF(PARTITION_KEYS);
        state.lid = OWN_LID;
    }
    copy_out(attr, size, &state, sizeof state);
    return context->is_dead ? EIO : 0;
}

/* The exported function fills in only the fields of its time. */
int(ibv_query_port)(struct ibv_context *public, uint8_t port, struct _compat_ibv_port_attr *attr) {
    return query_port(public, port, (struct ibv_port_attr *)attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

static unsigned gid_count(const struct link *link) { return 2 * (1 + link->upper_count); }

/* The GID is the link-local address that follows from the MAC address. */
static void write_gid(const struct link *link, unsigned index, void *entry, size_t size) {
    REQUIRE(size >= sizeof(struct ibv_gid_entry), "a GID entry of %zu bytes is too small", size);
    struct ibv_gid_entry gid = {
        .gid = host_station(link->address).gid,
        .gid_index = index,
        .port_num = PORT,
        .gid_type = index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1,
        .ndev_ifindex = index < 2 ? link->index : link->upper_indexes[index / 2 - 1],
    };
    if (is_infiniband()) {
        gid.gid_type = IBV_GID_TYPE_IB;
        gid.ndev_ifindex = 0;
    }
    copy_out(entry, size, &gid, sizeof gid);
}

int _ibv_query_gid_ex(struct ibv_context *public, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    ENTER(public);
    if (flags || port != PORT || index >= GID_TABLE_LENGTH)
        return EINVAL;
    struct link link;
    int result = describe_link(context->index, &link);
    if (result < 0)
        return -result;
    if (index >= gid_count(&link))
        return ENODATA;
    write_gid(&link, index, entry, size);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *public, struct ibv_gid_entry *entries,
                             size_t capacity, uint32_t flags, size_t size) {
    ENTER(public);
    struct link link;
    int result = describe_link(context->index, &link);
    if (result < 0)
        return result;
    if (flags || capacity < gid_count(&link))
        return -EINVAL;
    for (unsigned i = 0; i < gid_count(&link); i++)
        write_gid(&link, i, (char *)entries + i * size, size);
    return gid_count(&link);
}

int ibv_query_gid(struct ibv_context *public, uint8_t port, int index, union ibv_gid *gid) {
    struct ibv_gid_entry entry = {0};
    int error = _ibv_query_gid_ex(public, port, index, &entry, 0, sizeof entry);
    *gid = entry.gid;
    return error && error != ENODATA ? -1 : 0;
}

int ibv_query_pkey(struct ibv_context *public, uint8_t port, int index, __be16 *key) {
    ENTER(public);
    if (port != PORT || (size_t)index >= (is_infiniband() ? COUNT_OF(PARTITION_KEYS) : 1))
        return -1;
    *key = htobe16(PARTITION_KEYS[index]);
    return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_SUCCESS:
        return "success";
    case IBV_WC_LOC_LEN_ERR:
        return "local length error";
    case IBV_WC_LOC_QP_OP_ERR:
        return "local queue pair operation error";
    case IBV_WC_WR_FLUSH_ERR:
        return "flushed";
    default:
        return "unknown";
    }
}
