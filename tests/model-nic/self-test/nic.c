#include <sys/mman.h>

#include "support.h"

struct nic nic;

void open_context(void) {
    CHECK(ibv_fork_init() == 0);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices[0] && (nic.context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    CHECK(nic.pd = ibv_alloc_pd(nic.context));
    CHECK(nic.channel = ibv_create_comp_channel(nic.context));
    CHECK(nic.cq = nic.send_cq = ibv_create_cq(nic.context, SEND_DEPTH / 2, NULL, NULL, 0));
    nic.buffers =
        mmap(NULL, DEPTH * BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

struct ibv_qp *create_qp(uint32_t inline_size) {
    struct ibv_qp_init_attr attr = {.send_cq = nic.send_cq,
                                    .recv_cq = nic.cq,
                                    .cap = {SEND_DEPTH, DEPTH, 1, 1, inline_size},
                                    .qp_type = IBV_QPT_RAW_PACKET};
    return nic.qp = ibv_create_qp(nic.pd, &attr);
}

void move_to(enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1};
    CHECK(ibv_modify_qp(nic.qp, &attr, IBV_QP_STATE | (state == IBV_QPS_INIT ? IBV_QP_PORT : 0)) ==
          0);
}

void open_nic(int receives) {
    open_context();
    CHECK(nic.mr = ibv_reg_mr(nic.pd, nic.buffers, DEPTH * BUFFER, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_cq_init_attr_ex attr = {.cqe = DEPTH,
                                       .channel = nic.channel,
                                       .wc_flags = IBV_WC_EX_WITH_BYTE_LEN |
                                                   IBV_WC_EX_WITH_FLOW_TAG |
                                                   IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
    CHECK(nic.extended = ibv_create_cq_ex(nic.context, &attr));
    nic.cq = ibv_cq_ex_to_cq(nic.extended);
    CHECK(create_qp(INLINE));
    move_to(IBV_QPS_INIT);
    for (int i = 0; i < receives; i++)
        CHECK(post_receive(buffer_at(i, BUFFER)) == 0);
    move_to(IBV_QPS_RTR);
    move_to(IBV_QPS_RTS);
}

void close_nic(void) {
    CHECK(!ibv_destroy_qp(nic.qp) && !ibv_destroy_cq(nic.cq) && !ibv_destroy_cq(nic.send_cq));
    CHECK(!ibv_destroy_comp_channel(nic.channel) && !ibv_dereg_mr(nic.mr));
    CHECK(!ibv_dealloc_pd(nic.pd) && !ibv_close_device(nic.context));
}

struct ibv_sge buffer_at(int index, uint32_t length) {
    return (struct ibv_sge){(uintptr_t)nic.buffers[index], length, nic.mr->lkey};
}

int post_receive(struct ibv_sge sge) {
    struct ibv_recv_wr *bad,
        wr = {.wr_id = (sge.addr - (uintptr_t)nic.buffers) / BUFFER, .sg_list = &sge, .num_sge = 1};
    return ibv_post_recv(nic.qp, &wr, &bad);
}

int post_send(struct ibv_sge sge, unsigned flags) {
    struct ibv_send_wr *bad,
        wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = flags};
    return ibv_post_send(nic.qp, &wr, &bad);
}

struct ipv4_rule three_tuple(uint32_t tag) {
    struct ipv4_rule rule = {
        .attr = {.size = sizeof rule, .priority = 1, .num_of_specs = 4, .port = 1},
        .eth = {IBV_FLOW_SPEC_ETH, sizeof rule.eth, .val.dst_mac = {NEAR_MAC}},
        .ip = {IBV_FLOW_SPEC_IPV4, sizeof rule.ip, .val.dst_ip = inet_addr(NEAR),
               .mask.dst_ip = -1},
        .ports = {IBV_FLOW_SPEC_UDP, sizeof rule.ports, .val.dst_port = htons(PORT),
                  .mask.dst_port = -1},
        .tag = {IBV_FLOW_SPEC_ACTION_TAG, sizeof rule.tag, tag},
    };
    memset(rule.eth.mask.dst_mac, 0xff, sizeof rule.eth.mask.dst_mac);
    return rule;
}

struct ipv4_rule five_tuple(uint32_t tag) {
    struct ipv4_rule rule = three_tuple(tag);
    rule.attr.priority = 0;
    rule.ip.val.src_ip = inet_addr(FAR);
    rule.ip.mask.src_ip = -1;
    rule.ports.val.src_port = htons(PEER_PORT);
    rule.ports.mask.src_port = -1;
    return rule;
}

struct ibv_flow *install(struct ipv4_rule rule) {
    return ibv_create_flow(nic.qp, &rule.attr);
}

bool try_receive(struct received *received) {
    struct ibv_cq_ex *cq = nic.extended;
    if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT)
        return false;
    *received = (struct received){.status = cq->status,
                                  .bytes = nic.buffers[cq->wr_id],
                                  .index = cq->wr_id,
                                  .length = ibv_wc_read_byte_len(cq),
                                  .tag = ibv_wc_read_flow_tag(cq),
                                  .flags = ibv_wc_read_wc_flags(cq),
                                  .time = ibv_wc_read_completion_wallclock_ns(cq)};
    ibv_end_poll(cq);
    return true;
}

struct received receive(void) {
    struct received received;
    for (int waited = 0; !try_receive(&received); waited++, usleep(1000))
        CHECK(waited < PATIENCE_MS);
    return received;
}

enum ibv_wc_status send_status(void) {
    struct ibv_wc wc;
    CHECK(ibv_poll_cq(nic.send_cq, 1, &wc) == 1);
    return wc.status;
}

enum ibv_event_type next_event(void) {
    struct ibv_async_event event;
    CHECK(is_readable(nic.context->async_fd, PATIENCE_MS));
    CHECK(ibv_get_async_event(nic.context, &event) == 0);
    ibv_ack_async_event(&event);
    return event.event_type;
}

uint32_t number_in(struct received frame) {
    uint32_t number;
    CHECK(frame.status == IBV_WC_SUCCESS);
    memcpy(&number, frame.bytes + PAYLOAD, 4);
    return number;
}
