/* When no ring can be had, the flow works on the kernel and `accel stats` says why. */
#include "support.h"

#include <linux/bpf.h>
#include <linux/capability.h>
#include <sys/resource.h>

static void drop_capabilities(uint64_t mask) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct halves[2];
    MUST(syscall(SYS_capget, &header, halves));
    for (int i = 0; i < COUNT(halves); i++, mask >>= 32)
        halves[i].effective = halves[i].permitted &= ~mask;
    MUST(syscall(SYS_capset, &header, halves));
}

SCENARIO(no_privilege, NICS | XDP_FOUR_QUEUES) {
    drop_capabilities(UINT64_MAX);
    expect_new_flow_on_kernel("no_privilege");
}

SCENARIO(shared_mode_locks_no_memory, XDP) {
    MUST(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){65536, 65536}));
    drop_capabilities(1 << CAP_IPC_LOCK);
    on_every_flow(trade_words);
}

SCENARIO(ring_opens_under_mlockall, NICS) {
    MUST(mlockall(MCL_CURRENT | MCL_FUTURE));
    expect_still_borrowed(borrowed_datagrams(IPV4, CONNECTED));
}

SCENARIO(guardian_lacks_a_capability, XDP | BARE_PRELOAD) {
    if (is_under_shim())
        on_host("cd $RING_DIRECTORY; mkfifo gate; setpriv --bounding-set=-bpf,-sys_admin accel run"
                " sh -c 'touch started; timeout 60 cat gate' >/dev/null 2>&1 &"
                " timeout 30 sh -c 'until test -e started; do sleep 0.01; done'");
    expect_still_borrowed(borrowed_datagrams(IPV4, CONNECTED));
    if (is_under_shim())
        on_host(": >$RING_DIRECTORY/gate");
}

SCENARIO(interface_not_named, XDP) {
    run_with("ACCEL_XDP", "");
    expect_new_flow_on_kernel("no_nic_ring");
    REQUIRE(xdp_program_id() == 0);
}

static void refuse_stacked(const char *variable, const char *commands) {
    run_with(variable, "upper");
    on_host("ip address flush dev $RING_INTERFACE scope global && %s &&"
            "ip address add 10.9.0.1/24 dev upper && ip link set upper up",
            commands);
    expect_new_flow_on_kernel("interface_unsuitable");
}

static const char *naming_variable(void) { return is_ring("model") ? "ACCEL_VERBS" : "ACCEL_XDP"; }

SCENARIO(macvlan_is_not_taken_for_the_nic, NICS | XDP_FOUR_QUEUES) {
    refuse_stacked(naming_variable(), "ip link add upper link $RING_INTERFACE type macvlan");
}

SCENARIO(bridge_is_not_taken_for_the_nic, NICS | XDP_FOUR_QUEUES) {
    refuse_stacked(naming_variable(),
                   "ip link add upper type bridge && ip link set $RING_INTERFACE master upper");
}

/* It passes every frame, and stays until the process ends. */
static void attach_xdp_program(void) {
    struct bpf_insn code[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = XDP_PASS},
                              {.code = BPF_JMP | BPF_EXIT}};
    union bpf_attr request;
    memset(&request, 0, sizeof request);
    request.prog_type = BPF_PROG_TYPE_XDP;
    request.insn_cnt = COUNT(code);
    request.insns = (uintptr_t)code;
    request.license = (uintptr_t) "";
    int program = MUST(syscall(SYS_bpf, BPF_PROG_LOAD, &request, sizeof request));
    memset(&request, 0, sizeof request);
    request.link_create.prog_fd = program;
    request.link_create.target_ifindex = interface_index();
    request.link_create.attach_type = BPF_XDP;
    MUST(syscall(SYS_bpf, BPF_LINK_CREATE, &request, sizeof request));
}

SCENARIO(foreign_xdp_program, XDP) {
    attach_xdp_program();
    long id = xdp_program_id();
    expect_new_flow_on_kernel("foreign_xdp_program");
    REQUIRE(xdp_program_id() == id);
}

SCENARIO(copy_mode, XDP) {
    run_with("ACCEL_XDP_MODE", "copy");
    on_every_flow(trade_words);
}
