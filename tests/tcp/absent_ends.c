/* Unread bytes belong to the receiver, whether their writer or its own parent is stopped or dead.
 */
#include "../support/scenario.h"

#include <spawn.h>

static void read_to_the_end(int fd, intptr_t length) {
    receive_pattern(fd, length);
    read_once(fd, 0);
}

static struct flow flow_with_unread_bytes(void) {
    struct flow flow = borrowed_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    expect_no_segments();
    return flow;
}

static int peer_port_of(int fd) {
    struct sockaddr_in6 address;
    MUST(getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return ntohs(address.sin6_port);
}

SCENARIO(killed_peer_and_a_program_that_leaves_the_socket_alone, LOCAL | ONE_NAMESPACE) {
    struct flow flow = flow_with_unread_bytes();
    int ports[] = {port_of(flow.fd), peer_port_of(flow.fd)}, set = set_of(flow.fd, EPOLLIN);
    peer_kill();
    SHOW(system("true"));
    SHOW(port_of(flow.fd) == ports[0] && peer_port_of(flow.fd) == ports[1]);
    note_readiness(flow.fd);
    note_wait(set, 0);
    SHOW(unread_bytes(flow.fd));
    read_to_the_end(flow.fd, IN_FLIGHT);
}

static void count_in_a_program_without_the_shim(int fd) {
    char script[32];
    snprintf(script, sizeof script, "wc -c <&%d", fd);
    pid_t child;
    REQUIRE(posix_spawn(&child, "/bin/sh", NULL, NULL, (char *[]){"sh", "-c", script, NULL},
                        (char *[]){"PATH=/usr/bin:/bin", NULL}) == 0);
    await_child(child);
}

SCENARIO(killed_peer_and_a_program_that_reads, LOCAL) {
    const char *hosts[] = {ends.ipv4, ends.ipv6, ends.mapped};
    struct flow flows[COUNT(hosts)];
    for (int i = 0; i < COUNT(hosts); i++) {
        flows[i] = open_flow_from(listen_on(hosts[i]), hosts[i]);
        warm_up(flows[i]);
    }
    for (int i = 0; i < COUNT(hosts); i++)
        peer_sends_pattern(flows[i], IN_FLIGHT + i);
    peer_kill();
    for (int i = 0; i < COUNT(hosts); i++)
        count_in_a_program_without_the_shim(flows[i].fd);
}

SCENARIO(killed_peer_and_a_child_that_reads, LOCAL) {
    struct flow flow = flow_with_unread_bytes();
    peer_kill();
    shut_down(flow.fd, SHUT_WR);
    in_child(read_to_the_end, flow.fd, IN_FLIGHT);
    note_readiness(flow.fd);
}

SCENARIO(peer_killed_with_our_bytes_unread_and_a_child_that_reads, LOCAL) {
    struct flow flow = loaded_flow();
    peer_kill();
    await_events(flow.fd, 0);
    in_child(read_to_the_end, flow.fd, IN_FLIGHT);
}

SCENARIO(stopped_peer_and_a_program_that_leaves_the_sockets_alone, LOCAL) {
    struct flow flows[8];
    for (int i = 0; i < COUNT(flows); i++)
        flows[i] = borrowed_flow();
    for (int i = 0; i < COUNT(flows); i++)
        peer_sends(flows[i], "kept");
    stop_process(peer_pid());
    SHOW(system("true"));
    for (int i = 0; i < COUNT(flows); i++)
        read_once(flows[i].fd, 0);
    MUST(kill(peer_pid(), SIGCONT));
    exchange(flows[0]);
    warm_up(flows[1]);
}

static void check_child_outlasts_a_stop(int ending) {
    struct flow flow = flow_with_unread_bytes();
    stop_process(peer_pid());
    pid_t child = MUST(fork());
    if (child == 0) {
        receive_pattern(flow.fd, IN_FLIGHT);
        exit(0);
    }
    MUST(close(flow.fd));
    sleep_ms(400);
    MUST(kill(peer_pid(), ending));
    await_child(child);
    if (ending == SIGKILL)
        peer_await_end();
}

SCENARIO(child_reads_from_a_stopped_peer_that_continues, LOCAL) {
    check_child_outlasts_a_stop(SIGCONT);
}
SCENARIO(child_reads_from_a_stopped_peer_that_is_killed, LOCAL) {
    check_child_outlasts_a_stop(SIGKILL);
}

SCENARIO(shutdown_keeps_the_bytes_of_a_stopped_peer, LOCAL) {
    struct flow flows[] = {borrowed_flow(), borrowed_flow()};
    peer_sends_pattern(flows[0], IN_FLIGHT);
    peer_sends_pattern(flows[1], IN_FLIGHT);
    stop_process(peer_pid());
    shut_down(flows[0].fd, SHUT_RD);
    shut_down(flows[1].fd, SHUT_RDWR);
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flows[1], read_once, 0);
    sleep_ms(NAP_MS);
    for (int i = 0; i < COUNT(flows); i++) {
        static char first[2 * IN_FLIGHT];
        SHOW(unread_bytes(flows[i].fd));
        SHOW(recv(flows[i].fd, first, sizeof first, MSG_PEEK));
        read_to_the_end(flows[i].fd, IN_FLIGHT);
    }
}

static void *kill_peer_later(void *unused UNUSED) {
    sleep_ms(400);
    MUST(kill(peer_pid(), SIGKILL));
    return NULL;
}

SCENARIO(splice_outlasts_a_stopped_peer_that_is_killed, LOCAL) {
    struct flow flow = borrowed_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    peer_sends(flow, "spliced");
    stop_process(peer_pid());
    pthread_t killer = start_thread(kill_peer_later, NULL);
    SHOW(splice(flow.fd, NULL, pipe_ends[1], NULL, 100, 0));
    join_thread(killer);
    peer_await_end();
}

static void count_after_a_kill_by_vfork(int pause_ms) {
    struct flow flow = flow_with_unread_bytes();
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    peer_kill();
    sleep_ms(pause_ms);
    pid_t child = vfork();
    if (child == 0)
        _exit(dup2(flow.fd, STDIN_FILENO) < 0 || execlp("wc", "wc", "-c", NULL));
    await_child(MUST(child));
}

SCENARIO(vfork_child_gives_a_killed_peers_bytes_to_a_program, LOCAL) {
    count_after_a_kill_by_vfork(0);
}

SCENARIO(killed_peers_bytes_outlast_our_thread, LOCAL) { count_after_a_kill_by_vfork(3000); }

static void hand_on_and_close(bool is_by_vfork) {
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    struct flow flow = borrowed_flow();
    peer_sends(flow, "first");
    stop_process(peer_pid());
    pid_t child = 0;
    if (!is_by_vfork) {
        pass_descriptor(channel[0], &flow.fd, true);
    } else if ((child = vfork()) == 0) {
        dup2(flow.fd, STDIN_FILENO);
        dup2(channel[0], STDOUT_FILENO);
        execlp("head", "head", "-c", "11", NULL);
        _exit(1);
    }
    MUST(close(flow.fd));
    MUST(kill(peer_pid(), SIGCONT));
    peer_run(flow, send_text, (intptr_t) "second");
    peer_run(flow, close_socket, 0);
    if (is_by_vfork)
        await_child(child);
    else
        pass_descriptor(channel[1], &channel[1], false);
    receive_text(channel[1], 11);
}

SCENARIO(stopped_peers_bytes_follow_a_passed_socket, LOCAL) { hand_on_and_close(false); }

SCENARIO(stopped_peers_bytes_follow_a_vfork, LOCAL) { hand_on_and_close(true); }

SCENARIO(child_sends_to_a_stopped_peer_on_flows_borrowed_after_the_fork, LOCAL) {
    struct flow flows[] = {open_flow(), open_flow(), open_flow()};
    int gate[2];
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        REQUIRE(read(gate[0], &(char){0}, 1) == 1);
        for (int i = 0; i < COUNT(flows); i++)
            send_text(flows[i].fd, (intptr_t) "child");
        exit(0);
    }
    for (int i = 0; i < COUNT(flows); i++) {
        warm_up(flows[i]);
        peer_sends(flows[i], "kept");
    }
    stop_process(peer_pid());
    send_text(gate[1], (intptr_t) "x");
    await_child(child);
    MUST(kill(peer_pid(), SIGCONT));
    for (int i = 0; i < COUNT(flows); i++) {
        receive_text(flows[i].fd, 4);
        peer_receives(flows[i], 5);
    }
}

SCENARIO(child_goes_on_while_its_parent_is_stopped, LOCAL) {
    struct flow flow = loaded_flow();
    pid_t child = MUST(fork());
    if (child == 0) {
        stop_process(getppid());
        send_text(flow.fd, (intptr_t) "child ");
        receive_pattern(flow.fd, IN_FLIGHT);
        MUST(kill(getppid(), SIGCONT));
        exit(0);
    }
    await_child(child);
    SHOW(poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, 0));
    send_text(flow.fd, (intptr_t) "parent");
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_receives(flow, 12);
    exchange(flow);
    warm_up(flow);
}

/* A middle process borrows the flow, and leaves it to its child by being killed. */
static void check_orphan(bool is_peer_killed) {
    int done[2], gate[2];
    MUST(pipe(done));
    MUST(pipe(gate));
    pid_t middle = MUST(fork());
    if (middle == 0) {
        struct flow flow = is_peer_killed ? flow_with_unread_bytes() : loaded_flow();
        stop_process(peer_pid());
        if (MUST(fork()) != 0)
            raise(SIGKILL);
        REQUIRE(read(gate[0], &(char){0}, 1) == 1);
        if (is_peer_killed)
            read_to_the_end(flow.fd, IN_FLIGHT);
        else
            unload(flow);
        exit(0);
    }
    MUST(close(done[1]));
    MUST(waitpid(middle, NULL, 0));
    if (is_peer_killed)
        peer_kill();
    else
        MUST(kill(peer_pid(), SIGCONT));
    send_text(gate[1], (intptr_t) "x");
    read_once(done[0], 0);
}

SCENARIO(child_goes_on_after_its_parent_is_killed, LOCAL) { check_orphan(false); }
SCENARIO(child_reads_after_both_ends_are_killed, LOCAL) { check_orphan(true); }

/* The child has none of the flow's memory, and nobody is left to send the bytes again. */
SCENARIO(child_from_before_the_borrow_finds_no_early_end, LOCAL) {
    int done[2], gate[2];
    MUST(pipe(done));
    MUST(pipe(gate));
    pid_t middle = MUST(fork());
    if (middle == 0) {
        struct flow flow = open_flow();
        if (MUST(fork()) != 0) {
            warm_up(flow);
            peer_sends(flow, "x");
            stop_process(peer_pid());
            raise(SIGKILL);
        }
        REQUIRE(read(gate[0], &(char){0}, 1) == 1);
        long result = read(flow.fd, &(char){0}, 1);
        bool is_right = result == 1 || (result < 0 && errno == ECONNRESET);
        SHOW(is_right);
        exit(0);
    }
    MUST(close(done[1]));
    MUST(waitpid(middle, NULL, 0));
    peer_kill();
    send_text(gate[1], (intptr_t) "x");
    read_once(done[0], 0);
}
