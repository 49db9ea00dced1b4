/* Both ends have the shim, and reach each other across the guest's veth pair. */
#include "../support/scenario.h"

const struct ends ends = {
    .ipv4 = "192.0.2.1",
    .ipv6 = "2001:db8::1",
    .mapped = "::ffff:192.0.2.1",
    .peer_ipv4 = "192.0.2.2",
    .buffered = 100000,
    .flood = 4 << 20,
    .many = 6,
};

long kernel_segments(void) { return tcp_counter("OutSegs"); }

/* Another thread may take the bytes, so the wait has to end without them. */
void peer_delivers(struct flow flow, task *run, intptr_t argument, int length) {
    int enough = unread_bytes(flow.fd) + length;
    peer_run(flow, run, argument);
    for (long deadline = now_ms() + 1000; unread_bytes(flow.fd) < enough && now_ms() < deadline;)
        sleep_ms(1);
}

void await_arrival(struct flow flow, int length) {
    UNTIL(peer_run(flow, tell_unread, 0) >= length);
}
