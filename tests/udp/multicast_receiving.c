/* Receiving from multicast groups. */
#include "support.h"

/* The MCAST_ forms. `source` may be NULL. */
static void set_group_option(int fd, int option, const char *group, const char *source) {
    struct group_source_req request = {interface_index(), address_of(group, 0).storage, {0}};
    if (source)
        request.gsr_source = address_of(source, 0).storage;
    MUST(setsockopt(fd, level_of(group), option, &request,
                    source ? sizeof request : sizeof(struct group_req)));
}

static void set_source_option(int fd, int option, const char *source) {
    struct ip_mreq_source request = {address_of(group_a[IPV4], 0).v4.sin_addr,
                                     address_of(host_ip(IPV4), 0).v4.sin_addr,
                                     address_of(source, 0).v4.sin_addr};
    MUST(setsockopt(fd, SOL_IP, option, &request, sizeof request));
}

static void note_if_heard(struct flow flow, const char *text) {
    peer_sends(flow, text);
    note_datagram(flow.fd, 0);
}

static void expect_unheard(struct flow flow) {
    peer_sends(flow, "unwanted");
    REQUIRE(!has_input_within(flow.fd, NAP_MS));
}

static void expect_group_borrowed(struct flow flow) {
    play_inward(flow);
    expect_kernel_carried(0);
}

SCENARIO(join_and_leave, NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        enum family wire = family == IPV6 ? IPV6 : IPV4;
        int fd = receiver(wildcard[family != IPV4]);
        struct flow flow = feed(fd, peer_ip(wire), group_a[wire]);
        set_membership(fd, group_a[wire], true);
        borrow_by(play_inward, flow);
        note_if_heard(flow, "joined");
        expect_group_borrowed(flow);
        set_membership(fd, group_a[wire], false);
        expect_unheard(flow);

        set_group_option(fd, MCAST_JOIN_GROUP, group_a[wire], NULL);
        borrow_by(play_inward, flow);
        deliver(flow, "queued before leaving");
        expect_kernel_carried(0);
        set_group_option(fd, MCAST_LEAVE_GROUP, group_a[wire], NULL);
        note_datagram(fd, 0);
        expect_unheard(flow);
        MUST(close(fd));
    }
}

static const char *const second_source[] = {"10.9.0.4", "fd09::4"};

static void add_second_sources(void) {
    on_peer("ip address add 10.9.0.4/24 dev $RING_PEER_INTERFACE;"
            "ip address add fd09::4/64 dev $RING_PEER_INTERFACE nodad");
}

static void expect_only(struct flow wanted, struct flow unwanted) {
    borrow_by(play_inward, wanted);
    expect_unheard(unwanted);
    note_if_heard(wanted, "wanted");
    expect_group_borrowed(wanted);
}

SCENARIO(sources_in_the_ip_forms, NICS | XDP_FOUR_QUEUES) {
    add_second_sources();
    int fd = receiver(group_a[IPV4]);
    struct flow first = feed(fd, peer_ip(IPV4), group_a[IPV4]);
    struct flow second = feed(fd, second_source[IPV4], group_a[IPV4]);
    set_source_option(fd, IP_ADD_SOURCE_MEMBERSHIP, peer_ip(IPV4));
    expect_only(first, second);
    set_source_option(fd, IP_ADD_SOURCE_MEMBERSHIP, second_source[IPV4]);
    set_source_option(fd, IP_DROP_SOURCE_MEMBERSHIP, peer_ip(IPV4));
    expect_only(second, first);
    set_source_option(fd, IP_DROP_SOURCE_MEMBERSHIP, second_source[IPV4]);
    expect_unheard(second);

    set_membership(fd, group_a[IPV4], true);
    set_source_option(fd, IP_BLOCK_SOURCE, second_source[IPV4]);
    expect_only(first, second);
    set_source_option(fd, IP_UNBLOCK_SOURCE, second_source[IPV4]);
    borrow_by(play_inward, second);
}

SCENARIO(sources_in_the_mcast_forms, NICS | XDP_FOUR_QUEUES) {
    add_second_sources();
    for (enum family family = IPV4; family <= IPV6; family++) {
        const char *group = group_a[family];
        int fd = receiver(group);
        struct flow first = feed(fd, peer_ip(family), group);
        struct flow second = feed(fd, second_source[family], group);
        set_group_option(fd, MCAST_JOIN_SOURCE_GROUP, group, peer_ip(family));
        expect_only(first, second);
        set_group_option(fd, MCAST_LEAVE_SOURCE_GROUP, group, peer_ip(family));
        expect_unheard(first);

        set_group_option(fd, MCAST_JOIN_GROUP, group, NULL);
        set_group_option(fd, MCAST_BLOCK_SOURCE, group, peer_ip(family));
        expect_only(second, first);
        set_group_option(fd, MCAST_UNBLOCK_SOURCE, group, peer_ip(family));
        borrow_by(play_inward, first);
        MUST(close(fd));
    }
}

SCENARIO(bound_to_one_group_and_joined_to_two, NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        int fd = member(group_a[family], group_a[family]);
        set_membership(fd, group_b[family], true);
        expect_only(feed(fd, peer_ip(family), group_a[family]),
                    feed(fd, peer_ip(family), group_b[family]));
        MUST(close(fd));
    }
}

SCENARIO(group_with_the_same_mac, NICS | XDP_FOUR_QUEUES) {
    int fd = member(wildcard[IPV4], "239.9.0.1");
    expect_only(feed(fd, peer_ip(IPV4), "239.9.0.1"), feed(fd, peer_ip(IPV4), "239.137.0.1"));
}

SCENARIO(two_groups_and_unicast_on_one_socket, NICS | XDP_FOUR_QUEUES) {
    int fd = member(wildcard[IPV4], group_a[IPV4]);
    set_membership(fd, group_b[IPV4], true);
    set_option(fd, SOL_IP, IP_PKTINFO, 1);
    const char *destinations[] = {group_a[IPV4], group_b[IPV4], host_ip(IPV4)};
    struct flow flows[COUNT(destinations)];
    for (int i = 0; i < COUNT(flows); i++)
        borrow_by(play_inward, flows[i] = feed(fd, peer_ip(IPV4), destinations[i]));
    for (int i = 0; i < COUNT(flows); i++) {
        peer_sends(flows[i], "word");
        note_control(fd, 64);
    }
    expect_kernel_carried(0);
}

static void expect_once_in_each_sink(struct flow flow) {
    borrow_by(play_to_sinks, flow);
    peer_sends(flow, "once");
    for (int i = 0; i < sink_count; i++)
        note_datagram(sinks[i], 0);
    play_to_sinks(flow);
    expect_kernel_carried(0);
}

SCENARIO(fan_out, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = feed(-1, peer_ip(family), group_a[family]);
        for (int i = 0; i < COUNT(sinks); i++) {
            sinks[sink_count++] = member(i ? group_a[family] : wildcard[family], group_a[family]);
            expect_once_in_each_sink(flow);
        }
        while (MUST(close(sinks[--sink_count])), sink_count > 0)
            expect_once_in_each_sink(flow);
    }
}

/* By default a socket hears every group that anything on the host has joined. */
SCENARIO(multicast_all, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = feed(receiver(wildcard[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    sinks[sink_count++] = member(wildcard[IPV4], group_a[IPV4]);
    sinks[sink_count++] = flow.fd;
    expect_once_in_each_sink(flow);
    set_option(sinks[--sink_count], SOL_IP, IP_MULTICAST_ALL, 0);
    for (int batch = 0; batch < 8; batch++) {
        play_to_sinks(flow);
        REQUIRE(!has_input_within(flow.fd, 5));
    }
}

SCENARIO(sink_that_only_the_kernel_serves, NICS | XDP_FOUR_QUEUES) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    int unread = member(group_a[IPV4], group_a[IPV4]);
    for (int batch = 0; batch < 8; batch++) {
        play_inward(flow);
        sleep_ms(NAP_MS);
    }
    sinks[sink_count++] = flow.fd;
    sinks[sink_count++] = unread;
    for (int batch = 0; batch < 8; batch++)
        check_numbered(unread, BATCH);
    expect_once_in_each_sink(flow);
}
