/* What a borrow must leave as it was. */
#include "support.h"

struct option {
    int level, name, value;
};

static void check_options(enum family family, struct option of_family) {
    const struct option options[] = {
        {SOL_SOCKET, SO_REUSEADDR, 1},          {SOL_SOCKET, SO_REUSEPORT, 1},
        {SOL_SOCKET, SO_KEEPALIVE, 1},          {SOL_SOCKET, SO_RCVBUF, 90000},
        {SOL_SOCKET, SO_SNDBUF, 70000},         {IPPROTO_TCP, TCP_KEEPIDLE, 700},
        {IPPROTO_TCP, TCP_KEEPINTVL, 70},       {IPPROTO_TCP, TCP_KEEPCNT, 7},
        {IPPROTO_TCP, TCP_SYNCNT, 3},           {IPPROTO_TCP, TCP_LINGER2, 17},
        {IPPROTO_TCP, TCP_USER_TIMEOUT, 77000}, {IPPROTO_TCP, TCP_WINDOW_CLAMP, 20000},
        {IPPROTO_TCP, TCP_NODELAY, 1},          of_family,
    };
    struct flow flow = open_stream(family, CONNECTING);
    for (const struct option *it = options; it < options + COUNT(options); it++)
        set_option(flow.fd, it->level, it->name, it->value);
    for (int round = 0; round < 2; round++) {
        warm_up(flow);
        force_give_back(flow.fd, 0);
        for (const struct option *it = options; it < options + COUNT(options); it++)
            note("%d/%d: %d", it->level, it->name, get_option(flow.fd, it->level, it->name));
    }
}

SCENARIO(options_survive_a_give_back, NICS) {
    check_options(IPV4, (struct option){IPPROTO_IP, IP_TOS, 0x20});
    check_options(IPV6, (struct option){IPPROTO_IPV6, IPV6_UNICAST_HOPS, 9});
}

static void accept_one(int listener, intptr_t unused UNUSED) { peer_answer(accept_from(listener)); }

/* Each connection leaves its port in TIME_WAIT, which only other destinations can share. */
static void check_port_sharing(enum family family) {
    on_host("echo 40000 40003 >/proc/sys/net/ipv4/ip_local_port_range");
    for (int server = 0; server < 4; server++) {
        struct flow listener = peer_listener(remote_ip(family));
        for (int i = 0; i < 3; i++) {
            struct flow flow = {connect_to(remote_ip(family), peer_run(listener, tell_port, 0)),
                                peer_run(listener, accept_one, 0)};
            warm_up(flow);
            close_socket(flow.fd, 0);
            peer_run(flow, read_once, 0);
            peer_run(flow, close_socket, 0);
        }
    }
}

SCENARIO(ephemeral_ports_are_shared_ipv4, NICS) { check_port_sharing(IPV4); }
SCENARIO(ephemeral_ports_are_shared_ipv6, NICS) { check_port_sharing(IPV6); }

/* libc's `struct tcp_info` stops short of the totals. */
struct totals {
    struct tcp_info info;
    uint64_t pacing_rates[2], bytes_acked, bytes_received;
    uint32_t segments_out, segments_in;
};

static struct totals totals_of(int fd) {
    struct totals totals;
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &totals, &(socklen_t){sizeof totals}));
    return totals;
}

static struct totals note_growth(struct flow flow, struct totals before) {
    play_ping_pong(flow);
    await_acknowledgement(flow.fd, 0);
    struct totals now = totals_of(flow.fd);
    note("%ld bytes acknowledged and %ld received", now.bytes_acked - before.bytes_acked,
         now.bytes_received - before.bytes_received);
    REQUIRE(now.segments_out > before.segments_out && now.segments_in > before.segments_in);
    return now;
}

SCENARIO(tcp_info_is_live_and_goes_on, NICS) {
    struct flow flow = borrowed_flow();
    await_acknowledgement(flow.fd, 0);
    struct totals totals = note_growth(flow, totals_of(flow.fd));
    expect_no_segments();
    force_give_back(flow.fd, 0);
    note_growth(flow, totals);
    warm_up(flow);
    peer_run(flow, drop_input, EVERYTHING);
    send_text(flow.fd, (intptr_t) "lost");
    UNTIL(totals_of(flow.fd).info.tcpi_retransmits > 0);
    SHOW(totals_of(flow.fd).info.tcpi_unacked > 0);
}

static void check_new_address(enum family family, const char *address) {
    struct flow flow = borrowed_stream(family, CONNECTING);
    on_peer("ip link set $RING_PEER_INTERFACE address %s", address);
    on_host("ip neighbour replace %s dev $RING_INTERFACE lladdr %s nud stale", peer_ip(family),
            address);
    play_ping_pong(flow);
    transfer_on_ring(flow, IN_FLIGHT);
    expect_stat(flow.fd, ".give_backs == 0");
}

/* That is what an unsolicited announcement does to the neighbour table. */
SCENARIO(neighbour_announces_a_new_address, NICS) {
    check_new_address(IPV4, "02:00:00:00:00:04");
    check_new_address(IPV6, "02:00:00:00:00:06");
}
