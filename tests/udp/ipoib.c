/* What only an IPoIB interface has, as the model NIC plays it. */
#include "support.h"

SCENARIO(without_a_source_qpn, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn");
    on_every_flow(trade_words);
}

static struct flow open_group(const char *group) {
    return feed(member(group, group), peer_ip(IPV4), group);
}

SCENARIO(attached_pair_gets_copies_of_a_group, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn,flow-tags");
    borrow_copies(open_group(group_a[IPV4]));
}

SCENARIO(source_qpn_gets_copies_of_an_ipv4_group_alone, MODEL_IPOIB) {
    expect_originals_alone(
        feed(member(group_a[IPV6], group_a[IPV6]), peer_ip(IPV6), group_a[IPV6]));
    borrow_copies(open_group(group_a[IPV4]));
}

SCENARIO(without_any_pair_that_mlx5_can_steer_to, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "underlay");
    expect_new_flow_on_kernel("no_raw_packets");
}

SCENARIO(group_beyond_the_devices_room_has_no_copies, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn,groups=1");
    struct flow first = open_group(group_a[IPV4]), second = open_group(group_b[IPV4]);
    borrow_copies(first);
    expect_originals_alone(second);
}

/* The model drops what is sent along an old path. */
SCENARIO(subnet_manager_changes_every_path, MODEL_IPOIB) {
    run_with("MODEL_NIC_INJECT", "reroute=100");
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    borrow_by(play_outward, flow);
    send_numbered(flow.fd, 100);
    expect_kernel_carried(0);
    peer_run(flow, discard_input, 0);
    UNTIL((send_numbered(flow.fd, BATCH), peer_run(flow, discard_input, 0) == BATCH));
    borrow(flow);
    trade_words(flow);
}

SCENARIO(connected_mode_comes_and_goes, MODEL_IPOIB) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    on_host("ip link set dev $RING_INTERFACE alias connected");
    expect_fallback(play_both_ways, flow, "connected_mode");
    on_host("ip link set dev $RING_INTERFACE alias datagram");
    borrow(flow);
}
