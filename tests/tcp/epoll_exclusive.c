/* EPOLLEXCLUSIVE. */
#include "../support/scenario.h"

static void try_control(int set, int operation, int fd, unsigned events) {
    note("operation %d with %#x", operation, events);
    struct epoll_event event = {events, {.u64 = 0xfedcba9876543200 | 't'}};
    SHOW(epoll_ctl(set, operation, fd, &event));
}

static void try_changes(int set, int fd) {
    try_control(set, EPOLL_CTL_MOD, fd, EPOLLIN | EPOLLEXCLUSIVE);
    try_control(set, EPOLL_CTL_MOD, fd, EPOLLIN);
    try_control(set, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT);
    try_control(set, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLEXCLUSIVE | EPOLLRDHUP);
    try_control(set, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLEXCLUSIVE | EPOLLET);
}

SCENARIO(exclusive_has_the_errors_of_linux, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = MUST(epoll_create1(0));
    try_changes(set, flow.fd);
    try_changes(set, flow.fd);
    try_control(set, EPOLL_CTL_DEL, flow.fd, EPOLLEXCLUSIVE);
    try_control(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN);
    try_changes(set, flow.fd);
    try_control(set, EPOLL_CTL_DEL, flow.fd, 0);
    try_changes(set, flow.fd);
    try_control(MUST(epoll_create1(0)), EPOLL_CTL_ADD, set, EPOLLIN | EPOLLEXCLUSIVE);
    peer_sends(flow, "ring");
    note_wait(set, 0);
    note_wait(set, 0);
    read_once(flow.fd, 0);
    expect_on_ring(flow);

    force_give_back(flow.fd, 0);
    peer_sends(flow, "kernel");
    note_wait(set, PATIENCE_MS);
    read_once(flow.fd, 0);
    try_changes(set, flow.fd);
    warm_up(flow);
    try_changes(set, flow.fd);
}

static atomic_int woken;

static void wait_and_count(int set, intptr_t unused UNUSED) {
    struct epoll_event event;
    REQUIRE(epoll_wait(set, &event, 1, PATIENCE_MS) == 1);
    woken += (char)event.data.u64 == 's';
}

SCENARIO(exclusive_wakes_at_least_one, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    struct job jobs[3] = {0};
    pthread_t threads[COUNT(jobs)];
    int stop[2];
    MUST(pipe(stop));
    for (int i = 0; i < COUNT(jobs); i++) {
        jobs[i].run = wait_and_count;
        jobs[i].fd = set_of(flow.fd, EPOLLIN | EPOLLEXCLUSIVE);
        watch(jobs[i].fd, EPOLL_CTL_ADD, stop[0], EPOLLIN, 'q');
    }
    warm_up(flow);
    for (int i = 0; i < COUNT(jobs); i++)
        threads[i] = start_blocked(&jobs[i]);
    peer_sends(flow, "one");
    UNTIL(woken > 0);
    MUST(close(stop[1]));
    for (int i = 0; i < COUNT(jobs); i++)
        join_thread(threads[i]);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}
