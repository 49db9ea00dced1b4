/* A program that turns to ways which no hook sees, and what it is told of its socket. */
#include "support.h"

#include <linux/sock_diag.h>

SCENARIO(heals_for_an_unseen_wait, LOCAL | NICS | HEALS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    peer_run(flow, send_numbered, BATCH);
    await_input_unseen(flow.fd);
    peer_run(flow, send_word, (intptr_t) "later");
    check_numbered(flow.fd, BATCH);
    note_datagram(flow.fd, 0);
}

SCENARIO(heals_what_a_give_back_has_left, LOCAL | NICS | HEALS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "left");
    force_give_back(flow.fd, 0);
    await_input_unseen(flow.fd);
    note_datagram(flow.fd, 0);
}

SCENARIO(heals_for_an_unseen_read, LOCAL | NICS | HEALS) {
    struct flow flow = borrowed_datagrams(IPV6, UNCONNECTED);
    peer_run(flow, send_word, (intptr_t) "raw");
    char text[8];
    SHOW_READ(raw_call(SYS_read, flow.fd, (long)text, sizeof text), text);
}

SCENARIO(heals_for_a_groups_only_member, NICS | HEALS) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        int fd = member(wildcard[family], group_a[family]);
        struct flow flow = feed(fd, peer_ip(family), group_a[family]);
        borrow_by(play_inward, flow);
        peer_run(flow, send_numbered, BATCH);
        await_input_unseen(fd);
        check_numbered(fd, BATCH);
        SHOW(has_input_within(fd, NAP_MS));
        MUST(close(fd));
    }
}

static struct flow group_with_unread_datagrams(bool is_source_specific) {
    int fd = receiver(wildcard[IPV4]);
    struct ip_mreq_source request = {address_of(group_a[IPV4], 0).v4.sin_addr,
                                     address_of(host_ip(IPV4), 0).v4.sin_addr,
                                     address_of(peer_ip(IPV4), 0).v4.sin_addr};
    if (is_source_specific)
        MUST(setsockopt(fd, SOL_IP, IP_ADD_SOURCE_MEMBERSHIP, &request, sizeof request));
    else
        set_membership(fd, group_a[IPV4], true);
    struct flow flow = feed(fd, peer_ip(IPV4), group_a[IPV4]);
    borrow_by(play_inward, flow);
    peer_run(flow, send_numbered, BATCH);
    return flow;
}

SCENARIO(heals_for_a_source_specific_member, NICS | HEALS) {
    struct flow flow = group_with_unread_datagrams(true);
    await_input_unseen(flow.fd);
    check_numbered(flow.fd, BATCH);
}

/* The kernel would now send them out, and not loop them back. */
SCENARIO(heals_for_a_group_that_was_left, NICS | HEALS) {
    struct flow flow = group_with_unread_datagrams(false);
    sleep_ms(5);
    set_membership(flow.fd, group_a[IPV4], false);
    await_input_unseen(flow.fd);
    check_numbered(flow.fd, BATCH);
}

SCENARIO(negative_time_limit_means_no_wait, LOCAL | NICS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct timeval passed = {.tv_sec = -1};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_RCVTIMEO, &passed, sizeof passed));
    SHOW(recv(flow.fd, &(char){0}, 1, 0));
}

static unsigned memory_of(int fd, int index) {
    unsigned words[SK_MEMINFO_VARS];
    MUST(getsockopt(fd, SOL_SOCKET, SO_MEMINFO, words, &(socklen_t){sizeof words}));
    return words[index];
}

SCENARIO(memory_info_counts_drops_on_the_ring, LOCAL) {
    enum { SENT = 200 };
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, 16384);
    borrow(flow);
    peer_run(flow, send_numbered, SENT);
    expect_kernel_carried(0);
    SHOW(memory_of(flow.fd, SK_MEMINFO_RMEM_ALLOC) > 0);
    int received = 0;
    while (recv(flow.fd, &(char){0}, 1, MSG_DONTWAIT) >= 0)
        received++;
    SHOW(received < SENT && received + memory_of(flow.fd, SK_MEMINFO_DROPS) == SENT);
}

static void send_one_in_two_parts(int fd, intptr_t unused UNUSED) {
    send_word(fd, (intptr_t) "first");
    MUST(send(fd, "sec", 3, MSG_MORE));
    send_word(fd, (intptr_t) "ond");
    send_word(fd, (intptr_t) "third");
}

/* The reader has not seen its kernel socket empty since the borrow. */
SCENARIO(datagram_in_two_parts_keeps_its_place, LOCAL) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    for (int round = 0; round < 3; round++) {
        borrow(flow);
        peer_run(flow, send_one_in_two_parts, 0);
        for (int i = 0; i < 3; i++)
            note_datagram(flow.fd, 0);
    }
}
