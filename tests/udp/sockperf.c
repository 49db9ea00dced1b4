/* sockperf's ping-pong, with the host as the client and as the server. */
#include "support.h"

#include <sys/prctl.h>

enum { MESSAGES = 500 };

/* Starts the shared command in the namespace and with the preload of whichever end calls it. */
static pid_t launch_shared(void) {
    char *command = strdup(peer_shared());
    pid_t child = MUST(fork());
    if (child == 0) {
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
        MUST(execlp("sh", "sh", "-c", command, NULL));
    }
    free(command);
    return child;
}

static void launch(int unused_fd UNUSED, intptr_t unused UNUSED) { peer_answer(launch_shared()); }

static pid_t start(bool at_host, const char *role, const char *ip, const char *options) {
    snprintf(peer_shared(), SHARED_BYTES,
             "exec sockperf %s -i %s -p 7000 %s >\"$RING_DIRECTORY/%s\" 2>&1", role, ip, options,
             role);
    return at_host ? launch_shared() : peer_run((struct flow){0}, launch, 0);
}

static void interrupt(int unused UNUSED, intptr_t child) {
    MUST(kill(child, SIGINT));
    await_child(child);
}

static void stop(bool at_host, pid_t child) {
    if (at_host)
        interrupt(-1, child);
    else
        peer_run((struct flow){0}, interrupt, child);
}

static long ring_messages(pid_t process) {
    return number_from("accel stats --json --pid %d 2>/dev/null | jq '[.processes[].sockets[].ring "
                       "| [.sends, .receives] | min] | add // 0'",
                       process);
}

static void watch_messages(pid_t process) {
    if (is_under_shim())
        UNTIL(ring_messages(process) >= MESSAGES) sleep_ms(NAP_MS);
    long before = kernel_datagrams();
    if (!is_under_shim()) {
        UNTIL(kernel_datagrams() - before >= 4 * MESSAGES);
        return;
    }
    long enough = ring_messages(process) + MESSAGES;
    UNTIL(ring_messages(process) >= enough) sleep_ms(NAP_MS);
    long carried = kernel_datagrams() - before;
    if (carried > MESSAGES / 50) {
        on_host("accel stats --json | jq -c '.processes[].sockets[]' >&2");
        fail("the kernel carried %ld datagrams during %d round trips", carried, MESSAGES);
    }
}

static void ping_pong(bool host_serves, const char *ip) {
    pid_t server = start(host_serves, "sr", ip, "");
    /* It may not have flushed its output, so look for its socket and its group. */
    run_command(host_serves, false,
                "timeout 10 sh -c 'until ss -Huln sport = 7000 | grep -q . && "
                "{ ip address; ip maddress; } | grep -qF %s; do sleep 0.01; done'",
                ip);
    pid_t client = start(!host_serves, "pp", ip, "-m 64 -t 50 --mps 2000 --data-integrity");
    watch_messages(host_serves ? server : client);
    /* sockperf leaves its first and last moments out of the report. */
    sleep_ms(500);
    stop(!host_serves, client);
    stop(host_serves, server);
    on_host("cd \"$RING_DIRECTORY\"; grep -q 'dropped messages = 0; # duplicated messages = 0; "
            "# out-of-order messages = 0' pp && ! grep ERROR pp sr || { cat pp sr >&2; false; }");
    note("nothing was dropped, doubled or reordered");
}

SCENARIO(sockperf_client, LOCAL | NICS | XDP_FOUR_QUEUES) { ping_pong(false, peer_ip(IPV4)); }

SCENARIO(sockperf_server, NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) { ping_pong(true, host_ip(IPV4)); }

SCENARIO(sockperf_multicast_client, NICS | XDP_FOUR_QUEUES) { ping_pong(false, group_a[IPV4]); }

SCENARIO(sockperf_multicast_server, NICS | XDP_FOUR_QUEUES) { ping_pong(true, group_a[IPV4]); }
