/* The latency profile: a connection is borrowed before its first message, and stays. */
#include "support.h"

#include <linux/net_tstamp.h>
#include <time.h>

/* Beyond the silence after which any other profile gives a flow back. */
enum { SILENCE_MS = 2500 };

static struct flow eager_stream(enum family family, enum role role) {
    struct flow flow = open_stream(family, role);
    await_ring(flow.fd);
    return flow;
}

/* The kernel must carry none of it. */
static void trade(struct flow flow) {
    long before = kernel_segments();
    exchange(flow);
    REQUIRE(!is_under_shim() || (is_parked(flow.fd) && kernel_segments() == before));
}

static void expect_borrows(int fd, int count) {
    REQUIRE(!is_under_shim() || socket_stat(fd, ".borrows") == count);
}

SCENARIO(first_message_takes_the_ring, NICS | HEALS) {
    run_eagerly();
    for (enum family family = IPV4; family <= DUAL_STACK; family++)
        for (enum role role = ACCEPTING; role <= CONNECTING; role++) {
            struct flow flow = open_stream(family, role);
            UNTIL(!is_under_shim() || is_parked(flow.fd));
            await_ring(flow.fd);
            trade(flow);
        }
}

SCENARIO(first_message_takes_the_ring_under_a_firewall, NICS | HEALS) {
    run_eagerly();
    on_host("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; };"
            "add rule inet t c ct state invalid drop; add rule inet t c tcp dport 9 drop'");
    trade(eager_stream(IPV4, CONNECTING));
    trade(eager_stream(IPV6, ACCEPTING));
}

SCENARIO(waits_that_began_before_the_borrow, NICS | HEALS) {
    run_eagerly();
    for (int way = 0; way < 3; way++) {
        struct flow flow = open_stream(IPV4, CONNECTING);
        task *const waits[] = {read_once, wait_in_poll, wait_in_set};
        struct job job = {waits[way], way == 2 ? set_of(flow.fd, EPOLLIN) : flow.fd, 0, 0};
        pthread_t waiter = start_blocked(&job);
        UNTIL(!is_under_shim() || is_parked(flow.fd));
        peer_run(flow, send_text, (intptr_t) "wake");
        join_thread(waiter);
    }
}

static void tell_segments_in(int fd, intptr_t unused UNUSED) {
    /* tcpi_segs_in, which glibc's structure lacks. */
    uint32_t info[64];
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof info}));
    peer_answer(info[35]);
}

static int peer_segments_in(struct flow flow) { return peer_run(flow, tell_segments_in, 0); }

static void keep_alive(int fd) {
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 1);
}

SCENARIO(silent_flows_stay_and_keep_alive, NICS | HEALS) {
    run_eagerly();
    struct flow plain = eager_stream(IPV4, CONNECTING), kept = eager_stream(IPV6, ACCEPTING);
    struct flow lost = eager_stream(IPV4, ACCEPTING);
    keep_alive(kept.fd);
    set_option(kept.fd, IPPROTO_TCP, TCP_KEEPCNT, 5);
    peer_run(lost, drop_input, EVERYTHING);
    keep_alive(lost.fd);
    int before = peer_segments_in(kept);
    sleep_ms(SILENCE_MS);
    UNTIL(peer_segments_in(kept) >= before + 2);
    await_events(lost.fd, POLLIN);
    read_once(lost.fd, 0);
    expect_borrows(plain.fd, 1);
    expect_borrows(kept.fd, 1);
    trade(plain);
    trade(kept);
}

SCENARIO(common_options_leave_a_stream_on_the_ring, NICS | HEALS) {
    run_eagerly();
    static const int options[][3] = {
        {SOL_IP, IP_TOS, 0x10},
        {SOL_SOCKET, SO_PRIORITY, 5},
        {SOL_SOCKET, SO_RCVBUF, 1 << 17},
        {SOL_SOCKET, SO_SNDBUF, 1 << 17},
        {SOL_SOCKET, SO_KEEPALIVE, 1},
        {IPPROTO_TCP, TCP_KEEPIDLE, 30},
        {SOL_SOCKET, SO_KEEPALIVE, 0},
        {SOL_SOCKET, SO_BUSY_POLL, 50},
        {SOL_SOCKET, SO_PREFER_BUSY_POLL, 1},
    };
    struct flow flow = eager_stream(IPV4, CONNECTING);
    for (int i = 0; i < COUNT(options); i++) {
        set_option(flow.fd, options[i][0], options[i][1], options[i][2]);
        SHOW(get_option(flow.fd, options[i][0], options[i][1]));
        trade(flow);
    }
    expect_borrows(flow.fd, 1);
    transfer(flow, 4 * MB);
}

/* Once it has been set, the buffer can no longer be made as large as the kernel had grown it. */
SCENARIO(grown_buffer_is_set_while_it_is_full, NICS) {
    struct flow flow = open_stream(IPV4, CONNECTING);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUFFORCE, 8 * MB);
    warm_up(flow);
    int length = 7 * MB;
    peer_run(flow, send_pattern, length);
    peer_run(flow, await_acknowledgement, 0);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, 65536);
    receive_pattern(flow.fd, length);
    exchange(flow);
}

SCENARIO(stream_that_is_bound_to_its_device, NICS) {
    struct flow flow = open_stream(IPV4, CONNECTING);
    set_option(flow.fd, SOL_SOCKET, SO_BINDTOIFINDEX, interface_index());
    warm_up(flow);
    trade(flow);
}

/* A rebuilt kernel socket knows none, and would wait a second before it sent anything again. */
SCENARIO(round_trip_time_outlasts_a_give_back, NICS) {
    run_eagerly();
    struct flow flow = eager_stream(IPV4, CONNECTING);
    trade(flow);
    await_acknowledgement(flow.fd, 0);
    force_give_back(flow.fd, 0);
    await_ring(flow.fd);
    struct tcp_info info;
    MUST(getsockopt(flow.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    REQUIRE(info.tcpi_rtt > 0);
    expect_borrows(flow.fd, 2);
}

/* Its program waits where no hook is, which the profile does not rule out before it borrows. */
SCENARIO(eager_stream_is_healed, NICS | HEALS) {
    run_eagerly();
    struct flow flow = eager_stream(IPV4, CONNECTING);
    set_nonblocking(flow.fd, true);
    for (int round = 0; round < 4; round++) {
        peer_run(flow, send_text, (intptr_t) "word");
        await_input_unseen(flow.fd);
        read_once(flow.fd, 0);
    }
}

SCENARIO(stream_timestamps_are_those_of_arrival, NICS) {
    struct flow flow = open_stream(IPV4, CONNECTING);
    set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    warm_up(flow);
    expect_time_of_arrival(flow);
    expect_on_ring(flow);
}

static void *work_on(void *flow) {
    /* The peer takes tasks from one thread at a time. */
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    struct flow own = *(struct flow *)flow;
    pthread_mutex_lock(&turn);
    char byte;
    for (int call = 0; call < 200; call++)
        REQUIRE(recv(own.fd, &byte, 1, MSG_DONTWAIT) == -1);
    warm_up(own);
    transfer(own, MB);
    warm_up(own);
    pthread_mutex_unlock(&turn);
    return NULL;
}

SCENARIO(each_thread_gets_a_ring, NICS) {
    run_eagerly();
    struct flow flows[3];
    pthread_t threads[COUNT(flows)];
    for (int i = 0; i < COUNT(flows); i++)
        flows[i] = eager_stream(IPV4, CONNECTING);
    for (int i = 0; i < COUNT(flows); i++)
        threads[i] = start_thread(work_on, &flows[i]);
    for (int i = 0; i < COUNT(flows); i++)
        join_thread(threads[i]);
    UNTIL(!is_under_shim() ||
          process_stat("[.rings[] | select(.steering_rules | length == 1)] | length") == 3);
}
