/* Control messages: packet information, TTL and TOS in both directions, and timestamps. */
#include "support.h"

#include <linux/net_tstamp.h>
#include <time.h>

enum { ROOMY = 256 };

static void ask_for_headers(int fd, enum family family) {
    if (family != IPV6) {
        set_option(fd, SOL_IP, IP_PKTINFO, 1);
        set_option(fd, SOL_IP, IP_RECVTTL, 1);
        set_option(fd, SOL_IP, IP_RECVTOS, 1);
    }
    if (family != IPV4) {
        set_option(fd, SOL_IPV6, IPV6_RECVPKTINFO, 1);
        set_option(fd, SOL_IPV6, IPV6_RECVHOPLIMIT, 1);
        set_option(fd, SOL_IPV6, IPV6_RECVTCLASS, 1);
    }
}

static void peer_asks_for_headers(int fd, intptr_t family) {
    ask_for_headers(fd, family == IPV6 ? IPV6 : IPV4);
}

static void set_ttl_and_tos(int fd, intptr_t family) {
    set_option(fd, family == IPV6 ? SOL_IPV6 : SOL_IP, family == IPV6 ? IPV6_UNICAST_HOPS : IP_TTL,
               9);
    set_option(fd, family == IPV6 ? SOL_IPV6 : SOL_IP, family == IPV6 ? IPV6_TCLASS : IP_TOS, 0x2a);
}

SCENARIO(received_headers, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        ask_for_headers(flow.fd, family);
        peer_run(flow, set_ttl_and_tos, family);
        borrow(flow);
        peer_sends(flow, "word");
        note_control(flow.fd, ROOMY);
        expect_still_borrowed(flow);
    }
}

SCENARIO(truncated_control, LOCAL | NICS | XDP_FOUR_QUEUES) {
    static const int capacities[] = {0, 15, 16, 20, 28, 32, 40, 50, 56, 73, 80};
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_datagrams(family, CONNECTED);
        ask_for_headers(flow.fd, family);
        borrow(flow);
        for (int i = 0; i < COUNT(capacities); i++) {
            peer_sends(flow, "word");
            note_control(flow.fd, capacities[i]);
        }
        expect_still_borrowed(flow);
    }
}

SCENARIO(ttl_and_tos_options, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, CONNECTED);
        peer_run(flow, peer_asks_for_headers, family);
        for (int round = 0; round < 2; round++) {
            borrow(flow);
            send_word(flow.fd, (intptr_t)(round ? "set" : "default"));
            peer_run(flow, note_control, ROOMY);
            expect_still_borrowed(flow);
            set_ttl_and_tos(flow.fd, family);
        }
    }
}

/* On the local ring, the sender takes them back and sends them through the kernel. */
SCENARIO(unread_datagrams_keep_their_headers, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, CONNECTED);
        peer_run(flow, peer_asks_for_headers, family);
        borrow(flow);
        send_word(flow.fd, (intptr_t) "before");
        set_ttl_and_tos(flow.fd, family);
        send_word(flow.fd, (intptr_t) "after");
        peer_run(flow, note_control, ROOMY);
        peer_run(flow, note_control, ROOMY);
    }
}

static struct control *control_in_play;

static void take_batch(int fd, intptr_t unused UNUSED) {
    for (int i = 0; i < BATCH; i++)
        receive_bytes(fd, NULL, 0);
}

static void play_with_control(struct flow flow) {
    for (int i = 0; i < BATCH; i++)
        MUST(send_with(flow.fd, "x", control_in_play));
    peer_run(flow, take_batch, 0);
}

/* Each set of control messages is borrowed for itself, as a destination is. */
static void borrow_with(struct flow flow, struct control *control) {
    control_in_play = control;
    borrow_by(play_with_control, flow);
}

static void send_and_note(struct flow flow, const char *text, struct control *control) {
    borrow_with(flow, control);
    SHOW(send_with(flow.fd, text, control));
    peer_run(flow, note_control, ROOMY);
    expect_kernel_carried(0);
}

SCENARIO(ttl_and_tos_for_one_send, LOCAL | NICS | XDP_FOUR_QUEUES) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        int level = family == IPV6 ? SOL_IPV6 : SOL_IP;
        int ttl = family == IPV6 ? IPV6_HOPLIMIT : IP_TTL;
        struct flow flow = open_datagrams(family, UNCONNECTED);
        peer_run(flow, peer_asks_for_headers, family);
        borrow(flow);
        struct control control = {0}, invalid = {0};
        add_control(&control, level, ttl, &(int){3}, sizeof(int));
        send_and_note(flow, "ttl", &control);
        add_control(&control, level, family == IPV6 ? IPV6_TCLASS : IP_TOS, &(int){0xb8},
                    sizeof(int));
        send_and_note(flow, "both", &control);
        send_and_note(flow, "neither", &(struct control){0});
        expect_still_borrowed(flow);

        add_control(&invalid, level, ttl, &(int){256}, sizeof(int));
        SHOW(send_with(flow.fd, "too high", &invalid));
    }
}

static struct control source_control(const char *ip) {
    struct control control = {0};
    struct address source = address_of(ip, 0);
    if (source.any.sa_family == AF_INET) {
        struct in_pktinfo info = {interface_index(), source.v4.sin_addr, {0}};
        add_control(&control, SOL_IP, IP_PKTINFO, &info, sizeof info);
    } else {
        struct in6_pktinfo info = {source.v6.sin6_addr, interface_index()};
        add_control(&control, SOL_IPV6, IPV6_PKTINFO, &info, sizeof info);
    }
    return control;
}

SCENARIO(source_chosen_by_pktinfo, NICS | XDP_FOUR_QUEUES) {
    static const char *const seconds[] = {"10.9.0.3", "fd09::3"};
    static const char *const foreign[] = {"10.9.0.77", "fd09::77"};
    on_host("ip address add 10.9.0.3/24 dev $RING_INTERFACE;"
            "ip address add fd09::3/64 dev $RING_INTERFACE nodad preferred_lft 0");
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        flow.peer_fd = peer_socket(address_of(peer_ip(family), 8001), NOWHERE);
        aim(flow.fd, address_of(peer_ip(family), 8001));
        struct control control = source_control(seconds[family]);
        borrow_with(flow, &control);
        SHOW(send_with(flow.fd, "second", &control));
        peer_hears(flow);
        expect_kernel_carried(0);
        control = source_control(host_ip(family));
        SHOW(send_with(flow.fd, "first", &control));
        peer_hears(flow);
        control = source_control(foreign[family]);
        SHOW(send_with(flow.fd, "foreign", &control));
    }
}

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void check_timestamps(int option, int value, int nanoseconds_per_unit) {
    /* A NIC's clock is only close to the system's. */
    enum { SLACK_NS = 5000000 };
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    set_option(flow.fd, SOL_SOCKET, option, value);
    /* Linux turns stamping on a moment later, and until then omits some kinds. */
    struct control control;
    struct msghdr message;
    UNTIL((peer_sends(flow, "probe"),
           message = (struct msghdr){.msg_control = &control, .msg_controllen = ROOMY},
           MUST(recvmsg(flow.fd, &message, 0)), message.msg_controllen > 0));
    borrow(flow);

    long before = now_ns();
    peer_sends(flow, "stamped");
    message.msg_controllen = ROOMY;
    MUST(recvmsg(flow.fd, &message, 0));
    struct cmsghdr *item = CMSG_FIRSTHDR(&message);
    REQUIRE(item && !CMSG_NXTHDR(&message, item));
    note("level %d, type %d, %zu bytes", item->cmsg_level, item->cmsg_type, item->cmsg_len);
    long time[2];
    memcpy(time, CMSG_DATA(item), sizeof time);
    long stamp = time[0] * 1000000000 + time[1] * nanoseconds_per_unit;
    REQUIRE(stamp >= before - SLACK_NS && stamp <= now_ns() + SLACK_NS);
    expect_still_borrowed(flow);
}

SCENARIO(so_timestamp, LOCAL | NICS | XDP_FOUR_QUEUES) { check_timestamps(SO_TIMESTAMP, 1, 1000); }

SCENARIO(so_timestampns, LOCAL | NICS | XDP_FOUR_QUEUES) { check_timestamps(SO_TIMESTAMPNS, 1, 1); }

SCENARIO(so_timestamping, LOCAL | NICS | XDP_FOUR_QUEUES) {
    check_timestamps(SO_TIMESTAMPING, SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE, 1);
}

static void report_ttl(int fd, intptr_t family) {
    family == IPV4 ? set_option(fd, SOL_IP, IP_RECVTTL, 1)
                   : set_option(fd, SOL_IPV6, IPV6_RECVHOPLIMIT, 1);
}

SCENARIO(sockets_ttl_beats_the_routes, NICS) {
    on_host("ip route add 10.9.0.2 dev $RING_INTERFACE hoplimit 9;"
            "ip route add fd09::2 dev $RING_INTERFACE hoplimit 9");
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_datagrams(family, UNCONNECTED);
        peer_run(flow, report_ttl, family);
        for (int is_set = 0; is_set < 2; is_set++) {
            if (is_set)
                set_option(flow.fd, family == IPV4 ? SOL_IP : SOL_IPV6,
                           family == IPV4 ? IP_TTL : IPV6_UNICAST_HOPS, 255);
            borrow_by(play_outward, flow);
            send_word(flow.fd, (intptr_t) "far");
            peer_run(flow, note_control, 64);
            expect_kernel_carried(0);
        }
    }
}
