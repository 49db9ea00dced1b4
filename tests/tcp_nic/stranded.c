/* Both of the guardian's processes are killed under a process on trust, which cannot start another.
 */
#include "support.h"

static void become_nobody(void) {
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
}

/* Nothing in the kernel's socket moves, so what follows is the engine's work. */
static void expect_stranded(struct flow flow) {
    force_give_back(flow.fd, 0);
    REQUIRE(is_parked(flow.fd) == is_under_shim());
}

static void note_end(int fd, intptr_t length) {
    struct stream stream = {.fd = fd};
    int error = receive_to_end(&stream);
    note("%s, and then %s", stream.received == length ? "every byte" : "not every byte",
         error ? strerror(error) : "a clean end");
}

static long fill_socket(int fd) {
    struct stream stream = {.fd = fd};
    fill(&stream);
    return stream.sent;
}

static void end_both_ways(struct flow flow) {
    int set = set_of(flow.fd, EPOLLIN | EPOLLRDHUP);
    peer_sends(flow, "last");
    read_once(flow.fd, 0);
    peer_run(flow, shut_down, SHUT_WR);
    note_wait(set, PATIENCE_MS);
    read_once(flow.fd, 0);
    send_text(flow.fd, (intptr_t) "reply");
    shut_down(flow.fd, SHUT_WR);
    on_signal(SIGPIPE, count_signal, 0);
    SHOW(write(flow.fd, "late", 4));
    SHOW(signals);
    peer_receives(flow, 5);
    peer_run(flow, read_once, 0);
}

SCENARIO(stranded_flows_go_on_and_end_as_on_linux, NICS | TRUSTED) {
    run_eagerly();
    become_nobody();
    struct flow ended = borrowed_stream(IPV6, CONNECTING), closed = borrowed_flow();
    struct flow reset = borrowed_flow(), aborted = borrowed_flow(), busy = loaded_flow();
    kill_guardian();
    const struct flow all[] = {ended, closed, reset, aborted, busy};
    for (int i = 0; i < COUNT(all); i++)
        expect_stranded(all[i]);
    unload(busy);
    transfer(busy, MB);
    end_both_ways(ended);

    note("-- closed with a full buffer");
    long sent = fill_socket(closed.fd);
    close_socket(closed.fd, 0);
    peer_run(closed, note_end, sent);

    note("-- reset by the peer");
    peer_sends(reset, "last");
    peer_run(reset, reset_socket, 0);
    await_events(reset.fd, 0);
    for (int i = 0; i < 3; i++)
        read_once(reset.fd, 0);

    note("-- closed with unread bytes");
    peer_sends(aborted, "unread");
    close_socket(aborted.fd, 0);
    peer_run(aborted, read_once, 0);
}

static void accept_at_peer(int listener, intptr_t unused UNUSED) {
    peer_answer(MUST(accept(listener, NULL, NULL)));
}

SCENARIO(stranded_process_delivers_its_bytes_before_it_exits, XDP | TRUSTED) {
    run_eagerly();
    start_administrator();
    int sizes[2];
    MUST(pipe(sizes));
    struct flow listener = peer_listener(peer_ip(IPV4));
    int port = peer_run(listener, tell_port, 0);
    pid_t child = MUST(fork());
    if (child == 0) {
        MUST(setuid(NOBODY));
        int fd = connect_to(peer_ip(IPV4), port);
        await_ring(fd);
        kill_guardian();
        expect_stranded((struct flow){fd, 0});
        long sent = fill_socket(fd);
        MUST(write(sizes[1], &sent, sizeof sent));
        exit(0);
    }
    struct flow flow = {.peer_fd = peer_run(listener, accept_at_peer, 0)};
    long sent;
    REQUIRE(read(sizes[0], &sent, sizeof sent) == sizeof sent);
    peer_run(flow, note_end, sent);
    await_child(child);
}

static void send_quietly(int fd, intptr_t unused UNUSED) { MUST(write(fd, "x", 1)); }

static bool passes_a_byte(struct flow flow) {
    peer_run(flow, send_quietly, 0);
    return has_input_within(flow.fd, 5 * NAP_MS) && read(flow.fd, &(char){0}, 1) == 1;
}

/* The new guardian trusts nobody. */
SCENARIO(stranded_flow_obeys_a_new_rule_and_any_guardian_takes_it_back, NICS | TRUSTED) {
    run_eagerly();
    become_nobody();
    struct flow flow = borrowed_flow();
    kill_guardian();
    expect_stranded(flow);
    send_pattern(flow.fd, IN_FLIGHT);
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto tcp drop; }; }'");
    UNTIL(!passes_a_byte(flow));
    if (is_under_shim())
        on_host("ACCEL_TRUST_UNPRIVILEGED=0 setsid -f accel run timeout 20"
                " tail --pid=%d -s 0.05 -f /dev/null >/dev/null 2>&1",
                getpid());
    UNTIL(!is_parked(flow.fd));
    on_host("nft flush ruleset");
    read_once(flow.fd, 0);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    exchange(flow);
}

static void tell_if_a_byte_comes(int fd, intptr_t unused UNUSED) {
    peer_answer(has_input_within(fd, 5 * NAP_MS) && read(fd, &(char){0}, 1) == 1);
}

/* As it would to a tunnel. */
SCENARIO(stranded_flow_sends_nothing_once_its_route_has_moved, NICS | TRUSTED) {
    run_eagerly();
    become_nobody();
    struct flow flow = borrowed_flow();
    kill_guardian();
    expect_stranded(flow);
    on_host("ip route add %s dev lo", peer_ip(IPV4));
    UNTIL((send_quietly(flow.fd, 0), !peer_run(flow, tell_if_a_byte_comes, 0)));
    reset_socket(flow.fd, 0);
}

static void *kill_soon(void *processes) {
    const pid_t *guardian = processes;
    usleep(20000 + rand() % 5000);
    MUST(kill(guardian[0], SIGSTOP));
    MUST(kill(guardian[1], SIGKILL));
    MUST(kill(guardian[0], SIGKILL));
    return NULL;
}

static void start_killer(int unused_fd UNUSED, intptr_t unused UNUSED) {
    static pid_t guardian[2];
    memcpy(guardian, peer_shared(), sizeof guardian);
    srand(now_ms());
    pthread_detach(start_thread(kill_soon, guardian));
}

static void close_at_clean_end(int fd, intptr_t unused UNUSED) {
    REQUIRE(read(fd, &(char){0}, 1) == 0);
    MUST(close(fd));
}

/* The kill falls anywhere in a borrow or a give-back. Only the guardian can bind this port again.
 */
SCENARIO(guardian_is_killed_while_trusted_flows_come_and_go, NICS | TRUSTED) {
    run_with("ACCEL_BORROW_AFTER", "0");
    on_host("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null");
    int listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    struct address local = address_of(host_ip(IPV4), 80);
    MUST(bind(listener, &local.any, local.length));
    MUST(listen(listener, 1));
    become_nobody();
    /* Once it is stranded, it keeps the dead guardian's rules in force. */
    warm_up(open_flow_from(MUST(dup(listener)), host_ip(IPV4)));
    if (is_under_shim()) {
        pid_t guardian[] = {guardian_front(), guardian_steward()};
        memcpy(peer_shared(), guardian, sizeof guardian);
        peer_run((struct flow){0}, start_killer, 0);
    }
    for (long end = now_ms() + 2 * NAP_MS; now_ms() < end;) {
        struct flow flow = open_flow_from(MUST(dup(listener)), host_ip(IPV4));
        transfer(flow, 100);
        force_give_back(flow.fd, 0);
        transfer(flow, 10000);
        transfer(flow, 100);
        transfer(flow, 100);
        REQUIRE(port_of(flow.fd) == 80);
        MUST(close(flow.fd));
        peer_run(flow, close_at_clean_end, 0);
    }
}
