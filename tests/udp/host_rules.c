/* What only UDP has to do with the host's rules, and `use os` rules. tcp_nic/host_rules.c has each
 * kind of rule, for both protocols. */
#include "support.h"

static void try_a_batch(int fd) {
    for (int i = 0; i < BATCH; i++)
        try_send(fd, "secret", 6);
}

SCENARIO(unproved_flow_says_why, NICS) {
    on_host("nft 'table inet test { chain leaving { type filter hook postrouting priority 0;"
            " udp sport { 7000, 7002 } drop; }; }'");
    struct flow flows[] = {open_datagrams(IPV4, CONNECTED), open_datagrams(IPV6, UNCONNECTED)};
    borrowed_datagrams(IPV4, CONNECTED);
    for (int i = 0; i < COUNT(flows); i++) {
        UNTIL((try_a_batch(flows[i].fd),
               !is_under_shim() || shows_reason(flows[i].fd, "not_admitted")));
        SHOW(try_send(flows[i].fd, "secret", 6));
        note("the peer gets %d datagrams", peer_run(flows[i], discard_input, 0));
    }
}

SCENARIO(blocked_sender_to_a_group, NICS) {
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " udp sport { 8001, 8003 } drop; }; }'");
    for (enum family family = IPV4; family <= IPV6; family++) {
        int fd = member(group_a[family], group_a[family]);
        struct flow allowed = feed(fd, peer_ip(family), group_a[family]);
        struct flow blocked = feed(fd, peer_ip(family), group_a[family]);
        borrow_by(play_inward, allowed);
        peer_run(blocked, send_numbered, BATCH);
        peer_sends(allowed, "allowed");
        note_datagram(fd, 0);
        SHOW(has_input_within(fd, NAP_MS));
        expect_kernel_carried(0);
    }
}

/* Only the entry lets the peer's datagrams in, and they are all that could renew it. */
SCENARIO(tracking_entry_outlasts_a_busy_flow, NICS) {
    enum { TIMEOUT_SECONDS = 3 };
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto udp ct state != established drop; }; }';"
            "echo %d | tee /proc/sys/net/netfilter/nf_conntrack_udp_timeout*",
            TIMEOUT_SECONDS);
    struct flow flows[] = {open_datagrams(IPV4, CONNECTED), open_datagrams(IPV6, UNCONNECTED)};
    for (int i = 0; i < COUNT(flows); i++) {
        trade_words(flows[i]);
        borrow_by(play_inward, flows[i]);
    }
    for (long end = now_ms() + 1000 * (TIMEOUT_SECONDS + 3); now_ms() < end; sleep_ms(NAP_MS))
        for (int i = 0; i < COUNT(flows); i++)
            play_inward(flows[i]);
    expect_kernel_carried(0);
    for (int i = 0; i < COUNT(flows); i++) {
        /* Any option gives the flow back. */
        set_option(flows[i].fd, SOL_SOCKET, SO_BROADCAST, 1);
        peer_sends(flows[i], "still known");
        note_datagram(flows[i].fd, 0);
    }
}

static bool gets_nothing_through(struct flow flow) {
    try_a_batch(flow.fd);
    return peer_run(flow, discard_input, 0) == 0;
}

SCENARIO(first_answer_changes_what_the_rules_allow, NICS) {
    on_host("nft 'table inet test { chain leaving { type filter hook output priority 0;"
            " meta l4proto udp ct state established drop; }; }'");
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    borrow_by(play_outward, flow);
    peer_sends(flow, "an answer");
    UNTIL(gets_nothing_through(flow));
    SHOW(try_send(flow.fd, "secret", 6));
}

/* Says whether a request has come. The flag leaves the answer to the kernel. */
static bool serve_one(struct flow flow) {
    peer_run(flow, send_numbered, 1);
    if (!has_input_within(flow.fd, 10 * NAP_MS))
        return false;
    MUST(recv(flow.fd, &(char){0}, 1, 0));
    MUST(send(flow.fd, "answer", 6, MSG_DONTROUTE));
    return true;
}

static bool is_cut_off_by_a_deletion(struct flow flow) {
    enum { LIMIT_MS = 2500 };
    borrow_by(play_inward, flow);
    on_host("conntrack -D -p udp 2>/dev/null");
    for (long end = now_ms() + LIMIT_MS; now_ms() < end; sleep_ms(NAP_MS))
        if (!serve_one(flow))
            return true;
    return false;
}

SCENARIO(deleted_entry_is_not_remade_by_an_answer, NICS) {
    /* On Linux too, an answer makes a new entry if the deletion comes just after its request. */
    enum { MOST_DELETIONS = 4 };
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto udp ct state new udp sport 1 drop; }; }'");
    for (int deletions = 1;; deletions++) {
        struct flow flow = open_datagrams(IPV4, CONNECTED);
        REQUIRE(serve_one(flow));
        on_host("nft add rule inet test arriving udp dport %d ct state new drop",
                local_port(flow.fd));
        if (is_cut_off_by_a_deletion(flow))
            return note("the client is cut off");
        REQUIRE(deletions < MOST_DELETIONS);
    }
}

/* The other direction is borrowed, so a ring was to be had. */
static void expect_one_way_excluded(struct flow flow, void (*excluded)(struct flow),
                                    void (*allowed)(struct flow)) {
    enum { BATCHES = 64 };
    borrow_by(allowed, flow);
    long before = kernel_datagrams();
    for (int batch = 0; batch < BATCHES; batch++)
        excluded(flow);
    note("the kernel carries %ld of %d", kernel_datagrams() - before, BATCHES * BATCH);
}

static void exclude(const char *rules, void (*excluded)(struct flow),
                    void (*allowed)(struct flow)) {
    run_with("ACCEL_RULES", rules);
    for (enum family family = IPV4; family <= DUAL_STACK; family++)
        for (enum mode mode = UNCONNECTED; mode <= CONNECTED; mode++)
            expect_one_way_excluded(open_datagrams(family, mode), excluded, allowed);
}

SCENARIO(use_os_udp_sender_governs_connected_sockets, NICS) {
    exclude("use os udp_sender 10.9.0.2:*; use os udp_sender [fd09::2]:*", play_outward,
            play_inward);
}

SCENARIO(use_os_udp_receiver_governs_connected_sockets, NICS) {
    exclude("use os udp_receiver *:7000-7099", play_inward, play_outward);
}

SCENARIO(use_os_with_an_address_governs_the_wildcard, NICS) {
    exclude("use os udp_receiver 10.9.0.1:*; use os udp_receiver [fd09::1]:*", play_inward,
            play_outward);
}
