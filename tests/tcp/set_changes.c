/* Fairness within an epoll set, and descriptors that go away under a wait. */
#include "../support/scenario.h"

#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

static void await_tag(int set, char tag) {
    struct epoll_event event = {0};
    for (long deadline = now_ms() + PATIENCE_MS; (char)event.data.u64 != tag;)
        REQUIRE(epoll_wait(set, &event, 1, -1) == 1 && now_ms() < deadline);
    note("%c: %s", tag, event_names(event.events));
}

SCENARIO(ready_socket_starves_neither_timer_nor_signal, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    sigprocmask(SIG_BLOCK, &mask, NULL);
    int set = set_of(flow.fd, EPOLLOUT), signals = MUST(signalfd(-1, &mask, 0));
    int timer = MUST(timerfd_create(CLOCK_MONOTONIC, 0));
    watch(set, EPOLL_CTL_ADD, timer, EPOLLIN, 't');
    watch(set, EPOLL_CTL_ADD, signals, EPOLLIN, 'g');
    MUST(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, 2000000}}, NULL));
    await_tag(set, 't');
    /* No thread of the shim may take a signal that is sent to the process. */
    MUST(kill(getpid(), SIGUSR1));
    await_tag(set, 'g');
    struct pollfd entries[] = {{flow.fd, POLLOUT, 0}, {timer, POLLIN, 0}, {signals, POLLIN, 0}};
    SHOW(poll(entries, COUNT(entries), -1));
    SHOW(sigwaitinfo(&mask, NULL));
    expect_on_ring(flow);
}

static void *count_later(void *counter) {
    sleep_ms(NAP_MS);
    MUST(eventfd_write((intptr_t)counter, 1));
    return NULL;
}

SCENARIO(another_thread_writes_an_eventfd, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    intptr_t set = set_of(flow.fd, EPOLLIN), counter = MUST(eventfd(0, 0));
    watch(set, EPOLL_CTL_ADD, counter, EPOLLIN, 'e');
    pthread_t writer = start_thread(count_later, (void *)counter);
    note_wait(set, -1);
    join_thread(writer);
    expect_on_ring(flow);
}

SCENARIO(modifying_an_edge_reports_it_again, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    peer_sends(flow, "unread");
    for (int round = 0; round < 2; round++) {
        note_wait(set, 0);
        note_wait(set, 0);
        watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLOUT | EPOLLET, 'm');
    }
    note("an event that is no longer true is dropped");
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLET, 'm');
    read_once(flow.fd, 0);
    note_wait(set, 0);
    expect_on_ring(flow);
}

SCENARIO(set_is_closed_and_its_number_reused, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN);
    note_wait(set, 0);
    MUST(close(set));
    SHOW(MUST(epoll_create1(0)) == set);
    note_wait(set, 0);
    SHOW(epoll_ctl(set, EPOLL_CTL_DEL, flow.fd, NULL));
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'n');
    note_wait(set, 0);
    unload(flow);
    expect_on_ring(flow);
}

SCENARIO(number_is_reused_under_a_blocked_read, LOOPBACK | NICS) {
    struct flow old = borrowed_flow(), next = borrowed_flow();
    struct job reader = {.run = read_once, .fd = old.fd};
    pthread_t thread = start_blocked(&reader);
    close_socket(old.fd, 0);
    REQUIRE(MUST(fcntl(next.fd, F_DUPFD, old.fd)) == old.fd);
    next.fd = old.fd;
    exchange(next);
    peer_run(old, send_text, (intptr_t) "for the old socket");
    join_thread(thread);
    peer_run(old, read_once, 0);
    exchange(next);
}

SCENARIO(socket_is_closed_under_a_blocked_epoll_wait, LOOPBACK | NICS) {
    struct flow closed = borrowed_flow(), kept = borrowed_flow();
    struct job waiter = {.run = wait_in_set, .fd = set_of(closed.fd, EPOLLIN)};
    watch(waiter.fd, EPOLL_CTL_ADD, kept.fd, EPOLLIN, 'k');
    pthread_t thread = start_blocked(&waiter);
    close_socket(closed.fd, 0);
    peer_run(closed, read_once, 0);
    peer_run(kept, send_text, (intptr_t) "wake");
    join_thread(thread);
}

SCENARIO(set_is_closed_under_a_blocked_epoll_wait, LOOPBACK | NICS) {
    enum { PAST_ONE_SLEEP_MS = 1100 };
    struct flow flow = borrowed_flow();
    struct job waiter = {.run = wait_in_set, .fd = set_of(flow.fd, EPOLLIN)};
    pthread_t thread = start_blocked(&waiter);
    MUST(close(waiter.fd));
    sleep_ms(PAST_ONE_SLEEP_MS);
    REQUIRE(MUST(epoll_create1(0)) == waiter.fd);
    peer_run(flow, send_text, (intptr_t) "wake");
    join_thread(thread);
    read_once(flow.fd, 0);
    warm_up(flow);
}

SCENARIO(shutdown_wakes_every_kind_of_wait, LOOPBACK | NICS) {
    static task *const waits[] = {wait_in_poll, wait_in_set};
    for (int i = 0; i < COUNT(waits); i++) {
        struct flow flow = borrowed_flow();
        struct job waiter = {.run = waits[i], .fd = i ? set_of(flow.fd, EPOLLIN) : flow.fd};
        pthread_t thread = start_blocked(&waiter);
        MUST(shutdown(flow.fd, SHUT_RD));
        join_thread(thread);
    }
}
