/* A peer that stops answering while bytes are unacknowledged. */
#include "support.h"

SCENARIO(user_timeout_finds_a_silent_peer, NICS) {
    struct flow flow = open_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 100);
    warm_up(flow);
    peer_run(flow, await_acknowledgement, 0);
    peer_run(flow, drop_input, EVERYTHING);
    send_text(flow.fd, (intptr_t) "never acknowledged");
    await_events(flow.fd, POLLIN);
    note_readiness(flow.fd);
    read_once(flow.fd, 0);
}

/* Both limits are well within the scenario's patience, and far below the default of 15 minutes. */
static void send_into_silence(struct flow flow) {
    warm_up(flow);
    peer_run(flow, await_acknowledgement, 0);
    peer_run(flow, drop_input, EVERYTHING);
    long start = now_ms();
    UNTIL(send(flow.fd, "x", 1, MSG_NOSIGNAL) == -1);
    note("%s, and %s", strerror(errno), now_ms() - start >= 1000 ? "not early" : "early");
}

SCENARIO(user_timeout_ends_a_steady_sender, NICS) {
    struct flow flow = open_stream(IPV6, CONNECTING);
    set_option(flow.fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 2000);
    send_into_silence(flow);
}

SCENARIO(retry_limit_ends_a_steady_sender, NICS) {
    on_host("echo 2 >/proc/sys/net/ipv4/tcp_retries2");
    send_into_silence(open_flow());
}
