/* Borrows and give-backs with bytes in every queue, while the peer keeps sending. */
#include "support.h"

enum { BACKLOG = 20000 };

enum { UNREAD = 1, UNACKNOWLEDGED = 2, UNSENT = 4 };

static void check_give_back(enum family family, enum role role, int queues) {
    struct flow flow = open_stream(family, role);
    struct stream stream = start_chatter(flow);
    int backlog = queues & UNREAD ? BACKLOG : 0;
    read_until_borrowed(&stream, backlog);
    if (queues & UNACKNOWLEDGED) {
        peer_run(flow, drop_input, ALL_DATA);
        send_next(&stream, 5000);
        peer_run(flow, await_drop, 0);
    }
    if (queues & UNSENT) {
        set_chatter_reading(false);
        fill(&stream);
    }
    force_give_back(flow.fd, 0);
    SHOW(unread_bytes(flow.fd) >= backlog);
    if (queues != UNREAD)
        SHOW(queued_bytes(flow.fd) > 0);

    peer_run(flow, drop_input, NOTHING);
    set_chatter_reading(true);
    send_next(&stream, IN_FLIGHT);
    await_acknowledgement(flow.fd, 0);
    read_until_borrowed(&stream, backlog);
    send_next(&stream, IN_FLIGHT);
    expect_stat(flow.fd, ".give_backs >= 1 and .borrows >= 2");
    end_chatter(&stream);
}

SCENARIO(give_back_unread, NICS) { check_give_back(IPV4, ACCEPTING, UNREAD); }
SCENARIO(give_back_unacknowledged, NICS) { check_give_back(IPV4, CONNECTING, UNACKNOWLEDGED); }
SCENARIO(give_back_unsent, NICS) { check_give_back(IPV4, ACCEPTING, UNSENT); }

enum { ALL = UNREAD | UNACKNOWLEDGED | UNSENT };

SCENARIO(give_back_all_ipv4_accepted, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    check_give_back(IPV4, ACCEPTING, ALL);
}
SCENARIO(give_back_all_ipv6_connected, NICS) { check_give_back(IPV6, CONNECTING, ALL); }
SCENARIO(give_back_all_mapped_accepted, NICS) { check_give_back(DUAL_STACK, ACCEPTING, ALL); }
SCENARIO(give_back_all_mapped_connected, NICS) { check_give_back(DUAL_STACK, CONNECTING, ALL); }

SCENARIO(busy_while_the_kernel_has_unacknowledged_bytes, NICS) {
    /* So that the ring is open, and nothing else delays the borrow. */
    borrowed_flow();
    struct flow flow = open_stream(IPV4, CONNECTING);
    peer_run(flow, drop_input, ALL_DATA);
    struct stream stream = start_chatter(flow);
    for (int call = 0; call < 200; call++) {
        send_next(&stream, 100);
        receive_next(&stream, 1000);
    }
    peer_run(flow, drop_input, NOTHING);
    read_until_borrowed(&stream, 0);
    send_next(&stream, IN_FLIGHT);
    end_chatter(&stream);
}

/* Gives back straight after a send, so the bytes are at every stage of their way. */
static void give_back_often(struct flow flow, int count) {
    struct stream stream = start_chatter(flow);
    unsigned seed = 1;
    /* On a busy machine a flow may have gone back by itself, so ask how many there were. */
    for (int done = 0, round = 0; done < count; round++) {
        if (round == 3)
            fail("only %d give-backs were counted, after more than %d", done, count);
        for (; done < count; done++) {
            read_until_borrowed(&stream, rand_r(&seed) % 3000);
            send_next(&stream, 1 + rand_r(&seed) % (done % 16 ? 8000 : 200000));
            force_give_back(flow.fd, 0);
        }
        if (is_under_shim())
            done = socket_stat(flow.fd, ".give_backs");
    }
    end_chatter(&stream);
}

SCENARIO(thousand_give_backs, NICS) {
    run_with("ACCEL_BORROW_AFTER", "0");
    give_back_often(open_stream(IPV4, ACCEPTING), 1000);
}

SCENARIO(give_backs_under_loss, NICS) {
    run_with("ACCEL_BORROW_AFTER", "0");
    add_router();
    struct flow flow = open_stream(IPV6, CONNECTING);
    lose_percent(2);
    give_back_often(flow, 60);
}

SCENARIO(listener_accepts_across_a_give_back, NICS) {
    int listener = listen_on(ends.ipv4);
    for (int i = 0; i < 3; i++) {
        struct flow flow = open_flow_from(MUST(dup(listener)), ends.ipv4);
        warm_up(flow);
        force_give_back(flow.fd, 0);
        exchange(flow);
        SHOW(port_of(flow.fd) == port_of(listener));
        SHOW(get_option(flow.fd, SOL_SOCKET, SO_REUSEADDR));
    }
}
