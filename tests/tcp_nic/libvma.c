/* libvma's C interface, and sockaccel.h. Linux has neither, so these keep nothing in the
 * transcript. */
#include "support.h"

#include "../../include/sockaccel.h"

#include <dlfcn.h>

enum { DUMMY = 0x400, ZERO_COPY = 0x40000, DROP = 0, DELIVER = 1, HOLD = 2 };

struct packet {
    void *id;
    size_t buffers;
    struct iovec buffer[1];
};

struct __attribute__((packed)) info {
    size_t size;
    void *packet_id;
    struct sockaddr_in *source, *destination;
};

struct api {
    int (*register_recv_callback)(int, int (*)(int, size_t, struct iovec *, struct info *, void *),
                                  void *);
    int (*recvfrom_zcopy)(int, void *, size_t, int *, struct sockaddr *, socklen_t *);
    int (*free_packets)(int, struct packet *, size_t);
    int (*add_conf_rule)(const char *);
    int (*thread_offload)(int, pthread_t);
    int (*socketxtreme_poll)(void);
    int (*get_socket_rings_num)(int);
    int (*get_socket_rings_fds)(int, int *, int);
    int (*get_socket_tx_ring_fd)(int);
    int (*others[10])(void);
    uint64_t supported;
};

static struct api *get_api(void) {
    struct api *api = NULL;
    getsockopt(-1, SOL_SOCKET, 2800, &api, &(socklen_t){sizeof api});
    REQUIRE(!api == !is_under_shim());
    return api;
}

static void expect_word(int fd, intptr_t word) {
    char got[32] = "";
    MUST(recv(fd, got, sizeof got - 1, 0));
    if (strcmp(got, (char *)word) != 0)
        fail("expected \"%s\", and got \"%s\"", (char *)word, got);
}

static void check_dummies(struct flow flow) {
    struct iovec buffer = {"dummy", 5};
    struct mmsghdr batch = {{.msg_iov = &buffer, .msg_iovlen = 1}, 0};
    REQUIRE(send(flow.fd, "dummy", 5, DUMMY) == 5);
    REQUIRE(sendto(flow.fd, "dummy", 5, DUMMY, NULL, 0) == 5);
    REQUIRE(sendmsg(flow.fd, &batch.msg_hdr, DUMMY) == 5);
    REQUIRE(sendmmsg(flow.fd, &batch, 1, DUMMY) == 1 && batch.msg_len == 5);
    MUST(send(flow.fd, "order", 5, 0));
    peer_run(flow, expect_word, (intptr_t) "order");
}

/* Both kinds of socket, on the kernel and then on a ring. */
static void on_every_path(void (*check)(struct flow)) {
    struct flow flows[] = {open_stream(IPV4, CONNECTING), open_datagrams(IPV4, CONNECTED)};
    for (int i = 0; i < COUNT(flows) && is_under_shim(); i++) {
        check(flows[i]);
        await_ring(flows[i].fd);
        long before = kernel_segments() + kernel_datagrams();
        check(flows[i]);
        REQUIRE(kernel_segments() + kernel_datagrams() == before);
    }
}

SCENARIO(dummy_sends_never_reach_the_peer, NICS) { on_every_path(check_dummies); }

static void check_zero_copy(struct flow flow) {
    struct {
        size_t count;
        struct packet packet;
    } lent;
    int flags = 0;
    peer_run(flow, send_word, (intptr_t) "lent");
    REQUIRE(get_api()->recvfrom_zcopy(flow.fd, &lent, sizeof lent, &flags, NULL, NULL) == 4);
    REQUIRE(flags == ZERO_COPY && lent.count == 1 && lent.packet.buffers == 1);
    peer_run(flow, send_word, (intptr_t) "next");
    expect_word(flow.fd, (intptr_t) "next");
    REQUIRE(memcmp(lent.packet.buffer->iov_base, "lent", lent.packet.buffer->iov_len) == 0);
    REQUIRE(get_api()->free_packets(flow.fd, &lent.packet, 1) == 0);
    REQUIRE(get_api()->free_packets(flow.fd, &lent.packet, 1) == -1);
}

SCENARIO(zero_copy_packets_last_until_they_are_freed, NICS) { on_every_path(check_zero_copy); }

static struct packet held;

/* A word's first letter is its verdict. */
static int judge(int fd, size_t buffers, struct iovec *buffer, struct info *info, void *calls) {
    REQUIRE(buffers == 1 && ntohs(info->destination->sin_port) == port_of(fd));
    ++*(int *)calls;
    int verdict = *(char *)buffer->iov_base - '0';
    if (verdict == HOLD)
        held = (struct packet){info->packet_id, 1, {*buffer}};
    return verdict;
}

static int wait_briefly(int way, int fd, int set) {
    fd_set readers = {0};
    FD_SET(fd, &readers);
    switch (way) {
    case 0:
        return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 1);
    case 1:
        return select(fd + 1, &readers, NULL, NULL, &(struct timeval){0, 1000});
    case 2:
        return epoll_wait(set, &(struct epoll_event){0}, 1, 1);
    default:
        return recv(fd, &readers, 1, MSG_PEEK | MSG_DONTWAIT) == 1;
    }
}

static void check_callback(struct flow flow) {
    int calls = 0, set = set_of(flow.fd, EPOLLIN);
    MUST(get_api()->register_recv_callback(flow.fd, judge, &calls));
    for (int way = 0; way < 4; way++) {
        peer_run(flow, send_word, (intptr_t) "0 dropped");
        UNTIL((REQUIRE(wait_briefly(way, flow.fd, set) == 0), calls == 1));
        peer_run(flow, send_word, (intptr_t) "2 held");
        UNTIL((REQUIRE(wait_briefly(way, flow.fd, set) == 0), calls == 2));
        peer_run(flow, send_word, (intptr_t) "1 delivered");
        UNTIL(wait_briefly(way, flow.fd, set) == 1);
        expect_word(flow.fd, (intptr_t) "1 delivered");
        REQUIRE(calls == 3 && memcmp(held.buffer->iov_base, "2 held", 6) == 0);
        MUST(get_api()->free_packets(flow.fd, &held, 1));
        calls = 0;
    }
    MUST(get_api()->register_recv_callback(flow.fd, NULL, NULL));
    MUST(close(set));
}

SCENARIO(callback_sees_each_packet_first, NICS) { on_every_path(check_callback); }

static void send_a_burst(int fd, intptr_t count) {
    for (int i = 0; i < count; i++)
        send_word(fd, (intptr_t) "0");
}

SCENARIO(callback_sees_a_whole_burst_for_one_edge, XDP) {
    enum { BURST = 150 };
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    if (!is_under_shim())
        return;
    int calls = 0, set = set_of(flow.fd, EPOLLIN | EPOLLET);
    MUST(get_api()->register_recv_callback(flow.fd, judge, &calls));
    peer_run(flow, send_a_burst, BURST);
    UNTIL((REQUIRE(wait_briefly(2, flow.fd, set) == 0), calls == BURST));
}

/* From the first dlopen on, libc's own symbols name the hooks. */
SCENARIO(callback_is_registered_after_a_dlopen, XDP) {
    REQUIRE(dlopen("libm.so.6", RTLD_NOW));
    on_every_path(check_callback);
}

SCENARIO(callback_on_a_listener_shows_no_error, XDP) {
    int listener = listen_on(host_ip(IPV4)), calls = 0;
    if (is_under_shim())
        MUST(get_api()->register_recv_callback(listener, judge, &calls));
    connect_to(host_ip(IPV4), port_of(listener));
    await_events(listener, POLLIN);
    accept_from(listener);
    note_readiness(listener);
}

static void expect_exclusion(int fd) {
    struct sockaccel_status status;
    REQUIRE(sockaccel_await_ring(fd, PATIENCE_MS) == -1 && errno == EPERM);
    MUST(sockaccel_get_status(fd, &status));
    REQUIRE(!status.on_ring && strcmp(status.path, "kernel") == 0);
    REQUIRE(strcmp(status.reason, "excluded_by_rule") == 0);
}

SCENARIO(program_chooses_its_flows, NICS) {
    run_with("ACCEL_LOG", "error");
    struct api *api = get_api();
    if (!api)
        return;
    MUST(api->thread_offload(0, pthread_self()));
    expect_exclusion(open_stream(IPV4, CONNECTING).fd);
    MUST(api->thread_offload(1, pthread_self()));
    REQUIRE(api->add_conf_rule("use nonsense") != 0);
    REQUIRE(api->add_conf_rule("use os tcp_client *:*") == 0);
    expect_exclusion(open_stream(IPV4, CONNECTING).fd);

    int fd = open_stream(IPV4, ACCEPTING).fd, ring;
    await_ring(fd);
    REQUIRE(api->get_socket_rings_num(fd) == 1 && api->get_socket_rings_fds(fd, &ring, 1) == 1);
    REQUIRE(api->get_socket_tx_ring_fd(fd) == ring && ring > 2);
    REQUIRE(api->supported == 0x1c1f && api->socketxtreme_poll() == -1);
    for (int slot = 0; slot < COUNT(api->others); slot++)
        REQUIRE(api->others[slot]() == -1 && errno == EOPNOTSUPP);
}

static void echo_order(int listener, intptr_t unused UNUSED) {
    int fd = accept_from(listener);
    expect_word(fd, (intptr_t) "order");
    MUST(send(fd, "filled", 6, 0));
}

SCENARIO(example_gateway_opens_only_on_a_ring, XDP) {
    struct flow exchange = peer_listener(peer_ip(IPV4));
    char command[512], said[128] = "";
    snprintf(command, sizeof command,
             "\"$(dirname \"$(readlink /proc/%d/exe)\")\"/gateway %s %d 2>&1", getpid(),
             peer_ip(IPV4), peer_run(exchange, tell_port, 0));
    if (is_under_shim())
        peer_start(exchange, echo_order, 0);
    FILE *gateway = popen(command, "r");
    REQUIRE(gateway && fgets(said, sizeof said, gateway));
    if (strcmp(said,
               is_under_shim() ? "filled on xdp\n" : "sockaccel: Function not implemented\n") != 0)
        fail("the gateway says: %s", said);
    REQUIRE((pclose(gateway) == 0) == is_under_shim());
    if (is_under_shim())
        peer_join();
}
