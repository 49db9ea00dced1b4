/* What other threads and the peer do while a give-back is under way. */
#include "support.h"

#include <sys/prctl.h>

static atomic_bool is_done;

/* The timer slack stretches the give-back's first pause. */
static void *ask_for_ttl_slowly(void *fd) {
    MUST(prctl(PR_SET_TIMERSLACK, 200000000));
    set_option((intptr_t)fd, SOL_IP, IP_RECVTTL, 1);
    is_done = true;
    return NULL;
}

SCENARIO(option_is_set_while_another_thread_receives, LOCAL | NICS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "unread");
    pthread_t thread = start_thread(ask_for_ttl_slowly, (void *)(intptr_t)flow.fd);
    sleep_ms(NAP_MS);
    note_datagram(flow.fd, 0);
    while (!is_done)
        play_both_ways(flow);
    join_thread(thread);
    borrow(flow);
    peer_sends(flow, "with its TTL");
    note_control(flow.fd, 64);
}

static void shut_down_and_close(int fd, intptr_t delay) {
    MUST(shutdown(fd, SHUT_RD));
    usleep(delay);
    MUST(close(fd));
}

SCENARIO(close_during_a_take_back_refuses_nothing, LOCAL) {
    for (int delay = 0; delay <= 600; delay += 100) {
        char text[8];
        struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
        send_numbered(flow.fd, 12 * BATCH);
        peer_run(flow, shut_down_and_close, delay);
        sleep_ms(NAP_MS);
        SHOW(recv(flow.fd, text, sizeof text, MSG_DONTWAIT));
    }
}

static void *keep_giving_back(void *fd) {
    for (long deadline = now_ms() + 1000; now_ms() < deadline; usleep(50))
        force_give_back((intptr_t)fd, 0);
    is_done = true;
    return NULL;
}

/* The other members make the plan slow, so that a give-back can fall within it. */
SCENARIO(member_gives_back_while_its_group_is_steered, NICS) {
    enum { OTHERS = 10 };
    sink_count = 2;
    for (int i = 0; i < sink_count; i++)
        sinks[i] = member(wildcard[IPV4], group_a[IPV4]);
    for (int i = 0; i < OTHERS; i++)
        REQUIRE(recv(member(wildcard[IPV4], group_a[IPV4]), &(char){0}, 1, MSG_DONTWAIT) < 0);
    struct flow flow = feed(sinks[0], peer_ip(IPV4), group_a[IPV4]);
    pthread_t thread = start_thread(keep_giving_back, (void *)(intptr_t)sinks[1]);
    while (!is_done)
        play_to_sinks(flow);
    join_thread(thread);
    borrow_by(play_to_sinks, flow);
}

SCENARIO(unread_datagram_stays_readable_while_it_is_taken_back, LOCAL) {
    for (int round = 0; round < 10; round++) {
        struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
        int set = round % 2 ? set_of(flow.fd, EPOLLIN) : -1;
        deliver(flow, "x");
        expect_input_across_a_give_back(flow, set);
        note_datagram(flow.fd, 0);
    }
}

/* The sender stops in its take-back, once the kernel has carried the first datagram. */
SCENARIO(socket_is_ready_only_while_it_has_datagrams, LOCAL) {
    enum { SENT = 150 };
    for (int round = 0; round < 10; round++) {
        struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
        int set = set_of(flow.fd, EPOLLIN), received = 0;
        peer_run(flow, send_numbered, SENT);
        peer_start(flow, force_give_back, 0);
        struct pollfd entry = {flow.fd, POLLIN, 0};
        for (long deadline = now_ms() + PATIENCE_MS; raw_call(SYS_poll, (long)&entry, 1, 0) == 0;)
            REQUIRE(now_ms() < deadline);
        stop_process(peer_pid());
        for (; MUST(epoll_wait(set, &(struct epoll_event){0}, 1, 0)) == 1; received++)
            MUST(recv(flow.fd, &(char){0}, 1, MSG_DONTWAIT));
        MUST(kill(peer_pid(), SIGCONT));
        peer_join();
        for (; received < SENT; received++)
            MUST(recv(flow.fd, &(char){0}, 1, 0));
        note_wait(set, 0);
    }
}
