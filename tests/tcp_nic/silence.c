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
