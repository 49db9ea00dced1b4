/* Rules that come to drop a flow with no word from netlink: sets, lists and BPF programs. */
#include "support.h"

#include <linux/bpf.h>

/* Sends a byte of each protocol, and says whether neither has arrived. */
static bool is_cut_off(struct flow stream, struct flow datagrams) {
    int unread = peer_run(stream, tell_unread, 0);
    MUST(send(stream.fd, "?", 1, 0));
    try_send(datagrams.fd, "?", 1);
    return peer_run(datagrams, discard_input, 0) == 0 && peer_run(stream, tell_unread, 0) == unread;
}

static bool is_stream_cut_off(struct flow stream) {
    int unread = peer_run(stream, tell_unread, 0);
    MUST(send(stream.fd, "?", 1, 0));
    sleep_ms(NAP_MS);
    return peer_run(stream, tell_unread, 0) == unread;
}

/* `ban` changes no rule, so netlink tells nothing of it. The probes keep the flows from going idle.
 */
static void obey_silent_ban(const char *rules, const char *ban) {
    on_host("%s", rules);
    struct flow stream = open_flow(), datagrams = open_datagrams(IPV4, CONNECTED);
    borrow(datagrams);
    warm_up(stream);
    on_host("%s", ban);
    UNTIL(is_cut_off(stream, datagrams));
    note("nothing passes");
}

SCENARIO(member_of_an_ipset, NICS) {
    obey_silent_ban("ipset create banned hash:ip;"
                    "iptables -A OUTPUT -m set --match-set banned dst -j DROP",
                    "ipset add banned 10.9.0.2");
}

/* What the kernel carried before the ban shows nothing now. */
SCENARIO(member_of_an_ipset_is_not_borrowed_on_an_old_proof, NICS) {
    run_with("ACCEL_BORROW_AFTER", "0");
    on_host("ipset create banned hash:ip; iptables -A INPUT -m set --match-set banned src -j DROP");
    struct flow stream = borrowed_stream(IPV4, ACCEPTING);
    set_option(stream.fd, SOL_SOCKET, SO_REUSEADDR, 1);
    on_host("ipset add banned 10.9.0.2");
    sleep_ms(2000);
    for (int i = 0; i < 3000; i++)
        MUST(send(stream.fd, "?", 1, MSG_DONTWAIT));
    peer_run(stream, send_text, (intptr_t) "banned");
    SHOW(has_input_within(stream.fd, 10 * NAP_MS));
}

/* A proof takes longer to come by than it lasts. */
SCENARIO(slow_sender_is_proved_beside_an_ipset, XDP) {
    on_host("ipset create banned hash:ip");
    on_host("iptables -A OUTPUT -m set --match-set banned dst -j DROP");
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    for (int i = 0; i < 120; i++, sleep_ms(50))
        MUST(send(flow.fd, "?", 1, 0));
    expect_stat(flow.fd, ".ring.bytes_sent > 0");
}

SCENARIO(member_of_a_set_times_out, NICS) {
    obey_silent_ban("nft 'table ip test { set allowed { type ipv4_addr; flags timeout;"
                    " elements = { 10.9.0.2 timeout 6s }; }; chain leaving {"
                    " type filter hook output priority 0; ip daddr != @allowed drop; }; }'",
                    "true");
}

SCENARIO(member_of_a_recent_list, XDP) {
    obey_silent_ban("iptables-legacy -A OUTPUT -m recent --name banned --rdest --rcheck -j DROP",
                    "echo +10.9.0.2 >/proc/net/xt_recent/banned");
}

SCENARIO(rule_reads_a_route, NICS) {
    prepare_traffic();
    on_host("ip rule add fwmark 7 table 7; ip -6 rule add fwmark 7 table 7;"
            "nft 'table inet test { chain arriving { type filter hook prerouting priority 0;"
            " meta l4proto { tcp, udp } meta mark set 7 fib saddr . mark oif missing drop; }; }'");
    open_lanes(EVERY_GROUP, 0);
    borrow_lanes(EVERY_GROUP);
    change_rules("ip route add blackhole $A4 table 7; ip route add blackhole $A6 table 7");
    note_lanes(EVERY_GROUP);
    borrow_lanes(FREE);
}

/* The other gateway is on the same link, and does not exist. */
SCENARIO(mark_leads_to_another_gateway, NICS) {
    obey_silent_ban("ip neighbour add 10.9.0.77 lladdr 02:00:00:00:00:77 dev $RING_INTERFACE;"
                    "ip rule add fwmark 7 table 7; nft 'table ip test { chain marking {"
                    " type route hook output priority 0; meta mark set 7; }; }'",
                    "ip route add default via 10.9.0.77 table 7");
}

SCENARIO(flow_with_a_helper_stays_on_the_kernel, NICS) {
    on_host(
        "nft 'table ip test { ct helper ftp { type \"ftp\" protocol tcp; }; chain arriving {"
        " type filter hook prerouting priority 0; ip protocol tcp ct helper set \"ftp\"; }; }'");
    expect_refusal(open_stream(IPV4, ACCEPTING), "tracked");
}

SCENARIO(operator_ends_a_connection_that_only_sends, NICS | NEEDS_ROOT) {
    struct flow flow = borrowed_flow();
    for (int i = 0; i < 100; i++)
        MUST(send(flow.fd, "?", 1, 0));
    on_host("ss -Kt dst 10.9.0.2 >/dev/null");
    UNTIL(send(flow.fd, "?", 1, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EAGAIN);
    note("it has ended");
}

enum { TCX_INGRESS = 46, TCX_EGRESS };
enum { TCX_NEXT = -1, TCX_DROP = 2, CGROUP_DROP = 0, CGROUP_PASS = 1 };

static int call_bpf(int command, const union bpf_attr *request) {
    return MUST(syscall(SYS_bpf, command, request, sizeof *request));
}

static void set_verdict(int map, int verdict) {
    union bpf_attr update;
    memset(&update, 0, sizeof update);
    update.map_fd = map;
    update.key = (uintptr_t) & (int){0};
    update.value = (uintptr_t)&verdict;
    call_bpf(BPF_MAP_UPDATE_ELEM, &update);
}

/* Attaches a program that gives the verdict in a map, and returns that. It stays until we end. */
static int attach_filter(int target, int hook, int verdict) {
    bool is_tcx = hook >= TCX_INGRESS;
    union bpf_attr request;
    memset(&request, 0, sizeof request);
    request.map_type = BPF_MAP_TYPE_ARRAY;
    request.key_size = request.value_size = sizeof verdict;
    request.max_entries = 1;
    int map = call_bpf(BPF_MAP_CREATE, &request);
    set_verdict(map, verdict);
    struct bpf_insn code[] = {
        {.code = BPF_LD | BPF_IMM | BPF_DW, .src_reg = BPF_PSEUDO_MAP_VALUE, .imm = map},
        {0},
        {.code = BPF_LDX | BPF_MEM | BPF_W},
        {.code = BPF_ALU | BPF_AND | BPF_K, .imm = is_tcx ? -1 : CGROUP_PASS},
        {.code = BPF_JMP | BPF_EXIT}};
    memset(&request, 0, sizeof request);
    request.prog_type = is_tcx ? BPF_PROG_TYPE_SCHED_CLS : BPF_PROG_TYPE_CGROUP_SKB;
    request.insns = (uintptr_t)code;
    request.insn_cnt = COUNT(code);
    request.license = (uintptr_t) "";
    int program = call_bpf(BPF_PROG_LOAD, &request);
    memset(&request, 0, sizeof request);
    request.link_create.prog_fd = program;
    request.link_create.target_fd = target;
    request.link_create.attach_type = hook;
    call_bpf(BPF_LINK_CREATE, &request);
    return map;
}

SCENARIO(tcx_program, XDP | LOCAL | NEEDS_ROOT) {
    prepare_traffic();
    struct flow stream = open_stream(IPV4, ACCEPTING), datagrams = open_datagrams(IPV4, CONNECTED);
    borrow(datagrams);
    warm_up(stream);
    is_ring("local") ? attach_filter(if_nametoindex("lo"), TCX_INGRESS, TCX_DROP)
                     : attach_filter(interface_index(), TCX_EGRESS, TCX_DROP);
    UNTIL(is_cut_off(stream, datagrams));
    note("nothing passes");
}

SCENARIO(tcx_program_after_a_change_of_user, LOCAL | NEEDS_ROOT) {
    struct flow stream = borrowed_stream(IPV4, ACCEPTING);
    int gate[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, gate));
    if (MUST(fork()) == 0) {
        MUST(close(gate[0]));
        REQUIRE(read(gate[1], &(char){0}, 1) == 1);
        attach_filter(if_nametoindex("lo"), TCX_INGRESS, TCX_DROP);
        _exit(read(gate[1], &(char){0}, 1));
    }
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    warm_up(stream);
    MUST(write(gate[0], "", 1));
    UNTIL(is_stream_cut_off(stream));
    note("nothing passes");
}

SCENARIO(tcx_program_on_the_way_in_of_a_veth, XDP) {
    prepare_traffic();
    struct flow datagrams = open_datagrams(IPV4, CONNECTED);
    borrow(datagrams);
    attach_filter(interface_index(), TCX_INGRESS, TCX_DROP);
    UNTIL((peer_run(datagrams, send_numbered, 1), !has_input_within(datagrams.fd, NAP_MS)))
    check_numbered(datagrams.fd, 1);
    note("nothing passes");
}

static void obey_map(int map, int verdict) {
    struct flow stream = open_flow(), datagrams = open_datagrams(IPV4, CONNECTED);
    borrow(datagrams);
    warm_up(stream);
    set_verdict(map, verdict);
    UNTIL(is_cut_off(stream, datagrams));
    note("nothing passes");
}

SCENARIO(map_of_a_tcx_program, XDP) {
    obey_map(attach_filter(interface_index(), TCX_EGRESS, TCX_NEXT), TCX_DROP);
}

/* Moves this process to a new cgroup below its own. The hosts' sysfs has hidden the hierarchy. */
static int enter_cgroup(void) {
    char path[256];
    on_host(
        "cd $RING_DIRECTORY; mkdir cgroups; umount --lazy /sys;"
        "mount --rbind /sys/fs/cgroup cgroups; mount -t sysfs sysfs /sys;"
        "mount --rbind cgroups /sys/fs/cgroup; top=/sys/fs/cgroup;"
        "[ ! -d $top/unified ] || top=$top/unified;"
        "ln -s $(mktemp -d $top$(sed -n 's/^0:://p' /proc/%1$d/cgroup)/sockaccel-XXXXXX) cgroup;"
        "chmod 755 cgroup; echo %1$d >cgroup/cgroup.procs",
        getpid());
    snprintf(path, sizeof path, "%s/cgroup", setting("RING_DIRECTORY"));
    return MUST(open(path, O_RDONLY | O_CLOEXEC));
}

static void leave_cgroup(void) {
    on_host("own=$(readlink $RING_DIRECTORY/cgroup); echo %d >$own/../cgroup.procs; rmdir $own",
            getpid());
}

SCENARIO(cgroup_program, XDP) {
    int cgroup = enter_cgroup();
    struct flow stream = open_flow(), datagrams = open_datagrams(IPV4, CONNECTED);
    borrow(datagrams);
    warm_up(stream);
    attach_filter(cgroup, BPF_CGROUP_INET_EGRESS, CGROUP_DROP);
    UNTIL(is_cut_off(stream, datagrams));
    note("nothing passes");
    leave_cgroup();
}

/* Only its guardian can see that there is a program. */
SCENARIO(map_of_a_cgroup_program_on_trust, XDP | TRUSTED) {
    int map = attach_filter(enter_cgroup(), BPF_CGROUP_INET_EGRESS, CGROUP_PASS);
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    struct flow stream = borrowed_flow();
    set_verdict(map, CGROUP_DROP);
    UNTIL(is_stream_cut_off(stream));
    note("nothing passes");
    leave_cgroup();
}
