/* Addresses, and sockets at both ends. */
#include "../support.h"

#include <linux/filter.h>

static struct address aims[1024];

struct address address_of(const char *ip, int port) {
    struct address address = {0};
    if (strchr(ip, ':')) {
        address.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
        address.length = sizeof address.v6;
        REQUIRE(inet_pton(AF_INET6, ip, &address.v6.sin6_addr) == 1);
    } else {
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        address.length = sizeof address.v4;
        REQUIRE(inet_pton(AF_INET, ip, &address.v4.sin_addr) == 1);
    }
    return address;
}

const char *address_text(const void *address) {
    static _Thread_local char text[128];
    char ip[64], port[8];
    REQUIRE(getnameinfo(address, sizeof(struct sockaddr_in6), ip, sizeof ip, port, sizeof port,
                        NI_NUMERICHOST | NI_NUMERICSERV) == 0);
    snprintf(text, sizeof text, "%s port %s", ip, port);
    return text;
}

struct address local_address(int fd) {
    struct address address = {.length = sizeof address.storage};
    MUST(getsockname(fd, &address.any, &address.length));
    return address;
}

/* Both families have the port in the same place. */
int local_port(int fd) { return ntohs(local_address(fd).v4.sin_port); }

static const char *const loopback[] = {"127.0.0.1", "::1", "::ffff:127.0.0.1"};

const char *host_ip(enum family family) {
    static const char *const ips[] = {"10.9.0.1", "fd09::1", "::ffff:10.9.0.1"};
    return (is_ring("local") ? loopback : ips)[family];
}

const char *peer_ip(enum family family) {
    static const char *const ips[] = {"10.9.0.2", "fd09::2", "::ffff:10.9.0.2"};
    return (is_ring("local") ? loopback : ips)[family];
}

int bound_socket(struct address local, int sharing) {
    int fd = MUST(socket(local.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (sharing)
        set_option(fd, SOL_SOCKET, sharing, 1);
    MUST(bind(fd, &local.any, local.length));
    aim(fd, NOWHERE);
    return fd;
}

static void open_for_peer(int unused_fd UNUSED, intptr_t unused UNUSED) {
    struct address *ends = peer_shared();
    int fd = bound_socket(ends[0], 0);
    if (ends[1].length)
        MUST(connect(fd, &ends[1].any, ends[1].length));
    peer_answer(fd);
}

int peer_socket(struct address local, struct address remote) {
    struct address *ends = peer_shared();
    ends[0] = local;
    ends[1] = remote;
    return peer_run((struct flow){0}, open_for_peer, 0);
}

static void enter(const char *namespace) {
    if (!is_ring("local"))
        enter_namespace(namespace);
}

static void open_on_host(int unused_fd UNUSED, intptr_t unused UNUSED) {
    enter("RING_HOST_NAMESPACE");
    peer_answer(bound_socket(*(struct address *)peer_shared(), SO_REUSEADDR));
    enter("RING_PEER_NAMESPACE");
}

int peer_socket_on_host(struct address local) {
    *(struct address *)peer_shared() = local;
    return peer_run((struct flow){0}, open_on_host, 0);
}

struct flow peer_socket_to(enum family family, int peer_port, int host_port) {
    enum family wire = family == IPV6 ? IPV6 : IPV4;
    return (struct flow){-1, peer_socket(address_of(peer_ip(wire), peer_port),
                                         address_of(host_ip(wire), host_port))};
}

void aim(int fd, struct address destination) {
    REQUIRE(fd < COUNT(aims));
    aims[fd] = destination;
}

struct address aim_of(int fd) {
    return aims[fd];
}

struct flow open_datagrams(enum family family, enum mode mode) {
    static int next_port = 7000;
    int port = next_port;
    next_port += 2;
    struct address peer = address_of(peer_ip(family), port + 1);
    struct flow flow = peer_socket_to(family, port + 1, port);
    flow.fd = bound_socket(address_of(wildcard[family != IPV4], port), 0);
    if (mode == CONNECTED)
        MUST(connect(flow.fd, &peer.any, peer.length));
    else
        aim(flow.fd, peer);
    return flow;
}

void on_every_flow(void (*check)(struct flow)) {
    static const char *const families[] = {"IPv4", "IPv6", "dual-stack"};
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        for (enum mode mode = UNCONNECTED; mode <= CONNECTED; mode++) {
            note("-- %s, %s", families[family], mode == CONNECTED ? "connected" : "unconnected");
            struct flow flow = borrowed_datagrams(family, mode);
            check(flow);
            expect_still_borrowed(flow);
        }
    }
}

static void set_shared_option(int fd, intptr_t value) {
    int *option = peer_shared();
    set_option(fd, option[0], option[1], value);
}

void peer_sets_option(struct flow flow, int level, int name, int value) {
    memcpy(peer_shared(), (int[]){level, name}, 2 * sizeof(int));
    peer_run(flow, set_shared_option, value);
}

void note_filter(int fd) {
    socklen_t instructions = 0;
    SHOW(getsockopt(fd, SOL_SOCKET, SO_GET_FILTER, NULL, &instructions));
    note("%u instructions", instructions);
}

void attach_own_filter(int fd, intptr_t unused UNUSED) {
    struct sock_fprog program = {1, &(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0xffff)};
    MUST(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program));
}
