/* A borrowed flow holds what Linux would, and says so. */
#include "../support/scenario.h"

#include <linux/sockios.h>

enum { MIB = 1 << 20 };

/* libc's has only the first fields. */
struct wider_tcp_info {
    struct tcp_info first;
    uint64_t pacing_rate, max_pacing_rate, bytes_acked, bytes_received;
};

static void send_zeros(int fd, intptr_t length) {
    static char zeros[8 * MIB];
    REQUIRE(send(fd, zeros, length, 0) == length);
}

static void discard(int fd, intptr_t length) {
    static char bytes[8 * MIB];
    REQUIRE(recv(fd, bytes, length, MSG_WAITALL) == length);
}

static void grow_buffers(struct flow flow) {
    for (int turn = 0; turn < 4; turn++) {
        peer_start(flow, send_zeros, 8 * MIB);
        discard(flow.fd, 8 * MIB);
        peer_join();
        peer_start(flow, discard, 8 * MIB);
        send_zeros(flow.fd, 8 * MIB);
        peer_join();
    }
}

SCENARIO(tail_fits_the_buffer_that_traffic_has_grown, LOCAL) {
    enum { TAIL = 200000 };
    struct flow flow = borrowed_flow();
    grow_buffers(flow);
    peer_run(flow, send_pattern, TAIL);
    sleep_ms(5 * NAP_MS);
    peer_run(flow, close_socket, 0);
    sleep_ms(NAP_MS);
    /* This draws a reset, which drops whatever the peer's kernel still has. */
    send_text(flow.fd, (intptr_t) "beat");
    await_events(flow.fd, 0);
    receive_pattern(flow.fd, TAIL);
}

static void read_slowly_until_told(int fd, intptr_t length) {
    atomic_bool *is_written = peer_shared();
    static char bytes[4096];
    for (; length > 0 && !*is_written; sleep_ms(2))
        length -= MUST(read(fd, bytes, sizeof bytes));
    peer_answer(length);
    discard(fd, length);
}

SCENARIO(slow_reader_does_not_hold_the_writer, LOOPBACK | ONE_NAMESPACE) {
    struct flow flow = borrowed_flow();
    peer_start(flow, read_slowly_until_told, 2 * MIB);
    send_zeros(flow.fd, 2 * MIB);
    *(atomic_bool *)peer_shared() = true;
    SHOW(peer_join() > MIB);
}

static void choose_small_buffers(int fd, intptr_t unused UNUSED) {
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 16384);
    set_option(fd, SOL_SOCKET, SO_RCVBUF, 16384);
}

static void check_small_buffers(struct flow flow) {
    choose_small_buffers(flow.fd, 0);
    peer_run(flow, choose_small_buffers, 0);
    warm_up(flow);
    static const char block[1024];
    long accepted = 0;
    for (int tries = 0; tries < 3; tries++, sleep_ms(NAP_MS))
        for (long len; (len = send(flow.fd, block, sizeof block, MSG_DONTWAIT)) > 0;)
            accepted += len;
    SHOW(accepted < 160 << 10);
    peer_run(flow, discard, accepted);
}

SCENARIO(small_buffers_set_before_the_borrow, LOOPBACK) { check_small_buffers(open_flow()); }
SCENARIO(small_buffers_set_after_it, LOOPBACK) { check_small_buffers(borrowed_flow()); }

static int outgoing(int fd) {
    int count;
    MUST(ioctl(fd, SIOCOUTQ, &count));
    return count;
}

/* As a program does that has unread input, so that its close resets the connection. */
SCENARIO(output_has_arrived_once_the_queue_is_empty, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    stop_process(peer_pid());
    send_pattern(flow.fd, IN_FLIGHT);
    UNTIL(outgoing(flow.fd) == 0);
    reset_socket(flow.fd, 0);
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flow, receive_pattern, IN_FLIGHT);
}

SCENARIO(output_that_is_too_much_for_the_peer_stays_counted, LOOPBACK) {
    struct flow flow = borrowed_flow();
    send_pattern(flow.fd, 250000);
    SHOW(outgoing(flow.fd) > 0);
    peer_run(flow, receive_pattern, 250000);
    UNTIL(outgoing(flow.fd) == 0);
}

static struct wider_tcp_info info_of(int fd) {
    struct wider_tcp_info info;
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    return info;
}

static void note_counts(int fd, struct wider_tcp_info before, unsigned acknowledged) {
    UNTIL(info_of(fd).bytes_acked - before.bytes_acked >= acknowledged);
    SHOW(info_of(fd).bytes_acked - before.bytes_acked);
    SHOW(info_of(fd).bytes_received - before.bytes_received);
}

SCENARIO(tcp_info_counts_the_rings_bytes_and_times, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    sleep_ms(700);
    struct wider_tcp_info before = info_of(flow.fd);
    SHOW(before.first.tcpi_last_data_recv > 300 && before.first.tcpi_last_data_sent > 300);
    long started = now_ms();
    exchange(flow);
    struct tcp_info after = info_of(flow.fd).first;
    long limit = now_ms() - started + 20;
    SHOW(after.tcpi_last_data_recv <= limit && after.tcpi_last_data_sent <= limit);
    note_counts(flow.fd, before, 4);
    peer_sends(flow, "unread");
    force_give_back(flow.fd, 0);
    receive_text(flow.fd, 6);
    exchange(flow);
    note_counts(flow.fd, before, 8);
}

SCENARIO(negative_time_limits_mean_no_wait, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct timeval passed = {.tv_sec = -1};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_RCVTIMEO, &passed, sizeof passed));
    read_once(flow.fd, 0);
    set_timeout(flow.fd, SO_RCVTIMEO, 0);
    peer_sends_later(flow, "waited");
    read_once(flow.fd, 0);
    peer_join();
    expect_on_ring(flow);

    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_SNDTIMEO, &passed, sizeof passed));
    static const char block[65536];
    for (int blocks = 0; write(flow.fd, block, sizeof block) > 0; blocks++)
        REQUIRE(blocks < 2000);
    SHOW(errno == EAGAIN);
}

/* What is resident of the flows' own memory. */
static long queues_kib(void) {
    long total = 0, kib;
    bool is_a_flows = false;
    FILE *maps = fopen("/proc/self/smaps", "re");
    for (char line[512]; fgets(line, sizeof line, maps);) {
        is_a_flows |= strstr(line, "sockaccel-flow") != NULL;
        if (is_a_flows && sscanf(line, "Rss: %ld", &kib) == 1)
            total += kib, is_a_flows = false;
    }
    fclose(maps);
    return total;
}

SCENARIO(idle_flow_returns_its_pages, LOCAL) {
    struct flow flow = borrowed_flow();
    send_pattern(flow.fd, 3 * IN_FLIGHT);
    peer_run(flow, check_pattern, 3 * IN_FLIGHT);
    peer_sends_pattern(flow, 3 * IN_FLIGHT);
    check_pattern(flow.fd, 3 * IN_FLIGHT);
    REQUIRE(!is_under_shim() || queues_kib() > 100);
    /* The cursors, and the first page each way. */
    UNTIL(queues_kib() <= 12);
    expect_on_ring(flow);
}
