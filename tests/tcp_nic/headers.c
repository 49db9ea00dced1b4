/* What addresses, routes and options make of the packets that leave. */
#include "support.h"

static void connect_by_link(int unused UNUSED, intptr_t port) {
    struct address host = address_of("fe80::1", port);
    host.v6.sin6_scope_id = if_nametoindex(setting("RING_PEER_INTERFACE"));
    int fd = MUST(socket(AF_INET6, SOCK_STREAM, 0));
    MUST(connect(fd, &host.any, host.length));
    peer_answer(fd);
}

SCENARIO(link_local_connection, NICS) {
    on_host("ip address add fe80::1/64 dev $RING_INTERFACE nodad");
    on_peer("ip address add fe80::2/64 dev $RING_PEER_INTERFACE nodad");
    int listener = listen_on("::");
    struct flow flow = {-1, peer_run((struct flow){0}, connect_by_link, port_of(listener))};
    flow.fd = accept_from(listener);
    transfer_on_ring(flow, MB / 8);
    force_give_back(flow.fd, 0);
    exchange(flow);
}

/* Counts at the peer, before any reassembly. */
static void count_at_peer(const char *match) {
    on_peer("nft 'table netdev seen; flush table netdev seen; table netdev seen { chain in {"
            " type filter hook ingress device '$RING_PEER_INTERFACE' priority 0; %s counter; }; }'",
            match);
}

static long count_so_far(void) {
    return run_command(false, true,
                       "nft list table netdev seen | sed -n 's/.*packets \\([0-9]*\\).*/\\1/p'");
}

SCENARIO(locked_mtu_lets_routers_fragment, NICS) {
    on_host("ip route add 10.9.0.2 dev $RING_INTERFACE mtu lock 1500");
    struct flow stream = open_flow(), datagrams = open_datagrams(IPV4, CONNECTED);
    count_at_peer("ip frag-off & 0x4000 != 0");
    borrow(datagrams);
    warm_up(stream);
    SHOW(count_so_far());
}

SCENARIO(datagrams_keep_to_the_ipv6_mtu, NICS) {
    static char bytes[1420];
    on_host("echo 1400 >/proc/sys/net/ipv6/conf/$RING_INTERFACE/mtu");
    struct flow flow = open_datagrams(IPV6, CONNECTED);
    set_option(flow.fd, SOL_IPV6, IPV6_DONTFRAG, 1);
    borrow(flow);
    SHOW(send(flow.fd, bytes, sizeof bytes, 0));
    transfer_on_ring(open_stream(IPV6, ACCEPTING), MB / 8);
}

SCENARIO(connection_follows_an_unresolved_gateway, NICS) {
    on_peer("ip address add 10.9.0.9/24 dev $RING_PEER_INTERFACE");
    struct flow flow = borrowed_flow();
    on_host("ip route add 10.9.0.2 via 10.9.0.9");
    UNTIL((play_ping_pong(flow), number_from("ip neighbour show 10.9.0.9 | wc -l") == 1));
    transfer_on_ring(flow, MB / 8);
}

SCENARIO(route_is_that_of_the_sockets_owner, NICS | TRUSTED) {
    on_host("ip route add blackhole default table 100; ip rule add uidrange %1$d-%1$d table 100",
            NOBODY);
    struct flow flow = open_flow();
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    transfer_on_ring(flow, MB / 8);
}

static void sign(int fd, const char *peer) {
    struct tcp_md5sig key = {.tcpm_addr = address_of(peer, 0).storage, .tcpm_keylen = 1};
    MUST(setsockopt(fd, IPPROTO_TCP, TCP_MD5SIG, &key, sizeof key));
}

static void connect_signed(int unused UNUSED, intptr_t port) {
    struct address host = address_of(host_ip(IPV4), port);
    int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));
    sign(fd, host_ip(IPV4));
    MUST(connect(fd, &host.any, host.length));
    peer_answer(fd);
}

SCENARIO(signed_connection_stays_on_the_kernel, XDP) {
    int listener = listen_on(host_ip(IPV4));
    sign(listener, peer_ip(IPV4));
    struct flow flow = {-1, peer_run((struct flow){0}, connect_signed, port_of(listener))};
    flow.fd = accept_from(listener);
    expect_refusal(flow, "socket_option");
}

SCENARIO(group_leaves_by_the_interface_that_an_address_names, XDP) {
    on_host("ip link add host1 up type veth peer name peer1; ip link set peer1 up;"
            "ip address add 10.9.1.1/24 dev host1");
    int fd = bound_socket(address_of(host_ip(IPV4), 7000), 0);
    set_option(fd, SOL_IP, IP_MULTICAST_LOOP, 0);
    set_option(fd, SOL_IP, IP_MULTICAST_IF, address_of("10.9.1.1", 0).v4.sin_addr.s_addr);
    aim(fd, address_of(group_a[IPV4], GROUP_PORT));
    count_at_peer("ip protocol udp");
    for (int round = 0; round < 10; round++, sleep_ms(NAP_MS))
        send_numbered(fd, 4 * BATCH);
    SHOW(count_so_far());
}

SCENARIO(datagrams_have_the_hop_limit_of_their_interface, NICS) {
    on_host("echo 33 >/proc/sys/net/ipv6/conf/$RING_INTERFACE/hop_limit");
    struct flow flow = open_datagrams(IPV6, UNCONNECTED);
    count_at_peer("meta l4proto udp ip6 hoplimit != 33");
    borrow(flow);
    SHOW(count_so_far());
}

SCENARIO(group_of_one_interface_does_not_leave, NICS) {
    int fd = bound_socket(address_of(host_ip(IPV6), 7000), 0);
    set_option(fd, SOL_IPV6, IPV6_MULTICAST_LOOP, 0);
    set_option(fd, SOL_IPV6, IPV6_MULTICAST_IF, interface_index());
    aim(fd, address_of("ff01::114", GROUP_PORT));
    count_at_peer("meta l4proto udp");
    for (int round = 0; round < 10; round++, sleep_ms(NAP_MS))
        send_numbered(fd, 4 * BATCH);
    SHOW(count_so_far());
}

static int send_from(int fd, const char *source) {
    struct address peer = address_of(remote_ip(IPV6), 7000);
    struct {
        struct cmsghdr header;
        struct in6_pktinfo info;
    } control = {{CMSG_LEN(sizeof control.info), SOL_IPV6, IPV6_PKTINFO},
                 {address_of(source, 0).v6.sin6_addr, 0}};
    struct iovec byte = {"?", 1};
    return sendmsg(fd, &(struct msghdr){&peer, peer.length, &byte, 1, &control, sizeof control, 0},
                   0);
}

SCENARIO(datagram_cannot_have_another_hosts_source, NICS) {
    int fd = bound_socket(address_of("::", 7000), 0), sent[2] = {0};
    for (int round = 0; round < 10; round++, sleep_ms(NAP_MS))
        for (int i = 0; i < 4 * BATCH; i++) {
            sent[0] += send_from(fd, host_ip(IPV6)) == 1;
            sent[1] += send_from(fd, "2001:db8::bad") == 1;
        }
    note("%d from its own address, and %d from another", sent[0], sent[1]);
}
