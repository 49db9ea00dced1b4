/* Parents and children that hold the same socket. */
#include "../support/scenario.h"

static void take_a_nap(int fd UNUSED, intptr_t unused UNUSED) { sleep_ms(NAP_MS); }

SCENARIO(child_never_touches_the_socket, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    in_child(take_a_nap, flow.fd, 0);
    unload(flow);
    expect_on_ring(flow);
}

SCENARIO(child_lives_on_untouched, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int gate[2];
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0)
        _exit(read(gate[0], &(char){0}, 1) != 1);
    unload(flow);
    expect_on_ring(flow);
    send_text(gate[1], (intptr_t) "x");
    await_child(child);
    expect_on_ring(flow);
}

SCENARIO(child_closes_its_copy, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    in_child(close_socket, flow.fd, 0);
    unload(flow);
    expect_on_ring(flow);
}

SCENARIO(child_reads_what_was_in_flight, LOOPBACK | NICS | DRIVERS) {
    struct flow flow = loaded_flow();
    in_child(receive_pattern, flow.fd, IN_FLIGHT);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    exchange(flow);
}

SCENARIO(parent_and_child_take_turns, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "aabbccdd");
    for (int i = 0; i < 2; i++) {
        send_text(flow.fd, (intptr_t) "parent ");
        in_child(send_text, flow.fd, (intptr_t) "child ");
        receive_text(flow.fd, 2);
        in_child(receive_text, flow.fd, 2);
    }
    peer_receives(flow, 26);
    warm_up(flow);
    expect_on_ring(flow);
}

SCENARIO(child_polls_the_socket, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    in_child(wait_in_poll, flow.fd, 0);
    unload(flow);
}

SCENARIO(child_waits_on_the_inherited_set, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    in_child(wait_in_set, set_of(flow.fd, EPOLLIN), 0);
    unload(flow);
}

SCENARIO(child_shuts_the_socket_down, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    in_child(shut_down, flow.fd, SHUT_WR);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_run(flow, read_once, 0);
    receive_pattern(flow.fd, IN_FLIGHT);
}

/* The parent forks and closes. Then the child alone uses the flow. */
static void hand_to_child(struct flow flow, void (*first)(struct flow)) {
    int gate[2];
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        REQUIRE(read(gate[0], &(char){0}, 1) == 1);
        first(flow);
        warm_up(flow);
        expect_on_ring(flow);
        send_text(flow.fd, (intptr_t) "bye");
        exit(0);
    }
    close_socket(flow.fd, 0);
    send_text(gate[1], (intptr_t) "x");
    await_child(child);
    peer_receives(flow, 4);
}

SCENARIO(accept_fork_close, LOOPBACK | NICS) { hand_to_child(open_flow(), exchange); }

SCENARIO(borrow_fork_close, LOOPBACK | NICS) { hand_to_child(loaded_flow(), unload); }

static void use_a_new_flow(int fd UNUSED, intptr_t unused UNUSED) {
    struct flow flow = borrowed_flow();
    exchange(flow);
    expect_on_ring(flow);
}

SCENARIO(child_borrows_a_flow_of_its_own, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    in_child(use_a_new_flow, flow.fd, 0);
    unload(flow);
}

static atomic_bool is_done_forking;

static void *fork_often(void *unused UNUSED) {
    for (int i = 0; i < 30; i++) {
        pid_t child = MUST(fork());
        if (child == 0)
            _exit(close(socket(AF_INET, SOCK_STREAM, 0)));
        await_child(child);
    }
    is_done_forking = true;
    return NULL;
}

SCENARIO(fork_while_another_thread_is_busy, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    pthread_t forker = start_thread(fork_often, NULL);
    while (!is_done_forking)
        expect_on_ring(flow);
    join_thread(forker);
    exchange(flow);
}

/* As daemon() does. */
static void leave_it_to_a_child(int fd, intptr_t unused UNUSED) {
    if (MUST(fork()) != 0)
        _exit(0);
    sleep_ms(NAP_MS);
    char text[6];
    REQUIRE(recv(fd, text, sizeof text, MSG_WAITALL) == sizeof text);
    _exit(write(fd, text, sizeof text) != sizeof text);
}

SCENARIO(parent_exits_and_the_child_goes_on, LOCAL) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "unread");
    peer_sends(flow, "parent ");
    peer_start(flow, leave_it_to_a_child, 0);
    peer_await_end();
    receive_text(flow.fd, 20);
}
