/* Streams both ways that are compared byte by byte, whatever happens to the queue pair. */
#include "orders.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

enum { MB = 1 << 20, TOTAL = 6 * MB, LARGEST_WRITE = 3 * MB, PERIOD = 65521, STEP = 1 << 15 };

static struct ibv_qp *newest_pair;

/* librdmacm calls it to start each queue pair, which tells us where the ring's is. */
int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *change, int fields) {
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    typeof(ibv_modify_qp) *modify = dlsym(library, "ibv_modify_qp");
    if (fields & IBV_QP_STATE && change->qp_state == IBV_QPS_RTS)
        newest_pair = pair;
    return modify(pair, change, fields);
}

static void break_queue_pair(int fd UNUSED, intptr_t unused UNUSED) {
    struct ibv_qp_attr change = {.qp_state = IBV_QPS_ERR};
    REQUIRE(!is_under_shim() || ibv_modify_qp(newest_pair, &change, IBV_QP_STATE) == 0);
}

/* The stream repeats PERIOD random bytes: a prime, so it lines up with no buffer. */
static unsigned char source[2 * PERIOD + LARGEST_WRITE];

static void make_source(int fd UNUSED, intptr_t unused UNUSED) {
    unsigned seed = 1;
    for (int i = 0; i < PERIOD; i++)
        source[i] = rand_r(&seed);
    for (int i = PERIOD; i < PERIOD + LARGEST_WRITE; i += PERIOD)
        memcpy(source + i, source, PERIOD);
}

struct upset {
    task *run;
    intptr_t argument;
};

/* Every power of two from one byte up comes in turn, a little off, and then the largest write. */
static void *write_stream(void *fd) {
    for (long offset = 0, size, turn = 0; offset < TOTAL; offset += size, turn++) {
        size = turn == 3 * 19 ? LARGEST_WRITE : (1L << turn % 19) + turn / 19;
        size = size < TOTAL - offset ? size : TOTAL - offset;
        REQUIRE(MUST(write((intptr_t)fd, source + offset % PERIOD, size)) == size);
    }
    return NULL;
}

/* Writes TOTAL bytes, and reads and compares as many. The upset, if any, comes after a third. */
static void trade(int fd, intptr_t upset) {
    const struct upset *due = (void *)upset;
    unsigned char bytes[STEP];
    pthread_t writer = start_thread(write_stream, (void *)(intptr_t)fd);
    for (long offset = 0, got; offset < TOTAL; offset += got) {
        got = MUST(read(fd, bytes, STEP - offset % 7));
        if (got == 0 || memcmp(bytes, source + offset % PERIOD, got) != 0)
            fail("the %ld bytes at offset %ld are not the stream's", got, offset);
        if (due && offset > TOTAL / 3) {
            due->run(fd, due->argument);
            due = NULL;
        }
    }
    join_thread(writer);
}

static void trade_with_peer(struct flow flow, const struct upset *upset) {
    /* A reader that did this while bytes waited would seem to have stalled. */
    make_source(0, 0);
    peer_run(flow, make_source, 0);
    peer_start(flow, trade, 0);
    trade(flow.fd, (intptr_t)upset);
    peer_join();
    play_ping_pong(flow);
}

static void expect_no_segments_since(long before) {
    long segments = kernel_segments() - before;
    /* A host that has rules costs a probe and its answer from each end. */
    if (is_under_shim() && segments > 4)
        fail("the kernel carried %ld segments", segments);
}

static void trade_on_ring(struct flow flow) {
    warm_up(flow);
    long before = kernel_segments();
    trade_with_peer(flow, NULL);
    expect_no_segments_since(before);
}

SCENARIO(streams_both_ways, RDMA) {
    trade_on_ring(open_flow());
    expect_stats("ring(.opcodes.eager) > 0 and ring(.opcodes.placed) > 0 and ring(.drops[]) == 0");
}

SCENARIO(streams_over_ipv6, RDMA) {
    trade_on_ring(open_flow_from(listen_on(ends.ipv6), ends.ipv6));
}

enum { LONG_WRITE = 10 * MB };

static void write_zeros(int fd, long length) {
    char *zeros = calloc(length, 1);
    REQUIRE(MUST(write(fd, zeros, length)) == length);
    free(zeros);
}

static void discard(int fd, long length) {
    for (char bytes[STEP]; length > 0; length -= STEP)
        REQUIRE(MUST(recv(fd, bytes, STEP, MSG_WAITALL)) == STEP);
}

static void *write_reply(void *fd) {
    write_zeros((intptr_t)fd, MB);
    return NULL;
}

static void *read_reply(void *fd) {
    discard((intptr_t)fd, MB);
    return NULL;
}

static void reply_during_the_write(int fd, intptr_t unused UNUSED) {
    discard(fd, MB);
    pthread_t writer = start_thread(write_reply, (void *)(intptr_t)fd);
    discard(fd, LONG_WRITE - MB);
    join_thread(writer);
}

/* The peer keeps up, so the write never waits, and it lasts for longer than a reader may stall. */
SCENARIO(long_write_lets_another_thread_read, RDMA) {
    struct flow flow = borrowed_flow();
    long before = kernel_segments();
    pthread_t reader = start_thread(read_reply, (void *)(intptr_t)flow.fd);
    peer_start(flow, reply_during_the_write, 0);
    write_zeros(flow.fd, LONG_WRITE);
    join_thread(reader);
    peer_join();
    expect_no_segments_since(before);
}

SCENARIO(streams_under_loss, RDMA) {
    struct flow flow = borrowed_flow();
    ask_suite(0, (intptr_t) "lose 0.5%\n");
    trade_with_peer(flow, NULL);
    /* TCP's packets are too large and few to be sure of one. */
    if (is_under_shim())
        ask_suite(0, (intptr_t) "expect_losses\n");
    expect_stats("socket(.ring.bytes_received) > 1e6");
}

SCENARIO(streams_with_the_queue_pair_forced_into_error, RDMA) {
    struct flow flow = borrowed_flow();
    trade_with_peer(flow, &(struct upset){break_queue_pair, 0});
    expect_stats("socket(.give_backs) > 0 and socket(.ring.bytes_received) > 1e6");
    warm_up(flow);
    expect_on_ring(flow);
}

SCENARIO(streams_when_no_rdma_packet_gets_through, RDMA) {
    trade_with_peer(cuttable_flow(), &(struct upset){ask_suite, (intptr_t) "cut_rdma\n"});
    expect_stats("socket(.give_backs) > 0 and socket(.kernel.bytes_received) > 1e6");
}

SCENARIO(streams_when_the_device_is_removed, RDMA) {
    trade_with_peer(borrowed_flow(), &(struct upset){ask_suite, (intptr_t) "remove_device\n"});
    expect_stats("socket(.give_backs) > 0 and socket(.kernel.bytes_received) > 1e6");
}

/* The bytes can reach the peer only over the control connection, and it cannot be asked. */
SCENARIO(close_with_a_stopped_peer_and_no_queue_pair, RDMA) {
    struct flow flow = cuttable_flow();
    MUST(kill(peer_pid(), SIGSTOP));
    MUST(waitpid(peer_pid(), NULL, WUNTRACED));
    ask_suite(0, (intptr_t) "cut_rdma\n");
    send_pattern(flow.fd, IN_FLIGHT);
    close_socket(flow.fd, 0);
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_run(flow, read_once, 0);
}

SCENARIO(completion_errors_are_named, RDMA) {
    struct flow flow = cuttable_flow();
    ask_suite(0, (intptr_t) "cut_rdma\n");
    exchange(flow);
    expect_stats("ring(.completion_errors.no_answer) == 1");
}

static void leave(int fd UNUSED, intptr_t unused UNUSED) { exit(0); }

/* The peer's last call starts the pairing, so only this end comes to use it. */
SCENARIO(exit_with_an_unused_pairing_is_a_clean_end, RDMA) {
    enum { CALLS_TO_PAIR = 17 };
    struct flow flow = open_flow();
    for (int i = 0; i < CALLS_TO_PAIR; i++)
        peer_run(flow, send_text, (intptr_t) "x");
    for (int i = 0; i < CALLS_TO_PAIR + 20; i++) {
        REQUIRE(recv(flow.fd, &(char){0}, 1, MSG_PEEK) == 1);
        sleep_ms(i < CALLS_TO_PAIR ? 0 : 50);
    }
    expect_stats("socket(.borrows) == 1");
    peer_start(flow, leave, 0);
    peer_await_end();
    receive_text(flow.fd, 100);
    read_once(flow.fd, 0);
}

static void close_and_leave(int fd, intptr_t length) {
    send_pattern(fd, length);
    MUST(close(fd));
    leave(fd, 0);
}

/* Only a second try gets the peer's last word through. */
SCENARIO(exit_while_the_link_is_out_is_a_clean_end, RDMA) {
    struct flow flow = borrowed_flow();
    ask_suite(0, (intptr_t) "lose_briefly\n");
    peer_start(flow, close_and_leave, 1000);
    peer_await_end();
    receive_pattern(flow.fd, 1000);
    read_once(flow.fd, 0);
}

SCENARIO(flows_share_a_queue_pair, RDMA) {
    struct flow flows[4];
    for (int i = 0; i < COUNT(flows); i++)
        flows[i] = borrowed_flow();
    expect_stats(
        "(.rings | length) == 1 and ([.sockets[] | select(.path == \"rdma\")] | length) == 4");
}

static void report_cost(const char *kind, int messages) {
    char command[128];
    snprintf(command, sizeof command, "cost %s %d %d %d\n", kind, messages, getpid(), peer_pid());
    if (is_under_shim())
        ask_suite(0, (intptr_t)command);
}

enum { MESSAGES = 200 };

static void echo(int fd, intptr_t size) {
    static char bytes[STEP];
    for (int i = 0; i < MESSAGES; i++)
        REQUIRE(recv(fd, bytes, size, MSG_WAITALL) == size && write(fd, bytes, size) == size);
}

static void measure(struct flow flow, const char *kind, long size) {
    static char bytes[STEP];
    report_cost("start", 0);
    peer_start(flow, echo, size);
    for (int i = 0; i < MESSAGES; i++)
        REQUIRE(write(flow.fd, bytes, size) == size &&
                recv(flow.fd, bytes, size, MSG_WAITALL) == size);
    peer_join();
    report_cost(kind, 2 * MESSAGES);
}

SCENARIO(cost_of_a_message, RDMA) {
    struct flow flow = borrowed_flow();
    measure(flow, "small", 64);
    measure(flow, "bulk", STEP);
}
