/* Puts bonds and VLANs on the NICs. */
#include "support.h"

const char *host_top = "$RING_INTERFACE", *peer_top = "$RING_PEER_INTERFACE";

void accelerate_only(const char *interface) { run_with("ACCEL_XDP", interface); }

/* `commands` are for `ip -batch`, and make the device `top`. */
static void stack(bool is_host, const char *commands, const char *top) {
    const char **below = is_host ? &host_top : &peer_top;
    run_command(is_host, false,
                "ip -batch - <<EOF\n"
                "route delete 224.0.0.0/4\n"
                "address delete 10.9.0.%4$d/24 dev %1$s\n"
                "address delete fd09::%4$d/64 dev %1$s\n"
                "%2$s\n"
                "address add 10.9.0.%4$d/24 dev %3$s\n"
                "address add fd09::%4$d/64 dev %3$s nodad\n"
                "link set %3$s up\n"
                "route add 224.0.0.0/4 dev %3$s\n"
                "EOF",
                *below, commands, top, is_host ? 1 : 2);
    *below = top;
    if (is_host)
        MUST(setenv("RING_INTERFACE", top, true));
}

static void join_ports(bool is_host, const char *type, const char *options) {
    char commands[512];
    snprintf(commands, sizeof commands,
             "link add bond0 type %1$s %2$s\n"
             "link set %3$s down\nlink set %3$s master bond0\nlink set %3$s up\n"
             "link set %4$s down\nlink set %4$s master bond0\nlink set %4$s up",
             type, options, is_host ? host_top : peer_top,
             is_host ? "$RING_SECOND_INTERFACE" : "$RING_SECOND_PEER_INTERFACE");
    stack(is_host, commands, "bond0");
}

void await_ports(void) {
    UNTIL(number_from("awk '/^Slave Interface/ { ports = 1 }"
                      "  ports && /^MII Status: / && $3 != \"up\" { n++ }"
                      "  /port state: / && $3 != 63 { n++ }"
                      "  END { print n + 0 }' /proc/net/bonding/bond0") == 0);
}

void add_bond(const char *options, const char *peer_type) {
    join_ports(true, "bond miimon 20", options);
    bool is_bond = strcmp(peer_type, "bond") == 0;
    join_ports(false, is_bond ? "bond miimon 20" : peer_type, is_bond ? options : "");
    await_ports();
}

void add_vlan(void) {
    char commands[128];
    for (int is_host = 0; is_host < 2; is_host++) {
        snprintf(commands, sizeof commands, "link add vlan5 link %s type vlan id 5",
                 is_host ? host_top : peer_top);
        stack(is_host, commands, "vlan5");
    }
}

void add_bridge(void) {
    stack(true, "link add bridge0 type bridge\nlink set $RING_INTERFACE master bridge0", "bridge0");
}
