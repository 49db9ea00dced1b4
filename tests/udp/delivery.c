/* Which socket gets a datagram, and what happens when none can take it. */
#include "support.h"

enum { FLOOD = 200, SMALL_BUFFER = 16384 };

/* Floods `full`, and shows that `other` still gets its datagrams. Returns how many were kept.
 * The kernel charges some datagrams less than others, so the last that it keeps may follow a gap.
 */
static int flood(struct flow full, struct flow other, bool is_on_ring) {
    peer_run(full, send_numbered, FLOOD);
    /* The flows may use different queues of the device. */
    sleep_ms(NAP_MS);
    play_inward(other);
    int kept = 0;
    for (int number, last = -1; has_input_within(full.fd, NAP_MS); kept++, last = number) {
        receive_bytes(full.fd, &number, sizeof number);
        REQUIRE(number == kept || (!is_on_ring && kept > BATCH && number > last));
    }
    return kept;
}

SCENARIO(full_socket_drops_and_counts, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow other = borrowed_datagrams(IPV4, UNCONNECTED);
    struct flow full = open_datagrams(IPV4, UNCONNECTED);
    set_option(full.fd, SOL_SOCKET, SO_RCVBUF, SMALL_BUFFER);
    /* Nothing has been received on it, so these go to the kernel's queue. */
    int on_linux = flood(full, other, false);
    REQUIRE(on_linux > BATCH && on_linux < FLOOD / 3);

    borrow(full);
    SHOW(get_option(full.fd, SOL_SOCKET, SO_RCVBUF));
    int kept = flood(full, other, is_under_shim());
    if (kept < on_linux || kept > on_linux * 5 / 2)
        fail("the socket kept %d datagrams, and Linux's %d", kept, on_linux);
    expect_still_borrowed(full);
    if (is_under_shim())
        REQUIRE(socket_stat(full.fd, ".drops.queue_full") == FLOOD - kept);
}

/* Far more datagrams than a ring has buffers. */
SCENARIO(unread_socket_starves_no_other, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow unread = open_datagrams(IPV4, UNCONNECTED);
    set_option(unread.fd, SOL_SOCKET, SO_RCVBUF, 4 << 20);
    borrow(unread);
    struct flow other = borrowed_datagrams(IPV4, UNCONNECTED);
    for (int round = 0; round < 200; round++) {
        peer_run(unread, send_numbered, 100);
        play_both_ways(other);
    }
    expect_kernel_carried(0);
    check_numbered(unread.fd, 100);
}

SCENARIO(connected_socket_hears_only_its_peer, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = borrowed_datagrams(family, CONNECTED);
        peer_sends(peer_socket_to(family, 8000 + family, local_port(flow.fd)), "stranger");
        SHOW(has_input_within(flow.fd, NAP_MS));
        trade_words(flow);
        play_both_ways(flow);
        /* On loopback, the stranger's send counts too. */
        expect_kernel_carried(is_ring("local"));
    }
}

SCENARIO(connect_and_disconnect, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct flow other = peer_socket_to(IPV4, 8001, 7000);
    struct address first = aim_of(flow.fd), second = address_of(peer_ip(IPV4), 8001);
    other.fd = flow.fd;
    deliver(flow, "queued before");
    SHOW(connect(flow.fd, &second.any, second.length));
    aim(flow.fd, NOWHERE);
    note_datagram(flow.fd, 0);
    borrow(other);
    trade_words(other);
    SHOW(connect(flow.fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)));
    SHOW(send(flow.fd, "x", 1, 0));
    aim(flow.fd, first);
    borrow(flow);
    trade_words(flow);
}

SCENARIO(connection_refused, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        char text[8];
        struct flow flow = borrowed_datagrams(family, CONNECTED);
        peer_run(flow, close_socket, 0);
        SHOW(send(flow.fd, "one", 3, 0));
        SHOW(recv(flow.fd, text, sizeof text, 0));
        SHOW(send(flow.fd, "two", 3, 0));
        wait_in_poll(flow.fd, 0);
        SHOW(send(flow.fd, "three", 5, 0));
        note_readiness(flow.fd);
    }
}

SCENARIO(refusal_reaches_a_program_that_only_sends, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    peer_run(flow, close_socket, 0);
    for (int sends = 0; send(flow.fd, "x", 1, 0) >= 0; sends++) {
        REQUIRE(sends < 4);
        sleep_ms(NAP_MS);
    }
    note("%s", strerrorname_np(errno));
}

SCENARIO(peer_restarts, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    peer_run(flow, close_socket, 0);
    flow.peer_fd = peer_socket_to(IPV4, 7001, 7000).peer_fd;
    trade_words(flow);
    borrow(flow);
}

SCENARIO(host_restarts, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct address peer = aim_of(flow.fd);
    deliver(flow, "never read");
    MUST(close(flow.fd));
    flow.fd = bound_socket(address_of("0.0.0.0", 7000), 0);
    aim(flow.fd, peer);
    trade_words(flow);
    borrow(flow);
}

SCENARIO(closed_port_refuses_the_peer, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    MUST(close(flow.fd));
    peer_sends(flow, "anyone?");
    peer_run(flow, wait_in_poll, 0);
}

SCENARIO(bound_address_and_family_filter, NICS | XDP_FOUR_QUEUES) {
    on_host("ip address add 10.9.0.3/24 dev $RING_INTERFACE");
    struct flow specific = peer_socket_to(IPV4, 7001, 7000), v6 = peer_socket_to(IPV6, 7001, 7000);
    specific.fd = bound_socket(address_of(host_ip(IPV4), 7000), 0);
    v6.fd = MUST(socket(AF_INET6, SOCK_DGRAM, 0));
    set_option(v6.fd, SOL_IPV6, IPV6_V6ONLY, 1);
    struct address wildcard = address_of("::", 7000);
    MUST(bind(v6.fd, &wildcard.any, wildcard.length));
    borrow_by(play_inward, specific);
    borrow_by(play_inward, v6);

    struct flow stray = {-1, peer_socket(address_of("0.0.0.0", 0), address_of("10.9.0.3", 7000))};
    peer_sends(stray, "for neither");
    peer_run(stray, wait_in_poll, 0);
    play_inward(specific);
    play_inward(v6);
    expect_kernel_carried(0);
}

SCENARIO(loopback_reaches_a_borrowed_socket, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    int local = bound_socket(address_of("127.0.0.1", 8000), 0);
    aim(local, address_of("127.0.0.1", 7000));
    send_word(local, (intptr_t) "from this host");
    note_datagram(flow.fd, 0);
    borrow(flow);
}

static void broadcast(int fd, intptr_t unused UNUSED) {
    aim(fd, address_of("10.9.0.255", 7000));
    send_word(fd, (intptr_t) "everyone");
}

SCENARIO(broadcast_reaches_a_borrowed_socket, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct flow sender = {-1, peer_socket(address_of("0.0.0.0", 8000), NOWHERE)};
    peer_sets_option(sender, SOL_SOCKET, SO_BROADCAST, 1);
    peer_run(sender, broadcast, 0);
    note_datagram(flow.fd, 0);
    borrow(flow);
}

static struct flow borrowed_sharing(int sharing) {
    struct flow flow = peer_socket_to(IPV4, 7001, 7000);
    flow.fd = bound_socket(address_of("0.0.0.0", 7000), sharing);
    borrow_by(play_inward, flow);
    return flow;
}

/* Linux picks a member by a hash with a secret, so only the spread can be compared. */
SCENARIO(reuseport_spreads_senders, LOCAL | NICS | XDP_FOUR_QUEUES) {
    enum { SENDERS = 40 };
    struct flow flow = borrowed_sharing(SO_REUSEPORT);
    struct pollfd members[] = {
        {flow.fd, POLLIN, 0}, {bound_socket(address_of("0.0.0.0", 7000), SO_REUSEPORT), POLLIN, 0}};
    int senders_of[2] = {0};
    for (int sender = 0; sender < SENDERS; sender++) {
        struct flow from = peer_socket_to(IPV4, 8000 + sender, 7000);
        peer_run(from, send_numbered, BATCH);
        REQUIRE(poll(members, 2, PATIENCE_MS) == 1);
        int chosen = members[1].revents != 0;
        check_numbered(members[chosen].fd, BATCH);
        senders_of[chosen]++;
    }
    REQUIRE(senders_of[0] > 0 && senders_of[1] > 0);
}

SCENARIO(later_specific_bind_wins, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_sharing(SO_REUSEADDR);
    struct flow specific = {bound_socket(address_of(host_ip(IPV4), 7000), SO_REUSEADDR),
                            flow.peer_fd};
    for (int batch = 0; batch < 4; batch++)
        play_inward(specific);
    SHOW(has_input_within(flow.fd, 0));
    MUST(close(specific.fd));
    borrow_by(play_inward, flow);
}

/* The shim learns of it a little late, and until then the first socket gets the datagrams. */
SCENARIO(later_specific_bind_by_another_process_wins, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_sharing(SO_REUSEADDR);
    struct flow rival = {flow.fd, peer_socket_on_host(address_of(host_ip(IPV4), 7000))};
    UNTIL((peer_sends(flow, "probe"), peer_run(rival, discard_input, 0) > 0));
    discard_input(flow.fd, 0);
    peer_run(flow, send_numbered, BATCH);
    peer_run(rival, check_numbered, BATCH);
    SHOW(has_input_within(flow.fd, 0));
    peer_run(rival, close_socket, 0);
    play_inward(flow);
}
