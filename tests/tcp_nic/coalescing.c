/* When small sends leave: Nagle's algorithm, TCP_NODELAY, TCP_CORK and MSG_MORE. Timers release
 * held bytes after 200 ms, so on a busy machine it may take another attempt to see them held. */
#include "support.h"

enum { LOST = 100 };

/* Counts segments that are out of order too. glibc's tcp_info ends before this field. */
static void tell_data_segments(int fd, intptr_t unused UNUSED) {
    enum { TCPI_DATA_SEGS_IN = 38 };
    uint32_t info[TCPI_DATA_SEGS_IN + 1];
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof info}));
    peer_answer(info[TCPI_DATA_SEGS_IN]);
}

static int segments_at_start;

static int new_segments(struct flow flow) {
    return peer_run(flow, tell_data_segments, 0) - segments_at_start;
}

static void start_counting(struct flow flow) {
    await_acknowledgement(flow.fd, 0);
    segments_at_start = peer_run(flow, tell_data_segments, 0);
}

static int segments_after_a_nap(struct flow flow) {
    sleep_ms(NAP_MS);
    return new_segments(flow);
}

static void send_pieces(int fd, int first, int count, int flags) {
    for (unsigned char byte; count--; first++) {
        fill_pattern(&byte, 1, first);
        REQUIRE(send(fd, &byte, 1, flags) == 1);
    }
}

/* Sends three bytes behind a small segment that is not acknowledged, and counts what arrives. */
static int segments_behind_a_lost_one(struct flow flow) {
    start_counting(flow);
    peer_run(flow, drop_input, LOST);
    send_next(&(struct stream){.fd = flow.fd}, LOST);
    send_pieces(flow.fd, LOST, 3, 0);
    int segments = segments_after_a_nap(flow);
    peer_run(flow, drop_input, NOTHING);
    peer_run(flow, check_pattern, LOST + 3);
    return segments;
}

static bool is_held_by_nagle(struct flow flow) { return segments_behind_a_lost_one(flow) == 0; }

static bool is_sent_at_once(struct flow flow) { return segments_behind_a_lost_one(flow) > 0; }

SCENARIO(nagle_follows_tcp_nodelay, NICS) {
    struct flow flow = open_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_NODELAY, 0);
    attempt_on_ring(is_held_by_nagle, flow);
    note("Nagle's algorithm held the bytes");
    set_option(flow.fd, IPPROTO_TCP, TCP_NODELAY, 1);
    attempt_on_ring(is_sent_at_once, flow);
    note("TCP_NODELAY sent each");
    set_option(flow.fd, IPPROTO_TCP, TCP_NODELAY, 0);
    attempt_on_ring(is_held_by_nagle, flow);
    force_give_back(flow.fd, 0);
    SHOW(get_option(flow.fd, IPPROTO_TCP, TCP_NODELAY));
}

static void cork(int fd, bool on) { set_option(fd, IPPROTO_TCP, TCP_CORK, on); }

/* Whether the bytes had all come in one segment a nap after their release, and none before it. */
static bool came_as_one(struct flow flow, int early_segments, int length) {
    bool is_one = early_segments == 0 && segments_after_a_nap(flow) == 1;
    peer_run(flow, check_pattern, length);
    await_acknowledgement(flow.fd, 0);
    return is_one;
}

static bool is_held_until_uncorked(struct flow flow) {
    start_counting(flow);
    cork(flow.fd, true);
    send_pieces(flow.fd, 0, 10, 0);
    int early = segments_after_a_nap(flow);
    cork(flow.fd, false);
    return came_as_one(flow, early, 10);
}

static bool is_cork_passed_by_full_segments(struct flow flow) {
    start_counting(flow);
    cork(flow.fd, true);
    send_next(&(struct stream){.fd = flow.fd}, 2000);
    int early = segments_after_a_nap(flow);
    cork(flow.fd, false);
    peer_run(flow, check_pattern, 2000);
    return early == 1;
}

static bool is_released_in_time(struct flow flow) {
    cork(flow.fd, true);
    send_pieces(flow.fd, 0, 10, 0);
    peer_run(flow, check_pattern, 10);
    cork(flow.fd, false);
    send_pieces(flow.fd, 0, 10, MSG_MORE);
    peer_run(flow, check_pattern, 10);
    return true;
}

SCENARIO(cork_holds_partial_segments, NICS) {
    struct flow flow = open_flow();
    attempt_on_ring(is_held_until_uncorked, flow);
    note("ten sends left as one segment");
    attempt_on_ring(is_cork_passed_by_full_segments, flow);
    note("a full segment did not wait");
}

static bool is_held_until_the_last_send(struct flow flow) {
    start_counting(flow);
    send_pieces(flow.fd, 0, 9, MSG_MORE);
    int early = segments_after_a_nap(flow);
    send_pieces(flow.fd, 9, 1, 0);
    return came_as_one(flow, early, 10);
}

SCENARIO(msg_more_joins_sends, NICS) { attempt_on_ring(is_held_until_the_last_send, open_flow()); }

SCENARIO(held_bytes_leave_by_themselves, NICS) {
    attempt_on_ring(is_released_in_time, open_flow());
}

SCENARIO(corked_bytes_survive_a_give_back_and_a_close, NICS) {
    struct flow flow = borrowed_flow();
    cork(flow.fd, true);
    send_pieces(flow.fd, 0, 10, 0);
    force_give_back(flow.fd, 0);
    SHOW(get_option(flow.fd, IPPROTO_TCP, TCP_CORK));
    close_socket(flow.fd, 0);
    peer_run(flow, receive_pattern, 10);
    peer_run(flow, read_once, 0);
}
