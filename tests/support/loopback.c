/* Both ends are on one host, and both have the shim or neither has. */
#include "scenario.h"

const struct ends ends = {
    .ipv4 = "127.0.0.1",
    .ipv6 = "::1",
    .mapped = "::ffff:127.0.0.1",
    .peer_ipv4 = "127.0.0.1",
    .buffered = 1 << 20,
    .flood = 300 << 20,
    .many = 26,
};

long kernel_segments(void) { return tcp_counter("OutSegs"); }

void await_arrival(struct flow flow UNUSED, int length UNUSED) {}
