/* The peer is across a veth pair, so a send may return before its bytes have arrived. */
#include "../support.h"

const struct ends ends = {
    .ipv4 = "10.9.0.1",
    .ipv6 = "fd09::1",
    .mapped = "::ffff:10.9.0.1",
    .peer_ipv4 = "10.9.0.2",
    .buffered = 100000,
    .flood = 16 << 20,
};

long kernel_segments(void) { return tcp_counter("InSegs") + tcp_counter("OutSegs"); }

/* An interface's AF_XDP ring belongs to the first process that borrows a flow. */
bool can_borrow(void) {
    static pid_t first;
    first = first ? first : getpid();
    return is_under_shim() && (first == getpid() || !is_ring("xdp"));
}

int queued_bytes(int fd) {
    int count;
    MUST(ioctl(fd, SIOCOUTQ, &count));
    return count;
}

static void tell_queued(int fd, intptr_t unused UNUSED) { peer_answer(queued_bytes(fd)); }

static void tell_unread(int fd, intptr_t unused UNUSED) { peer_answer(unread_bytes(fd)); }

/* The acknowledgement may be delayed, and another thread may take the bytes: either sign will do.
 */
void peer_delivers(struct flow flow, task *run, intptr_t argument, int length) {
    int enough = unread_bytes(flow.fd) + length;
    peer_run(flow, run, argument);
    UNTIL(unread_bytes(flow.fd) >= enough || peer_run(flow, tell_queued, 0) == 0);
}

void await_arrival(struct flow flow, int length) {
    UNTIL(peer_run(flow, tell_unread, 0) >= length);
}
