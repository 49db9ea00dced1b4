/* SO_TIMESTAMPING for a stream's sends. */
#include "support.h"

SCENARIO(stream_sends_are_stamped, NICS) {
    const int ways[] = {NUMBERED_STAMPS | SOF_TIMESTAMPING_TX_SCHED, PLAIN_STAMPS};
    for (int way = 0; way < COUNT(ways); way++)
        for (enum family family = IPV4; family <= DUAL_STACK; family++) {
            struct flow flow = open_stream(family, CONNECTING);
            ask_for_send_stamps(flow.fd, ways[way]);
            warm_up_by(play_stamped, flow);
            check_send_stamps(flow);
            expect_no_segments();
        }
}

SCENARIO(stream_stamps_keep_their_ids_across_give_backs, NICS) {
    struct flow flow = borrowed_stream(IPV4, ACCEPTING);
    await_acknowledgement(flow.fd, 0);
    ask_for_send_stamps(flow.fd, NUMBERED_STAMPS | SOF_TIMESTAMPING_TX_ACK);
    for (int round = 0; round < 3; round++) {
        warm_up_by(play_stamped, flow);
        struct stamped_send last = send_stamped(flow.fd);
        await_acknowledgement(flow.fd, 0);
        force_give_back(flow.fd, 0);
        note("%s", take_stamps(flow.fd, last));
        peer_receives(flow, 5);
    }
}
