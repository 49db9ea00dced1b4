/* Both ends have the shim or neither has, and a bridge joins their network namespaces. */
#include "../support/scenario.h"

const struct ends ends = {
    .ipv4 = "10.9.0.1",
    .ipv6 = "fd09::1",
    .mapped = "::ffff:10.9.0.1",
    .peer_ipv4 = "10.9.0.2",
    .buffered = 100000,
    .flood = 30 << 20,
    .many = 26,
};

/* Only those with data, since keepalive probes go on while a flow is on the ring. */
long kernel_segments(void) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%s/net/netstat", getenv("RING_PEER_WITNESS"));
    return counter_in("/proc/net/netstat", "TCPOrigDataSent") + counter_in(path, "TCPOrigDataSent");
}

/* As on loopback, a send has crossed the bridge by the time that it returns. */
void await_arrival(struct flow flow UNUSED, int length UNUSED) {}
