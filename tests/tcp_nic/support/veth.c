/* The peer is across a veth pair, so a send may return before its bytes have arrived. */
#include "../support.h"

#include <linux/filter.h>
#include <linux/sock_diag.h>

const struct ends ends = {
    .ipv4 = "10.9.0.1",
    .ipv6 = "fd09::1",
    .mapped = "::ffff:10.9.0.1",
    .peer_ipv4 = "10.9.0.2",
    .buffered = 100000,
    .flood = 16 << 20,
    .many = 6,
};

long kernel_segments(void) { return tcp_counter("InSegs") + tcp_counter("OutSegs"); }

struct flow open_stream(enum family family, enum role role) {
    enum family wire = family == IPV6 ? IPV6 : IPV4;
    if (role == ACCEPTING)
        return open_flow_from(listen_on(wildcard[family != IPV4]), host_ip(wire));
    struct flow flow = {.fd = connect_to(remote_ip(family), peer_listens(remote_ip(wire)))};
    flow.peer_fd = peer_accepts(0);
    return flow;
}

struct flow borrowed_stream(enum family family, enum role role) {
    struct flow flow = open_stream(family, role);
    warm_up(flow);
    return flow;
}

static void open_listener(int unused UNUSED, intptr_t ip) { peer_answer(listen_on((char *)ip)); }

struct flow peer_listener(const char *ip) {
    return (struct flow){-1, peer_run((struct flow){0}, open_listener, (intptr_t)ip)};
}

void tell_port(int fd, intptr_t unused UNUSED) { peer_answer(port_of(fd)); }

int queued_bytes(int fd) {
    int count;
    MUST(ioctl(fd, SIOCOUTQ, &count));
    return count;
}

void await_acknowledgement(int fd, intptr_t unused UNUSED) { UNTIL(queued_bytes(fd) == 0); }

static uint32_t drops_at_last_change;

static uint32_t drops(int fd) {
    uint32_t values[SK_MEMINFO_VARS];
    MUST(getsockopt(fd, SOL_SOCKET, SO_MEMINFO, values, &(socklen_t){sizeof values}));
    return values[SK_MEMINFO_DROPS];
}

void drop_input(int fd, intptr_t shortest) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_LEN, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE, shortest, 0, 1),
        BPF_STMT(BPF_RET, 0),
        BPF_STMT(BPF_RET, UINT32_MAX),
    };
    struct sock_fprog program = {COUNT(code), code};
    drops_at_last_change = drops(fd);
    MUST(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program));
}

void await_drop(int fd, intptr_t unused UNUSED) { UNTIL(drops(fd) > drops_at_last_change); }

static void tell_queued(int fd, intptr_t unused UNUSED) { peer_answer(queued_bytes(fd)); }

/* The acknowledgement may be late, and another thread may take the bytes: either sign will do. */
void peer_delivers(struct flow flow, task *run, intptr_t argument, int length) {
    int enough = unread_bytes(flow.fd) + length;
    peer_run(flow, run, argument);
    UNTIL(unread_bytes(flow.fd) >= enough || peer_run(flow, tell_queued, 0) == 0);
}

void await_arrival(struct flow flow, int length) {
    UNTIL(peer_run(flow, tell_unread, 0) >= length);
}
