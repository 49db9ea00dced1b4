/* Steering rules that take as long as a firmware's can, and far longer, on the model NIC. */
#include "support.h"

#include <stdatomic.h>

enum { RULE_MS = 1000 };

static void slow_down_rules(int milliseconds) {
    char traits[32];
    snprintf(traits, sizeof traits, "rule-us=%d", 1000 * milliseconds);
    run_with("MODEL_NIC_TRAITS", traits);
}

static void echo_byte(int fd, intptr_t unused UNUSED) {
    char byte;
    REQUIRE(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
}

static void round_trip(struct flow flow) {
    char byte = 0;
    REQUIRE(write(flow.fd, "x", 1) == 1);
    peer_run(flow, echo_byte, 0);
    REQUIRE(read(flow.fd, &byte, 1) == 1 && byte == 'x');
}

/* Runs `step`, and then a round trip of `other`. Neither may wait for a rule. */
static void expect_no_stall(task *step, int fd, struct flow other) {
    long delay = machine_delay_ms(), started = now_ms();
    step(fd, 0);
    round_trip(other);
    long taken = now_ms() - started - (machine_delay_ms() - delay);
    /* The step that starts a rule would take all of its time. The guardian's delay is unknown. */
    if (taken > RULE_MS * 3 / 4)
        fail("a rule held another flow up for %ld ms", taken);
}

static void send_a_byte(int fd, intptr_t unused UNUSED) {
    REQUIRE(send(fd, "y", 1, MSG_DONTWAIT) == 1);
}

static void close_it(int fd, intptr_t unused UNUSED) { MUST(close(fd)); }

static void drain_bytes(int fd, intptr_t count) {
    for (char byte; count > 0; count--)
        REQUIRE(read(fd, &byte, 1) == 1 && byte == 'y');
}

SCENARIO(slow_borrow_and_close_stall_no_other_flow, MODEL) {
    slow_down_rules(RULE_MS);
    struct flow busy = borrowed_stream(IPV4, CONNECTING), newer = open_stream(IPV4, CONNECTING);
    long sent = 0;
    UNTIL(sent >= 100 && (!is_under_shim() || is_parked(newer.fd))) {
        expect_no_stall(send_a_byte, newer.fd, busy);
        sent++;
    }
    peer_run(newer, drain_bytes, sent);
    exchange(newer);

    expect_no_stall(close_it, newer.fd, busy);
    for (long until = now_ms() + RULE_MS; now_ms() < until; sleep_ms(2))
        expect_no_stall(do_nothing, -1, busy);
    peer_run(newer, read_once, 0);
    REQUIRE(!is_under_shim() || is_parked(busy.fd));
}

SCENARIO(slow_give_back_holds_up_no_call, MODEL) {
    slow_down_rules(RULE_MS);
    struct flow busy = borrowed_stream(IPV4, CONNECTING), other = borrowed_stream(IPV4, CONNECTING);
    expect_no_stall(force_give_back, other.fd, busy);
    REQUIRE(!is_parked(other.fd));
    exchange(other);
}

static bool play_through_three_rules(struct flow flow) {
    for (long until = now_ms() + 3 * 400; now_ms() < until; sleep_ms(5))
        play_ping_pong(flow);
    return true;
}

/* Another flow's rule is removed first, so this one's still catches segments at its next borrow. */
SCENARIO(lingering_rule_is_not_taken_for_the_next, MODEL) {
    run_with("ACCEL_BORROW_AFTER", "0");
    slow_down_rules(400);
    struct flow flow = borrowed_stream(IPV4, CONNECTING), other = borrowed_stream(IPV4, CONNECTING);
    force_give_back(other.fd, 0);
    force_give_back(flow.fd, 0);
    attempt_on_ring(play_through_three_rules, flow);
    exchange(flow);
}

static atomic_bool has_given_back;

static void *give_back_datagrams(void *fd) {
    set_option((intptr_t)fd, SOL_SOCKET, SO_BROADCAST, 1);
    has_given_back = true;
    return NULL;
}

SCENARIO(slow_give_back_stalls_no_other_thread, MODEL) {
    slow_down_rules(RULE_MS);
    struct flow datagrams = open_datagrams(IPV4, CONNECTED);
    borrow_by(play_inward, datagrams);
    struct flow busy = borrowed_stream(IPV4, CONNECTING);
    pthread_t thread = start_thread(give_back_datagrams, (void *)(intptr_t)datagrams.fd);
    UNTIL(has_given_back)
    expect_no_stall(do_nothing, -1, busy);
    join_thread(thread);
    trade_words(datagrams);
}

/* The peer never stops, so its segments meet each rule as it comes and as it goes. */
SCENARIO(slow_rules_keep_a_stream_whole, MODEL) {
    slow_down_rules(20);
    struct flow flow = open_stream(IPV4, ACCEPTING);
    struct stream stream = start_chatter(flow);
    for (int round = 0; round < 5; round++) {
        read_until_borrowed(&stream, 0);
        force_give_back(flow.fd, 0);
    }
    end_chatter(&stream);
}

static void send_late(int fd, intptr_t unused UNUSED) {
    sleep_ms(150);
    send_text(fd, (intptr_t) "late");
}

/* The bytes arrive once the rule is in force, and no further call of the program's helps. */
SCENARIO(slow_rule_wakes_a_blocked_reader, MODEL) {
    slow_down_rules(200);
    struct flow flow = open_stream(IPV4, CONNECTING);
    for (int round = 0; round < 6; round++) {
        play_ping_pong(flow);
        peer_start(flow, send_late, 0);
        receive_text(flow.fd, 4);
        peer_join();
    }
    warm_up(flow);
}
