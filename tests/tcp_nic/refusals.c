/* Flows that belong on the kernel, and the reasons that `accel stats` gives. */
#include "support.h"

static void track_connections(void) {
    on_host("nft 'table inet test {"
            " chain arriving { type filter hook input priority 0;"
            "  meta l4proto tcp ct state invalid drop; };"
            " chain leaving { type filter hook output priority 0;"
            "  meta l4proto tcp ct state invalid drop; }; }'");
}

SCENARIO(tracked, NICS) {
    track_connections();
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_stream(family, family == IPV6 ? CONNECTING : ACCEPTING);
        /* Far beyond any window that the tracker has seen. */
        transfer_on_ring(flow, 8 * MB);
        force_give_back(flow.fd, 0);
        exchange(flow);
        shut_down(flow.fd, SHUT_WR);
        peer_run(flow, read_once, 0);
        peer_start(flow, send_pattern, MB);
        receive_pattern(flow.fd, MB);
        peer_join();
    }
    REQUIRE(number_from("cat /proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal") == 0);
}

/* An entry with unacknowledged data lasts five minutes, and an idle one five days. */
SCENARIO(tracked_entry_lasts_after_a_borrow, NICS) {
    track_connections();
    struct flow flow = open_flow();
    transfer_on_ring(flow, MB);
    force_give_back(flow.fd, 0);
    exchange(flow);
    UNTIL(number_from("conntrack -L -p tcp --state ESTABLISHED 2>/dev/null | awk '{ print $3 }'") >
          3600);
}

SCENARIO(tracked_in_another_zone, NICS) {
    track_connections();
    on_host("nft 'table inet zones { chain sorting {"
            "  meta l4proto udp th sport 7004 notrack accept; ct zone set 5; };"
            " chain arriving { type filter hook prerouting priority -300; jump sorting; };"
            " chain leaving { type filter hook output priority -300; jump sorting; }; }'");
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_stream(family, family == IPV6 ? CONNECTING : ACCEPTING);
        expect_refusal(flow, "tracked");
        transfer(flow, MB);
        expect_fallback(play_inward, open_datagrams(family, CONNECTED), "tracked");
    }
    note("a flow that has no entry is borrowed");
    borrow_by(play_outward, open_datagrams(IPV4, CONNECTED));
}

SCENARIO(translated, NICS) {
    track_connections();
    on_host("ip address add 10.9.0.3/24 dev $RING_INTERFACE; nft 'table ip translation {"
            " chain arriving { type nat hook prerouting priority -100;"
            "  ip daddr 10.9.0.3 dnat to 10.9.0.1; };"
            " chain leaving { type nat hook postrouting priority 100;"
            "  ip daddr 10.9.0.2 snat to 10.9.0.3; }; }'");
    struct flow flows[] = {open_flow_from(listen_on("10.9.0.1"), "10.9.0.3"),
                           open_stream(IPV4, CONNECTING)};
    for (int i = 0; i < COUNT(flows); i++) {
        expect_refusal(flows[i], "translated");
        transfer(flows[i], MB);
    }
    note("a flow that no rule translates is borrowed");
    transfer_on_ring(open_stream(IPV4, ACCEPTING), MB);
}

static void check_rewriting(const char *statement, enum family family) {
    on_host("nft 'flush ruleset; table inet test { chain leaving {"
            " type filter hook postrouting priority 0; meta l4proto { tcp, udp } %s; }; }'",
            statement);
    expect_refusal(open_stream(family, ACCEPTING), "translated");
    expect_fallback(play_outward, open_datagrams(family, CONNECTED), "translated");
    note("a flow that has its own marks is borrowed");
    struct flow flow = open_datagrams(family == IPV4 ? IPV6 : IPV4, CONNECTED);
    set_option(flow.fd, family == IPV4 ? SOL_IPV6 : SOL_IP, family == IPV4 ? IPV6_TCLASS : IP_TOS,
               0x49);
    borrow_by(play_outward, flow);
}

SCENARIO(rewritten_ttl_or_tos, NICS) {
    check_rewriting("ip ttl set 9", IPV4);
    check_rewriting("ip dscp set cs1", IPV4);
    check_rewriting("ip6 hoplimit set 9", IPV6);
    check_rewriting("ip6 dscp set cs1", IPV6);
}

SCENARIO(explicit_congestion_notification, NICS) {
    on_host("echo 2 >/proc/sys/net/ipv4/tcp_ecn");
    on_peer("echo 1 >/proc/sys/net/ipv4/tcp_ecn");
    struct flow flow = open_flow();
    struct tcp_info info;
    MUST(getsockopt(flow.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    REQUIRE(info.tcpi_options & TCPI_OPT_ECN);
    expect_refusal(flow, "tcp_feature");
    transfer(flow, MB);
}

static atomic_bool is_flooding;
static pthread_t worker;

static void *flood(void *fd) {
    static const char bytes[1 << 17];
    while (is_flooding)
        MUST(write((intptr_t)fd, bytes, sizeof bytes));
    MUST(shutdown((intptr_t)fd, SHUT_WR));
    return NULL;
}

static void *sink(void *fd) {
    static char bytes[1 << 17];
    while (MUST(read((intptr_t)fd, bytes, sizeof bytes)))
        continue;
    return NULL;
}

static void start_worker(int fd, intptr_t run) {
    is_flooding = true;
    worker = start_thread((void *(*)(void *))run, (void *)(intptr_t)fd);
}

static void stop_flooding(int unused_fd UNUSED, intptr_t unused UNUSED) { is_flooding = false; }

static void join_worker(int unused_fd UNUSED, intptr_t unused UNUSED) { join_thread(worker); }

static void check_bulk(bool starts_borrowed, bool host_sends) {
    run_with("ACCEL_BORROW_BULK", "");
    /* With the ring open, only the flow's nature keeps it on the kernel. */
    struct flow flow = borrowed_flow();
    if (!starts_borrowed)
        flow = open_flow();
    start_worker(flow.fd, (intptr_t)(host_sends ? flood : sink));
    peer_run(flow, start_worker, (intptr_t)(host_sends ? sink : flood));
    await_reason(flow.fd, "bulk");
    long before = kernel_segments();
    sleep_ms(1000);
    UNTIL(kernel_segments() - before > 1000);
    expect_stat(flow.fd, ".path == \"kernel\" and .borrows <= 3");
    note("the kernel carries the stream");
    stop_flooding(0, 0);
    peer_run(flow, stop_flooding, 0);
    join_worker(0, 0);
    peer_run(flow, join_worker, 0);
}

SCENARIO(bulk_sender_stays_on_the_kernel, XDP) { check_bulk(false, true); }
SCENARIO(bulk_sender_returns_to_the_kernel, XDP) { check_bulk(true, true); }
SCENARIO(bulk_receiver_returns_to_the_kernel, XDP) { check_bulk(true, false); }
