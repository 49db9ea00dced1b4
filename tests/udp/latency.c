/* What a feed handler and a publisher rely on. */
#include "support.h"

#include <sched.h>

static void on_ring(void (*play)(struct flow), struct flow flow) {
    long before = kernel_datagrams();
    play(flow);
    REQUIRE(!is_under_shim() || kernel_datagrams() == before);
}

SCENARIO(first_datagrams_take_the_ring, NICS | HEALS) {
    run_eagerly();
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = open_datagrams(family, CONNECTED);
        await_ring(flow.fd);
        on_ring(trade_words, flow);
    }
}

SCENARIO(slow_sender_stays_on_the_ring, NICS | HEALS) {
    run_eagerly();
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    await_ring(flow.fd);
    for (int round = 0; round < 2; round++) {
        /* Long enough for a route to expire twice. */
        sleep_ms(1100);
        on_ring(trade_words, flow);
    }
}

SCENARIO(joins_and_options_leave_a_feed_on_the_ring, NICS) {
    run_eagerly();
    for (enum family family = IPV4; family <= IPV6; family++) {
        int fd = member(wildcard[family], group_a[family]);
        struct flow first = feed(fd, peer_ip(family), group_a[family]);
        struct flow second = feed(fd, peer_ip(family), group_b[family]);
        await_ring(fd);
        /* Our thread may have borrowed it between its bind and its first join. */
        long borrows = is_under_shim() ? socket_stat(fd, ".borrows") : 0;
        for (int round = 0; round < 8; round++) {
            set_membership(fd, group_b[family], true);
            on_ring(play_inward, second);
            set_membership(fd, group_b[family], false);
            peer_run(second, send_word, (intptr_t) "not for a former member");
            set_option(fd, SOL_SOCKET, SO_PRIORITY, round % 6);
            set_option(fd, SOL_SOCKET, SO_BUSY_POLL, round);
            set_option(fd, SOL_SOCKET, SO_PREFER_BUSY_POLL, round % 2);
            on_ring(play_inward, first);
            peer_run(first, send_numbered, BATCH);
            set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 100000 << round);
            check_numbered(fd, BATCH);
        }
        REQUIRE(!is_under_shim() || socket_stat(fd, ".borrows") == borrows);
        MUST(close(fd));
    }
}

SCENARIO(first_join_leaves_a_socket_on_the_ring, NICS) {
    run_eagerly();
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct flow own = peer_socket_to(family, 7001, GROUP_PORT);
        own.fd = bound_socket(address_of(wildcard[family], GROUP_PORT), 0);
        struct flow group = feed(own.fd, peer_ip(family), group_a[family]);
        await_ring(own.fd);
        peer_run(own, send_numbered, BATCH);
        set_membership(own.fd, group_a[family], true);
        set_membership(own.fd, group_b[family], true);
        check_numbered(own.fd, BATCH);
        await_ring(own.fd);
        on_ring(play_inward, group);
        on_ring(play_inward, own);
        REQUIRE(!is_under_shim() || socket_stat(own.fd, ".borrows") == 1);
        MUST(close(own.fd));
    }
}

SCENARIO(eager_member_is_healed, NICS | HEALS) {
    run_eagerly();
    int fd = member(wildcard[IPV4], group_a[IPV4]);
    struct flow flow = feed(fd, peer_ip(IPV4), group_a[IPV4]);
    set_nonblocking(fd, true);
    await_ring(fd);
    for (int round = 0; round < 4; round++) {
        peer_run(flow, send_word, (intptr_t) "word");
        await_input_unseen(fd);
        read_once(fd, 0);
    }
}

SCENARIO(timestamps_are_those_of_arrival, LOCAL | NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    borrow(flow);
    expect_time_of_arrival(flow);
    expect_kernel_carried(0);
}

enum { STOP_MS = 200 };

static void send_to_stopped(int fd, intptr_t process) {
    stop_process(process);
    MUST(send(fd, "x", 1, 0));
    sleep_ms(STOP_MS);
    MUST(kill(process, SIGCONT));
}

/* No poll of ours can have seen the frame arrive. */
SCENARIO(timestamps_outlast_a_stop, XDP | DRIVERS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    borrow(flow);
    peer_run(flow, send_to_stopped, getpid());
    struct timespec resumed;
    clock_gettime(CLOCK_REALTIME, &resumed);
    REQUIRE(stamped_after(flow.fd, resumed) < -STOP_MS * 1000 / 2);
    expect_kernel_carried(0);
}

/* Takes one datagram, and gives the count of drops that came with it. */
static long drops_reported(int fd) {
    struct control control;
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control.bytes};
    REQUIRE(has_input_within(fd, PATIENCE_MS));
    MUST(recvmsg(fd, &message, 0));
    struct cmsghdr *item = CMSG_FIRSTHDR(&message);
    REQUIRE(!item || item->cmsg_type == SO_RXQ_OVFL);
    return item ? *(uint32_t *)CMSG_DATA(item) : 0;
}

static void check_drops(struct flow flow) {
    enum { BURST = 200 };
    set_option(flow.fd, SOL_SOCKET, SO_RXQ_OVFL, 1);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, 16384);
    borrow_by(play_inward, flow);
    peer_run(flow, send_numbered, BURST);
    sleep_ms(NAP_MS);
    long received = 0, drops = 0;
    for (; has_input_within(flow.fd, NAP_MS); received++)
        drops = drops_reported(flow.fd);
    expect_kernel_carried(0);
    peer_run(flow, send_word, (intptr_t) "after");
    REQUIRE(received < BURST && drops <= BURST - received);
    note("unaccounted for: %ld", BURST - received - drops_reported(flow.fd));
}

SCENARIO(drops_are_reported, LOCAL | NICS) { check_drops(open_datagrams(IPV4, CONNECTED)); }

SCENARIO(drops_of_a_group_are_reported, NICS) {
    check_drops(feed(member(wildcard[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]));
}

/* It would inherit both, and then never run beside a spinner. */
SCENARIO(our_thread_leaves_a_real_time_caller_alone, XDP | NEEDS_ROOT) {
    cpu_set_t own = {0};
    CPU_SET(sched_getcpu(), &own);
    MUST(sched_setaffinity(0, sizeof own, &own));
    MUST(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}));
    borrowed_datagrams(IPV4, CONNECTED);
    if (!is_under_shim())
        return;
    pid_t ours = number_from("grep -lx sockaccel /proc/%d/task/*/comm | cut -d/ -f5", getpid());
    cpu_set_t its;
    MUST(sched_getaffinity(ours, sizeof its, &its));
    REQUIRE(sched_getscheduler(ours) == SCHED_OTHER);
    REQUIRE(!CPU_EQUAL(&own, &its) || number_from("nproc") == 1);
}

static void *open_and_play(void *flow) {
    *(struct flow *)flow = open_datagrams(IPV4, CONNECTED);
    await_ring(((struct flow *)flow)->fd);
    on_ring(play_both_ways, *(struct flow *)flow);
    return NULL;
}

SCENARIO(each_thread_gets_a_ring_for_datagrams, NICS) {
    run_eagerly();
    struct flow first, second;
    open_and_play(&first);
    join_thread(start_thread(open_and_play, &second));
    const char *rings_in_use = "[.rings[] | select(.steering_rules != [])] | length";
    REQUIRE(!is_under_shim() || process_stat(rings_in_use) == 2);
    UNTIL((play_both_ways(second), !is_under_shim() || process_stat(rings_in_use) == 1));
    borrow(second);
    expect_still_borrowed(first);
}
