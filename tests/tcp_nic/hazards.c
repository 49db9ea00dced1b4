/* Connections in states or places where a careless borrow or give-back would lose bytes. */
#include "support.h"

#include <sys/resource.h>

/* Enough calls for several attempts to borrow. */
enum { CALLS = 3000 };

static void send_single_bytes(int fd) {
    for (int call = 0; call < CALLS; call++)
        MUST(write(fd, "x", 1));
}

static void skip_single_bytes(int fd, intptr_t unused UNUSED) {
    REQUIRE(recv(fd, NULL, CALLS, MSG_TRUNC | MSG_WAITALL) == CALLS);
}

static void send_around_an_urgent_byte(int fd, intptr_t unused UNUSED) {
    MUST(send(fd, "abc!", 4, MSG_OOB));
    MUST(send(fd, "def", 3, 0));
    await_acknowledgement(fd, 0);
}

/* FIONREAD and a peek both stop at the mark, and after a fork no byte total gives that away. */
SCENARIO(bytes_behind_an_urgent_mark, NICS) {
    char text[8];
    struct flow flow = borrowed_flow();
    in_child(do_nothing, flow.fd, 0);
    force_give_back(flow.fd, 0);
    peer_run(flow, send_around_an_urgent_byte, 0);
    SHOW_READ(recv(flow.fd, text, 1, MSG_OOB), text);
    send_single_bytes(flow.fd);
    peer_run(flow, skip_single_bytes, 0);
    peer_run(flow, close_socket, 0);
    for (int piece = 0; piece < 3; piece++)
        read_once(flow.fd, 0);
}

/* Emptying the kernel's queue completes the send, and the notice looks like an error. */
SCENARIO(zero_copy_send_is_outstanding, NICS) {
    static const char text[100];
    struct flow flow = borrowed_flow();
    set_option(flow.fd, SOL_SOCKET, SO_ZEROCOPY, 1);
    peer_run(flow, drop_input, ALL_DATA);
    MUST(send(flow.fd, text, sizeof text, MSG_ZEROCOPY));
    send_single_bytes(flow.fd);
    peer_run(flow, drop_input, NOTHING);
    force_give_back(flow.fd, 0);
    peer_run(flow, skip_single_bytes, 0);
    SHOW(write(flow.fd, "x", 1));
}

/* Such a server frees descriptors only when it sees its clients leave. */
SCENARIO(fin_with_no_descriptor_to_spare, NICS) {
    struct flow flow = borrowed_flow();
    struct rlimit usual;
    MUST(getrlimit(RLIMIT_NOFILE, &usual));
    int lowest_free = MUST(dup(0));
    MUST(close(lowest_free));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest_free, usual.rlim_max}));
    peer_run(flow, close_socket, 0);
    await_events(flow.fd, POLLIN);
    MUST(setrlimit(RLIMIT_NOFILE, &usual));
    read_once(flow.fd, 0);
}

static void connect_with_a_tiny_window(int port, intptr_t unused UNUSED) {
    struct address host = address_of(host_ip(IPV4), port);
    int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));
    set_option(fd, SOL_SOCKET, SO_RCVBUF, 1);
    set_option(fd, IPPROTO_TCP, TCP_MAXSEG, 400);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    MUST(connect(fd, &host.any, host.length));
    peer_answer(fd);
}

/* The kernel then queues small pieces, each with its own overhead. */
SCENARIO(full_buffer_goes_back_behind_a_tiny_window, NICS) {
    int listener = listen_on(host_ip(IPV4));
    struct flow flow = {.peer_fd = port_of(listener)};
    flow.peer_fd = peer_run(flow, connect_with_a_tiny_window, 0);
    flow.fd = accept_from(listener);
    set_option(flow.fd, SOL_SOCKET, SO_SNDBUF, 4 * MB);
    warm_up(flow);
    struct stream stream = {.fd = flow.fd};
    fill(&stream);
    force_give_back(flow.fd, 0);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    SHOW(queued_bytes(flow.fd) + peer_run(flow, tell_unread, 0) >= stream.sent);
}

static void echo_as_a_daemon(int unused_fd UNUSED, intptr_t unused UNUSED) {
    struct flow *flow = peer_shared(), opened = borrowed_flow();
    *flow = opened;
    MUST(daemon(true, true));
    char text[5];
    set_timeout(opened.fd, SO_RCVTIMEO, PATIENCE_MS);
    _exit(recv(opened.fd, text, sizeof text, MSG_WAITALL) != sizeof text ||
          write(opened.fd, text, sizeof text) != sizeof text);
}

SCENARIO(connection_outlives_a_call_of_daemon, NICS) {
    in_child(echo_as_a_daemon, -1, 0);
    struct flow flow = *(struct flow *)peer_shared();
    peer_run(flow, send_text, (intptr_t) "hello");
    peer_run(flow, receive_text, 5);
}

SCENARIO(answers_come_through_another_interface, NICS) {
    on_host("ip link add back0 type veth peer name back1 netns $RING_PEER_NAMESPACE;"
            "ip link set back0 address 02:00:00:00:00:77 up; ip address add 10.8.0.1/24 dev back0;"
            "for name in all back0; do echo 0 >/proc/sys/net/ipv4/conf/$name/rp_filter; done");
    on_peer("ip link set back1 up; ip route add %1$s/32 dev back1;"
            "ip neighbour add %1$s lladdr 02:00:00:00:00:77 dev back1;"
            "ip route change %1$s/32 dev back1 src %2$s;"
            "for name in all $RING_PEER_INTERFACE; do"
            " echo 0 >/proc/sys/net/ipv4/conf/$name/rp_filter; done",
            host_ip(IPV4), peer_ip(IPV4));
    struct flow flow = open_flow();
    expect_refusal(flow, "asymmetric_route");
    transfer(flow, MB);
}
