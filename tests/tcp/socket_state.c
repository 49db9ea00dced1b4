/* Questions about a borrowed socket, calls that do not suit it, and its state after an ending. */
#include "../support/scenario.h"

#include <sys/sendfile.h>
#include <sys/stat.h>

static char text[64];

static void note_state(int fd) {
    struct tcp_info info;
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    SHOW(info.tcpi_state);
}

SCENARIO(names_fit_short_buffers, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    for (socklen_t room = 0; room <= 4; room += 2) {
        struct sockaddr own = {.sa_data = "untouched"}, other = own;
        socklen_t own_length = room, other_length = room;
        SHOW(getsockname(flow.fd, &own, &own_length));
        SHOW(getpeername(flow.fd, &other, &other_length));
        note("lengths %u and %u, families %d and %d, then %s and %s", own_length, other_length,
             own.sa_family, other.sa_family, own.sa_data + 2, other.sa_data + 2);
    }
    unload(flow);
    expect_on_ring(flow);
}

SCENARIO(calls_for_other_descriptors_fail, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    struct sockaddr_storage peer;
    socklen_t length = sizeof peer;
    MUST(getpeername(flow.fd, (struct sockaddr *)&peer, &length));
    SHOW(connect(flow.fd, (struct sockaddr *)&peer, length));
    SHOW(listen(flow.fd, 1));
    SHOW(accept(flow.fd, NULL, NULL));
    SHOW(shutdown(flow.fd, 7));
    SHOW(pread(flow.fd, text, 1, 0));
    SHOW(pwrite(flow.fd, "x", 1, 0));
    SHOW(fsync(flow.fd));
    SHOW(copy_file_range(flow.fd, NULL, pattern_file(1), NULL, 1, 0));
    SHOW(epoll_wait(flow.fd, &(struct epoll_event){0}, 1, 0));
    SHOW(isatty(flow.fd));
    struct stat status;
    SHOW(fstat(flow.fd, &status) == 0 && S_ISSOCK(status.st_mode));
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ACCEPTCONN));
    note_state(flow.fd);
    unload(flow);
    warm_up(flow);
}

SCENARIO(sendfile_from_the_socket, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    peer_sends(flow, "pipe rest");
    SHOW(sendfile(pipe_ends[1], flow.fd, NULL, 5));
    read_once(pipe_ends[0], 0);
    read_once(flow.fd, 0);
}

SCENARIO(reset_is_reported_once, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_run(flow, reset_socket, 0);
    await_events(flow.fd, 0);
    note_state(flow.fd);
    SHOW(getpeername(flow.fd, &(struct sockaddr){0}, &(socklen_t){sizeof(struct sockaddr)}));
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR) == ECONNRESET);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    note_readiness(flow.fd);
    read_once(flow.fd, 0);
    SHOW(send(flow.fd, "late", 4, MSG_NOSIGNAL));
    shut_down(flow.fd, SHUT_WR);
}

/* Connection pools ask in this way whether an idle connection is still good. */
SCENARIO(state_shows_the_end_without_a_read, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_run(flow, close_socket, 0);
    struct tcp_info info = {.tcpi_state = TCP_ESTABLISHED};
    for (long deadline = now_ms() + PATIENCE_MS; info.tcpi_state == TCP_ESTABLISHED; sleep_ms(1)) {
        REQUIRE(now_ms() < deadline);
        MUST(getsockopt(flow.fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    }
    SHOW(info.tcpi_state == TCP_CLOSE_WAIT);
    SHOW(recv(flow.fd, text, 1, MSG_PEEK | MSG_DONTWAIT));
}

SCENARIO(disconnect_and_connect_again, LOOPBACK | NICS | RDMA) {
    struct flow flow = loaded_flow();
    SHOW(connect(flow.fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)));
    read_once(flow.fd, 0);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_run(flow, read_once, 0);
    struct sockaddr_in peer = {
        AF_INET, htons(peer_listens(ends.peer_ipv4)), {inet_addr(ends.peer_ipv4)}, {0}};
    SHOW(connect(flow.fd, (struct sockaddr *)&peer, sizeof peer));
    flow.peer_fd = peer_accepts(0);
    exchange(flow);
}

static void note_ending_in_sets(task *end, intptr_t argument, short sign) {
    struct flow flow = borrowed_flow();
    int sets[] = {set_of(flow.fd, EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP), set_of(flow.fd, 0),
                  set_of(flow.fd, EPOLLRDHUP | EPOLLET)};
    peer_sends(flow, "last");
    expect_no_segments();
    peer_run(flow, end, argument);
    await_events(flow.fd, sign);
    for (int step = 0; step < 2; step++) {
        for (int i = 0; i < COUNT(sets) - step; i++)
            note_wait(sets[i], 0);
        read_once(flow.fd, 0);
    }
    shut_down(flow.fd, SHUT_WR);
    note_wait(sets[0], 0);
    note_wait(sets[1], 0);
}

SCENARIO(epoll_bits_after_shutdown, LOOPBACK | NICS) {
    note_ending_in_sets(shut_down, SHUT_WR, POLLRDHUP);
}
SCENARIO(epoll_bits_after_close, LOOPBACK | NICS) {
    note_ending_in_sets(close_socket, 0, POLLRDHUP);
}
SCENARIO(epoll_bits_after_reset, LOOPBACK | NICS) { note_ending_in_sets(reset_socket, 0, 0); }

SCENARIO(user_timeout_ends_a_send_that_nobody_reads, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 100);
    warm_up(flow);
    static char bytes[1 << 20];
    for (int sends = 0; send(flow.fd, bytes, sizeof bytes, MSG_NOSIGNAL) > 0; sends++)
        REQUIRE(sends < 100);
    note("the send fails with %s", strerrorname_np(errno));
}

static void leave_a_stopped_peer(int unused_fd UNUSED, intptr_t peer_fd) {
    struct flow flow = borrowed_flow();
    *(int *)peer_fd = flow.peer_fd;
    peer_sends(flow, "never read");
    MUST(kill(peer_pid(), SIGSTOP));
    sleep_ms(NAP_MS);
    send_text(flow.fd, (intptr_t) "last");
}

SCENARIO(stopped_peer_does_not_block_exit, LOCAL | NICS) {
    int *peer_fd = peer_shared();
    in_child(leave_a_stopped_peer, -1, (intptr_t)peer_fd);
    MUST(kill(peer_pid(), SIGCONT));
    peer_receives((struct flow){-1, *peer_fd}, 5);
}
