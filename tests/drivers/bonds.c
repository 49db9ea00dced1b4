/* Bonds, and stacked devices that stay on the kernel. */
#include "support.h"

/* The peer is a switch. FAILOVERS sets their number. */
SCENARIO(active_backup, 0) {
    accelerate_only("bond0");
    add_bond("mode active-backup", "bridge");
    attach();
    start_bystander(1500);
    check_traffic();
    finish_bystander();
    check_failovers(atoi(getenv("FAILOVERS") ?: "4"));
}

static long frames_on(const char *port, const char *direction) {
    char file[64];
    snprintf(file, sizeof file, "statistics/%s_packets", direction);
    return link_number(port, file);
}

SCENARIO(link_aggregation, 0) {
    accelerate_only("bond0");
    const char *ports[] = {setting("RING_INTERFACE"), setting("RING_SECOND_INTERFACE")};
    add_bond("mode 802.3ad lacp_rate fast xmit_hash_policy layer3+4", "bond");
    attach();
    start_bystander(1500);
    check_traffic();
    finish_bystander();
    /* The hash of the ports decides, so flows are added until each way has used each port. */
    bool is_used[2][2] = {0};
    UNTIL(is_used[0][0] && is_used[0][1] && is_used[1][0] && is_used[1][1]) {
        struct flow flow = borrowed_stream(IPV4, ACCEPTING);
        long before[2][2];
        for (int i = 0; i < 4; i++)
            before[i / 2][i % 2] = frames_on(ports[i / 2], i % 2 ? "rx" : "tx");
        expect_on_ring(flow);
        for (int i = 0; i < 4; i++)
            is_used[i / 2][i % 2] |=
                frames_on(ports[i / 2], i % 2 ? "rx" : "tx") - before[i / 2][i % 2] >= 32;
    }
}

static void expect_unsuitable(void) {
    expect_refusal(open_flow(), "interface_unsuitable");
    expect_new_flow_on_kernel("interface_unsuitable");
    on_host("! ip link | grep xdp");
}

SCENARIO(other_bond_stays_on_the_kernel, 0) {
    accelerate_only("bond0");
    add_bond("mode balance-xor", "bond");
    expect_unsuitable();
}

/* A port's GRO merges segments, which the generic hook on the bridge could not prevent. */
SCENARIO(bridge_stays_on_the_kernel, 0) {
    accelerate_only("bridge0");
    add_bridge();
    expect_unsuitable();
    transfer(open_flow(), MB / 4);
}
