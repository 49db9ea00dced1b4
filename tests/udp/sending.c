/* Every way to send a datagram, and every size. */
#include "support.h"

SCENARIO(every_send_call, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct address peer = address_of(peer_ip(IPV4), 7001);
    struct iovec parts[] = {{"in ", 3}, {NULL, 0}, {"parts", 5}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    SHOW(write(flow.fd, "write", 5));
    SHOW(write(flow.fd, "", 0));
    SHOW(writev(flow.fd, parts, COUNT(parts)));
    SHOW(pwritev2(flow.fd, parts, COUNT(parts), -1, 0));
    SHOW(send(flow.fd, "send", 4, MSG_DONTWAIT | MSG_NOSIGNAL));
    SHOW(sendto(flow.fd, "no name", 7, 0, NULL, 0));
    SHOW(sendto(flow.fd, "name", 4, 0, &peer.any, peer.length));
    SHOW(sendmsg(flow.fd, &message, 0));
    /* Unlike write, this sends nothing. */
    SHOW(writev(flow.fd, parts + 1, 1));
    SHOW(send(flow.fd, "last", 4, 0));
    for (int i = 0; i < 9; i++)
        peer_hears(flow);
    expect_still_borrowed(flow);
}

SCENARIO(refused_sends, LOCAL | NICS | XDP_FOUR_QUEUES) {
    static char bytes[LARGEST_DATAGRAM + 1];
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct address peer = aim_of(flow.fd), no_port = address_of(peer_ip(IPV4), 0);
    struct address other_family = address_of(peer_ip(IPV6), 7001);
    SHOW(send(flow.fd, "x", 1, 0));
    SHOW(sendto(flow.fd, "x", 1, 0, &peer.any, peer.length - 1));
    SHOW(sendto(flow.fd, "x", 1, 0, &no_port.any, no_port.length));
    SHOW(sendto(flow.fd, "x", 1, 0, &other_family.any, other_family.length));
    SHOW(sendto(flow.fd, "x", 1, MSG_OOB, &peer.any, peer.length));
    SHOW(try_send(flow.fd, bytes, sizeof bytes));
    trade_words(flow);
    borrow(flow);
}

static void send_batch(struct flow flow) {
    enum { MESSAGES = 100 };
    struct address to = aim_of(flow.fd);
    struct mmsghdr messages[MESSAGES];
    struct iovec parts[MESSAGES];
    int numbers[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        numbers[i] = i;
        parts[i] = (struct iovec){&numbers[i], sizeof numbers[i]};
        messages[i] =
            (struct mmsghdr){{to.length ? &to : NULL, to.length, &parts[i], 1, NULL, 0, 0}, 0};
    }
    SHOW(sendmmsg(flow.fd, messages, 0, 0));
    SHOW(sendmmsg(flow.fd, messages, MESSAGES, 0));
    for (int i = 0; i < MESSAGES; i++)
        REQUIRE(messages[i].msg_len == sizeof(int));
    peer_run(flow, check_numbered, MESSAGES);
    expect_still_borrowed(flow);

    note("the third has too many parts");
    messages[2].msg_hdr.msg_iovlen = 1025;
    SHOW(sendmmsg(flow.fd, messages, MESSAGES, 0));
    SHOW(sendmmsg(flow.fd, messages + 2, 1, 0));
    peer_run(flow, check_numbered, 2);
    borrow(flow);
}

SCENARIO(sendmmsg_batches, LOCAL | NICS | XDP_FOUR_QUEUES) { on_every_flow(send_batch); }

SCENARIO(several_destinations, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct flow other = peer_socket_to(IPV4, 8001, 7000);
    struct address to[] = {aim_of(flow.fd), address_of(peer_ip(IPV4), 8001)};
    other.fd = flow.fd;
    aim(flow.fd, to[1]);
    borrow_by(play_outward, other);
    struct iovec words[] = {{"a", 1}, {"b", 1}, {"c", 1}, {"d", 1}};
    struct mmsghdr messages[COUNT(words)];
    for (int i = 0; i < COUNT(words); i++)
        messages[i] = (struct mmsghdr){{&to[i % 2], to[i % 2].length, &words[i], 1, NULL, 0, 0}, 0};
    SHOW(sendmmsg(flow.fd, messages, COUNT(messages), 0));
    for (int i = 0; i < COUNT(words); i++)
        peer_hears(i % 2 ? other : flow);
    expect_kernel_carried(0);
}

static struct flow second_receiver;

static void send_to_both(struct flow flow) {
    struct address to[] = {aim_of(flow.fd), address_of(peer_ip(IPV4), 8001)};
    struct mmsghdr messages[2 * BATCH];
    struct iovec parts[2 * BATCH];
    int numbers[2 * BATCH];
    for (int i = 0; i < COUNT(messages); i++) {
        numbers[i] = i / 2;
        parts[i] = (struct iovec){&numbers[i], sizeof numbers[i]};
        messages[i] = (struct mmsghdr){{&to[i % 2], to[i % 2].length, &parts[i], 1, NULL, 0, 0}, 0};
    }
    REQUIRE(sendmmsg(flow.fd, messages, COUNT(messages), 0) == COUNT(messages));
    peer_run(flow, check_numbered, BATCH);
    peer_run(second_receiver, check_numbered, BATCH);
}

static bool have_frames_shared_doorbells(void) {
    return !is_under_shim() || process_stat("any(.rings[]; .frames_sent > 4 * .doorbells_rung)");
}

SCENARIO(one_doorbell_for_several_destinations, NICS) {
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    second_receiver = peer_socket_to(IPV4, 8001, 7000);
    borrow_by(send_to_both, flow);
    UNTIL(have_frames_shared_doorbells()) {
        for (int batch = 0; batch < 20; batch++)
            send_to_both(flow);
    }
    note("each receiver has had its own datagrams, in order");
}

static void trade_sized(struct flow flow, int length) {
    send_sized(flow.fd, length);
    peer_run(flow, check_sized, length);
    peer_run(flow, send_sized, length);
    check_sized(flow.fd, length);
    note("%d bytes went both ways", length);
}

/* 1,452 bytes fill an IPv6 packet. Sizes around 200 straddle a NIC's inline limit. */
static void trade_unfragmented(struct flow flow) {
    static const int lengths[] = {0, 1, 2, 17, 18, 19, 161, 162, 163, 255, 256, 1001, 1451, 1452};
    for (int i = 0; i < COUNT(lengths); i++)
        trade_sized(flow, lengths[i]);
}

SCENARIO(sizes_up_to_the_mtu, LOCAL | NICS | XDP_FOUR_QUEUES | MODEL_IPOIB | DRIVERS) {
    on_every_flow(trade_unfragmented);
}

SCENARIO(sizes_past_the_mtu, LOCAL | NICS | XDP_FOUR_QUEUES) {
    static const int lengths[] = {1453, 1472, 1473, 4000, 9000, LARGEST_DATAGRAM};
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = borrowed_datagrams(family, family == IPV6 ? CONNECTED : UNCONNECTED);
        for (int i = 0; i < COUNT(lengths); i++)
            trade_sized(flow, lengths[i]);
        play_both_ways(flow);
        expect_kernel_carried(4 * COUNT(lengths));
    }
}

SCENARIO(msg_more_and_cork, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    SHOW(send(flow.fd, "one ", 4, MSG_MORE));
    SHOW(send(flow.fd, "two ", 4, MSG_MORE));
    SHOW(send(flow.fd, "three", 5, 0));
    peer_hears(flow);

    flow = borrowed_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_UDP, UDP_CORK, 1);
    /* Enough calls to tempt a borrow. */
    for (int i = 0; i < 3 * BATCH; i++) {
        send_word(flow.fd, (intptr_t) "c");
        sleep_ms(1);
    }
    set_option(flow.fd, SOL_UDP, UDP_CORK, 0);
    peer_hears(flow);
    trade_words(flow);
}

SCENARIO(unread_datagrams_join_no_unfinished_one, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    send_word(flow.fd, (intptr_t) "whole");
    SHOW(send(flow.fd, "begun ", 6, MSG_MORE));
    peer_sends(flow, "meanwhile");
    note_datagram(flow.fd, 0);
    SHOW(send(flow.fd, "and ended", 9, 0));
    peer_hears(flow);
    peer_hears(flow);
}
