/* The way to the peer breaks or narrows under a borrowed flow. */
#include "support.h"

static void send_both_ways(struct flow flow) {
    send_pattern(flow.fd, IN_FLIGHT / 4);
    peer_run(flow, send_pattern, IN_FLIGHT / 4);
}

static void expect_recovery(struct flow flow) {
    receive_pattern(flow.fd, IN_FLIGHT / 4);
    peer_run(flow, receive_pattern, IN_FLIGHT / 4);
    transfer_on_ring(flow, MB);
}

SCENARIO(short_cut, NICS) {
    add_router();
    struct flow flow = borrowed_stream(IPV6, ACCEPTING);
    drop_at_router("");
    send_both_ways(flow);
    sleep_ms(300);
    heal_router();
    expect_recovery(flow);
}

SCENARIO(long_cut, NICS) {
    add_router();
    struct flow flow = open_stream(IPV4, CONNECTING);
    /* The rule spares the warm-up, so no command has to run before the flow would be idle. */
    drop_at_router("meta length > 100");
    warm_up(flow);
    send_both_ways(flow);
    await_reason(flow.fd, "path_trouble");
    heal_router();
    expect_recovery(flow);
}

SCENARIO(blackhole_route_stops_the_flow, NICS) {
    struct flow flow = borrowed_flow();
    on_host("ip route add blackhole 10.9.0.2");
    struct stream stream = {.fd = flow.fd};
    UNTIL((send_next(&stream, 1), sleep_ms(5 * NAP_MS),
           peer_run(flow, tell_unread, 0) < stream.sent));
    on_host("ip route del blackhole 10.9.0.2");
    peer_run(flow, check_pattern, stream.sent);
    transfer_on_ring(flow, IN_FLIGHT);
}

SCENARIO(cable_is_pulled, NICS) {
    struct flow flow = borrowed_flow();
    on_peer("ip link set $RING_PEER_INTERFACE down");
    send_both_ways(flow);
    sleep_ms(300);
    on_peer("ip link set $RING_PEER_INTERFACE up");
    expect_recovery(flow);
}

SCENARIO(interface_goes_down_and_up, NICS) {
    struct flow flow = borrowed_flow();
    on_host("ip link set $RING_INTERFACE down");
    send_both_ways(flow);
    on_host("ip link set $RING_INTERFACE up");
    expect_recovery(flow);
}

SCENARIO(peer_changes_its_mac, NICS | MODEL_IPOIB) {
    struct flow flow = borrowed_flow();
    on_peer("ip link set $RING_PEER_INTERFACE address 02:00:00:00:09:02");
    on_host("ip neighbour replace 10.9.0.2 lladdr 02:00:00:00:09:02 dev $RING_INTERFACE");
    send_both_ways(flow);
    expect_recovery(flow);
}

/* Only the router's ICMP message tells the host. */
static void check_narrower_path(enum family family) {
    add_router();
    struct flow flow = borrowed_stream(family, ACCEPTING);
    on_router("ip link set router0 mtu 1300");
    on_peer("ip link set far0 mtu 1300");
    send_both_ways(flow);
    expect_recovery(flow);
    SHOW(get_option(flow.fd, IPPROTO_TCP, TCP_MAXSEG) < 1300);
}

SCENARIO(smaller_path_mtu_ipv4, NICS) { check_narrower_path(IPV4); }
SCENARIO(smaller_path_mtu_ipv6, NICS) { check_narrower_path(IPV6); }

SCENARIO(smaller_interface_mtu, NICS) {
    struct flow flow = borrowed_flow();
    on_host("ip link set $RING_INTERFACE mtu 1300");
    on_peer("ip link set $RING_PEER_INTERFACE mtu 1300");
    send_both_ways(flow);
    expect_recovery(flow);
}

SCENARIO(peer_with_a_small_mss, NICS) {
    on_peer("ip route add 10.9.0.1 dev $RING_PEER_INTERFACE advmss 500;"
            "nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto tcp meta length > 540 drop; }; }'");
    /* Or the rule would meet Linux's super-packets. */
    on_host("ip link set $RING_INTERFACE gso_max_segs 1");
    struct flow flow = open_flow();
    transfer_on_ring(flow, MB / 4);
    force_give_back(flow.fd, 0);
    transfer(flow, MB / 4);
}
