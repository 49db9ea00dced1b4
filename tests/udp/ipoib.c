/* What only an IPoIB interface has, as the model NIC plays it. */
#include "support.h"

SCENARIO(without_a_source_qpn, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn");
    on_every_flow(trade_words);
}

static struct flow open_group(const char *group) {
    return feed(member(group, group), peer_ip(IPV4), group);
}

SCENARIO(group_stays_on_the_kernel_without_flow_tags, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn,flow-tags");
    struct flow flow = open_group(group_a[IPV4]);
    expect_fallback(play_inward, flow, "group_copies");
    MUST(close(flow.fd));
    trade_words(borrowed_datagrams(IPV4, CONNECTED));
}

SCENARIO(ipv6_group_stays_on_the_kernel_with_a_source_qpn, MODEL_IPOIB) {
    struct flow flow = feed(member(group_a[IPV6], group_a[IPV6]), peer_ip(IPV6), group_a[IPV6]);
    expect_fallback(play_inward, flow, "rule_refused");
}

SCENARIO(without_any_pair_that_mlx5_can_steer_to, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "underlay");
    expect_new_flow_on_kernel("no_raw_packets");
}

SCENARIO(group_waits_for_room_in_the_device, MODEL_IPOIB) {
    run_with("MODEL_NIC_REFUSE", "source-qpn,groups=1");
    struct flow first = open_group(group_a[IPV4]), second = open_group(group_b[IPV4]);
    borrow_by(play_inward, first);
    expect_fallback(play_inward, second, "group_limit");
    MUST(close(first.fd));
    borrow_by(play_inward, second);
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
