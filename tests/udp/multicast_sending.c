/* Sending to multicast groups. */
#include "support.h"

static void join_at_peer(int fd, intptr_t family) {
    struct group_req request = {if_nametoindex(setting("RING_PEER_INTERFACE")),
                                address_of(group_a[family], 0).storage};
    int level = level_of(group_a[family]);
    MUST(setsockopt(fd, level, MCAST_JOIN_GROUP, &request, sizeof request));
    set_option(fd, level, family == IPV4 ? IP_RECVTTL : IPV6_RECVHOPLIMIT, 1);
}

static struct flow flow_to_group(enum family family) {
    struct address group = address_of(group_a[family], GROUP_PORT);
    struct flow flow = {bound_socket(address_of(wildcard[family], 8000 + family), 0),
                        peer_socket(group, NOWHERE)};
    peer_run(flow, join_at_peer, family);
    aim(flow.fd, group);
    return flow;
}

/* Before Linux 6.15, the loop keeps a flow on the kernel. */
static struct flow unlooped_flow_to_group(enum family family) {
    struct flow flow = flow_to_group(family);
    set_option(flow.fd, level_of(group_a[family]),
               family == IPV4 ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, 0);
    return flow;
}

static void note_sent_ttl(struct flow flow) {
    borrow_by(play_outward, flow);
    send_word(flow.fd, (intptr_t) "word");
    peer_run(flow, note_control, 64);
    send_word(flow.fd, (intptr_t) "word");
    peer_hears(flow);
    expect_kernel_carried(0);
}

SCENARIO(sending_with_a_ttl, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB | DRIVERS) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = unlooped_flow_to_group(family);
        note_sent_ttl(flow);
        set_option(flow.fd, level_of(group_a[family]),
                   family == IPV4 ? IP_MULTICAST_TTL : IPV6_MULTICAST_HOPS, 7);
        note_sent_ttl(flow);
    }
}

SCENARIO(ttl_zero_stays_on_the_host, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = flow_to_group(IPV4);
    borrow_by(play_outward, flow);
    int local = member(group_a[IPV4], group_a[IPV4]);
    set_option(flow.fd, SOL_IP, IP_MULTICAST_TTL, 0);
    for (int batch = 0; batch < 8; batch++) {
        send_numbered(flow.fd, BATCH);
        check_numbered(local, BATCH);
        sleep_ms(5);
    }
    SHOW(peer_run(flow, discard_input, 0));
}

SCENARIO(sending_with_and_without_loop, NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = flow_to_group(family);
        borrow_by(play_outward, flow);
        int local = member(group_a[family], group_a[family]);
        for (int batch = 0; batch < 8; batch++) {
            play_outward(flow);
            check_numbered(local, BATCH);
            sleep_ms(5);
        }
        set_option(flow.fd, level_of(group_a[family]),
                   family == IPV4 ? IP_MULTICAST_LOOP : IPV6_MULTICAST_LOOP, 0);
        note_sent_ttl(flow);
        SHOW(has_input_within(local, NAP_MS));
        MUST(close(local));
    }
}

static void join_on_host(int fd, intptr_t family) {
    enter_namespace("RING_HOST_NAMESPACE");
    set_membership(fd, group_a[family], true);
    enter_namespace("RING_PEER_NAMESPACE");
}

/* The listener is in a process that could not tell us. */
static void check_late_listeners(enum family family) {
    struct flow flow = flow_to_group(family);
    for (int round = 0; round < 4; round++) {
        borrow_by(play_outward, flow);
        int other = member(group_b[family], group_b[family]);
        play_outward(flow);
        expect_kernel_carried(0);
        struct address group = address_of(group_a[family], GROUP_PORT);
        struct flow listener = {.peer_fd = peer_socket_on_host(group)};
        peer_run(listener, join_on_host, family);
        play_outward(flow);
        peer_run(listener, check_numbered, BATCH);
        peer_run(listener, close_socket, 0);
        MUST(close(other));
    }
}

SCENARIO(late_listener_misses_nothing, NICS) {
    need_linux(6, 15, "watching for joins");
    check_late_listeners(IPV4);
    check_late_listeners(IPV6);
}

SCENARIO(sending_by_a_chosen_interface, NICS | XDP_FOUR_QUEUES) {
    on_host("ip route replace 224.0.0.0/4 dev lo; ip address add 10.9.0.3/24 dev $RING_INTERFACE");
    struct flow flow = unlooped_flow_to_group(IPV4);
    struct ip_mreqn by_index = {.imr_ifindex = interface_index()};
    MUST(setsockopt(flow.fd, SOL_IP, IP_MULTICAST_IF, &by_index, sizeof by_index));
    note_sent_ttl(flow);
    struct in_addr by_address = address_of("10.9.0.3", 0).v4.sin_addr;
    MUST(setsockopt(flow.fd, SOL_IP, IP_MULTICAST_IF, &by_address, sizeof by_address));
    note_sent_ttl(flow);

    by_address.s_addr = INADDR_ANY;
    MUST(setsockopt(flow.fd, SOL_IP, IP_MULTICAST_IF, &by_address, sizeof by_address));
    send_numbered(flow.fd, 4 * BATCH);
    SHOW(peer_run(flow, discard_input, 0));

    flow = unlooped_flow_to_group(IPV6);
    set_option(flow.fd, SOL_IPV6, IPV6_MULTICAST_IF, interface_index());
    note_sent_ttl(flow);
}
