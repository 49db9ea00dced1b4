/* A member's unread datagrams reach its kernel socket, and no other member gets them again. */
#include "support.h"

struct kind {
    enum family family;
    int sharing;
    bool is_connected, reports_destination;
};

static int open_member(struct kind kind) {
    int fd = bound_socket(address_of(wildcard[kind.family], GROUP_PORT), kind.sharing);
    bool is_v4 = kind.family == IPV4;
    int level = is_v4 ? SOL_IP : SOL_IPV6;
    set_option(fd, level, is_v4 ? IP_RECVTTL : IPV6_RECVHOPLIMIT, 1);
    set_option(fd, level, is_v4 ? IP_PKTINFO : IPV6_RECVPKTINFO, kind.reports_destination);
    set_membership(fd, group_a[kind.family], true);
    return fd;
}

static int open_connected_member(enum family family, int source_port) {
    int fd = member(group_a[family], group_a[family]);
    struct address source = address_of(peer_ip(family), source_port);
    MUST(connect(fd, &source.any, source.length));
    return fd;
}

static struct flow open_members(struct kind kind) {
    static int port = 9000;
    for (sink_count = 0; sink_count < MOST_SINKS; sink_count++)
        sinks[sink_count] =
            kind.is_connected ? open_connected_member(kind.family, port) : open_member(kind);
    return (struct flow){sinks[0], peer_socket(address_of(peer_ip(kind.family), port++),
                                               address_of(group_a[kind.family], GROUP_PORT))};
}

/* It leaves out `ipi_spec_dst`, which is a listed difference. */
static void note_ipv4_destination(int fd) {
    struct control control;
    struct msghdr message = {.msg_control = control.bytes, .msg_controllen = sizeof control.bytes};
    MUST(recvmsg(fd, &message, 0));
    struct in_pktinfo *info = (struct in_pktinfo *)CMSG_DATA(CMSG_FIRSTHDR(&message));
    note("to %s on interface %d", inet_ntoa(info->ipi_addr), info->ipi_ifindex);
}

static void read_unread(int fd, intptr_t unused UNUSED) {
    check_numbered(fd, BATCH);
    if (get_option(fd, SOL_IP, IP_PKTINFO))
        note_ipv4_destination(fd);
    else
        note_control(fd, 128);
    note_datagram(fd, 0);
}

static void read_in_child(int fd) { in_child(read_unread, fd, 0); }

static void read_after_an_unseen_wait(int fd) {
    await_input_unseen(fd);
    read_unread(fd, 0);
}

static void check_hand_over(struct kind kind, void (*read)(int fd)) {
    struct flow flow = open_members(kind);
    borrow_by(play_to_sinks, flow);
    peer_run(flow, send_numbered, BATCH);
    for (int i = 0; i < 2; i++)
        peer_run(flow, send_word, (intptr_t) "unread");
    for (int i = 0; i < sink_count; i++)
        read(sinks[i]);
    /* A datagram that had come twice would be in the way. */
    play_to_sinks(flow);
    for (int i = 0; i < sink_count; i++)
        MUST(close(sinks[i]));
}

static const struct kind kinds[] = {
    {IPV4, .sharing = SO_REUSEADDR},
    {IPV6, .sharing = SO_REUSEPORT},
    {IPV4, SO_REUSEPORT, .reports_destination = true},
    {IPV6, SO_REUSEADDR, .reports_destination = true},
    {IPV4, .is_connected = true},
};

SCENARIO(child_gets_one_members_unread_datagrams, NICS) {
    need_linux(6, 6, "tcx");
    for (int i = 0; i < COUNT(kinds); i++)
        check_hand_over(kinds[i], read_in_child);
}

SCENARIO(heals_for_each_of_several_members, NICS | HEALS) {
    check_hand_over(kinds[0], read_after_an_unseen_wait);
}

/* A child adds to it too. */
static int *read_count;

static void count_from_peer(int fd, intptr_t family) {
    struct address source, expected = address_of(peer_ip(family), 0);
    source.length = sizeof source.storage;
    while (recvfrom(fd, NULL, 0, MSG_DONTWAIT, &source.any, &source.length) == 0) {
        REQUIRE(++*read_count <= BATCH);
        source.v4.sin_port = 0;
        REQUIRE(memcmp(&source.any, &expected.any, expected.length) == 0);
    }
}

/* The host's rules may cost unread datagrams, but each is read as it was sent or else counted. */
static void check_accounts(struct kind kind, bool has_senders_address) {
    struct flow flow = open_members(kind);
    borrow_by(play_to_sinks, flow);
    peer_run(flow, send_numbered, BATCH);
    for (int i = 1; i < sink_count; i++)
        check_numbered(sinks[i], BATCH);
    *read_count = 0;
    if (has_senders_address)
        on_host("ip address add %s/32 dev $RING_INTERFACE", peer_ip(IPV4));
    in_child(count_from_peer, flow.fd, kind.family);
    UNTIL((count_from_peer(flow.fd, kind.family),
           *read_count + (is_under_shim() ? socket_stat(flow.fd, ".drops.unread") : 0) == BATCH));
    if (has_senders_address)
        on_host("ip address del %s/32 dev $RING_INTERFACE", peer_ip(IPV4));
    play_to_sinks(flow);
    for (int i = 0; i < sink_count; i++)
        MUST(close(sinks[i]));
}

static void check_accounts_under(const char *chains, bool has_senders_address) {
    need_linux(6, 6, "tcx");
    read_count = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    on_host("nft 'table inet test { %s; chain leaving { type filter hook postrouting priority 0;"
            " oif != lo meta l4proto udp counter; }; }'",
            chains);
    for (int i = 0; i < COUNT(kinds); i++)
        check_accounts(kinds[i], has_senders_address && kinds[i].family == IPV4);
    note("%ld datagrams have left the host",
         number_from("nft list chain inet test leaving | grep -oP 'packets \\K\\d+'"));
}

SCENARIO(unread_datagrams_meet_a_firewall, NICS) {
    check_accounts_under("chain arriving { type filter hook input priority 0;"
                         " udp dport != 7000 drop; }",
                         false);
}

/* IPv4 finds a new route to a group only for a source of the host's own. */
SCENARIO(unread_datagrams_meet_a_mark_rule, NICS) {
    check_accounts_under("chain marking { type route hook output priority mangle;"
                         " meta l4proto udp meta mark set 1; }",
                         true);
}

SCENARIO(unread_datagrams_meet_source_nat, NICS) {
    check_accounts_under("chain hiding { type nat hook postrouting priority srcnat;"
                         " meta l4proto udp masquerade; }",
                         false);
}

SCENARIO(member_that_could_not_get_them_back_stays_on_the_kernel, XDP) {
    struct flow flow = open_members((struct kind){IPV6, SO_REUSEPORT, .reports_destination = true});
    expect_fallback(play_to_sinks, flow, "socket_option");
}
