/* Refusals, injections and real faults. */
#include "support.h"

static bool refuses_cq_with(uint64_t fields) {
    struct ibv_cq_init_attr_ex attr = {.cqe = 4, .wc_flags = fields};
    return !ibv_create_cq_ex(nic.context, &attr) && errno == EOPNOTSUPP;
}

CASE(refuses_features, .refuse = "flow-tags,wall-clock,checksums,inline,memory=4096") {
    open_context();
    CHECK(refuses_cq_with(IBV_WC_EX_WITH_FLOW_TAG));
    CHECK(refuses_cq_with(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK));
    CHECK(!refuses_cq_with(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP));
    struct ibv_device_attr_ex device;
    CHECK(ibv_query_device_ex(nic.context, NULL, &device) == 0 && device.hca_core_clock);
    CHECK(!(device.orig_attr.device_cap_flags & IBV_DEVICE_RAW_IP_CSUM));
    CHECK(!ibv_reg_mr(nic.pd, nic.buffers, 4097, 0) && errno == ENOMEM);
    CHECK(ibv_reg_mr(nic.pd, nic.buffers, 4096, 0));
    CHECK(!create_qp(INLINE) && errno == EINVAL && create_qp(0));
}

CASE(refuses_queues, .refuse = "extended-cq,raw-qp") {
    open_context();
    CHECK(refuses_cq_with(0) && !create_qp(0) && errno == EOPNOTSUPP);
}

CASE(refuses_permission, .refuse = "timestamps,raw-qp-permission") {
    open_context();
    CHECK(refuses_cq_with(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) && !create_qp(0) && errno == EPERM);
}

CASE(refuses_rules, .refuse = "rules=1,ipv6-rules,dont-trap") {
    open_nic(0);
    struct ipv4_rule shared = three_tuple(1), ipv6 = three_tuple(1);
    shared.attr.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    CHECK(!install(shared) && errno == EOPNOTSUPP);
    ipv6.attr.num_of_specs = 1;
    ipv6.attr.size = offsetof(struct ipv4_rule, ip);
    ipv6.eth.val.ether_type = htons(0x86dd);
    ipv6.eth.mask.ether_type = -1;
    CHECK(!install(ipv6) && errno == EOPNOTSUPP);
    struct ibv_flow *only = install(three_tuple(1));
    CHECK(!install(five_tuple(2)) && errno == ENOMEM);
    CHECK(ibv_destroy_flow(only) == 0 && install(five_tuple(2)));
}

CASE(injects_a_receive_error, .inject = "receive-error=1") {
    int peer = peer_socket(NEAR);
    open_nic(3);
    CHECK(install(three_tuple(1)) && send(peer, "", 0, 0) == 0 && send(peer, "", 0, 0) == 0);
    CHECK(receive().status == IBV_WC_SUCCESS);
    CHECK(receive().status == IBV_WC_LOC_LEN_ERR);
    CHECK(receive().status == IBV_WC_WR_FLUSH_ERR);
}

CASE(injects_send_errors, .inject = "post-send=1,send-error=2,post-receive=0") {
    open_nic(0);
    CHECK(post_receive(buffer_at(1, BUFFER)) == ENOMEM && post_receive(buffer_at(1, BUFFER)) == 0);
    struct ibv_sge frame = buffer_at(0, write_frame(nic.buffers[0], true));
    struct ibv_send_wr *bad, second = {.sg_list = &frame, .num_sge = 1, .opcode = IBV_WR_SEND};
    struct ibv_send_wr first = second;
    first.next = &second;
    CHECK(ibv_post_send(nic.qp, &first, &bad) == ENOMEM && bad == &second);
    CHECK(ibv_post_send(nic.qp, &first, &bad) == 0 && send_status() == IBV_WC_LOC_QP_OP_ERR);
    CHECK(post_send(frame, 0) == 0 && send_status() == IBV_WC_WR_FLUSH_ERR);
    struct ibv_qp_attr attr;
    CHECK(ibv_query_qp(nic.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) == 0);
    CHECK(attr.qp_state == IBV_QPS_ERR && receive().status == IBV_WC_WR_FLUSH_ERR);
}

CASE(injects_device_faults, .inject = "port-down=1,device-fatal=2") {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    open_nic(3);
    struct ibv_flow *rule = install(three_tuple(1));
    for (int i = 0; i < 2; i++) {
        CHECK(send(peer, "", 0, 0) == 0 && receive().status == IBV_WC_SUCCESS);
        CHECK(next_event() == (i ? IBV_EVENT_DEVICE_FATAL : IBV_EVENT_PORT_ERR));
    }
    CHECK(receive().status == IBV_WC_WR_FLUSH_ERR && !install(five_tuple(2)) && errno == EIO);
    CHECK(send(peer, "", 0, 0) == 0 && is_readable(kernel, PATIENCE_MS));
    CHECK(ibv_destroy_flow(rule) == 0);
    close_nic();
}

CASE(port_follows_the_link) {
    create_network(); /* Its own: a link that goes down forgets its neighbours. */
    open_context();
    struct ibv_port_attr port;
    CHECK(system("ip link set near down") == 0 && next_event() == IBV_EVENT_PORT_ERR);
    CHECK(ibv_query_port(nic.context, 1, &port) == 0 && port.state == IBV_PORT_DOWN);
    CHECK(system("ip link set near up") == 0 && next_event() == IBV_EVENT_PORT_ACTIVE);
    CHECK(ibv_query_port(nic.context, 1, &port) == 0 && port.state == IBV_PORT_ACTIVE);
}
