/* A process drops its privileges, with and without the operator's trust. */
#include "support.h"

#include <grp.h>
#include <linux/capability.h>
#include <sys/stat.h>

static void become_nobody(void) {
    keep_peer_with_nobody();
    MUST(chmod(setting("ACCEL_STATS_DIR"), 01777));
    MUST(setgroups(0, NULL));
    MUST(setgid(NOBODY));
    MUST(setuid(NOBODY));
}

/* The model NIC has a packet socket and maps of its own, which go with its device. */
static void expect_no_means_of_sending_frames(void) {
    for (int fd = 0; fd < 4096; fd++) {
        char path[32], target[64] = "";
        int domain = 0;
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
        readlink(path, target, sizeof target - 1);
        if (domain == AF_XDP || domain == AF_PACKET || strstr(target, "bpf") || is_parked(fd))
            fail("descriptor %d, %s, has outlived the privileges", fd, target);
    }
}

static void check_nothing_is_lent(void) {
    struct flow flow = loaded_flow(), datagrams = borrowed_datagrams(IPV4, CONNECTED);
    become_nobody();
    expect_no_means_of_sending_frames();
    unload(flow);
    expect_refusal(flow, "no_privilege");
    expect_fallback(play_both_ways, datagrams, "no_privilege");
    expect_refusal(open_stream(IPV6, CONNECTING), "no_privilege");
    expect_no_means_of_sending_frames();
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

SCENARIO(dropped_privileges_are_not_lent, NICS) { check_nothing_is_lent(); }
SCENARIO(nor_under_a_bare_preload, NICS | BARE_PRELOAD) { check_nothing_is_lent(); }

static bool has_tried_a_nic_ring(struct flow flow) {
    REQUIRE(recv(flow.fd, &(char){0}, 1, MSG_DONTWAIT) < 0);
    return shows_reason(flow.fd, "ring_starting|no_privilege");
}

/* No later attempt would put a passing reason right. */
SCENARIO(first_attempt_without_privilege_says_so, NICS | BARE_PRELOAD) {
    run_with("ACCEL_BORROW_AFTER", "0");
    become_nobody();
    struct flow flow = open_flow();
    UNTIL(!is_under_shim() || has_tried_a_nic_ring(flow));
    await_reason(flow.fd, "no_privilege");
}

SCENARIO(privileges_go_where_no_hook_sees, NICS) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct flow flow = loaded_flow();
    REQUIRE(raw_call(SYS_capset, (long)&header, (long)(struct __user_cap_data_struct[2]){0}, 0) ==
            0);
    force_give_back(flow.fd, 0);
    REQUIRE(!is_parked(flow.fd));
    unload(flow);
}

static void check_full_service(struct flow flow) {
    transfer_on_ring(flow, MB);
    peer_sends_pattern(flow, IN_FLIGHT);
    send_pattern(flow.fd, IN_FLIGHT);
    force_give_back(flow.fd, 0);
    unload(flow);
    transfer_on_ring(flow, MB);
    peer_run(flow, close_socket, 0);
    read_once(flow.fd, 0);
}

SCENARIO(trusted_after_the_borrow, NICS | TRUSTED) {
    struct flow flow = loaded_flow();
    become_nobody();
    unload(flow);
    check_full_service(flow);
    check_full_service(open_stream(IPV6, CONNECTING));
}

SCENARIO(trusted_before_the_first_flow, NICS | TRUSTED) {
    become_nobody();
    check_full_service(open_flow());
}

SCENARIO(trusted_in_a_chroot, NICS | TRUSTED) {
    on_host("cd $RING_DIRECTORY; mkdir -p jail/proc; mount --bind /proc jail/proc");
    MUST(chdir(setting("RING_DIRECTORY")));
    keep_peer_with_nobody();
    MUST(chroot("jail"));
    MUST(setuid(NOBODY));
    transfer_on_ring(open_flow(), MB);
}

SCENARIO(trusted_on_a_filtering_host, NICS | TRUSTED) {
    on_host("nft 'table inet test { chain in { type filter hook input priority 0;"
            " ct state invalid drop; }; }'");
    become_nobody();
    check_full_service(open_stream(IPV6, ACCEPTING));
}
