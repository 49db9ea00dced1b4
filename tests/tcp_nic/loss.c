/* Long streams both ways at once, on a perfect link and on lossy ones. */
#include "support.h"

static void check_perfect(enum family family, enum role role) {
    transfer_on_ring(open_stream(family, role), 8 * MB);
}

SCENARIO(no_loss_ipv4_accepted, NICS | XDP_FOUR_QUEUES) { check_perfect(IPV4, ACCEPTING); }
SCENARIO(no_loss_ipv4_connected, NICS) { check_perfect(IPV4, CONNECTING); }
SCENARIO(no_loss_ipv6_accepted, NICS) { check_perfect(IPV6, ACCEPTING); }
SCENARIO(no_loss_ipv6_connected, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    check_perfect(IPV6, CONNECTING);
}
SCENARIO(no_loss_mapped_accepted, NICS) { check_perfect(DUAL_STACK, ACCEPTING); }
SCENARIO(no_loss_mapped_connected, NICS) { check_perfect(DUAL_STACK, CONNECTING); }

/* About 25 data segments are lost each way. */
static void transfer_with_loss(struct flow flow, int percent) {
    lose_percent(percent);
    transfer_on_ring(flow, 3 * MB / percent);
    on_router("nft list ruleset | grep -q 'counter packets [1-9]'");
    expect_stat(flow.fd, ".ring.retransmissions > 0");
}

static void check_lossy(enum family family, enum role role, int percent) {
    add_router();
    transfer_with_loss(open_stream(family, role), percent);
}

SCENARIO(one_percent_ipv4_accepted, NICS | XDP_FOUR_QUEUES) { check_lossy(IPV4, ACCEPTING, 1); }
SCENARIO(one_percent_ipv6_connected, NICS) { check_lossy(IPV6, CONNECTING, 1); }
SCENARIO(one_percent_mapped_connected, NICS) { check_lossy(DUAL_STACK, CONNECTING, 1); }
SCENARIO(five_percent_ipv4_connected, NICS) { check_lossy(IPV4, CONNECTING, 5); }
SCENARIO(five_percent_ipv6_accepted, NICS) { check_lossy(IPV6, ACCEPTING, 5); }
SCENARIO(five_percent_mapped_accepted, NICS) { check_lossy(DUAL_STACK, ACCEPTING, 5); }

SCENARIO(peer_without_sack_timestamps_or_scaling, NICS) {
    add_router();
    on_peer("cd /proc/sys/net/ipv4; echo 0 | tee tcp_sack tcp_timestamps tcp_window_scaling");
    struct flow flow = open_stream(IPV4, ACCEPTING);
    lose_at_router("meta length > 100", 1);
    transfer_on_ring(flow, MB);
    force_give_back(flow.fd, 0);
    transfer(flow, MB / 4);
}
