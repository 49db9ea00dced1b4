/* TCP and UDP under each kind of rule that a host can have. Group A's way in is barred, and group
 * B's way out. The free group has to stay accelerated beside them. */
#include "support.h"

#define EACH_FAMILY(commands)                                                                      \
    "each() { v=$1 ip=$2 a=$3 b=$4 spare=$5 host=$6 alias=$7; " commands "; };"                    \
    "each '' ip $A4 $B4 $SPARE4 $HOST4 $ALIAS4; each 6 ip6 $A6 $B6 $SPARE6 $HOST6 $ALIAS6"

/* The rules are there before the first socket. */
static void obey_from_the_start(const char *add, const char *remove) {
    note("-- from the start");
    on_host("%s", add);
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(FREE);
    note_lanes(EVERY_GROUP);
    close_lanes(RULED);
    on_host("%s", remove);
}

static void obey_later(const char *add, const char *remove, int borrowed_again) {
    note("-- added during traffic");
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(EVERY_GROUP);
    change_rules(add);
    note_lanes(EVERY_GROUP);
    borrow_lanes(FREE);
    note("-- removed");
    on_host("%s", remove);
    await_streams();
    borrow_lanes(borrowed_again);
}

static void obey(const char *add, const char *remove) {
    obey_from_the_start(add, remove);
    obey_later(add, remove, EVERY_GROUP);
}

/* Neighbour discovery has to pass. */
static const char nftables_drops[] =
    "nft \"table inet test {"
    " chain arriving { type filter hook input priority 0; meta l4proto != { tcp, udp } accept;"
    "  ip saddr $A4 drop; ip6 saddr $A6 drop; };"
    " chain leaving { type filter hook output priority 0; meta l4proto != { tcp, udp } accept;"
    "  ip daddr $B4 drop; ip6 daddr $B6 drop; }; }\"";
static const char no_nftables[] = "nft flush ruleset";

SCENARIO(nftables_drop, NICS | LOCAL) {
    prepare_traffic();
    obey(nftables_drops, no_nftables);
}

/* On a host with no rules nothing had to be proved. */
SCENARIO(first_rule_of_a_host, NICS | LOCAL) {
    prepare_traffic();
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(EVERY_GROUP);
    change_rules(nftables_drops);
    if (!is_ring("local"))
        expect_stream_reasons(RULED, "not_admitted|rules_changed");
    note_lanes(EVERY_GROUP);
    borrow_lanes(FREE);
}

SCENARIO(flow_says_that_it_waits_after_a_change, NICS) {
    struct flow stream = borrowed_flow(), datagrams = borrowed_datagrams(IPV4, CONNECTED);
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0; }; }'");
    await_reason(stream.fd, "rules_changed");
    await_reason(datagrams.fd, "rules_changed");
    transfer_on_ring(stream, MB);
}

/* A lane is borrowed one way before the other end has sent anything. */
SCENARIO(first_answer_takes_effect_as_a_change_does, NICS) {
    prepare_traffic();
    on_host(
        "nft \"table inet test { chain answered { meta l4proto udp ct state established drop; };"
        " chain arriving { type filter hook input priority 0;"
        "  ip saddr $A4 jump answered; ip6 saddr $A6 jump answered; };"
        " chain leaving { type filter hook output priority 0;"
        "  ip daddr $B4 jump answered; ip6 daddr $B6 jump answered; }; }\"");
    open_lanes(EVERY_GROUP, 0);
    borrow_from_openers();
    await_first_answers();
    note_lanes(EVERY_GROUP);
}

SCENARIO(nftables_drop_with_no_privilege, LOCAL | BARE_PRELOAD) {
    prepare_traffic();
    drop_privileges();
    obey(nftables_drops, no_nftables);
}

static void expect_no_byte(int fd, intptr_t sends) {
    char byte;
    if (sends)
        MUST(send(fd, "?", 1, MSG_DONTWAIT));
    if (has_input_within(fd, 1) || recv(fd, &byte, 1, MSG_DONTWAIT) >= 0)
        fail("a byte has passed the rule");
}

/* The handshake is all that the kernel has carried, and empty reads may have paired the ends. */
SCENARIO(rule_before_the_first_byte, NICS | LOCAL) {
    enum { ROUNDS = 200 };
    prepare_traffic();
    struct flow flows[] = {open_stream(IPV4, ACCEPTING), open_stream(IPV6, ACCEPTING)};
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto tcp drop; }; chain leaving { type filter hook output priority 0;"
            " meta l4proto tcp drop; }; }'");
    for (int round = 0; round < ROUNDS; round++) {
        expect_no_byte(flows[round % 2].fd, round >= ROUNDS / 2);
        peer_run(flows[round % 2], expect_no_byte, round >= ROUNDS / 2);
    }
    note("no byte passes");
}

#define LEGACY(action)                                                                             \
    EACH_FAMILY("for p in tcp udp; do ip${v}tables-legacy " action " INPUT -p $p -s $a -j DROP;"   \
                " ip${v}tables-legacy " action " OUTPUT -p $p -d $b -j DROP; done")

SCENARIO(legacy_iptables_drop, NICS) {
    prepare_traffic();
    obey(LEGACY("-A"), LEGACY("-D"));
}

SCENARIO(first_legacy_table_of_a_host, NICS) {
    prepare_traffic();
    obey_later(LEGACY("-A"), LEGACY("-D"), EVERY_GROUP);
}

#define POLICIES(action)                                                                           \
    EACH_FAMILY("for p in tcp udp; do echo xfrm policy add src $a proto $p dir in " action ";"     \
                " echo xfrm policy add dst $b proto $p dir out " action "; done | ip -batch -")
static const char no_policies[] = "ip xfrm policy flush";

SCENARIO(ipsec_blocks, NICS | LOCAL | NEEDS_ROOT) {
    prepare_traffic();
    /* Loopback is exempt by default. */
    on_host("cd /proc/sys/net/ipv4/conf/lo; echo 0 >disable_xfrm; echo 0 >disable_policy");
    obey(POLICIES("action block"), no_policies);
}

/* With no keys, nothing can leave, and what arrives in clear is refused. */
SCENARIO(ipsec_requires_esp, NICS) {
    prepare_traffic();
    obey(POLICIES("tmpl proto esp mode transport"), no_policies);
}

#define AT_PEER "nsenter --net=$RING_PEER_NAMESPACE "

#define PROTECT(far)                                                                               \
    EACH_FAMILY("for p in tcp udp; do esp='tmpl proto esp mode transport';" AT_PEER                \
                "ip xfrm policy add src " far " proto $p dir out $esp;"                            \
                " ip xfrm policy add dst " far " proto $p dir out $esp;"                           \
                " ip xfrm policy add src " far " proto $p dir in $esp; done")

static long clear_packets(const char *group) {
    return number_from(AT_PEER "nft --json list counter inet wire %s |"
                               "jq '.nftables[1].counter.packets'",
                       group);
}

/* It names no ring, since it needs a kernel with ESP: see README.md. */
SCENARIO(real_esp, 0) {
    prepare_traffic();
    on_host("%s", EACH_FAMILY(
                      "for far in $a $b; do for ends in \"$host dst $far\" \"$far dst $host\";"
                      " do echo xfrm state add src $ends proto esp spi $((1000 + (spi += 1)))"
                      "  mode transport enc 'cbc(aes)' 0x$(printf %032d 1); done; done"
                      " >$RING_DIRECTORY/keys;"
                      "ip -batch $RING_DIRECTORY/keys;" AT_PEER "ip -batch $RING_DIRECTORY/keys"));
    on_peer("nft \"table inet wire { counter a {}; counter b {};"
            " chain arriving { type filter hook prerouting priority 0;"
            "  meta l4proto != { tcp, udp } accept; meta ipsec exists accept;"
            "  ip daddr $A4 counter name a; ip6 daddr $A6 counter name a;"
            "  ip daddr $B4 counter name b; ip6 daddr $B6 counter name b; }; }\"");
    note("-- group A, from the start");
    on_host("%s", PROTECT("$a"));
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(FREE | GROUP_B);
    note_lanes(EVERY_GROUP);

    note("-- group B, during traffic");
    change_rules(PROTECT("$b"));
    long before = clear_packets("b");
    REQUIRE(before > 0);
    await_streams();
    note_lanes(EVERY_GROUP);
    borrow_lanes(FREE);
    REQUIRE(clear_packets("a") == 0 && clear_packets("b") == before);
    note("nothing that a policy protects has left in clear");
}

static void add_dead_end(void) {
    on_host("ip link add dead type veth peer name end; ip link set dead up; ip link set end up");
}

/* A redirection stands in for the drop action, which some kernels lack. */
SCENARIO(tc_filters, NICS) {
    prepare_traffic();
    add_dead_end();
    obey("tc qdisc add dev $RING_INTERFACE clsact;" EACH_FAMILY(
             "for p in 6 17; do for way in \"ingress src $a\" \"egress dst $b\"; do"
             " echo filter add dev $RING_INTERFACE ${way%% *} protocol ip${v:+v6} prio 1$v u32"
             "  match $ip protocol $p 0xff match $ip ${way#* }"
             "  action mirred egress redirect dev dead; done; done | tc -batch -"),
         "tc qdisc del dev $RING_INTERFACE clsact");
}

#define RP_FILTER(value) "echo " #value " | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null"

/* The peer could not ask for our address past the filter. */
static void prepare_reverse_paths(void) {
    prepare_traffic();
    add_dead_end();
    on_host(RP_FILTER(0));
    on_peer(
        "ip neighbour replace $HOST4 dev $RING_PEER_INTERFACE lladdr $(nsenter "
        "--net=$RING_HOST_NAMESPACE ip -json link show $RING_INTERFACE | jq -r '.[0].address')");
}

#define DETOUR                                                                                     \
    "ip route add $A4 dev dead; ip neighbour replace $A4 dev dead lladdr 02:00:00:00:00:01"

SCENARIO(reverse_path_leads_elsewhere, NICS) {
    prepare_reverse_paths();
    on_host(RP_FILTER(1));
    obey_from_the_start(DETOUR, "ip route del $A4 dev dead");
    /* A stream that has been routed through an interface with no ring stays on the kernel. */
    obey_later(DETOUR, "ip route del $A4 dev dead", EVERY_GROUP | ONLY_UDP);
}

SCENARIO(reverse_path_filter_is_turned_on, NICS) {
    prepare_reverse_paths();
    on_host(DETOUR);
    open_lanes(FREE | GROUP_A, 0);
    borrow_lanes(FREE);
    note_lanes(GROUP_A);
    /* Linux keeps a connected socket's route, and with it the old verdict. */
    change_rules(RP_FILTER(1) "; ip route flush cache");
    note_lanes(FREE | GROUP_A);
    borrow_lanes(FREE);
}

static const char translating_table[] =
    "nft 'table inet test {"
    " chain arriving { type nat hook prerouting priority -100; };"
    " chain sending { type nat hook output priority -100; };"
    " chain leaving { type nat hook postrouting priority 100; }; }';";

/* Connections that are older than a rule stay as they are, and on their ring. */
static void translate(const char *rules, int to_alias) {
    prepare_traffic();
    on_host("%s %s", translating_table, rules);
    open_lanes(EVERY_GROUP, to_alias);
    borrow_lanes(FREE);
    note_lanes(EVERY_GROUP);
    close_lanes(RULED);

    note("-- added during traffic");
    on_host("nft flush table inet test; nft add rule inet test leaving ct state invalid drop");
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(EVERY_GROUP);
    change_rules(rules);
    note_lanes(EVERY_GROUP);
    borrow_lanes(EVERY_GROUP);
}

SCENARIO(destination_nat, NICS) {
    translate(EACH_FAMILY("nft \"add rule inet test arriving $ip saddr $a dnat $ip to $host;"
                          " add rule inet test sending $ip daddr $b dnat $ip to $spare\""),
              GROUP_A);
}

SCENARIO(source_nat_and_masquerade, NICS) {
    translate(EACH_FAMILY("nft \"add rule inet test leaving $ip daddr $a snat $ip to $alias;"
                          " add rule inet test leaving $ip daddr $b meta l4proto { tcp, udp }"
                          "  masquerade to :6000\""),
              0);
}

SCENARIO(use_os_with_an_address_governs_a_wildcard_listener, NICS) {
    run_with("ACCEL_RULES", "use os tcp_server 10.9.0.1:*");
    expect_refusal(open_stream(IPV4, ACCEPTING), "excluded_by_rule");
    expect_refusal(open_stream(DUAL_STACK, ACCEPTING), "excluded_by_rule");
    expect_on_ring(borrowed_stream(IPV6, ACCEPTING));
}
