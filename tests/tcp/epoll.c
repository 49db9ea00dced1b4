/* The uses of epoll that stay on the ring. */
#include "../support/scenario.h"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

/* Shows how a mode treats new, unread and partly read bytes. */
static void check_mode(struct flow flow, int set, unsigned mode) {
    note_wait(set, 0);
    peer_sends(flow, "one");
    note_wait(set, 0);
    note_wait(set, 0);
    receive_text(flow.fd, 1);
    note_wait(set, 0);
    peer_sends(flow, "two");
    note_wait(set, 0);

    note("armed again with bytes unread");
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | mode, 'm');
    note_wait(set, 0);
    read_once(flow.fd, 0);
    note_wait(set, 0);

    note("bytes that are read before the wait");
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | mode, 'm');
    peer_sends(flow, "gone");
    read_once(flow.fd, 0);
    note_wait(set, 5);

    note("a sleep");
    peer_sends_later(flow, "wake");
    note_wait(set, -1);
    peer_join();
    read_once(flow.fd, 0);

    note("writable");
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | mode, 'w');
    note_wait(set, 0);
    note_wait(set, 0);
    peer_sends(flow, "both");
    note_wait(set, 0);

    note("deleted and added");
    watch(set, EPOLL_CTL_DEL, flow.fd, 0, 0);
    note_wait(set, 0);
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN | mode, 'a');
    note_wait(set, 0);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

static void check_after_borrow(unsigned mode) {
    struct flow flow = borrowed_flow();
    check_mode(flow, set_of(flow.fd, EPOLLIN | mode), mode);
}

static void check_before_borrow(unsigned mode) {
    struct flow flow = open_flow();
    int set = set_of(flow.fd, EPOLLIN | mode);
    warm_up(flow);
    check_mode(flow, set, mode);
}

SCENARIO(level, LOOPBACK | NICS) { check_after_borrow(0); }

SCENARIO(edge, LOOPBACK | NICS) { check_after_borrow(EPOLLET); }

SCENARIO(one_shot, LOOPBACK | NICS) { check_after_borrow(EPOLLONESHOT); }

SCENARIO(level_registered_before_the_borrow, LOOPBACK | NICS) { check_before_borrow(0); }

SCENARIO(edge_registered_before_the_borrow, LOOPBACK | NICS) { check_before_borrow(EPOLLET); }

SCENARIO(one_shot_registered_before_the_borrow, LOOPBACK | NICS) {
    check_before_borrow(EPOLLONESHOT);
}

SCENARIO(one_shot_spent_before_the_borrow, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLOUT | EPOLLONESHOT);
    note_wait(set, 0);
    warm_up(flow);
    check_mode(flow, set, EPOLLONESHOT);
}

SCENARIO(registered_before_connect, LOOPBACK | NICS) {
    int port = peer_listens(ends.peer_ipv4);
    struct flow flow = {.fd = MUST(socket(AF_INET, SOCK_STREAM, 0))};
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(ends.peer_ipv4)}, {0}};
    MUST(connect(flow.fd, (struct sockaddr *)&address, sizeof address));
    flow.peer_fd = peer_accepts(0);
    warm_up(flow);
    note_wait(set, 0);
    peer_sends(flow, "data");
    note_wait(set, 0);
    expect_no_segments();
}

SCENARIO(other_wait_forms, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = MUST(epoll_create(1));
    struct epoll_event events[4] = {{EPOLLIN | EPOLLET, {.fd = flow.fd}}};
    SHOW(syscall(SYS_epoll_ctl, set, EPOLL_CTL_ADD, flow.fd, events));
    SHOW(epoll_pwait2(set, events, 4, &(struct timespec){0, 200000}, NULL));
    peer_sends_later(flow, "a");
    SHOW(epoll_pwait(set, events, 4, -1, NULL));
    peer_join();
    peer_sends_later(flow, "b");
    SHOW(epoll_pwait2(set, events, 4, NULL, NULL));
    peer_join();
    peer_sends_later(flow, "c");
    SHOW(syscall(SYS_epoll_pwait, set, events, 4, PATIENCE_MS, NULL, 0));
    peer_join();
    long start = now_ms();
    SHOW(epoll_wait(set, events, 4, 20));
    SHOW(now_ms() - start >= 20);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

SCENARIO(invalid_requests, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN), empty = MUST(epoll_create1(0));
    struct epoll_event event = {EPOLLIN, {0}};
    peer_sends(flow, "data");
    SHOW(epoll_ctl(set, EPOLL_CTL_ADD, flow.fd, &event));
    SHOW(epoll_ctl(empty, EPOLL_CTL_MOD, flow.fd, &event));
    SHOW(epoll_ctl(empty, EPOLL_CTL_DEL, flow.fd, NULL));
    SHOW(epoll_ctl(set, 99, flow.fd, &event));
    SHOW(epoll_ctl(set, EPOLL_CTL_MOD, flow.fd, NULL));
    SHOW(epoll_wait(set, &event, 0, 0));
    SHOW(epoll_wait(flow.fd, &event, 1, 0));
    note_wait(set, 0);
    note_wait(empty, 0);
}

SCENARIO(two_sets_and_a_duplicate, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int level = set_of(flow.fd, EPOLLIN), edge = set_of(flow.fd, EPOLLIN | EPOLLET);
    watch(level, EPOLL_CTL_ADD, MUST(dup(flow.fd)), EPOLLIN | EPOLLOUT, 'd');
    peer_sends(flow, "data");
    for (int i = 0; i < 2; i++) {
        note_wait(level, 0);
        note_wait(edge, 0);
    }
    close_socket(level, 0);
    peer_sends_later(flow, "more");
    note_wait(edge, -1);
    peer_join();
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

SCENARIO(mixed_with_kernel_descriptors, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN), pipe_ends[2];
    MUST(pipe(pipe_ends));
    int counter = MUST(eventfd(0, 0)), timer = MUST(timerfd_create(CLOCK_MONOTONIC, 0));
    watch(set, EPOLL_CTL_ADD, pipe_ends[0], EPOLLIN, 'p');
    watch(set, EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLET, 'e');
    watch(set, EPOLL_CTL_ADD, timer, EPOLLIN | EPOLLONESHOT, 't');
    MUST(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, NAP_MS * 1000000L}}, NULL));
    note_wait(set, -1);
    MUST(eventfd_write(counter, 1));
    note_wait(set, 0);
    note("one wait reports all that is ready");
    send_text(pipe_ends[1], (intptr_t) "x");
    MUST(eventfd_write(counter, 1));
    peer_sends(flow, "data");
    note_wait(set, 0);
    read_once(flow.fd, 0);
    note_wait(set, -1);
    expect_on_ring(flow);
}

SCENARIO(one_event_at_a_time_takes_turns, LOOPBACK | NICS) {
    enum { WAITS = 900 };
    struct flow first = borrowed_flow(), second = borrowed_flow();
    int set = MUST(epoll_create1(0)), turns[3] = {0};
    watch(set, EPOLL_CTL_ADD, first.fd, EPOLLOUT, 0);
    watch(set, EPOLL_CTL_ADD, second.fd, EPOLLOUT, 1);
    watch(set, EPOLL_CTL_ADD, MUST(eventfd(1, 0)), EPOLLIN, 2);
    for (int i = 0; i < WAITS; i++) {
        struct epoll_event event;
        REQUIRE(epoll_wait(set, &event, 1, -1) == 1);
        turns[event.data.u64 & 3]++;
    }
    for (int i = 0; i < COUNT(turns); i++)
        SHOW(turns[i] >= WAITS / 10);
    expect_on_ring(first);
}

SCENARIO(only_the_ready_among_many, LOOPBACK | NICS) {
    struct flow flows[ends.many];
    int set = MUST(epoll_create1(0));
    for (int i = 0; i < COUNT(flows); i++) {
        flows[i] = borrowed_flow();
        watch(set, EPOLL_CTL_ADD, flows[i].fd, EPOLLIN | EPOLLET, 'a' + i);
    }
    for (int step = 2; step < 6; step++) {
        for (int i = 0; i < COUNT(flows); i += step)
            peer_sends(flows[i], "x");
        note_wait(set, 0);
    }
    expect_no_segments();
}

static struct flow shared;
static int shared_set;

static void *add_socket_later(void *unused UNUSED) {
    sleep_ms(NAP_MS);
    watch(shared_set, EPOLL_CTL_ADD, shared.fd, EPOLLIN, 's');
    return NULL;
}

static void *ask_for_output_later(void *unused UNUSED) {
    sleep_ms(NAP_MS);
    watch(shared_set, EPOLL_CTL_MOD, shared.fd, EPOLLOUT | EPOLLONESHOT, 'o');
    return NULL;
}

static void *add_counter_later(void *unused UNUSED) {
    sleep_ms(NAP_MS);
    watch(shared_set, EPOLL_CTL_ADD, MUST(eventfd(1, 0)), EPOLLIN, 'e');
    return NULL;
}

static void sleep_until(void *(*change)(void *)) {
    pthread_t thread = start_thread(change, NULL);
    note_wait(shared_set, PATIENCE_MS);
    join_thread(thread);
}

SCENARIO(another_thread_changes_the_set, LOOPBACK | NICS) {
    shared = borrowed_flow();
    shared_set = MUST(epoll_create1(0));
    peer_sends(shared, "data");
    sleep_until(add_socket_later);
    read_once(shared.fd, 0);
    sleep_until(ask_for_output_later);
    sleep_until(add_counter_later);
    expect_on_ring(shared);
}

static void *wait_for_input(void *unused UNUSED) {
    note_wait(shared_set, PATIENCE_MS);
    return NULL;
}

SCENARIO(sleeper_from_before_the_borrow_wakes, LOOPBACK | NICS) {
    shared = open_flow();
    shared_set = set_of(shared.fd, 0);
    pthread_t sleeper = start_thread(wait_for_input, NULL);
    sleep_ms(NAP_MS);
    warm_up(shared);
    watch(shared_set, EPOLL_CTL_MOD, shared.fd, EPOLLIN, 'm');
    peer_sends(shared, "wake");
    join_thread(sleeper);
    expect_no_segments();
}

static atomic_int holders, deliveries;

static void *serve_one_shots(void *unused UNUSED) {
    for (;;) {
        struct epoll_event event;
        REQUIRE(epoll_wait(shared_set, &event, 1, -1) == 1);
        if ((char)event.data.u64 == 'q')
            return NULL;
        REQUIRE(++holders == 1);
        char byte;
        REQUIRE(recv(shared.fd, &byte, 1, MSG_DONTWAIT) == 1);
        deliveries++;
        MUST(write(shared.fd, &byte, 1));
        holders--;
        watch(shared_set, EPOLL_CTL_MOD, shared.fd, EPOLLIN | EPOLLONESHOT, 's');
    }
}

static void ask_in_pairs(int fd, intptr_t rounds) {
    for (int i = 0; i < rounds; i++) {
        char reply[2];
        send_text(fd, (intptr_t) "ab");
        REQUIRE(recv(fd, reply, 2, MSG_WAITALL) == 2 && memcmp(reply, "ab", 2) == 0);
    }
}

SCENARIO(four_threads_share_one_shots, LOOPBACK | NICS) {
    shared = borrowed_flow();
    shared_set = set_of(shared.fd, EPOLLIN | EPOLLONESHOT);
    pthread_t threads[4];
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = start_thread(serve_one_shots, NULL);
    peer_run(shared, ask_in_pairs, 500);
    watch(shared_set, EPOLL_CTL_ADD, MUST(eventfd(1, 0)), EPOLLIN, 'q');
    for (int i = 0; i < COUNT(threads); i++)
        join_thread(threads[i]);
    SHOW(deliveries);
    expect_on_ring(shared);
}
