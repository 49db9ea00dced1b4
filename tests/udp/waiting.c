/* select, poll, epoll, signals and threads on datagram sockets. */
#include "support.h"

#include <sys/resource.h>

SCENARIO(with_poll, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    note_readiness(flow.fd);
    SHOW(has_input_within(flow.fd, 5));
    peer_sends_later(flow, "");
    wait_in_poll(flow.fd, 0);
    peer_join();
    note_datagram(flow.fd, 0);
    note_readiness(flow.fd);
    expect_still_borrowed(flow);
}

static void note_select(struct flow flow, int pipe_fd, int milliseconds) {
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(flow.fd, &readable);
    FD_SET(pipe_fd, &readable);
    struct timeval timeout = {milliseconds / 1000, milliseconds % 1000 * 1000};
    SHOW(select(FD_SETSIZE, &readable, NULL, NULL, &timeout));
    note("socket %d, pipe %d", FD_ISSET(flow.fd, &readable), FD_ISSET(pipe_fd, &readable));
}

SCENARIO(with_select, LOCAL | NICS | XDP_FOUR_QUEUES) {
    int ends[2];
    MUST(pipe(ends));
    struct flow flow = borrowed_datagrams(IPV6, CONNECTED);
    note_select(flow, ends[0], 5);
    peer_sends_later(flow, "late");
    note_select(flow, ends[0], PATIENCE_MS);
    peer_join();
    MUST(write(ends[1], "x", 1));
    note_select(flow, ends[0], 0);
    note_datagram(flow.fd, 0);
    note_select(flow, ends[0], 0);
    expect_still_borrowed(flow);
}

SCENARIO(epoll_level, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    int early = set_of(flow.fd, EPOLLIN);
    borrow(flow);
    int late = set_of(flow.fd, EPOLLIN | EPOLLOUT);
    note_wait(early, 0);
    note_wait(late, 0);
    peer_sends_later(flow, "one");
    note_wait(early, PATIENCE_MS);
    peer_join();
    peer_sends(flow, "two");
    note_wait(late, 0);
    note_datagram(flow.fd, 0);
    note_wait(early, PATIENCE_MS);
    note_datagram(flow.fd, 0);
    note_wait(early, 0);
    expect_still_borrowed(flow);
}

SCENARIO(epoll_edge, LOCAL | NICS | XDP_FOUR_QUEUES | DRIVERS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    /* The second edge comes while the first datagram is unread. */
    for (int i = 0; i < 2; i++) {
        peer_sends_later(flow, "word");
        note_wait(set, PATIENCE_MS);
        peer_join();
        note_wait(set, 5);
    }
    note_datagram(flow.fd, 0);
    note_wait(set, 0);
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLET, 'm');
    note_wait(set, 0);
    note_datagram(flow.fd, 0);
    expect_still_borrowed(flow);
}

SCENARIO(epoll_one_shot, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(DUAL_STACK, UNCONNECTED);
    int set = set_of(flow.fd, EPOLLIN | EPOLLONESHOT);
    peer_sends(flow, "one");
    note_wait(set, PATIENCE_MS);
    peer_sends(flow, "two");
    note_wait(set, NAP_MS);
    note_datagram(flow.fd, 0);
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLONESHOT, 'm');
    note_wait(set, PATIENCE_MS);
    note_wait(set, 0);
    note_datagram(flow.fd, 0);
    expect_still_borrowed(flow);
}

SCENARIO(fragments_wake_every_wait, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    peer_start(flow, send_sized, 5000);
    note_wait(set, PATIENCE_MS);
    peer_join();
    note_readiness(flow.fd);
    SHOW(unread_bytes(flow.fd));
    check_sized(flow.fd, 5000);
    peer_start(flow, send_sized, 6000);
    SHOW(recv(flow.fd, NULL, 0, MSG_TRUNC));
    peer_join();
    borrow(flow);
}

static void send_after_a_long_time(int fd, intptr_t unused UNUSED) {
    sleep_ms(8 * NAP_MS);
    send_text(fd, (intptr_t) "wake up");
}

static long sleeps(void) {
    struct rusage usage;
    MUST(getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

SCENARIO(idle_waits_sleep, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    int set = set_of(flow.fd, EPOLLIN);
    for (int form = 0; form < 3; form++) {
        /* A wait that starts late, on a busy machine, finds its datagram at once. */
        long slept = 0;
        UNTIL(slept > 0) {
            peer_start(flow, send_after_a_long_time, 0);
            long before = sleeps();
            if (form == 1)
                await_events(flow.fd, POLLIN);
            if (form == 2)
                REQUIRE(epoll_wait(set, &(struct epoll_event){0}, 1, -1) == 1);
            REQUIRE(recv(flow.fd, NULL, 0, MSG_TRUNC) == 7);
            slept = sleeps() - before;
            peer_join();
        }
    }
    expect_still_borrowed(flow);
}

static void ignore(int number UNUSED) {}

SCENARIO(signal_interrupts_a_receive, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct itimerval often = {{0, 5000}, {0, 5000}};
    on_signal(SIGALRM, ignore, 0);
    MUST(setitimer(ITIMER_REAL, &often, NULL));
    read_once(flow.fd, 0);
    on_signal(SIGALRM, ignore, SA_RESTART);
    peer_sends_later(flow, "restarted");
    read_once(flow.fd, 0);
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    peer_join();
    expect_still_borrowed(flow);
}

enum { THREADS = 4, ROUNDS = 100 };

static atomic_int echoed;

/* An empty datagram ends it. */
static void *echo(void *fd) {
    for (int number; MUST(recv((intptr_t)fd, &number, sizeof number, 0)); echoed++)
        send_bytes((intptr_t)fd, &number, sizeof number);
    return NULL;
}

static void expect_each_echo_once(int fd, intptr_t unused UNUSED) {
    for (int round = 0; round < ROUNDS; round++) {
        send_numbered(fd, BATCH);
        unsigned seen = 0;
        for (int i = 0, number; i < BATCH; i++, seen |= 1 << number)
            receive_bytes(fd, &number, sizeof number);
        REQUIRE(seen == (1 << BATCH) - 1);
    }
    for (int i = 0; i < THREADS; i++)
        send_bytes(fd, "", 0);
}

SCENARIO(threads_share_a_socket, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        threads[i] = start_thread(echo, (void *)(intptr_t)flow.fd);
    peer_run(flow, expect_each_echo_once, 0);
    for (int i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    note("%d echoed", echoed);
    expect_still_borrowed(flow);
}

/* Whichever thread polls the ring has to wake the one whose datagram it finds. */
SCENARIO(threads_share_a_ring, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flows[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        flows[i] = borrowed_datagrams(IPV4, CONNECTED);
    for (int i = 0; i < THREADS; i++)
        threads[i] = start_thread(echo, (void *)(intptr_t)flows[i].fd);
    for (int round = 0; round < ROUNDS; round++) {
        peer_run(flows[round % THREADS], send_numbered, 1);
        peer_run(flows[round % THREADS], check_numbered, 1);
        sleep_ms(round % 3);
    }
    for (int i = 0; i < THREADS; i++) {
        peer_sends(flows[i], "");
        join_thread(threads[i]);
    }
    note("%d echoed", echoed);
    expect_kernel_carried(0);
}

static void receive_with_unseen_waits(struct flow flow) {
    for (int round = 0; round < BATCH; round++) {
        char text[8];
        peer_start(flow, send_word, (intptr_t) "word");
        while (recv(flow.fd, text, sizeof text, 0) < 0)
            await_input_unseen(flow.fd);
        peer_join();
    }
}

static void receive_in_a_loop(struct flow flow) {
    char byte;
    for (int round = 0; round < BATCH; round++) {
        for (int misses = 0; misses < BATCH; misses++)
            REQUIRE(recv(flow.fd, &byte, 1, 0) < 0);
        peer_sends(flow, "x");
        UNTIL(recv(flow.fd, &byte, 1, 0) == 1);
    }
}

SCENARIO(busy_loop_begins_after_the_sends_are_borrowed, LOCAL | NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_nonblocking(flow.fd, true);
    borrow_by(play_outward, flow);
    borrow_by(receive_in_a_loop, flow);
}

SCENARIO(unseen_waits_miss_no_datagram, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_nonblocking(flow.fd, true);
    expect_fallback(receive_with_unseen_waits, flow, "unseen_wait");
    for (int batch = 0; batch < 32; batch++)
        receive_with_unseen_waits(flow);
    set_nonblocking(flow.fd, false);
    borrow(flow);
}

SCENARIO(datagrams_show_through_nested_and_exclusive_sets, LOCAL | NICS) {
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    int inner = set_of(flow.fd, EPOLLIN | EPOLLEXCLUSIVE), outer = set_of(inner, EPOLLIN | EPOLLET);
    borrow(flow);
    for (int round = 0; round < 2; round++) {
        note_wait(outer, 0);
        peer_sends_later(flow, "wake");
        note_wait(outer, PATIENCE_MS);
        peer_join();
        note_wait(outer, 0);
        note_readiness(inner);
        note_wait(inner, 0);
        read_once(flow.fd, 0);
        note_readiness(inner);
    }
    expect_still_borrowed(flow);
}
