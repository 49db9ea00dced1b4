/* What has to happen while the program makes no socket call. */
#include "support.h"

/* The host waits for the peer in one of these ways, neither of which the shim sees. */
static void (*await_peer)(struct flow, task *);

static void by_sleeping(struct flow flow, task *run) { peer_run(flow, run, 0); }

static void run_and_tell(int fd, intptr_t run) {
    ((task *)run)(fd, 0);
    *(atomic_bool *)peer_shared() = true;
}

static void by_computing(struct flow flow, task *run) {
    atomic_bool *is_done = peer_shared();
    *is_done = false;
    peer_start(flow, run_and_tell, (intptr_t)run);
    for (long deadline = now_ms() + 2 * PATIENCE_MS; !*is_done && now_ms() < deadline;)
        continue;
    peer_join();
}

static void send_until_acknowledged(int fd, intptr_t unused UNUSED) {
    struct stream stream = {.fd = fd};
    /* The acknowledgement of a lone byte is a delayed one. */
    send_next(&stream, 1);
    await_acknowledgement(fd, 0);
    send_next(&stream, IN_FLIGHT - 1);
    await_acknowledgement(fd, 0);
}

static bool play_acknowledgements(struct flow flow) {
    await_peer(flow, send_until_acknowledged);
    check_pattern(flow.fd, IN_FLIGHT);
    return true;
}

static void receive_the_second_try(int fd, intptr_t unused UNUSED) {
    await_drop(fd, 0);
    drop_input(fd, NOTHING);
    receive_next(&(struct stream){.fd = fd}, 1000);
}

static bool play_retransmission(struct flow flow) {
    peer_run(flow, drop_input, EVERYTHING);
    send_next(&(struct stream){.fd = flow.fd}, 1000);
    await_peer(flow, receive_the_second_try);
    return true;
}

static void receive_the_backlog(int fd, intptr_t unused UNUSED) {
    receive_next(&(struct stream){.fd = fd}, ((long *)peer_shared())[1]);
}

static bool play_backlog(struct flow flow) {
    struct stream stream = {.fd = flow.fd};
    fill(&stream);
    ((long *)peer_shared())[1] = stream.sent;
    await_peer(flow, receive_the_backlog);
    return true;
}

static void check_progress(void (*way)(struct flow, task *)) {
    await_peer = way;
    struct flow flow = open_flow();
    attempt_on_ring(play_acknowledgements, flow);
    note("the peer's bytes were acknowledged");
    attempt_on_ring(play_retransmission, flow);
    note("a lost segment was sent again");
    attempt_on_ring(play_backlog, flow);
    note("the send buffer drained");
    expect_stat(flow.fd, ".ring.retransmissions > 0");
}

SCENARIO(progress_while_the_program_sleeps, NICS) { check_progress(by_sleeping); }
SCENARIO(progress_while_the_program_computes, NICS) { check_progress(by_computing); }

SCENARIO(idle_flow_goes_back_and_returns, NICS) {
    struct flow flow = loaded_flow();
    await_reason(flow.fd, "idle");
    unload(flow);
    transfer_on_ring(flow, MB);
}

static void keep_alive(int fd, intptr_t probes) {
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, probes);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

/* The kernel's socket hears nothing meanwhile, and left to itself would give up after 2 s. */
static bool outlast_keepalive(struct flow flow) {
    for (long end = now_ms() + 2600; now_ms() < end; sleep_ms(100))
        play_ping_pong(flow);
    return true;
}

SCENARIO(keepalive_spares_a_borrowed_flow, NICS) {
    struct flow flow = open_flow();
    keep_alive(flow.fd, 1);
    attempt_on_ring(outlast_keepalive, flow);
    force_give_back(flow.fd, 0);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_KEEPALIVE));
    exchange(flow);
}

SCENARIO(keepalive_still_finds_a_dead_peer, NICS) {
    struct flow flow = open_flow();
    keep_alive(flow.fd, 1);
    warm_up(flow);
    await_acknowledgement(flow.fd, 0);
    peer_run(flow, await_acknowledgement, 0);
    peer_run(flow, drop_input, EVERYTHING);
    await_events(flow.fd, POLLIN);
    read_once(flow.fd, 0);
}

static void await_answer_to_a_probe(int fd, intptr_t unused UNUSED) {
    await_acknowledgement(fd, 0);
    long before = tcp_counter("InSegs");
    keep_alive(fd, 100);
    UNTIL(tcp_counter("InSegs") > before);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 0);
}

static bool play_probe(struct flow flow) {
    peer_run(flow, await_answer_to_a_probe, 0);
    return true;
}

SCENARIO(keepalive_of_the_peer_is_answered, NICS) { attempt_on_ring(play_probe, open_flow()); }
