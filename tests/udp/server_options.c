/* What QUIC stacks and DNS servers set on their sockets, and send with each datagram. */
#include "support.h"

#include <linux/filter.h>
#include <linux/net_tstamp.h>
#include <time.h>

static void report_marks_at_peer(struct flow flow, enum family family) {
    family == IPV6 ? peer_sets_option(flow, IPPROTO_IPV6, IPV6_RECVTCLASS, 1)
                   : peer_sets_option(flow, IPPROTO_IP, IP_RECVTOS, 1);
}

SCENARIO(tos_is_set_before_every_send, LOCAL | NICS) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        report_marks_at_peer(flow, family);
        borrow(flow);
        const int marks[] = {2, 2, 0, 0x21, 2, 0};
        for (int i = 0; i < COUNT(marks); i++) {
            family == IPV6 ? set_option(flow.fd, IPPROTO_IPV6, IPV6_TCLASS, marks[i])
                           : set_option(flow.fd, IPPROTO_IP, IP_TOS, marks[i]);
            send_word(flow.fd, (intptr_t) "marked");
            peer_run(flow, note_control, 64);
        }
        expect_still_borrowed(flow);
    }
}

SCENARIO(dual_stack_server_answers_with_ipv6_control_messages, LOCAL | NICS) {
    for (enum family family = IPV6; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        const int options[][3] = {{IPPROTO_IP, IP_RECVTOS, 1},
                                  {IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE},
                                  {IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE},
                                  {IPPROTO_IPV6, IPV6_RECVPKTINFO, 1},
                                  {IPPROTO_IPV6, IPV6_RECVTCLASS, 1},
                                  {IPPROTO_IPV6, IPV6_DONTFRAG, 1},
                                  {IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1},
                                  {SOL_SOCKET, SO_INCOMING_CPU, 0},
                                  {SOL_UDP, UDP_GRO, 1}};
        for (int i = 0; i < COUNT(options); i++)
            set_option(flow.fd, options[i][0], options[i][1], options[i][2]);
        report_marks_at_peer(flow, family);
        borrow(flow);

        char text[8];
        struct control asked, answer = {0};
        struct iovec part = {text, sizeof text};
        struct msghdr message = {NULL, 0, &part, 1, asked.bytes, sizeof asked.bytes, 0};
        deliver(flow, "ask");
        MUST(recvmsg(flow.fd, &message, 0));
        struct cmsghdr *first = CMSG_FIRSTHDR(&message);
        REQUIRE(first && first->cmsg_type == IPV6_PKTINFO);
        add_control(&answer, IPPROTO_IPV6, IPV6_PKTINFO, CMSG_DATA(first), 20);
        add_control(&answer, IPPROTO_IPV6, IPV6_TCLASS, &(int){1}, sizeof(int));
        add_control(&answer, IPPROTO_IP, IP_TOS, &(int){2}, sizeof(int));
        add_control(&answer, SOL_UDP, UDP_SEGMENT, &(uint16_t){4}, sizeof(uint16_t));
        SHOW(send_with(flow.fd, "answer", &answer));
        for (int i = 0; i < 2; i++)
            peer_run(flow, note_control, 64);
        expect_still_borrowed(flow);
    }
}

SCENARIO(own_mtu_and_dont_fragment, LOCAL | NICS) {
    static const char bytes[1400];
    for (int refuses = 0; refuses < 2; refuses++) {
        struct flow flow = open_datagrams(IPV6, UNCONNECTED);
        set_option(flow.fd, IPPROTO_IPV6, IPV6_MTU, 1280);
        set_option(flow.fd, IPPROTO_IPV6, IPV6_DONTFRAG, refuses);
        borrow(flow);
        send_sized(flow.fd, 1232);
        peer_run(flow, check_sized, 1232);
        expect_still_borrowed(flow);
        if (refuses) {
            SHOW(try_send(flow.fd, bytes, 1233));
            continue;
        }
        send_sized(flow.fd, 1233);
        peer_run(flow, check_sized, 1233);
    }
}

SCENARIO(send_times, LOCAL | NICS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct timespec now;
    MUST(clock_gettime(CLOCK_MONOTONIC, &now));
    struct control control = {0};
    uint64_t time = now.tv_sec * 1000000000ULL + now.tv_nsec;
    add_control(&control, SOL_SOCKET, SCM_TXTIME, &time, sizeof time);
    SHOW(send_with(flow.fd, "refused", &control));
    struct sock_txtime clock = {CLOCK_MONOTONIC, 0};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_TXTIME, &clock, sizeof clock));
    borrow(flow);
    long before = kernel_datagrams();
    SHOW(send_with(flow.fd, "timed", &control));
    peer_hears(flow);
    REQUIRE(is_ring("local") || kernel_datagrams() == before + 1);
    play_both_ways(flow);
    expect_kernel_carried(is_ring("local") ? 0 : 1);
}

SCENARIO(port_with_a_program_that_picks_the_socket, LOCAL | NICS) {
    struct flow flow = peer_socket_to(IPV4, 7001, 7000);
    flow.fd = bound_socket(address_of(host_ip(IPV4), 7000), SO_REUSEPORT);
    aim(flow.fd, address_of(peer_ip(IPV4), 7001));
    struct sock_fprog first = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0)};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &first, sizeof first));
    borrow(flow);
    trade_words(flow);
    expect_still_borrowed(flow);
}
