/* VLAN interfaces, and frames of other VLANs. suite.sh checks that the NIC gets its settings back.
 */
#include "support.h"

#include <sched.h>

/* Gives VLAN 6 to a namespace of its own, with the addresses that this end has. */
static void add_twin(bool is_host, const char *device) {
    run_command(is_host, false,
                "twin=$RING_DIRECTORY/twin%1$d; touch $twin; unshare --net=$twin true;"
                "ip link add vlan6 link %2$s netns $twin type vlan id 6;"
                "nsenter --net=$twin ip -batch - <<EOF\n"
                "address add 10.9.0.%1$d/24 dev vlan6\nlink set vlan6 up\nEOF",
                is_host ? 1 : 2, device);
}

/* It has the addresses and ports of a flow of the host's. */
static void open_twin(int host_port, intptr_t is_host) {
    char path[256];
    snprintf(path, sizeof path, "%s/twin%d", setting("RING_DIRECTORY"), is_host ? 1 : 2);
    int usual = MUST(open("/proc/thread-self/ns/net", O_RDONLY));
    MUST(setns(MUST(open(path, O_RDONLY)), CLONE_NEWNET));
    struct address ends[] = {address_of(peer_ip(IPV4), host_port + 1),
                             address_of(host_ip(IPV4), host_port)};
    int fd = bound_socket(ends[is_host], 0);
    MUST(connect(fd, &ends[!is_host].any, ends[!is_host].length));
    MUST(setns(usual, CLONE_NEWNET));
    peer_answer(fd);
}

static void check_other_vlan(const char *host_device, const char *peer_device) {
    add_twin(true, host_device);
    add_twin(false, peer_device);
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED), port = {-1, local_port(flow.fd)};
    struct flow listener = {-1, peer_run(port, open_twin, true)};
    struct flow sender = {-1, peer_run(port, open_twin, false)};
    for (int length = 72; length <= 1472; length += 700) {
        peer_run(sender, send_sized, length);
        peer_run(listener, check_sized, length);
        expect_still_borrowed(flow);
    }
}

/* A NIC that strips tags would have the program take them for the untagged flow's. */
SCENARIO(untagged_ring_takes_no_vlans_frames, 0) {
    attach();
    check_other_vlan(host_top, peer_top);
}

static void check_vlan(void) {
    const char *host_device = host_top, *peer_device = peer_top;
    add_vlan();
    attach();
    start_bystander(1500);
    check_traffic();
    check_other_vlan(host_device, peer_device);
    finish_bystander();
}

SCENARIO(vlan_on_a_nic, 0) {
    accelerate_only("vlan5");
    check_vlan();
}

/* The second port is the one that strips tags. */
SCENARIO(vlan_on_a_bond, 0) {
    accelerate_only("vlan5");
    add_bond("mode active-backup", "bridge");
    on_host("ip link set bond0 type bond primary $RING_SECOND_INTERFACE");
    check_vlan();
    check_failovers(4);
}
