/* Epoll sets that were made before a fork. */
#include "../support/scenario.h"

#include <sys/prctl.h>

static struct flow flow;

static void wait_for_a_word(int set) {
    peer_sends_later(flow, "wake");
    note_wait(set, PATIENCE_MS);
    peer_join();
    read_once(flow.fd, 0);
}

static void serve_on_the_ring(int set) {
    warm_up(flow);
    wait_for_a_word(set);
    expect_on_ring(flow);
}

static void serve_a_new_flow(int set, intptr_t unused UNUSED) {
    flow = open_flow();
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'n');
    serve_on_the_ring(set);
}

static void serve_the_old_flow(int set, intptr_t unused UNUSED) {
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'o');
    serve_on_the_ring(set);
}

SCENARIO(worker_adds_a_new_flow, LOCAL | NICS) {
    in_child(serve_a_new_flow, MUST(epoll_create1(0)), 0);
}

SCENARIO(worker_adds_an_inherited_flow, LOCAL | NICS | RDMA) {
    flow = open_flow();
    int set = MUST(epoll_create1(0));
    in_child(serve_the_old_flow, set, 0);
    note("the parent finds the worker's registration");
    keep_busy(flow);
    wait_for_a_word(set);
}

static void become_a_daemon(int unused_fd UNUSED, intptr_t unused UNUSED) {
    flow = open_flow();
    int set = set_of(flow.fd, EPOLLIN);
    note_wait(set, 0);
    MUST(daemon(true, true));
    serve_on_the_ring(set);
}

static void become_a_daemon_while_busy(int unused_fd UNUSED, intptr_t unused UNUSED) {
    flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN);
    MUST(daemon(true, true));
    note_wait(set, PATIENCE_MS);
    unload(flow);
    serve_on_the_ring(set);
}

static void await_daemon(task *start) {
    MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
    in_child(start, -1, 0);
    siginfo_t end;
    MUST(waitid(P_ALL, 0, &end, WEXITED));
    SHOW(end.si_pid != peer_pid() && end.si_code == CLD_EXITED && end.si_status == 0);
}

SCENARIO(daemon_keeps_its_set, LOCAL | NICS) { await_daemon(become_a_daemon); }
SCENARIO(daemon_keeps_a_borrowed_flow, LOCAL | NICS) { await_daemon(become_a_daemon_while_busy); }

SCENARIO(borrowed_again_when_the_other_user_has_ended, LOCAL | NICS) {
    flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN), gate[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        note_wait(set, PATIENCE_MS);
        send_text(gate[1], (intptr_t) "x");
        REQUIRE(read(gate[1], &(char){0}, 1) == 1);
        wait_in_set(set, 0);
        exit(0);
    }
    REQUIRE(read(gate[0], &(char){0}, 1) == 1);
    note_wait(set, 0);
    unload(flow);

    note("both see a flow that only the parent has");
    struct flow own = open_flow();
    watch(set, EPOLL_CTL_ADD, own.fd, EPOLLIN, 'p');
    keep_busy(own);
    peer_sends(own, "both");
    note_wait(set, PATIENCE_MS);
    send_text(gate[0], (intptr_t) "x");
    await_child(child);
    read_once(own.fd, 0);

    flow = own;
    serve_on_the_ring(set);
}

static void change_the_registration(int set, intptr_t unused UNUSED) {
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLRDHUP, 'c');
}

SCENARIO(child_changes_a_registration, LOCAL | NICS) {
    flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    in_child(change_the_registration, set, 0);
    keep_busy(flow);
    wait_for_a_word(set);
}

static void wait_and_add(int set, intptr_t unused UNUSED) {
    note_wait(set, NAP_MS);
    SHOW(epoll_ctl(set, EPOLL_CTL_DEL, flow.fd, NULL));
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'a');
    note_wait(set, NAP_MS);
}

SCENARIO(child_revives_no_registration, LOCAL | NICS) {
    for (int is_deleted = 0; is_deleted < 2; is_deleted++) {
        flow = borrowed_flow();
        int set = set_of(flow.fd, EPOLLIN | EPOLLONESHOT);
        warm_up(flow);
        peer_sends(flow, "unread");
        is_deleted ? watch(set, EPOLL_CTL_DEL, flow.fd, 0, 0) : note_wait(set, PATIENCE_MS);
        in_child(wait_and_add, set, 0);
    }
}

/* The child begins when the parent has done `change`. */
static void fork_and_then(int set, task *change) {
    int gate[2];
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        REQUIRE(read(gate[0], &(char){0}, 1) == 1);
        note_wait(set, PATIENCE_MS);
        exit(0);
    }
    change(set, 0);
    peer_sends(flow, "unread");
    MUST(write(gate[1], "", 1));
    await_child(child);
}

SCENARIO(child_sees_the_parents_later_change, LOCAL | NICS) {
    flow = borrowed_flow();
    fork_and_then(set_of(flow.fd, EPOLLIN), change_the_registration);
}

static void borrow_and_close(int set, intptr_t unused UNUSED) {
    serve_on_the_ring(set);
    MUST(close(set));
}

SCENARIO(parent_borrows_after_the_fork_and_closes_the_set, LOCAL | NICS) {
    flow = open_flow();
    fork_and_then(set_of(flow.fd, EPOLLIN), borrow_and_close);
}

static void wait_through_the_outer_set(int inner, intptr_t outer) {
    flow = open_flow();
    watch(inner, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'i');
    keep_busy(flow);
    wait_for_a_word(outer);
}

static void fork_again(int inner, intptr_t outer) {
    in_child(wait_through_the_outer_set, inner, outer);
}

SCENARIO(grandchild_inherits_a_nested_set, LOCAL | NICS) {
    int inner = MUST(epoll_create1(0));
    in_child(fork_again, inner, set_of(inner, EPOLLIN));
}
