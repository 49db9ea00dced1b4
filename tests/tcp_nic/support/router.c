/* Loss and queues need a third party: a sender hears of what its own host drops or holds, and
 * steered frames skip the host's firewall and qdisc. */
#include "../support.h"

#include <sched.h>

static bool has_router;

static void leave_for_a_new_namespace(int unused_fd UNUSED, intptr_t unused UNUSED) {
    MUST(unshare(CLONE_NEWNET));
}

void add_router(void) {
    has_router = true;
    peer_run((struct flow){0}, leave_for_a_new_namespace, 0);
    /* The short timeout only makes the peer's recovery quick. */
    on_peer("cd /proc/sys/net; echo reno >ipv4/tcp_congestion_control;"
            "echo 0 >ipv6/conf/default/accept_dad;"
            "ip link add far0 index 21 gso_max_segs 1 type veth"
            "  peer name router0 index 22 netns \"$RING_PEER_NAMESPACE\";"
            "ip address add 10.9.1.2/24 dev far0; ip address add fd09:1::2/64 dev far0 nodad;"
            "ip link set far0 up;"
            "ip route add default via 10.9.1.1 rto_min 20ms;"
            "ip route add default via fd09:1::1 rto_min 20ms");
    on_router("cd /proc/sys/net; echo 1 >ipv4/ip_forward; echo 1 >ipv6/conf/all/forwarding;"
              "ip address add 10.9.1.1/24 dev router0;"
              "ip address add fd09:1::1/64 dev router0 nodad; ip link set router0 up");
    on_host("ip link set $RING_INTERFACE gso_max_segs 1;"
            "ip route add 10.9.1.0/24 via 10.9.0.2; ip route add fd09:1::/64 via fd09::2");
}

const char *remote_ip(enum family family) {
    static const char *const far[] = {"10.9.1.2", "fd09:1::2", "::ffff:10.9.1.2"};
    return has_router ? far[family] : peer_ip(family);
}

void on_router(const char *command) {
    on_peer("nsenter --net=\"$RING_PEER_NAMESPACE\" sh -e <<'END'\n%s\nEND", command);
}

static void filter(const char *exemptions, const char *match) {
    char command[512];
    snprintf(command, sizeof command,
             "nft 'flush ruleset; table inet test { chain passing {"
             " type filter hook forward priority 0; %s meta l4proto tcp %s counter drop; }; }'",
             exemptions, match);
    on_router(command);
}

void drop_at_router(const char *match) { filter("", match); }

void heal_router(void) { on_router("nft flush ruleset"); }

/* A few packets a second always pass each way, so chance cannot make three timeouts in a row. */
void lose_at_router(const char *match, int percent) {
    char share[128];
    snprintf(share, sizeof share, "%s numgen random mod 100 < %d", match, percent);
    filter("iifname router0 limit rate 3/second accept;"
           "oifname router0 limit rate 3/second accept;",
           share);
}

void lose_percent(int percent) { lose_at_router("meta length != 53 meta length != 73", percent); }

void enter_host(void) {
    int namespace = MUST(open(setting("RING_HOST_NAMESPACE"), O_RDONLY | O_CLOEXEC));
    MUST(setns(namespace, CLONE_NEWNET));
    MUST(close(namespace));
}
