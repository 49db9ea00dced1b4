/* A long numbered stream to several sinks of one group. */
#include "support.h"

enum { STREAM_LENGTH = 1000000, WINDOW = 200, STREAM_BATCH = 50 };

/* Sinks report how far they have got, which paces the sender on any machine. */
struct stream {
    atomic_int reached;
    atomic_bool is_sent;
};

static void send_stream(int fd, intptr_t unused UNUSED) {
    struct stream *stream = peer_shared();
    /* Frames sent from two cores may change places. */
    cpu_set_t one_core;
    CPU_ZERO(&one_core);
    CPU_SET(MUST(sched_getcpu()), &one_core);
    MUST(sched_setaffinity(0, sizeof one_core, &one_core));
    for (int number = 0; number < STREAM_LENGTH; number++) {
        /* A whole window may have been dropped, so the wait is bounded. */
        for (int naps = 0; number - stream->reached > WINDOW && naps < 10000; naps++)
            usleep(50);
        MUST(send(fd, &number, sizeof number, 0));
    }
    stream->is_sent = true;
}

/* Takes what a sink has, and returns how many datagrams that was. */
static int take_in_order(int fd, int *next) {
    int numbers[STREAM_BATCH];
    struct iovec parts[STREAM_BATCH];
    struct mmsghdr messages[STREAM_BATCH];
    for (int i = 0; i < STREAM_BATCH; i++) {
        parts[i] = (struct iovec){&numbers[i], sizeof numbers[i]};
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
    }
    int count = recvmmsg(fd, messages, STREAM_BATCH, MSG_DONTWAIT, NULL);
    if (count < 0 && errno == EAGAIN)
        return 0;
    for (int i = 0; i < MUST(count); *next = numbers[i++] + 1)
        if (messages[i].msg_len != sizeof(int) || numbers[i] < *next)
            fail("datagram %d came after %d", numbers[i], *next - 1);
    return count;
}

SCENARIO(a_million_datagrams_to_three_sinks, NICS) {
    struct flow flow = feed(-1, peer_ip(IPV4), group_a[IPV4]);
    struct pollfd entries[COUNT(sinks)];
    for (; sink_count < COUNT(sinks); sink_count++) {
        sinks[sink_count] = member(group_a[IPV4], group_a[IPV4]);
        set_option(sinks[sink_count], SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
        entries[sink_count] = (struct pollfd){sinks[sink_count], POLLIN, 0};
    }
    borrow_by(play_to_sinks, flow);

    struct stream *stream = memset(peer_shared(), 0, sizeof *stream);
    int next[COUNT(sinks)] = {0}, received[COUNT(sinks)] = {0};
    peer_start(flow, send_stream, 0);
    for (bool was_sent = false; MUST(poll(entries, COUNT(entries), 5 * NAP_MS)) || !was_sent;) {
        was_sent = stream->is_sent;
        int slowest = STREAM_LENGTH;
        for (int i = 0; i < COUNT(sinks); i++) {
            received[i] += take_in_order(sinks[i], &next[i]);
            slowest = next[i] < slowest ? next[i] : slowest;
        }
        stream->reached = slowest;
    }
    peer_join();
    expect_kernel_carried(0);

    for (int i = 0; i < COUNT(sinks); i++) {
        long counted = !is_under_shim()
                           ? 0
                           : socket_stat(sinks[i], ".drops.queue_full") +
                                 process_stat("[.rings[].drops | del(.sink_full)[]] | add");
        if (received[i] + counted < STREAM_LENGTH)
            fail("sink %d got %d datagrams, and %ld drops were counted", i, received[i], counted);
    }
    note("each datagram arrived once and in order, or was counted");
}
