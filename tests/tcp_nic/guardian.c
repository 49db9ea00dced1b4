/* The guardian is killed, stopped or restarted under a running program. */
#include "support.h"

static void kill_steward(void) { on_host("kill -KILL %d", guardian_steward()); }
static void stop_steward(void) { on_host("kill -STOP %d", guardian_steward()); }
static void ask_to_end(void) { on_host("kill -TERM %d", guardian_front()); }

/* Afterwards the flow is borrowed again, so a new guardian has taken it. */
static void check_survival(void (*strike)(void)) {
    struct flow flow = loaded_flow();
    if (is_under_shim())
        strike();
    force_give_back(flow.fd, 0);
    unload(flow);
    transfer_on_ring(flow, MB);
    if (is_under_shim())
        strike();
    transfer(flow, MB);
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

SCENARIO(steward_is_killed, NICS) { check_survival(kill_steward); }
SCENARIO(steward_is_stopped, NICS) { check_survival(stop_steward); }
SCENARIO(whole_guardian_is_killed, NICS) { check_survival(kill_guardian); }
SCENARIO(guardian_is_asked_to_end, NICS | BARE_PRELOAD) { check_survival(ask_to_end); }

/* Only a guardian can take this process's socket out of repair mode. */
static void check_survival_on_trust(void (*strike)(void)) {
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    struct flow flow = loaded_flow();
    if (is_under_shim())
        strike();
    unload(flow);
    transfer(flow, MB);
    force_give_back(flow.fd, 0);
    transfer(flow, MB);
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

/* A segment that reached the kernel during the rebuild would draw a reset. */
SCENARIO(lender_is_killed_while_the_peer_sends, XDP | TRUSTED) {
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    struct stream stream = start_chatter(borrowed_flow());
    read_until_borrowed(&stream, 0);
    if (is_under_shim())
        kill_steward();
    force_give_back(stream.fd, 0);
    end_chatter(&stream);
}

SCENARIO(lender_is_killed, NICS | TRUSTED) { check_survival_on_trust(kill_steward); }
SCENARIO(lender_is_stopped, NICS | TRUSTED) { check_survival_on_trust(stop_steward); }
SCENARIO(lender_is_asked_to_end, NICS | TRUSTED) { check_survival_on_trust(ask_to_end); }

SCENARIO(later_programs_share_the_guardian, XDP | BARE_PRELOAD) {
    borrowed_flow();
    if (is_under_shim()) {
        pid_t first = guardian_front();
        on_host("accel run true");
        REQUIRE(guardian_front() == first);
    }
}

static void start_service(void) {
    on_host("ACCEL_TRUST_UNPRIVILEGED=1 setsid -f sh -c 'echo $$ >$RING_DIRECTORY/service;"
            " exec timeout 60 accel guardian --listen $ACCEL_GUARDIAN_DIR' >/dev/null 2>&1;"
            "timeout 10 sh -c 'until ss -Hxl | grep -qF $ACCEL_GUARDIAN_DIR; do sleep 0.01; done'");
}

static void end_service(void) {
    on_host("kill $(cat $RING_DIRECTORY/service);"
            "timeout 10 sh -c 'while ss -Hxl | grep -qF $ACCEL_GUARDIAN_DIR; do sleep 0.01; done'");
}

SCENARIO(service_lends_across_a_restart, XDP | BARE_PRELOAD) {
    if (is_under_shim())
        start_service();
    keep_peer_with_nobody();
    MUST(setuid(NOBODY));
    struct flow flow = open_flow();
    transfer_on_ring(flow, MB);
    if (is_under_shim()) {
        end_service();
        start_service();
    }
    transfer(flow, MB);
    transfer_on_ring(open_flow(), MB);
    if (is_under_shim())
        end_service();
    exchange(flow);
}

/* The front is the child of `timeout`. It comes first, or it would look after its steward. */
static void signal_service(const char *signal) {
    on_host("children() { cat /proc/$1/task/$1/children; };"
            "front=$(children $(cat $RING_DIRECTORY/service)); kill -%s $front $(children $front)",
            signal);
}

static void send_quietly(int fd, intptr_t unused UNUSED) { MUST(write(fd, "x", 1)); }

static bool passes_a_byte(struct flow flow) {
    peer_run(flow, send_quietly, 0);
    return has_input_within(flow.fd, 10 * NAP_MS) && read(flow.fd, &(char){0}, 1) == 1;
}

static void await_single_thread(int unused_fd UNUSED, intptr_t unused UNUSED) {
    UNTIL(status_kib("Threads:") == 1);
}

/* Leaves both ends in contact with the guardian, so that a new flow never has to doubt the rules.
 */
static void meet_guardian(void) {
    struct flow flow = open_stream(IPV4, ACCEPTING);
    warm_up(flow);
    MUST(close(flow.fd));
    peer_run(flow, close_socket, 0);
    await_single_thread(0, 0);
    peer_run(flow, await_single_thread, 0);
}

/* With no rule and no NIC ring, the service thread has the least reason to wake. */
SCENARIO(stopped_guardian_delays_a_rule_by_two_seconds_at_most, LOCAL | BARE_PRELOAD) {
    prepare_traffic();
    if (is_under_shim())
        start_service();
    drop_privileges();
    meet_guardian();
    struct flow flow = open_stream(IPV4, ACCEPTING);
    warm_up(flow);
    if (is_under_shim())
        signal_service("STOP");
    on_host("nft 'table inet test { chain arriving { type filter hook input priority 0;"
            " meta l4proto tcp drop; }; }'");
    long start = now_ms(), delay = machine_delay_ms(), passed = 0;
    for (long sent = 0; passed < PATIENCE_MS && passes_a_byte(flow); sent = now_ms() - start) {
        passed = sent;
        sleep_ms(10);
    }
    passed -= machine_delay_ms() - delay;
    if (is_under_shim()) {
        signal_service("CONT");
        end_service();
    }
    if (passed > 2000)
        fail("a byte passed after %ld ms", passed);
}
