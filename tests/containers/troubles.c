/* A path between containers that is cut or closed, and a guardian or a peer that dies. */
#include "support.h"

enum { TOLD_MS = 300, UNTOLD_MS = 2500 };

static bool has_input(int fd, int milliseconds) {
    return MUST(poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds));
}

/* The text is held up until `opening` has run. */
static void expect_ban(struct flow flow, int effect_ms, const char *opening) {
    long start = now_ms(), delay = machine_delay_ms();
    while (now_ms() - start - (machine_delay_ms() - delay) < effect_ms &&
           now_ms() - start < PATIENCE_MS)
        sleep_ms(10);
    peer_sends(flow, "held");
    SHOW(has_input(flow.fd, 100));
    on_node(opening);
    receive_text(flow.fd, 4);
    warm_up(flow);
}

SCENARIO(rule_on_the_node, CONTAINERS) {
    start_administrator();
    struct flow flow = borrowed_flow();
    on_node("nft \"table bridge ban { chain forward { type filter hook forward priority 0; meta "
            "l4proto tcp drop; }; }\"");
    expect_ban(flow, TOLD_MS, "nft flush ruleset");
}

SCENARIO(link_is_cut, CONTAINERS) {
    start_administrator();
    struct flow flow = borrowed_flow();
    on_node("ip link set peer0 nomaster");
    expect_ban(flow, UNTOLD_MS, "ip link set peer0 master bridge0");
}

SCENARIO(lost_probe_does_not_end_a_quiet_connection, CONTAINERS) {
    enum { IDLE_S = 7 };
    start_administrator();
    struct flow flows[] = {open_flow(), open_flow()};
    set_option(flows[0].fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 2000);
    set_option(flows[1].fd, IPPROTO_TCP, TCP_KEEPCNT, 1);
    for (int index = 0; index < COUNT(flows); index++) {
        set_option(flows[index].fd, IPPROTO_TCP, TCP_KEEPIDLE, IDLE_S);
        set_option(flows[index].fd, SOL_SOCKET, SO_KEEPALIVE, 1);
        warm_up(flows[index]);
    }
    /* A delayed ACK that met the cut would let the user timeout end the connection, and rightly. */
    sleep_ms(250);
    on_node("ip link set peer0 nomaster; sleep 2; ip link set peer0 master bridge0");
    sleep_ms((IDLE_S - 1) * 1000);
    for (int index = 0; index < COUNT(flows); index++) {
        SHOW(get_option(flows[index].fd, IPPROTO_TCP, TCP_USER_TIMEOUT));
        SHOW(get_option(flows[index].fd, IPPROTO_TCP, TCP_KEEPIDLE));
        exchange(flows[index]);
    }
}

SCENARIO(give_back_while_the_link_is_cut, CONTAINERS) {
    start_administrator();
    struct flow flow = loaded_flow();
    on_node("ip link set peer0 nomaster");
    force_give_back(flow.fd, 0);
    peer_sends(flow, "later");
    peer_run(flow, shut_down, SHUT_WR);
    on_node("ip link set peer0 master bridge0");
    receive_pattern(flow.fd, IN_FLIGHT);
    receive_text(flow.fd, 5);
    read_once(flow.fd, 0);
    peer_run(flow, receive_pattern, IN_FLIGHT);
}

SCENARIO(peer_is_killed_while_the_link_is_cut, CONTAINERS) {
    start_administrator();
    struct flow flow = borrowed_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    expect_no_segments();
    on_node("ip link set peer0 nomaster");
    peer_kill();
    receive_pattern(flow.fd, IN_FLIGHT);
    SHOW(has_input(flow.fd, 100));
    on_node("ip link set peer0 master bridge0");
    read_once(flow.fd, 0);
}

/* More than a new connection's first window. */
enum { LONG_TAIL = 120000 };

static struct flow roomy_flow(void) {
    struct flow flow = open_flow();
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
    warm_up(flow);
    return flow;
}

static int flow_of_a_killed_peer_whose_fin_is_lost(void) {
    start_administrator();
    on_node("nft \"table bridge ban { chain forward { type filter hook forward priority 0;"
            " tcp flags & fin != 0 drop; }; }\"");
    struct flow flow = roomy_flow();
    peer_sends_pattern(flow, LONG_TAIL);
    expect_no_segments();
    /* On Linux they have to cross first, or the FIN could take some with it. */
    UNTIL(unread_bytes(flow.fd) == LONG_TAIL);
    peer_kill();
    return flow.fd;
}

/* Only the FIN could show that nothing is missing, so the end is never clean without it. */
static void read_the_tail(int fd, intptr_t unused UNUSED) {
    receive_pattern(fd, LONG_TAIL);
    REQUIRE(recv(fd, &(char){0}, 1, MSG_DONTWAIT) < 0);
}

SCENARIO(child_reads_a_killed_peers_bytes_without_its_fin, CONTAINERS) {
    in_child(read_the_tail, flow_of_a_killed_peer_whose_fin_is_lost(), 0);
}

SCENARIO(program_reads_a_killed_peers_bytes_without_its_fin, CONTAINERS) {
    char script[64];
    snprintf(script, sizeof script, "LD_PRELOAD= head -c %d <&%d | cksum", LONG_TAIL,
             flow_of_a_killed_peer_whose_fin_is_lost());
    SHOW(system(script));
}

static void stop_the_parent_and_read(int fd, intptr_t unused UNUSED) {
    stop_process(getppid());
    read_the_tail(fd, 0);
    MUST(kill(getppid(), SIGCONT));
}

SCENARIO(heir_reads_a_killed_peers_bytes_without_its_fin, CONTAINERS) {
    in_child(stop_the_parent_and_read, flow_of_a_killed_peer_whose_fin_is_lost(), 0);
}

static void outwait_the_cut(int fd, intptr_t unused UNUSED) {
    /* Our first use. A hand-over is given up after a second. */
    has_input(fd, 0);
    sleep_ms(1200);
    has_input(fd, 0);
    on_node("ip link set peer0 master bridge0");
    receive_pattern(fd, LONG_TAIL);
    read_once(fd, 0);
}

static void give_back_and_die(int fd, intptr_t unused UNUSED) {
    /* Its bytes wait for the congestion window then. */
    struct itimerspec soon = {.it_value.tv_nsec = 20 * 1000 * 1000};
    timer_t timer;
    MUST(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGKILL}, &timer));
    MUST(timer_settime(timer, 0, &soon, NULL));
    force_give_back(fd, 0);
    pause();
}

SCENARIO(peer_is_killed_during_a_give_back_into_a_cut_link, CONTAINERS) {
    start_administrator();
    struct flow flow = roomy_flow();
    peer_sends_pattern(flow, LONG_TAIL);
    expect_no_segments();
    on_node("ip link set peer0 nomaster");
    pid_t child = MUST(fork());
    if (child == 0) {
        UNTIL(kill(peer_pid(), 0) < 0);
        outwait_the_cut(flow.fd, 0);
        exit(0);
    }
    peer_start(flow, give_back_and_die, 0);
    peer_await_end();
    await_child(child);
}

enum { LONG_SEGMENT = 1200, TRAILING_BYTES = 600 };

static void read_past_the_drop(int fd, intptr_t unused UNUSED) {
    SHOW(has_input(fd, 0));
    on_node("nft flush ruleset");
    receive_pattern(fd, LONG_SEGMENT);
    SHOW(recv(fd, (char[TRAILING_BYTES]){0}, TRAILING_BYTES, MSG_WAITALL));
    read_once(fd, 0);
}

/* Both ends are busy enough to pair again while the kernel is still repeating a long segment. */
SCENARIO(killed_peers_bytes_behind_a_dropped_segment_reach_a_child, CONTAINERS) {
    start_administrator();
    on_node("nft \"table bridge ban { chain forward { type filter hook forward priority 0;"
            " meta l4proto tcp meta length > 1000 drop; }; }\"");
    struct flow flow = borrowed_flow();
    force_give_back(flow.fd, 0);
    peer_run(flow, force_give_back, 0);
    peer_run(flow, send_pattern, LONG_SEGMENT);
    for (int count = 0; count < TRAILING_BYTES; count++) {
        REQUIRE(recv(flow.fd, &(char){0}, 1, MSG_DONTWAIT) < 0);
        peer_sends(flow, "x");
        usleep(200);
    }
    peer_kill();
    in_child(read_past_the_drop, flow.fd, 0);
}

SCENARIO(killed_peers_bytes_reach_a_child_without_loopback, CONTAINERS) {
    start_administrator();
    on_host("ip link set lo down");
    struct flow flow = open_flow();
    keep_busy(flow);
    peer_sends_pattern(flow, IN_FLIGHT);
    peer_kill();
    in_child(receive_pattern, flow.fd, IN_FLIGHT);
    read_once(flow.fd, 0);
}

static void read_from_nobody(int fd, intptr_t unused UNUSED) {
    struct sockaddr_in address = {0};
    long named = raw_call(SYS_getpeername, fd, (long)&address, (long)&(socklen_t){sizeof address});
    REQUIRE(named == -ENOTCONN || address.sin_addr.s_addr == inet_addr(ends.peer_ipv4));
    receive_pattern(fd, IN_FLIGHT);
    read_once(fd, 0);
}

SCENARIO(dead_peer_never_has_our_address, CONTAINERS) {
    struct flow flow = borrowed_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    expect_no_segments();
    peer_kill();
    in_child(read_from_nobody, flow.fd, 0);
}

SCENARIO(steward_is_killed, CONTAINERS) {
    start_administrator();
    struct flow older = loaded_flow();
    on_host("kill -KILL $(cat /proc/$RING_GUARDIAN_PID/task/*/children)");
    unload(older);
    expect_on_ring(older);
    struct flow newer = borrowed_flow();
    peer_sends_later(newer, "wake");
    wait_in_poll(newer.fd, 0);
    peer_join();
    expect_on_ring(older);
}

SCENARIO(guardian_is_stopped, CONTAINERS) {
    start_administrator();
    on_host("kill -STOP $RING_GUARDIAN_PID $(cat /proc/$RING_GUARDIAN_PID/task/*/children)");
    struct flow flow = open_flow();
    keep_busy(flow);
    MUST(close(flow.fd));
    peer_run(flow, read_once, 0);
    on_host("kill -CONT $RING_GUARDIAN_PID");
    expect_on_ring(borrowed_flow());
}

SCENARIO(without_the_service, CONTAINERS) {
    start_administrator();
    on_host("rm $ACCEL_GUARDIAN_DIR/introductions-*");
    struct flow flow = open_flow();
    keep_busy(flow);
    REQUIRE(!is_under_shim() || socket_stat(flow.fd, ".reason_code == \"peer_not_local\""));
    exchange(flow);
}
