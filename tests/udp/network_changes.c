/* Routes, neighbours, addresses and links that change under a borrowed flow. The shim hears of a
 * change a moment after it, so these repeat a send until the change shows. */
#include "support.h"

static bool peer_gets_a_probe(struct flow flow) {
    send_word(flow.fd, (intptr_t) "probe");
    return peer_run(flow, discard_input, 0) > 0;
}

static void note_refusal(struct flow flow, size_t length) {
    static char bytes[1500];
    UNTIL(try_send(flow.fd, bytes, length) < 0);
    note("the send fails with %s", strerrorname_np(errno));
    peer_run(flow, discard_input, 0);
}

static void await_recovery(struct flow flow) {
    UNTIL(try_send(flow.fd, "probe", 5) > 0 && peer_run(flow, discard_input, 0) > 0);
    borrow(flow);
    trade_words(flow);
}

SCENARIO(route_goes_and_returns, NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = borrowed_datagrams(family, UNCONNECTED);
        on_host("ip route add prohibit %s", peer_ip(family));
        note_refusal(flow, 1);
        on_host("ip route del prohibit %s", peer_ip(family));
        await_recovery(flow);
    }
}

SCENARIO(through_a_gateway, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    static const char *const far[] = {"10.9.1.1", "fd09:1::1"};
    on_peer("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
    for (enum family family = IPV4; family <= IPV6; family++) {
        on_peer("ip address add %s dev lo", far[family]);
        on_host("ip route add %s via %s", far[family], peer_ip(family));
        struct address host = address_of(host_ip(family), 7000);
        struct address peer = address_of(far[family], 7001);
        struct flow flow = {bound_socket(host, 0), peer_socket(peer, host)};
        aim(flow.fd, peer);
        borrow(flow);
        trade_words(flow);
        expect_still_borrowed(flow);
    }
}

SCENARIO(neighbour_changes_its_mac, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = borrowed_datagrams(family, CONNECTED);
        on_peer("ip link set dev $RING_PEER_INTERFACE address 02:00:00:00:09:0%d", family);
        on_host("ip neighbour replace %s lladdr 02:00:00:00:09:0%d dev $RING_INTERFACE",
                peer_ip(family), family);
        await_recovery(flow);
    }
}

SCENARIO(neighbour_is_forgotten, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    on_host("ip neighbour flush dev $RING_INTERFACE");
    trade_words(flow);
    borrow(flow);
}

SCENARIO(unresolved_neighbour, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    on_host("cd /proc/sys/net/ipv4/neigh/$RING_INTERFACE;"
            "echo 20 >retrans_time_ms; echo 1000 >mcast_solicit");
    aim(flow.fd, address_of("10.9.0.4", 8001));
    flow.peer_fd = peer_socket(address_of("0.0.0.0", 8001), NOWHERE);
    /* Linux holds these until the address answers. */
    send_numbered(flow.fd, 3 * BATCH);
    on_peer("ip address add 10.9.0.4/24 dev $RING_PEER_INTERFACE");
    peer_run(flow, check_numbered, 3 * BATCH);
    borrow_by(play_outward, flow);
}

SCENARIO(mtu_shrinks_and_grows, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    borrow(flow);
    on_host("ip link set dev $RING_INTERFACE mtu 1300");
    note_refusal(flow, 1273);
    on_host("ip link set dev $RING_INTERFACE mtu 1500");
    await_recovery(flow);
    send_sized(flow.fd, 1472);
    peer_run(flow, check_sized, 1472);
    on_host("ip route add 10.9.0.2 dev $RING_INTERFACE mtu 1000");
    note_refusal(flow, 973);
    borrow(flow);
    send_sized(flow.fd, 972);
    peer_run(flow, check_sized, 972);
    expect_still_borrowed(flow);
}

SCENARIO(source_address_changes, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    on_host("ip address add 10.9.0.3/24 dev $RING_INTERFACE;"
            "ip route add 10.9.0.2 dev $RING_INTERFACE src 10.9.0.3");
    peer_run(flow, close_socket, 0);
    flow.peer_fd = peer_socket(address_of("10.9.0.2", 7001), address_of("10.9.0.3", 7000));
    UNTIL(peer_gets_a_probe(flow));
    borrow(flow);
    trade_words(flow);
}

SCENARIO(removed_address_hears_nothing, NICS | XDP_FOUR_QUEUES) {
    on_host("ip address add 10.9.0.3/24 dev $RING_INTERFACE");
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    struct flow second = {flow.fd,
                          peer_socket(address_of("10.9.0.2", 8001), address_of("10.9.0.3", 7000))};
    borrow_by(play_inward, second);
    on_host("ip address del 10.9.0.3/24 dev $RING_INTERFACE");
    UNTIL((peer_sends(second, "probe"), !has_input_within(flow.fd, NAP_MS)))
    receive_bytes(flow.fd, NULL, 0);
    discard_input(flow.fd, 0);
    borrow(flow);
    trade_words(flow);
}

SCENARIO(link_goes_down_and_up, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    on_host("ip link set dev $RING_INTERFACE down");
    note_refusal(flow, 1);
    await_reason(flow.fd, "link_down");
    on_host("ip link set dev $RING_INTERFACE up");
    await_recovery(flow);
}

/* With no keys to be had, the kernel sends nothing that a policy wants encrypted. */
SCENARIO(ipsec_policy_holds_datagrams_back, NICS | XDP_FOUR_QUEUES) {
    static const char *const policies[] = {"action block", "tmpl proto esp mode transport"};
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        for (int i = 0; i < COUNT(policies); i++) {
            borrow_by(play_outward, flow);
            on_host("ip xfrm policy add dst %s proto udp dir out %s", peer_ip(family), policies[i]);
            UNTIL((try_send(flow.fd, "probe", 5), peer_run(flow, discard_input, 0) == 0));
            for (int sent = 0; sent < 200 * BATCH; sent++)
                try_send(flow.fd, "secret", 6);
            note("the peer gets %ld datagrams", (long)peer_run(flow, discard_input, 0));
            await_reason(flow.fd, "encapsulated");
            on_host("ip xfrm policy flush");
        }
        await_recovery(flow);
    }
}

/* The policies themselves are read, so a low MTU is not taken for a tunnel's. */
SCENARIO(low_route_mtu_beside_an_unrelated_policy, NICS | XDP_FOUR_QUEUES) {
    on_host("ip route add 10.9.0.2 dev $RING_INTERFACE mtu 1400;"
            "ip xfrm policy add dst 192.0.2.0/24 dir out action block");
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    trade_words(flow);
    expect_still_borrowed(flow);
}

SCENARIO(unrelated_changes_leave_a_sender_on_the_ring, NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    borrow_by(play_outward, flow);
    int option = MUST(open("/proc/sys/net/ipv4/conf/lo/rp_filter", O_WRONLY));
    for (int round = 0; round < 5; round++) {
        for (int change = 0; change < 2; change++) {
            REQUIRE(pwrite(option, change ? "0" : "2", 1, 0) == 1);
            sleep_ms(10);
            send_numbered(flow.fd, 1);
            peer_run(flow, check_numbered, 1);
        }
        play_outward(flow);
    }
    expect_kernel_carried(0);
}
