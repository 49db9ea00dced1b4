/* On verbs a group's datagram comes twice: as the NIC's copy, and through the kernel. */
#include "support.h"

#include <linux/capability.h>
#include <linux/net_tstamp.h>

static struct flow open_group(enum family family) {
    return feed(member(group_a[family], group_a[family]), peer_ip(family), group_a[family]);
}

static struct flow copied_group(enum family family) {
    struct flow flow = open_group(family);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20);
    borrow_copies(flow);
    return flow;
}

static void expect_silence(struct flow flow) { REQUIRE(!has_input_within(flow.fd, NAP_MS)); }

SCENARIO(device_that_gives_no_copies, MODEL) {
    run_with("MODEL_NIC_REFUSE", "dont-trap");
    expect_originals_alone(open_group(IPV4));
}

SCENARIO(group_stays_on_the_kernel_without_the_right_to_filter, MODEL) {
    /* The model needs that right to open. */
    struct flow unicast = peer_socket_to(IPV4, 7003, 7002);
    unicast.fd = bound_socket(address_of(wildcard[IPV4], 7002), 0);
    borrow_by(play_inward, unicast);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    unsigned kept = 1 << CAP_NET_RAW | 1 << CAP_NET_ADMIN | 1 << CAP_DAC_OVERRIDE;
    MUST(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){{kept, kept, 0}}));
    expect_fallback(play_inward, open_group(IPV4), "no_privilege");
}

SCENARIO(fragments_among_copies_arrive_once, MODEL) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = copied_group(family);
        for (int round = 0; round < 20; round++) {
            peer_run(flow, send_sized, 4000);
            check_sized(flow.fd, 4000);
            play_inward(flow);
        }
        expect_silence(flow);
        expect_kernel_carried(0);
    }
}

SCENARIO(datagrams_with_ip_options_arrive_once, MODEL) {
    struct flow flow = copied_group(IPV4);
    peer_sets_option(flow, SOL_IP, IP_OPTIONS, 0x01010101);
    play_inward(flow);
    expect_silence(flow);
}

enum { STREAM_LENGTH = 30000 };

/* With `are_alike`, nothing tells one IPv6 datagram from the next. */
static void send_paced(int fd, intptr_t are_alike) {
    /* Frames sent from two cores may change places. */
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(MUST(sched_getcpu()), &one_core);
    MUST(sched_setaffinity(0, sizeof one_core, &one_core));
    for (int number = 0; number < STREAM_LENGTH; number++) {
        send_bytes(fd, &(int){are_alike ? 0 : number}, sizeof number);
        if (number % 20 == 0)
            sleep_ms(1);
    }
}

static void check_stream_across_give_backs(enum family family, bool are_alike) {
    struct flow flow = copied_group(family);
    peer_start(flow, send_paced, are_alike);
    for (int expected = 0, number; expected < STREAM_LENGTH; expected++) {
        receive_bytes(flow.fd, &number, sizeof number);
        if (number != (are_alike ? 0 : expected))
            fail("datagram %d came in place of %d", number, expected);
        if (expected % 3000 == 2999)
            set_option(flow.fd, SOL_IP, IP_PKTINFO, expected % 2);
    }
    peer_join();
    expect_silence(flow);
    REQUIRE(!is_under_shim() || socket_stat(flow.fd, ".give_backs") > 2);
}

SCENARIO(copies_come_and_go_in_mid_stream, MODEL) { check_stream_across_give_backs(IPV4, false); }

SCENARIO(equal_datagrams_are_counted_right, MODEL) { check_stream_across_give_backs(IPV6, true); }

SCENARIO(copies_fill_no_gap_out_of_order, MODEL) {
    run_with("ACCEL_RECEIVE_DEPTH", "128");
    struct flow flow = copied_group(IPV4);
    for (int round = 0; round < 20; round++) {
        peer_run(flow, send_numbered, 600);
        check_numbered(flow.fd, 600);
    }
    expect_silence(flow);
    expect_kernel_carried(0);
}

/* Nothing here can hold an original up. So the firewall drops it, and an equal datagram stands for
 * it later: only the hop limit differs. */
enum { DROPPED_HOPS = 7, LATE_LENGTH = 1001, LAST_LENGTH = 3, FLOOD_LENGTH = 1200 };

static struct flow group_with_a_late_original(void) {
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            "udp dport %d ip6 hoplimit %d drop; }; }'",
            GROUP_PORT, DROPPED_HOPS);
    struct flow flow = copied_group(IPV6);
    expect_silence(flow);
    peer_sets_option(flow, SOL_IPV6, IPV6_MULTICAST_HOPS, DROPPED_HOPS);
    peer_run(flow, send_sized, LATE_LENGTH);
    peer_sets_option(flow, SOL_IPV6, IPV6_MULTICAST_HOPS, 1);
    REQUIRE(!is_under_shim() || has_input_within(flow.fd, PATIENCE_MS));
    return flow;
}

static void send_late_twice(int fd, intptr_t unused UNUSED) {
    send_sized(fd, LATE_LENGTH);
    send_sized(fd, LATE_LENGTH);
    send_sized(fd, LAST_LENGTH);
}

static void count_late(int fd, intptr_t unused UNUSED) {
    int count = 0;
    char bytes[FLOOD_LENGTH];
    for (size_t length; (length = receive_bytes(fd, bytes, sizeof bytes)) != LAST_LENGTH;)
        count += length == LATE_LENGTH;
    SHOW(count);
}

SCENARIO(original_comes_after_a_give_back, MODEL) {
    struct flow flow = group_with_a_late_original();
    force_give_back(flow.fd, 0);
    peer_run(flow, send_late_twice, 0);
    count_late(flow.fd, 0);
    borrow_copies(flow);
}

SCENARIO(filter_for_late_originals_is_out_of_the_way, MODEL) {
    struct flow flow = group_with_a_late_original();
    note_filter(flow.fd);
    peer_run(flow, send_late_twice, 0);
    count_late(flow.fd, 0);
    in_child(attach_own_filter, flow.fd, 0);
    expect_fallback(play_inward, flow, "socket_option");
    note_filter(flow.fd);
}

static void flood_stopped_parent(int fd, intptr_t unused UNUSED) {
    stop_process(getppid());
    /* Twice what the ring buffer holds. */
    for (int i = 0; i < 2700; i++)
        send_sized(fd, FLOOD_LENGTH);
    send_late_twice(fd, 0);
    MUST(kill(getppid(), SIGCONT));
}

SCENARIO(original_finds_the_ring_buffer_full, MODEL) {
    struct flow flow = group_with_a_late_original();
    peer_run(flow, flood_stopped_parent, 0);
    count_late(flow.fd, 0);
}

SCENARIO(group_has_hardware_timestamps, MODEL) {
    struct flow flow = open_group(IPV4);
    set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPING,
               SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE);
    borrow_copies(flow);
    peer_run(flow, send_numbered, BATCH);
    for (int i = 0; i < BATCH; i++) {
        struct control control = {0};
        struct msghdr message = {.msg_control = control.bytes,
                                 .msg_controllen = sizeof control.bytes};
        MUST(recvmsg(flow.fd, &message, 0));
        struct cmsghdr *stamps = CMSG_FIRSTHDR(&message);
        REQUIRE(!is_under_shim() || (stamps && ((struct timespec *)CMSG_DATA(stamps))[2].tv_sec));
    }
}
