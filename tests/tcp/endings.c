/* However a flow ends, what was sent arrives, and the ending is the one that Linux gives. */
#include "../support/scenario.h"

/* Reads what the peer sent before it ended, and then the ending. */
static void note_ending(int fd, intptr_t length) {
    receive_pattern(fd, length);
    read_once(fd, 0);
    read_once(fd, 0);
    note_readiness(fd);
}

static struct flow flow_with_unread_input(void) {
    struct flow flow = borrowed_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    expect_no_segments();
    return flow;
}

SCENARIO(half_close, LOOPBACK | NICS | RDMA | DRIVERS) {
    struct flow flow = loaded_flow();
    shut_down(flow.fd, SHUT_WR);
    peer_run(flow, note_ending, IN_FLIGHT);
    note_readiness(flow.fd);
    receive_pattern(flow.fd, IN_FLIGHT);
    peer_run(flow, send_pattern, IN_FLIGHT);
    peer_run(flow, shut_down, SHUT_WR);
    note_ending(flow.fd, IN_FLIGHT);
}

SCENARIO(shutdown_for_reading, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    shut_down(flow.fd, SHUT_RD);
    note_ending(flow.fd, IN_FLIGHT);
    peer_run(flow, receive_pattern, IN_FLIGHT);
}

SCENARIO(shutdown_both_ways, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    shut_down(flow.fd, SHUT_RDWR);
    note_ending(flow.fd, IN_FLIGHT);
    peer_run(flow, note_ending, IN_FLIGHT);
}

SCENARIO(close_delivers_what_was_sent, LOOPBACK | NICS | RDMA) {
    struct flow flow = flow_with_unread_input();
    peer_run(flow, close_socket, 0);
    await_events(flow.fd, POLLRDHUP);
    note_readiness(flow.fd);
    SHOW(unread_bytes(flow.fd));
    note_ending(flow.fd, IN_FLIGHT);
}

SCENARIO(close_delivers_more_than_the_window, LOOPBACK | NICS) {
    long length = ends.buffered < 200000 ? ends.buffered : 200000;
    struct flow flow = borrowed_flow();
    peer_run(flow, send_pattern, length);
    peer_run(flow, close_socket, 0);
    note_ending(flow.fd, length);
}

SCENARIO(close_after_a_partial_read, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "read unread");
    receive_text(flow.fd, 5);
    peer_run(flow, close_socket, 0);
    receive_text(flow.fd, 20);
}

SCENARIO(close_ends_a_blocked_read, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, close_later, 0);
    read_once(flow.fd, 0);
    peer_join();
}

static void note_reset(struct flow flow) {
    await_events(flow.fd, 0);
    note_readiness(flow.fd);
    note_ending(flow.fd, IN_FLIGHT);
    SHOW(send(flow.fd, "late", 4, MSG_NOSIGNAL));
}

SCENARIO(close_with_unread_data_resets, LOOPBACK | NICS | RDMA) {
    struct flow flow = loaded_flow();
    peer_run(flow, close_socket, 0);
    note_reset(flow);
}

static void set_linger(int fd, intptr_t seconds) {
    SHOW(
        setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, seconds}, sizeof(struct linger)));
}

SCENARIO(linger_zero_resets, LOOPBACK | NICS | RDMA_THREADS) {
    struct flow flow = flow_with_unread_input();
    peer_run(flow, set_linger, 0);
    peer_run(flow, close_socket, 0);
    note_reset(flow);
}

SCENARIO(linger_set_before_the_borrow, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    peer_run(flow, set_linger, 5);
    warm_up(flow);
    peer_run(flow, send_pattern, IN_FLIGHT);
    peer_run(flow, close_socket, 0);
    note_ending(flow.fd, IN_FLIGHT);
}

static void leave_by_exit(int unused UNUSED, intptr_t status) { exit(status); }

static void leave_at_once(int unused UNUSED, intptr_t status) { _exit(status); }

static void leave_by_sigkill(int unused UNUSED, intptr_t status UNUSED) { raise(SIGKILL); }

static void check_departure(task *leave) {
    struct flow flow = flow_with_unread_input();
    peer_start(flow, leave, 7);
    peer_await_end();
    note_ending(flow.fd, IN_FLIGHT);
}

SCENARIO(peer_exits, LOCAL | NICS | RDMA) { check_departure(leave_by_exit); }

SCENARIO(peer_exits_at_once, LOCAL | NICS) { check_departure(leave_at_once); }

SCENARIO(peer_is_killed, LOCAL | NICS | RDMA) { check_departure(leave_by_sigkill); }

SCENARIO(peer_exits_with_unread_data, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    peer_start(flow, leave_by_exit, 0);
    peer_await_end();
    note_reset(flow);
}

SCENARIO(peer_is_killed_with_unread_data, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    peer_kill();
    note_reset(flow);
}

SCENARIO(socket_error_after_a_kill_with_unread_data, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "unread");
    await_arrival(flow, 6);
    peer_kill();
    await_events(flow.fd, 0);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    read_once(flow.fd, 0);
}

static void die_later(int fd, intptr_t unused UNUSED) {
    sleep_ms(NAP_MS);
    leave_by_sigkill(fd, 0);
}

SCENARIO(peer_is_killed_during_a_read, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, die_later, 0);
    read_once(flow.fd, 0);
    peer_await_end();
}

SCENARIO(peer_is_killed_during_epoll_wait, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLRDHUP);
    peer_start(flow, die_later, 0);
    note_wait(set, PATIENCE_MS);
    read_once(flow.fd, 0);
    peer_await_end();
}

SCENARIO(stopped_peer_blocks_neither_fork_nor_close, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    stop_process(peer_pid());
    in_child(do_nothing, flow.fd, 0);
    receive_pattern(flow.fd, IN_FLIGHT);
    close_socket(flow.fd, 0);
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flow, note_ending, IN_FLIGHT);
}

SCENARIO(stopped_peer_does_not_hold_its_bytes_back, LOCAL | NICS | RDMA) {
    struct flow flow = loaded_flow();
    stop_process(peer_pid());
    shut_down(flow.fd, SHUT_WR);
    receive_pattern(flow.fd, IN_FLIGHT);
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flow, note_ending, IN_FLIGHT);
}

static void finish_and_reset(int fd, intptr_t cpu) {
    take_turns_on(cpu);
    sleep_ms(NAP_MS);
    force_give_back(fd, 0);
    sleep_ms(NAP_MS);
    send_text(fd, (intptr_t) "second");
    reset_socket(fd, 0);
}

/* The reader finds the bytes and the reset together. */
SCENARIO(wait_for_all_gets_what_came_before_a_reset, LOCAL | ONE_NAMESPACE) {
    char text[12];
    struct flow flow = borrowed_flow();
    peer_sends(flow, "first ");
    peer_start(flow, finish_and_reset, take_turns_on(sched_getcpu()));
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_WAITALL), text);
    peer_join();
    read_once(flow.fd, 0);
}

static void replace_with_null(int fd, intptr_t unused UNUSED) {
    MUST(dup2(MUST(open("/dev/null", O_RDONLY)), fd));
}

/* The JVM closes a socket in this way. The close lasts until the peer has read everything. */
SCENARIO(lingering_dup2_holds_up_no_other_flow, LOCAL) {
    static char bytes[1 << 16];
    struct flow stuck = open_flow(), other = borrowed_flow();
    while (send(stuck.fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ;
    MUST(setsockopt(stuck.fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 600}, 8));
    struct job closing = {replace_with_null, stuck.fd, 0, 0};
    pthread_t closer = start_blocked(&closing);
    peer_sends_later(other, "wake");
    wait_in_poll(other.fd, 0);
    peer_join();
    in_child(do_nothing, -1, 0);
    peer_run(stuck, reset_socket, 0);
    join_thread(closer);
}
