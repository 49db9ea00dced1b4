/* Verbs devices that lack features, run out of room or fail, as the model NIC plays them. */
#include "support.h"

static void works_without(const char *features) {
    run_with("MODEL_NIC_REFUSE", features);
    on_every_flow(trade_words);
}

SCENARIO(without_an_extended_cq, MODEL) { works_without("extended-cq"); }

SCENARIO(without_flow_tags, MODEL) { works_without("flow-tags"); }

SCENARIO(without_tags_in_rules, MODEL) { works_without("rule-tags"); }

SCENARIO(without_timestamps, MODEL) { works_without("timestamps"); }

SCENARIO(without_offloads, MODEL) { works_without("checksums,inline,dont-trap,wall-clock"); }

static void falls_back_without(const char *features, const char *reason) {
    run_with("MODEL_NIC_REFUSE", features);
    expect_new_flow_on_kernel(reason);
}

SCENARIO(without_raw_packets, MODEL) { falls_back_without("raw-qp", "no_raw_packets"); }

SCENARIO(too_little_locked_memory, MODEL) { falls_back_without("memory=65536", "memlock_limit"); }

SCENARIO(without_ipv6_rules, MODEL) {
    run_with("MODEL_NIC_REFUSE", "ipv6-rules");
    expect_fallback(play_inward, open_datagrams(IPV6, CONNECTED), "rule_refused");
    borrowed_datagrams(IPV4, CONNECTED);
}

SCENARIO(full_rule_table, MODEL) {
    run_with("MODEL_NIC_REFUSE", "rules=1");
    struct flow first = borrowed_datagrams(IPV4, CONNECTED);
    expect_fallback(play_inward, open_datagrams(IPV4, CONNECTED), "rule_refused");
    borrow(first);
}

/* The loader stops at the first file of that name, even if it is no library. */
SCENARIO(without_libibverbs, MODEL) {
    on_host("touch \"$RING_DIRECTORY/libibverbs.so.1\"");
    run_with("LD_LIBRARY_PATH", setting("RING_DIRECTORY"));
    expect_new_flow_on_kernel("no_verbs_library");
}

/* It needs 802.1Q, so soft-roce.sh runs it. */
SCENARIO(new_vlan_ends_the_ring, 0) {
    /* That kernel drops what is sent while the qdisc is added, which the model would do later. */
    on_host("tc qdisc add dev $RING_INTERFACE clsact");
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    on_host("ip link add link $RING_INTERFACE name tagged type vlan id 5");
    expect_fallback(play_both_ways, flow, "interface_unsuitable");
}

static void echo_if_any(int fd, intptr_t unused UNUSED) {
    for (int number; has_input_within(fd, NAP_MS);) {
        receive_bytes(fd, &number, sizeof number);
        send_bytes(fd, &number, sizeof number);
    }
}

/* A failing device may lose datagrams, but may not double, reorder or keep losing them. */
static struct flow outlive(const char *injection) {
    enum { ROUNDS = 1500 };
    run_with("MODEL_NIC_INJECT", injection);
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    /* One way at a time, or one could use up the device's frames while the other still waits. */
    borrow_by(play_outward, flow);
    borrow_by(play_inward, flow);
    int sent = 0, latest = -1;
    UNTIL(latest >= ROUNDS && latest == sent - 1) {
        peer_start(flow, echo_if_any, 0);
        while (send_bytes(flow.fd, &sent, sizeof sent), sent++, has_input_within(flow.fd, NAP_MS)) {
            int number;
            receive_bytes(flow.fd, &number, sizeof number);
            REQUIRE(number > latest);
            if ((latest = number) >= ROUNDS)
                break;
        }
        peer_join();
        for (int number; has_input_within(flow.fd, 0); latest = number) {
            receive_bytes(flow.fd, &number, sizeof number);
            REQUIRE(number > latest);
        }
    }
    trade_words(flow);
    return flow;
}

SCENARIO(receive_error, MODEL) {
    expect_fallback(play_both_ways, outlive("receive-error=1000"), "device_failed");
}

SCENARIO(send_error, MODEL) {
    expect_fallback(play_both_ways, outlive("send-error=1000"), "device_failed");
}

SCENARIO(fatal_event, MODEL) {
    expect_fallback(play_both_ways, outlive("device-fatal=2000"), "device_failed");
}

SCENARIO(port_goes_down, MODEL) {
    expect_fallback(play_both_ways, outlive("port-down=2000"), "link_down");
}

SCENARIO(send_is_not_posted, MODEL) { play_both_ways(outlive("post-send=1000")); }

SCENARIO(receive_is_not_posted, MODEL) {
    run_with("MODEL_NIC_INJECT", "post-receive=100");
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    for (int batch = 0; batch < 300; batch++) {
        play_both_ways(flow);
        sleep_ms(1);
    }
}

static uint64_t low_numbers_in_use(void) {
    uint64_t used = 0;
    for (int fd = 0; fd < 64; fd++)
        used |= (uint64_t)(fcntl(fd, F_GETFD) >= 0) << fd;
    return used;
}

SCENARIO(library_keeps_no_low_descriptor, MODEL) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    uint64_t before = low_numbers_in_use();
    borrow(flow);
    UNTIL(low_numbers_in_use() == before)
    sleep_ms(1);
    expect_still_borrowed(flow);
}
