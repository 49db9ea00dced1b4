/* More bytes than a ring holds. */
#include "../support/scenario.h"

#include <sys/sendfile.h>

enum { MB = 1 << 20 };

static void receive_pattern_later(int fd, intptr_t length) {
    sleep_ms(NAP_MS);
    receive_pattern(fd, length);
}

static void receive_slowly(int fd, intptr_t length) {
    static unsigned char bytes[MB];
    for (long offset = 0; offset < length; offset += MB) {
        if (offset % (8 * MB) == 0)
            sleep_ms(NAP_MS);
        REQUIRE(recv(fd, bytes, MB, MSG_WAITALL) == MB && is_pattern(bytes, MB, offset));
    }
    note("received %ld bytes intact", (long)length);
}

SCENARIO(huge_send_to_a_slow_reader, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, receive_slowly, 64 * MB);
    send_pattern(flow.fd, 64 * MB);
    peer_join();
    exchange(flow);
}

SCENARIO(huge_sendfile, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, receive_pattern, 8 * MB);
    SHOW(sendfile(flow.fd, pattern_file(8 * MB), NULL, 8 * MB));
    peer_join();
}

SCENARIO(both_ends_send_before_either_reads, LOOPBACK | NICS | RDMA) {
    struct flow flow = borrowed_flow();
    peer_start(flow, send_pattern, ends.buffered);
    send_pattern(flow.fd, ends.buffered);
    peer_join();
    receive_pattern(flow.fd, ends.buffered);
    peer_run(flow, receive_pattern, ends.buffered);
    warm_up(flow);
    expect_on_ring(flow);
}

SCENARIO(give_back_into_a_tiny_send_buffer, LOOPBACK | NICS | RDMA) {
    struct flow flow = loaded_flow();
    set_option(flow.fd, SOL_SOCKET, SO_SNDBUF, 1);
    shut_down(flow.fd, SHUT_WR);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_SNDBUF));
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_run(flow, read_once, 0);
}

/* Sends the pattern from `offset` until a send fails or `end` is reached. Returns the new offset.
 */
static long send_until_refused(int fd, long offset, long end) {
    unsigned char bytes[50000];
    while (offset < end) {
        long length = end - offset < COUNT(bytes) ? end - offset : COUNT(bytes);
        fill_pattern(bytes, length, offset);
        long sent = write(fd, bytes, length);
        if (sent < 0) {
            REQUIRE(errno == EAGAIN);
            break;
        }
        offset += sent;
    }
    return offset;
}

/* More than the kernel's buffers hold. How much of it fits is not compared. */
enum { OVERFLOW = 16 * MB };

static void check_writable_again(struct flow flow, void (*await_output)(int fd), int waited) {
    set_nonblocking(flow.fd, true);
    long offset = send_until_refused(flow.fd, 0, OVERFLOW);
    SHOW(offset > 0 && offset < OVERFLOW);
    peer_start(flow, receive_pattern_later, OVERFLOW);
    while (offset < OVERFLOW) {
        await_output(waited);
        offset = send_until_refused(flow.fd, offset, OVERFLOW);
    }
    peer_join();
    note_readiness(flow.fd);
}

static void await_in_poll(int fd) { await_events(fd, POLLOUT); }

static void await_in_set(int set) {
    struct epoll_event event;
    REQUIRE(epoll_wait(set, &event, 1, PATIENCE_MS) == 1 && event.events == EPOLLOUT);
}

SCENARIO(writable_again_in_poll, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    check_writable_again(flow, await_in_poll, flow.fd);
}

SCENARIO(writable_again_as_an_edge, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    check_writable_again(flow, await_in_set, set_of(flow.fd, EPOLLOUT | EPOLLET));
}

SCENARIO(nonblocking_sender_gets_far_ahead_of_an_idle_reader, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_nonblocking(flow.fd, true);
    for (long offset = 0; offset < ends.buffered;
         offset = send_until_refused(flow.fd, offset, ends.buffered))
        await_events(flow.fd, POLLOUT);
    peer_run(flow, receive_pattern, ends.buffered);
}

SCENARIO(send_timeout, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_timeout(flow.fd, SO_SNDTIMEO, NAP_MS);
    long sent = send_until_refused(flow.fd, 0, OVERFLOW);
    SHOW(sent > 0 && sent < OVERFLOW);
    close_socket(flow.fd, 0);
    /* The count differs from run to run, so it stays out of the transcript. */
    peer_run(flow, check_pattern, sent);
    peer_run(flow, read_once, 0);
}

SCENARIO(close_ends_a_blocked_send, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "unread");
    await_arrival(flow, 6);
    peer_start(flow, close_later, 0);
    REQUIRE(send(flow.fd, calloc(OVERFLOW, 1), OVERFLOW, MSG_NOSIGNAL) < OVERFLOW);
    peer_join();
}

enum { BACKLOG_ROUND = 4 << 20 };

/* Late, and in small pieces, so that the sender is far ahead when the two are busy enough to pair.
 */
static void read_behind(int fd, intptr_t unused UNUSED) {
    static unsigned char bytes[2048];
    sleep_ms(2);
    for (long at = 0, length; at < BACKLOG_ROUND; at += length)
        REQUIRE((length = MUST(read(fd, bytes, sizeof bytes))) && is_pattern(bytes, length, at));
}

SCENARIO(edge_comes_to_a_sender_that_is_borrowed_behind_a_backlog, LOOPBACK) {
    static unsigned char bytes[BACKLOG_ROUND];
    fill_pattern(bytes, sizeof bytes, 0);
    for (int round = 0; round < 4; round++) {
        struct flow flow = open_flow();
        int set = set_of(flow.fd, EPOLLOUT | EPOLLET);
        set_option(flow.fd, SOL_SOCKET, SO_SNDBUF, 256 << 10);
        peer_start(flow, read_behind, 0);
        for (long sent = 0, more = -1; sent<BACKLOG_ROUND; sent += more> 0 ? more : 0) {
            REQUIRE(more > 0 || epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
            long length = BACKLOG_ROUND - sent < 16384 ? BACKLOG_ROUND - sent : 16384;
            more = send(flow.fd, bytes + sent, length, MSG_DONTWAIT);
        }
        peer_join();
        warm_up(flow);
    }
}

SCENARIO(room_that_poll_shows_is_there_across_a_borrow, LOOPBACK) {
    static unsigned char bytes[BACKLOG_ROUND];
    fill_pattern(bytes, sizeof bytes, 0);
    struct flow flow = open_flow();
    peer_start(flow, read_behind, 0);
    for (long sent = 0; sent < BACKLOG_ROUND;) {
        await_events(flow.fd, POLLOUT);
        long length = BACKLOG_ROUND - sent < 16384 ? BACKLOG_ROUND - sent : 16384;
        sent += MUST(send(flow.fd, bytes + sent, length, MSG_DONTWAIT));
    }
    peer_join();
    warm_up(flow);
}

static void read_to_the_end(int fd, intptr_t unused UNUSED) {
    while (MUST(read(fd, (char[4096]){0}, 4096)) > 0)
        ;
}

/* Whatever it sends waits in its socket, so it always has bytes that are not acknowledged. */
SCENARIO(corked_sender_is_borrowed, LOCAL) {
    struct flow flow = open_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_CORK, 1);
    peer_start(flow, read_to_the_end, 0);
    for (long deadline = now_ms() + PATIENCE_MS, on_ring = 0; is_under_shim() && on_ring < 20;) {
        REQUIRE(now_ms() < deadline);
        int queued;
        long segments = kernel_segments();
        MUST(send(flow.fd, (char[4096]){0}, 4096, 0));
        MUST(raw_call(SYS_ioctl, flow.fd, TIOCOUTQ, (long)&queued));
        usleep(200);
        on_ring = queued == 0 && kernel_segments() == segments ? on_ring + 1 : 0;
    }
    MUST(close(flow.fd));
    peer_join();
}
