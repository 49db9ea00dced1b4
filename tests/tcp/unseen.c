/* A program that turns to ways which no hook sees, once its flow is on a ring. */
#include "../support/scenario.h"

enum { ROUNDS = 300 };

static void echo_slowly(int fd, intptr_t rounds) {
    for (char byte; rounds--; MUST(write(fd, &byte, 1))) {
        REQUIRE(read(fd, &byte, 1) == 1);
        usleep(100);
    }
}

/* A flow that flapped would be on the ring, and stall, in many rounds. */
static void check_rounds(struct flow flow, long (*receive)(int fd, char *byte)) {
    peer_start(flow, echo_slowly, ROUNDS);
    int on_ring = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char sent = round, answer;
        long before = kernel_segments();
        MUST(write(flow.fd, &sent, 1));
        on_ring += kernel_segments() == before;
        REQUIRE(receive(flow.fd, &answer) == 1 && answer == sent);
    }
    peer_join();
    note("every round was answered");
    if (on_ring > ROUNDS / 10)
        fail("%d rounds began on the ring", on_ring);
}

static long after_an_unseen_wait(int fd, char *byte) {
    await_input_unseen(fd);
    return read(fd, byte, 1);
}

static long by_an_unseen_read(int fd, char *byte) { return raw_call(SYS_read, fd, (long)byte, 1); }

static int edges;

static long by_an_unseen_read_after_an_edge(int fd, char *byte) {
    long result;
    while ((result = by_an_unseen_read(fd, byte)) == -EAGAIN)
        REQUIRE(epoll_wait(edges, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
    return result;
}

SCENARIO(heals_for_an_unseen_wait, LOOPBACK | NICS | HEALS) {
    check_rounds(borrowed_flow(), after_an_unseen_wait);
}

SCENARIO(heals_for_a_socket_made_nonblocking, LOOPBACK | NICS | HEALS) {
    struct flow flow = borrowed_flow();
    set_nonblocking(flow.fd, true);
    check_rounds(flow, after_an_unseen_wait);
}

SCENARIO(heals_for_an_unseen_read, LOOPBACK | HEALS) {
    check_rounds(borrowed_flow(), by_an_unseen_read);
}

SCENARIO(heals_for_an_unseen_read_after_an_edge, LOOPBACK | HEALS) {
    struct flow flow = borrowed_flow();
    set_nonblocking(flow.fd, true);
    edges = set_of(flow.fd, EPOLLIN | EPOLLET);
    check_rounds(flow, by_an_unseen_read_after_an_edge);
}

static void send_one(int fd, intptr_t unused UNUSED) { MUST(write(fd, "x", 1)); }

/* Peeks pair the flow while the first bytes still lie on the kernel socket. */
SCENARIO(unseen_read_before_the_switch_is_counted, LOCAL) {
    struct flow flow = borrowed_flow();
    force_give_back(flow.fd, 0);
    peer_sends(flow, "early");
    int sent = 5;
    char text[4096];
    for (long before = -1; before != kernel_segments() && (is_under_shim() || sent < 9); sent++) {
        REQUIRE(sent < COUNT(text));
        MUST(recv(flow.fd, text, 1, MSG_PEEK));
        /* Or the congestion window would hold bytes back. */
        set_option(flow.fd, IPPROTO_TCP, TCP_QUICKACK, 1);
        sleep_ms(1);
        before = kernel_segments();
        peer_run(flow, send_one, 0);
    }
    SHOW_READ(raw_call(SYS_read, flow.fd, (long)text, 2), text);
    UNTIL(recv(flow.fd, text, sizeof text, MSG_PEEK) == sent - 2);
    SHOW_READ(raw_call(SYS_read, flow.fd, (long)text, 2), text);
    UNTIL(unread_bytes(flow.fd) == sent - 4);
}

SCENARIO(heals_after_a_long_silence, LOCAL | HEALS) {
    struct flow flow = borrowed_flow();
    for (int i = 0; i < 2; i++) {
        sleep_ms(200);
        peer_sends_later(flow, "late");
        await_input_unseen(flow.fd);
        peer_join();
        read_once(flow.fd, 0);
        warm_up(flow);
    }
}

/* The children of a program without the shim are not followed, so the flow is borrowed again while
 * this one waits. */
SCENARIO(heals_for_a_daemon, LOCAL | HEALS) {
    struct flow flow = open_flow();
    int gate[2], output[2];
    MUST(pipe(gate));
    MUST(pipe(output));
    char command[128];
    snprintf(command, sizeof command,
             "exec env -u LD_PRELOAD sh -c '(head -c 1 <&%d; head -c 6 <&%d) >&%d &'", gate[0],
             flow.fd, output[1]);
    SHOW(system(command));
    warm_up(flow);
    send_text(gate[1], (intptr_t) "x");
    read_once(output[0], 0);
    peer_run(flow, send_text, (intptr_t) "daemon");
    read_once(output[0], 0);
}

static void write_around_the_ring(int fd, intptr_t unused UNUSED) {
    MUST(write(fd, "1", 1));
    MUST(raw_write(fd, "2", 1));
    MUST(write(fd, "3", 1));
}

static void check_no_misplaced_byte(struct flow flow) {
    char text[4] = "";
    long length = 0, result = 1;
    while (length < 3 && (result = read(flow.fd, text + length, 3 - length)) > 0)
        length += result;
    bool is_reset = result < 0 && errno == ECONNRESET;
    if (strcmp(text, "123") != 0 && !(is_reset && !strchr(text, '2')))
        fail("read \"%s\", and then %s", text, is_reset ? "a reset" : "no reset");
}

SCENARIO(unseen_write_is_in_order_or_resets, LOCAL | RDMA) {
    struct flow flow = borrowed_flow();
    peer_run(flow, write_around_the_ring, 0);
    check_no_misplaced_byte(flow);
}

SCENARIO(unseen_write_is_not_overtaken_by_a_take_back, LOCAL | RDMA) {
    struct flow flow = borrowed_flow();
    peer_run(flow, write_around_the_ring, 0);
    peer_run(flow, force_give_back, 0);
    char text[4] = "";
    long result = recv(flow.fd, text, 3, MSG_WAITALL);
    REQUIRE(strcmp(text, "123") == 0 || (result < 0 && errno == ECONNRESET));
}
