/* UDP_SEGMENT and UDP_GRO. */
#include "support.h"

#define EVERY_RING (LOCAL | NICS | XDP_FOUR_QUEUES)

/* Sends that much of the pattern from three buffers. A `size` of -1 leaves it to the option. */
static ssize_t send_segments(int fd, size_t length, int size) {
    static unsigned char bytes[1 << 17];
    fill_pattern(bytes, length, 0);
    struct control control = {0};
    if (size >= 0)
        add_control(&control, SOL_UDP, UDP_SEGMENT, &(uint16_t){size}, sizeof(uint16_t));
    size_t third = length / 3;
    struct iovec parts[] = {
        {bytes, third}, {bytes + third, third}, {bytes + 2 * third, length - 2 * third}};
    struct address to = aim_of(fd);
    struct msghdr message = {to.length ? &to : NULL, to.length,      parts, 3,
                             control.bytes,          control.length, 0};
    return sendmsg(fd, &message, 0);
}

#define SHAPE(length, size) ((intptr_t)(length) << 16 | (size))

static void send_shape(int fd, intptr_t shape) {
    REQUIRE(send_segments(fd, shape >> 16, shape & 0xffff) == shape >> 16);
}

/* Whether segments arrive coalesced depends on the device, so this checks only their boundaries. */
static void check_shape(int fd, intptr_t shape) {
    static unsigned char bytes[1 << 16];
    int total = shape >> 16, size = shape & 0xffff ?: total, offset = 0;
    do {
        struct control control;
        struct iovec part = {bytes, sizeof bytes};
        struct msghdr message = {NULL, 0, &part, 1, control.bytes, sizeof control.bytes, 0};
        await_events(fd, POLLIN);
        int length = MUST(recvmsg(fd, &message, 0)), left = total - offset;
        struct cmsghdr *item = CMSG_FIRSTHDR(&message);
        if (item) {
            REQUIRE(item->cmsg_level == SOL_UDP && item->cmsg_type == UDP_GRO);
            REQUIRE(*(int *)CMSG_DATA(item) == size && (length == left || length % size == 0));
        } else if (length != (left < size ? left : size)) {
            fail("%d bytes at %d of %d, in segments of %d", length, offset, total, size);
        }
        REQUIRE(is_pattern(bytes, length, offset));
        offset += length;
    } while (offset < total);
}

static void deliver_to_peer(struct flow flow, size_t length, int size, int effective_size) {
    peer_start(flow, check_shape, SHAPE(length, effective_size));
    note("%zu bytes by %d: %zd", length, size, send_segments(flow.fd, length, size));
    peer_join();
}

static void send_every_shape(struct flow flow) {
    const int shapes[][2] = {{10, 4}, {12, 4},   {4, 4},  {3, 4},
                             {0, 4},  {1000, 0}, {64, 1}, {12345, 1200}};
    for (int i = 0; i < COUNT(shapes); i++)
        deliver_to_peer(flow, shapes[i][0], shapes[i][1], shapes[i][1]);
}

SCENARIO(segment_control_message, EVERY_RING) { on_every_flow(send_every_shape); }

SCENARIO(segment_option, EVERY_RING) {
    struct flow flow = open_datagrams(IPV6, CONNECTED);
    set_option(flow.fd, SOL_UDP, UDP_SEGMENT, 5);
    borrow(flow);
    SHOW(send(flow.fd, "dddddeeeeef", 11, 0));
    for (int i = 0; i < 3; i++)
        peer_hears(flow);
    deliver_to_peer(flow, 23, -1, 5);
    deliver_to_peer(flow, 23, 7, 7);
    deliver_to_peer(flow, 23, 0, 0);

    struct iovec parts[] = {{"1111122", 7}, {"33", 2}, {"444445", 6}};
    struct mmsghdr batch[COUNT(parts)] = {0};
    for (int i = 0; i < COUNT(parts); i++)
        batch[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
    SHOW(sendmmsg(flow.fd, batch, COUNT(batch), 0));
    note("lengths %u, %u and %u", batch[0].msg_len, batch[1].msg_len, batch[2].msg_len);
    for (int i = 0; i < 5; i++)
        peer_hears(flow);
    expect_still_borrowed(flow);
}

SCENARIO(segment_limits, LOCAL | NICS) {
    if (is_ring("local"))
        on_host("ip link set lo mtu 1500");
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow flow = open_datagrams(family, CONNECTED);
        peer_sets_option(flow, SOL_SOCKET, SO_RCVBUF, 1 << 20);
        borrow(flow);
        int largest = family == IPV4 ? 1472 : 1452;
        deliver_to_peer(flow, LARGEST_DATAGRAM, largest, largest);
        expect_kernel_carried(0);
        const int shapes[][2] = {{3000, largest + 1}, {10, largest + 1}, {65, 1}, {129, 1},
                                 {65528, 1200},       {70000, 1200}};
        for (int i = 0; i < COUNT(shapes); i++) {
            borrow(flow);
            note("%d bytes by %d", shapes[i][0], shapes[i][1]);
            if (SHOW(send_segments(flow.fd, shapes[i][0], shapes[i][1])) >= 0)
                peer_run(flow, check_shape, SHAPE(shapes[i][0], shapes[i][1]));
        }
        borrow(flow);
        struct control control = {0};
        add_control(&control, SOL_UDP, UDP_SEGMENT, &(int){4}, sizeof(int));
        SHOW(send_with(flow.fd, "too wide a size", &control));
        trade_words(flow);
    }
}

static void receive_every_shape(struct flow flow) {
    const intptr_t shapes[] = {SHAPE(10, 4), SHAPE(7, 0), SHAPE(12, 4), SHAPE(12345, 1200)};
    for (int i = 0; i < COUNT(shapes); i++) {
        peer_start(flow, send_shape, shapes[i]);
        check_shape(flow.fd, shapes[i]);
        peer_join();
    }
    note("every boundary was right");
}

SCENARIO(segments_from_the_peer, EVERY_RING) {
    for (int coalesces = 0; coalesces < 2; coalesces++) {
        struct flow flow = open_datagrams(coalesces ? DUAL_STACK : IPV4, UNCONNECTED);
        set_option(flow.fd, SOL_UDP, UDP_GRO, coalesces);
        borrow(flow);
        receive_every_shape(flow);
        expect_still_borrowed(flow);
    }
}

/* The socket's filter gets them as the kernel has coalesced them. */
SCENARIO(coalesced_segments_on_a_shared_port, NICS) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct address local = address_of(host_ip(family), 7000);
        struct flow flow = peer_socket_to(family, 7001, 7000);
        int group[] = {bound_socket(local, SO_REUSEPORT), bound_socket(local, SO_REUSEPORT)};
        peer_sends(flow, "who");
        struct pollfd entries[] = {{group[0], POLLIN, 0}, {group[1], POLLIN, 0}};
        REQUIRE(poll(entries, 2, PATIENCE_MS) == 1);
        flow.fd = group[entries[1].revents != 0];
        read_once(flow.fd, 0);
        set_option(flow.fd, SOL_UDP, UDP_GRO, 1);
        borrow_by(play_inward, flow);
        receive_every_shape(flow);
        expect_kernel_carried(0);
    }
}

/* Sent singly, these would overflow the kernel socket. The sender's option must not cut them anew.
 */
SCENARIO(segments_across_give_backs, LOCAL | NICS) {
    const intptr_t shapes[] = {SHAPE(10, 4), SHAPE(50, 0), SHAPE(48000, 1200), SHAPE(48001, 1200),
                               SHAPE(12, 4), SHAPE(12, 6), SHAPE(48000, 1200)};
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_UDP, UDP_GRO, 1);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, is_ring("local") ? 100000 : 1 << 20);
    peer_sets_option(flow, SOL_UDP, UDP_SEGMENT, 8);
    for (int by_sender = 0; by_sender < 2; by_sender++) {
        borrow(flow);
        for (int i = 0; i < COUNT(shapes); i++)
            peer_run(flow, send_shape, shapes[i]);
        expect_kernel_carried(0);
        by_sender ? (void)peer_run(flow, force_give_back, 0) : force_give_back(flow.fd, 0);
        peer_run(flow, send_shape, SHAPE(9, 2));
        for (int i = 0; i < COUNT(shapes); i++)
            check_shape(flow.fd, shapes[i]);
        check_shape(flow.fd, SHAPE(9, 2));
        note("all have come, and then %d", has_input_within(flow.fd, 0));
    }
}
