/* Epoll sets that are nested in another, or polled. */
#include "../support/scenario.h"

static void wait_in_select(int fd, intptr_t unused UNUSED) {
    fd_set readable = {0};
    FD_SET(fd, &readable);
    SHOW(select(fd + 1, &readable, NULL, NULL, &(struct timeval){PATIENCE_MS / 1000, 0}));
}

static void wait_in_pselect(int fd, intptr_t unused UNUSED) {
    fd_set readable = {0};
    FD_SET(fd, &readable);
    SHOW(pselect(fd + 1, &readable, NULL, NULL, NULL, &(sigset_t){0}));
}

static void wait_in_ppoll(int fd, intptr_t unused UNUSED) {
    struct pollfd entry = {fd, POLLIN | POLLOUT, 0};
    SHOW(ppoll(&entry, 1, NULL, &(sigset_t){0}));
    note("%s", event_names(entry.revents));
}

/* A lost wake-up would still end the wait, a second later. */
static void wake(struct flow flow, task *wait, int outer) {
    long began = now_ms(), delay = machine_delay_ms();
    peer_sends_later(flow, "wake");
    wait(outer, 0);
    REQUIRE(now_ms() - began < 800 + machine_delay_ms() - delay);
    peer_join();
}

static void check_outer_wait(struct flow flow, int inner, task *wait, int outer) {
    wait(outer, 0);
    note_wait(inner, 0);
    unload(flow);
    note_readiness(outer);
    wake(flow, wait, outer);
    note_wait(inner, 0);
    read_once(flow.fd, 0);
    note_readiness(outer);
    note_wait(inner, NAP_MS);
    expect_on_ring(flow);
}

SCENARIO(set_inside_a_set, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int inner = set_of(flow.fd, EPOLLIN);
    check_outer_wait(flow, inner, wait_in_set, set_of(inner, EPOLLIN));
}

SCENARIO(added_to_a_set_that_is_already_nested, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int inner = MUST(epoll_create1(0)), outer = set_of(inner, EPOLLIN);
    watch(inner, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'i');
    check_outer_wait(flow, inner, wait_in_set, outer);
}

SCENARIO(set_inside_poll, LOOPBACK | NICS | RDMA) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN);
    check_outer_wait(flow, set, wait_in_poll, set);
    wake(flow, wait_in_ppoll, set);
    expect_no_segments();
}

SCENARIO(set_inside_select, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN);
    check_outer_wait(flow, set, wait_in_select, set);
    wake(flow, wait_in_pselect, set);
    expect_no_segments();
}

SCENARIO(sets_nest_as_deep_as_on_linux, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int inner = set_of(flow.fd, EPOLLIN), outer = inner;
    struct epoll_event event = {EPOLLIN, {.u64 = 0xfedcba9876543200 | 'n'}};
    for (int level = 0; level < 7; level++) {
        int next = MUST(epoll_create1(0));
        if (SHOW(epoll_ctl(next, EPOLL_CTL_ADD, outer, &event)) == 0)
            outer = next;
    }
    SHOW(epoll_ctl(inner, EPOLL_CTL_ADD, outer, &event));
    SHOW(epoll_ctl(inner, EPOLL_CTL_ADD, inner, &event));
    check_outer_wait(flow, inner, wait_in_set, outer);
    wake(flow, wait_in_poll, outer);
    expect_no_segments();
}

static void check_modes(struct flow flow, unsigned inner_mode, unsigned outer_mode) {
    note("inner %#x, outer %#x", inner_mode, outer_mode);
    int inner = set_of(flow.fd, EPOLLIN | inner_mode), outer = set_of(inner, EPOLLIN | outer_mode);
    note_wait(outer, 0);
    peer_sends(flow, "a");
    note_wait(outer, 0);
    note_wait(outer, 0);
    peer_sends(flow, "b");
    note_wait(outer, 0);
    note_wait(inner, 0);
    note_wait(outer, 0);
    peer_sends_later(flow, "c");
    bool is_spent = (inner_mode | outer_mode) & EPOLLONESHOT;
    note_wait(outer, is_spent ? 2 * NAP_MS : PATIENCE_MS);
    peer_join();
    UNTIL(unread_bytes(flow.fd) == 3);
    watch(inner, EPOLL_CTL_MOD, flow.fd, EPOLLIN | inner_mode, 'i');
    watch(outer, EPOLL_CTL_MOD, inner, EPOLLIN | outer_mode, 'o');
    note_wait(outer, 0);
    read_once(flow.fd, 0);
    watch(outer, EPOLL_CTL_MOD, inner, EPOLLIN | outer_mode, 'p');
    note_wait(outer, 0);
    note_wait(inner, 0);
    MUST(close(inner));
    MUST(close(outer));
}

SCENARIO(every_mode_at_both_levels, LOOPBACK | NICS) {
    const unsigned modes[] = {0, EPOLLET, EPOLLONESHOT};
    struct flow flow = borrowed_flow();
    for (int i = 0; i < 9; i++) {
        check_modes(flow, modes[i / 3], modes[i % 3]);
        expect_on_ring(flow);
    }
}

SCENARIO(inner_set_is_ready_only_for_what_it_reports, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int inner = set_of(flow.fd, EPOLLIN), outer = set_of(inner, EPOLLIN), ends[2];
    watch(inner, EPOLL_CTL_MOD, flow.fd, EPOLLOUT, 'w');
    note_wait(outer, 0);
    watch(inner, EPOLL_CTL_MOD, flow.fd, EPOLLRDHUP, 'h');
    peer_sends(flow, "unwanted");
    note_wait(outer, 0);
    watch(inner, EPOLL_CTL_MOD, flow.fd, EPOLLIN, 'r');
    note_wait(outer, 0);

    MUST(pipe(ends));
    send_text(ends[1], (intptr_t) "x");
    watch(inner, EPOLL_CTL_ADD, ends[0], EPOLLIN, 'p');
    unsigned seen = 0;
    for (int turn = 0; turn < 2; turn++) {
        struct epoll_event event;
        REQUIRE(epoll_wait(inner, &event, 1, 0) == 1);
        seen |= 1 << ((char)event.data.u64 - 'p');
    }
    note("an array of one has had %#x", seen);
    MUST(close(ends[0]));

    watch(inner, EPOLL_CTL_DEL, flow.fd, 0, 0);
    note_wait(outer, 0);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
    peer_run(flow, reset_socket, 0);
    note_wait(outer, NAP_MS);
    watch(inner, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'e');
    note_wait(outer, PATIENCE_MS);
    note_wait(inner, 0);
}

static int inner_set, outer_set;

static void echo_bytes(int fd, intptr_t count) {
    for (char byte; count--; MUST(write(fd, &byte, 1)))
        REQUIRE(read(fd, &byte, 1) == 1);
}

static void play_through_both_sets(struct flow flow) {
    struct epoll_event event;
    peer_start(flow, echo_bytes, 50);
    for (char round = 0, byte; round < 50; round++) {
        MUST(write(flow.fd, &round, 1));
        do {
            REQUIRE(epoll_wait(outer_set, &event, 1, PATIENCE_MS) == 1);
            MUST(epoll_wait(inner_set, &event, 1, 0));
        } while (read(flow.fd, &byte, 1) != 1);
        REQUIRE(byte == round);
    }
    peer_join();
}

SCENARIO(nested_before_the_borrow_and_across_give_backs, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    set_nonblocking(flow.fd, true);
    inner_set = set_of(flow.fd, EPOLLIN | EPOLLET);
    outer_set = set_of(inner_set, EPOLLIN | EPOLLET);
    for (int round = 0; round < 2; round++) {
        warm_up_by(play_through_both_sets, flow);
        peer_sends(flow, "unread");
        peer_run(flow, force_give_back, 0);
        note_wait(outer_set, PATIENCE_MS);
        note_wait(inner_set, 0);
        read_once(flow.fd, 0);
    }
}

static void wait_quietly_in_set(int set, intptr_t unused UNUSED) {
    REQUIRE(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
}

static void wait_quietly_in_poll(int set, intptr_t unused UNUSED) { await_events(set, POLLIN); }

/* They fall asleep before there is a nested set, or a member. */
SCENARIO(threads_wait_at_every_level, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int inner = MUST(epoll_create1(0)), outer = MUST(epoll_create1(0));
    struct job jobs[] = {{.run = wait_quietly_in_set, .fd = outer},
                         {.run = wait_quietly_in_set, .fd = outer},
                         {.run = wait_quietly_in_poll, .fd = inner},
                         {.run = wait_quietly_in_poll, .fd = outer},
                         {.run = wait_quietly_in_set, .fd = inner}};
    pthread_t threads[COUNT(jobs)];
    for (int i = 0; i < COUNT(jobs); i++)
        threads[i] = start_blocked(&jobs[i]);
    watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN, 'o');
    watch(inner, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'i');
    sleep_ms(NAP_MS);
    for (int i = 0; i < COUNT(jobs); i++)
        note("thread %d still waits: %d", i, pthread_tryjoin_np(threads[i], NULL) == EBUSY);
    peer_sends(flow, "all");
    for (int i = 0; i < COUNT(jobs); i++)
        join_thread(threads[i]);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

SCENARIO(nested_sets_close_in_any_order, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    for (int first = 0; first < 3; first++) {
        int sets[3] = {set_of(flow.fd, EPOLLIN)};
        sets[1] = set_of(sets[0], EPOLLIN);
        sets[2] = set_of(sets[1], EPOLLIN);
        wake(flow, wait_in_set, sets[2]);
        int copy = MUST(dup(sets[first]));
        MUST(close(sets[first]));
        sets[first] = copy;
        note_wait(sets[2], 0);
        for (int closed = 0; closed < 3; closed++) {
            MUST(close(sets[(first + closed) % 3]));
            for (int open = closed + 1; open < 3; open++)
                note_wait(sets[(first + open) % 3], 0);
        }
        read_once(flow.fd, 0);
    }
    int inner = set_of(flow.fd, EPOLLIN), outer = set_of(inner, EPOLLIN);
    expect_on_ring(flow);
    wake(flow, wait_in_set, outer);
    watch(outer, EPOLL_CTL_DEL, inner, 0, 0);
    note_wait(outer, 0);
    watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN, 'a');
    note_wait(outer, 0);
    MUST(close(flow.fd));
    note_wait(outer, 0);
}

static void wait_unseen(int set, intptr_t unused UNUSED) { await_input_unseen(set); }

static void send_through_both_sets(struct flow flow, task *wait) {
    static unsigned char bytes[1 << 16];
    enum { TOTAL = 8 << 20 };
    peer_start(flow, check_pattern, TOTAL);
    for (long sent = 0; sent < TOTAL;) {
        wait(outer_set, 0);
        MUST(epoll_wait(inner_set, &(struct epoll_event){0}, 1, 0));
        for (long more = 1; more > 0 && sent<TOTAL; sent += more> 0 ? more : 0) {
            long length = TOTAL - sent < COUNT(bytes) ? TOTAL - sent : COUNT(bytes);
            fill_pattern(bytes, length, sent);
            more = send(flow.fd, bytes, length, MSG_DONTWAIT);
        }
    }
    peer_join();
    note("all was sent");
}

SCENARIO(room_shows_through_both_sets, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    inner_set = set_of(flow.fd, EPOLLOUT | EPOLLET);
    outer_set = set_of(inner_set, EPOLLIN | EPOLLET);
    send_through_both_sets(flow, wait_quietly_in_set);
}

SCENARIO(heals_for_an_unseen_outer_wait, LOOPBACK | NICS | HEALS) {
    struct flow flow = borrowed_flow();
    inner_set = set_of(flow.fd, EPOLLIN);
    outer_set = set_of(inner_set, EPOLLIN);
    wake(flow, wait_unseen, outer_set);
    note_wait(inner_set, 0);
    read_once(flow.fd, 0);

    warm_up(flow);
    sleep_ms(3 * NAP_MS);
    watch(inner_set, EPOLL_CTL_MOD, flow.fd, EPOLLOUT | EPOLLET, 'w');
    send_through_both_sets(flow, wait_unseen);
}

SCENARIO(heals_for_a_set_that_is_polled_unseen, LOOPBACK | NICS | HEALS) {
    struct flow flow = borrowed_flow();
    inner_set = outer_set = set_of(flow.fd, EPOLLIN);
    note_wait(inner_set, 0);
    sleep_ms(3 * NAP_MS);
    watch(inner_set, EPOLL_CTL_MOD, flow.fd, EPOLLOUT | EPOLLET, 'w');
    send_through_both_sets(flow, wait_unseen);
}

SCENARIO(passed_outer_set_takes_its_inner_sets_along, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int inner = set_of(flow.fd, EPOLLIN), outer = set_of(set_of(inner, EPOLLIN), EPOLLIN);
    int channel[2], passed;
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pass_descriptor(channel[0], &outer, true);
    pass_descriptor(channel[1], &passed, false);
    keep_busy(flow);
    wake(flow, wait_in_set, passed);
    note_wait(inner, 0);
}

static void nest_in_child(int inner, intptr_t outer) {
    watch(outer, EPOLL_CTL_ADD, inner, EPOLLIN, 'c');
}

SCENARIO(child_nests_one_inherited_set_in_another, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    int inner = set_of(flow.fd, EPOLLIN), outer = MUST(epoll_create1(0));
    in_child(nest_in_child, inner, outer);
    keep_busy(flow);
    wake(flow, wait_in_set, outer);
}

SCENARIO(child_waits_on_the_outer_set, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    int outer = set_of(set_of(flow.fd, EPOLLIN), EPOLLIN);
    peer_sends_later(flow, "wake");
    in_child(wait_quietly_in_set, outer, 0);
    peer_join();
    read_once(flow.fd, 0);
    warm_up(flow);
    wake(flow, wait_in_set, outer);
    expect_no_segments();
}

SCENARIO(heals_for_a_program_that_inherits_the_outer_set, LOCAL | NICS | HEALS) {
    struct flow flow = borrowed_flow();
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    int inner = set_of(flow.fd, EPOLLIN), outer = set_of(inner, EPOLLIN);
    char command[96];
    snprintf(command, sizeof command,
             "timeout 10 bash -c 'until read -t 0 -u %d; do sleep .01; done'", outer);
    peer_sends_later(flow, "wake");
    SHOW(system(command));
    peer_join();
    note_wait(inner, 0);
    read_once(flow.fd, 0);
}
