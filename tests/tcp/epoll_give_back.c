/* Epoll across a give-back, and the uses of epoll that cause one. */
#include "../support/scenario.h"

static void check_give_back(unsigned mode) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN | mode);
    peer_sends(flow, "unread");
    force_give_back(flow.fd, 0);
    note_wait(set, PATIENCE_MS);
    receive_text(flow.fd, 6);
    note_wait(set, 0);
    peer_sends(flow, "kernel");
    note_wait(set, mode == EPOLLONESHOT ? NAP_MS : PATIENCE_MS);
    receive_text(flow.fd, 6);

    warm_up(flow);
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | mode, 'm');
    peer_sends(flow, "ring");
    note_wait(set, 0);
    receive_text(flow.fd, 4);
    expect_on_ring(flow);
}

SCENARIO(level_across_a_give_back, LOOPBACK | NICS) { check_give_back(0); }

SCENARIO(edge_across_a_give_back, LOOPBACK | NICS) { check_give_back(EPOLLET); }

SCENARIO(one_shot_across_a_give_back, LOOPBACK | NICS) { check_give_back(EPOLLONESHOT); }

SCENARIO(spent_one_shot_stays_spent, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLONESHOT);
    note_wait(set, 0);
    peer_run(flow, force_give_back, 0);
    unload(flow);
    peer_sends(flow, "data");
    note_wait(set, NAP_MS);
}

static void check_outer_wait(struct flow flow, int inner, task *wait, int outer) {
    wait(outer, 0);
    note_wait(inner, 0);
    unload(flow);
    peer_sends_later(flow, "wake");
    wait(outer, 0);
    peer_join();
    note_wait(inner, 0);
}

SCENARIO(duplicate_of_a_set, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN);
    check_outer_wait(flow, set, wait_in_set, MUST(dup(set)));
}

SCENARIO(duplicate_keeps_a_closed_descriptor_registered, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int original = flow.fd, set = set_of(original, EPOLLIN);
    flow.fd = MUST(dup(original));
    close_socket(original, 0);
    check_outer_wait(flow, set, wait_in_set, set);
    close_socket(flow.fd, 0);
    note_wait(set, 0);
}

SCENARIO(close_removes_the_registration, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLOUT);
    note_wait(set, 0);
    close_socket(flow.fd, 0);
    note_wait(set, 0);
    SHOW(epoll_ctl(set, EPOLL_CTL_DEL, flow.fd, NULL));
}

SCENARIO(edge_reports_each_ending, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLRDHUP | EPOLLET);
    peer_sends(flow, "last");
    note_wait(set, 0);
    read_once(flow.fd, 0);
    peer_start(flow, close_later, 0);
    note_wait(set, PATIENCE_MS);
    peer_join();
    read_once(flow.fd, 0);
    send_text(flow.fd, (intptr_t) "refused");
    await_events(flow.fd, 0);
    note_wait(set, 0);
}
