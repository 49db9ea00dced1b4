/* Blocking, timeouts, flags and address families, all on the ring. */
#include "../support/scenario.h"

static char text[64];

SCENARIO(blocking_read_wakes_from_sleep, LOOPBACK | NICS | DRIVERS) {
    struct flow flow = borrowed_flow();
    for (int i = 0; i < 3; i++) {
        peer_sends_later(flow, "wake");
        read_once(flow.fd, 0);
        peer_join();
    }
    expect_on_ring(flow);
}

SCENARIO(nonblocking_reads, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    SHOW(recv(flow.fd, text, 1, MSG_DONTWAIT));
    SHOW(preadv2(flow.fd, &(struct iovec){text, 1}, 1, -1, RWF_NOWAIT));
    set_nonblocking(flow.fd, true);
    read_once(flow.fd, 0);
    peer_sends(flow, "data");
    read_once(flow.fd, 0);
    read_once(flow.fd, 0);
    SHOW(ioctl(flow.fd, FIONBIO, &(int){0}));
    peer_sends_later(flow, "blocked again");
    read_once(flow.fd, 0);
    peer_join();
    SHOW(ioctl(flow.fd, FIONBIO, &(int){1}));
    read_once(flow.fd, 0);
    SHOW(fcntl(flow.fd, F_GETFL));
    expect_on_ring(flow);
}

SCENARIO(nonblocking_from_the_start, LOOPBACK | NICS) {
    int port = peer_listens(ends.peer_ipv4);
    struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(ends.peer_ipv4)}, {0}};
    struct flow flow = {.fd = MUST(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0))};
    SHOW(connect(flow.fd, (struct sockaddr *)&address, sizeof address));
    await_events(flow.fd, POLLOUT);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    flow.peer_fd = peer_accepts(SOCK_NONBLOCK | SOCK_CLOEXEC);
    warm_up(flow);
    read_once(flow.fd, 0);
    peer_run(flow, read_once, 0);
    expect_on_ring(flow);
}

SCENARIO(receive_timeout, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_timeout(flow.fd, SO_RCVTIMEO, NAP_MS);
    long start = now_ms();
    read_once(flow.fd, 0);
    /* The kernel counts in ticks of up to 10 ms. */
    SHOW(now_ms() - start >= NAP_MS - 10);
    peer_sends(flow, "part");
    SHOW_READ(recv(flow.fd, text, 8, MSG_WAITALL), text);
    set_timeout(flow.fd, SO_RCVTIMEO, PATIENCE_MS);
    peer_sends_later(flow, "in time");
    read_once(flow.fd, 0);
    peer_join();
    expect_on_ring(flow);
}

SCENARIO(timeouts_set_before_the_borrow, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    set_timeout(flow.fd, SO_RCVTIMEO, NAP_MS);
    set_timeout(flow.fd, SO_SNDTIMEO, NAP_MS);
    warm_up(flow);
    read_once(flow.fd, 0);
    send_pattern(flow.fd, IN_FLIGHT);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    expect_on_ring(flow);
}

SCENARIO(timeout_inherited_from_the_listener, LOOPBACK | NICS) {
    int listener = listen_on(ends.ipv4);
    set_timeout(listener, SO_RCVTIMEO, NAP_MS);
    struct flow flow = open_flow_from(listener, ends.ipv4);
    warm_up(flow);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

SCENARIO(peek, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    SHOW(recv(flow.fd, text, 1, MSG_PEEK | MSG_DONTWAIT));
    peer_sends_later(flow, "one");
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_PEEK), text);
    peer_join();
    peer_sends(flow, "two");
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_PEEK), text);
    SHOW_READ(read(flow.fd, text, 2), text);
    peer_sends_later(flow, "three");
    SHOW_READ(recv(flow.fd, text, 9, MSG_PEEK | MSG_WAITALL), text);
    peer_join();
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

static void send_in_pieces(int fd, intptr_t unused UNUSED) {
    send_text(fd, (intptr_t) "one ");
    send_text_later(fd, (intptr_t) "two ");
    send_text_later(fd, (intptr_t) "three and more");
}

SCENARIO(wait_for_all, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, send_in_pieces, 0);
    SHOW_READ(recv(flow.fd, text, 13, MSG_WAITALL), text);
    peer_join();
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_WAITALL | MSG_DONTWAIT), text);
    expect_on_ring(flow);
}

SCENARIO(unread_byte_count, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    SHOW(unread_bytes(flow.fd));
    peer_sends(flow, "abc");
    peer_sends(flow, "defgh");
    SHOW(unread_bytes(flow.fd));
    SHOW(read(flow.fd, text, 2));
    SHOW(unread_bytes(flow.fd));
    peer_sends_pattern(flow, 20000);
    SHOW(unread_bytes(flow.fd));
    receive_text(flow.fd, 6);
    receive_pattern(flow.fd, 20000);
    SHOW(unread_bytes(flow.fd));
    expect_on_ring(flow);
}

SCENARIO(every_size_past_the_ring_end, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    for (int length = 1; length < 3 * IN_FLIGHT / 2; length += 1 + length / 16) {
        peer_run(flow, send_pattern, length);
        receive_pattern(flow.fd, length);
    }
    expect_on_ring(flow);
}

static void note_address(const char *end, struct sockaddr_storage *address, socklen_t length) {
    char host[INET6_ADDRSTRLEN];
    REQUIRE(getnameinfo((struct sockaddr *)address, length, host, sizeof host, NULL, 0,
                        NI_NUMERICHOST) == 0);
    note("%s address %s", end, host);
}

static void check_family(const char *host, const char *peer_host) {
    struct flow flow = open_flow_from(listen_on(host), peer_host);
    warm_up(flow);
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    SHOW(getsockname(flow.fd, (struct sockaddr *)&address, &length));
    note_address("local", &address, length);
    SHOW(getpeername(flow.fd, (struct sockaddr *)&address, &length));
    note_address("peer", &address, length);
    exchange(flow);
    expect_on_ring(flow);
}

SCENARIO(ipv4_between_two_addresses, LOOPBACK | ONE_NAMESPACE) { check_family("127.0.0.2", "127.0.0.2"); }

SCENARIO(ipv6, LOOPBACK | NICS) { check_family(ends.ipv6, ends.ipv6); }

SCENARIO(mapped_server, LOOPBACK | NICS | RDMA) { check_family("::", ends.ipv4); }

SCENARIO(mapped_client, LOOPBACK | NICS) { check_family(ends.ipv4, ends.mapped); }

SCENARIO(mapped_at_both_ends, LOOPBACK | NICS) { check_family("::", ends.mapped); }

SCENARIO(both_ends_in_one_thread, LOOPBACK) {
    int listener = listen_on(ends.ipv4);
    struct flow flow = {.fd = connect_to(ends.ipv4, port_of(listener))};
    flow.peer_fd = accept_from(listener);
    warm_up_by(play_both_ends, flow);
    play_both_ends(flow);
    expect_no_segments();
    send_pattern(flow.fd, IN_FLIGHT);
    close_socket(flow.fd, 0);
    receive_pattern(flow.peer_fd, IN_FLIGHT);
    read_once(flow.peer_fd, 0);
}

static void bounce(int fd, intptr_t count) {
    char byte;
    for (int i = 0; i < count; i++)
        REQUIRE(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
}

/* For tests that change the settings, and look at the segment counter themselves. */
SCENARIO(round_trips_on_any_path, LOOPBACK) {
    enum { ROUND_TRIPS = 3000 };
    struct flow flow = open_flow();
    peer_start(flow, bounce, ROUND_TRIPS);
    send_text(flow.fd, (intptr_t) "x");
    bounce(flow.fd, ROUND_TRIPS);
    peer_join();
    note("%d", ROUND_TRIPS);
}
