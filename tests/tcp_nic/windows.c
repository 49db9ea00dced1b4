/* A reader that stalls until the window is zero. */
#include "support.h"

/* Long enough for a probe of the window. */
enum { STALL_MS = 500 };

static void fill_and_tell(int fd, intptr_t unused UNUSED) {
    /* A small buffer keeps the test short. */
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 100000);
    struct stream stream = {.fd = fd};
    fill(&stream);
    peer_answer(stream.sent);
}

static long fill_from_host(struct flow flow) {
    struct stream stream = {.fd = flow.fd};
    fill(&stream);
    return stream.sent;
}

static void drain(int fd, intptr_t length) { receive_next(&(struct stream){.fd = fd}, length); }

static bool stall_the_peer(struct flow flow) {
    long sent = fill_from_host(flow);
    sleep_ms(STALL_MS);
    peer_run(flow, drain, sent);
    return true;
}

static bool stall_the_host(struct flow flow) {
    long sent = peer_run(flow, fill_and_tell, 0);
    sleep_ms(STALL_MS);
    drain(flow.fd, sent);
    return true;
}

SCENARIO(peer_stalls, NICS) { attempt_on_ring(stall_the_peer, open_stream(IPV4, ACCEPTING)); }

SCENARIO(host_stalls, NICS) { attempt_on_ring(stall_the_host, open_stream(IPV6, CONNECTING)); }

static void read_what_is_there(int fd, intptr_t unused UNUSED) {
    struct stream stream = {.fd = fd};
    while (try_receiving(&stream, MB))
        continue;
    peer_answer(stream.received);
}

static void read_the_rest(int fd, intptr_t total) {
    struct stream stream = {fd, 0, *(long *)peer_shared()};
    receive_next(&stream, total - stream.received);
}

/* Only a probe can tell the host that the window has opened. */
static bool lose_the_window_update(struct flow flow) {
    long sent = fill_from_host(flow);
    drop_at_router("iifname router0");
    long received = peer_run(flow, read_what_is_there, 0);
    heal_router();
    *(long *)peer_shared() = received;
    peer_run(flow, read_the_rest, sent);
    return true;
}

SCENARIO(window_update_is_lost, NICS) {
    add_router();
    attempt_on_ring(lose_the_window_update, open_stream(IPV4, CONNECTING));
}

SCENARIO(give_back_with_both_windows_closed, NICS) {
    struct flow flow = borrowed_flow();
    long inward = peer_run(flow, fill_and_tell, 0), outward = fill_from_host(flow);
    force_give_back(flow.fd, 0);
    expect_stat(flow.fd, ".give_backs >= 1");
    drain(flow.fd, inward);
    peer_run(flow, drain, outward);
    transfer_on_ring(flow, MB);
}
