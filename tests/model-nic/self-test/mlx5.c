/* What the model takes from mlx5's source: shared rules, tables, and the clock. */
#include <net/if.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

#include "support.h"

static bool is_empty(void) { return !try_receive(&(struct received){0}); }

static struct ipv4_rule copying(struct ipv4_rule rule) {
    rule.attr.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    return rule;
}

static struct ipv4_rule untagged(struct ipv4_rule rule) {
    rule.attr.num_of_specs--;
    rule.attr.size -= sizeof rule.tag;
    return rule;
}

static struct nic open_another(void) {
    open_nic(8);
    return nic;
}

static void expect_once(struct nic receiver, uint32_t number, uint32_t tag) {
    nic = receiver;
    struct received frame = receive();
    CHECK(number_in(frame) == number && frame.tag == tag && is_empty());
}

CASE(equal_rules_with_equal_tags_each_get_a_copy) {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    struct nic first = open_another();
    struct ibv_flow *earliest = install(three_tuple(7));
    struct nic second = open_another();
    CHECK(!install(three_tuple(8)) && errno == EEXIST && install(three_tuple(7)));
    struct nic third = open_another();
    CHECK(install(untagged(three_tuple(0))));
    send_number(peer, 1);
    expect_once(first, 1, 7);
    expect_once(second, 1, 7);
    expect_once(third, 1, 7);

    CHECK(ibv_destroy_flow(earliest) == 0);
    send_number(peer, 2);
    expect_once(second, 2, 7);
    nic = first;
    CHECK(is_empty() && !is_readable(kernel, 0));
}

CASE(equal_rules_of_one_queue_pair_give_one_copy) {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    open_nic(8);
    struct ibv_flow *rules[] = {install(three_tuple(7)), install(three_tuple(7))};
    for (uint32_t i = 0; i < 2; i++) {
        send_number(peer, i);
        expect_once(nic, i, 7);
        CHECK(ibv_destroy_flow(rules[i]) == 0);
    }
    send_number(peer, 2);
    CHECK(number_from(kernel) == 2 && is_empty());
}

CASE(a_tag_is_held_until_its_process_dies) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        open_nic(4);
        CHECK(install(three_tuple(1)));
        raise(SIGSTOP);
    }
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    open_nic(4);
    bool was_refused = !install(three_tuple(2)) && errno == EEXIST;
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child);
    CHECK(was_refused && install(three_tuple(2)));
}

CASE(dont_trap_rules_are_shared_with_the_kernel) {
    int kernel = kernel_socket();
    struct nic receivers[2];
    for (int i = 0; i < 2; i++) {
        receivers[i] = open_another();
        CHECK(install(copying(three_tuple(7))));
    }
    CHECK(!install(copying(three_tuple(8))) && errno == EEXIST);
    send_number(peer_socket(NEAR), 1);
    for (int i = 0; i < 2; i++)
        expect_once(receivers[i], 1, 7);
    CHECK(number_from(kernel) == 1 && !is_readable(kernel, 0));
}

CASE(dont_trap_passes_a_frame_to_the_next_table) {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    open_nic(8);
    CHECK(install(copying(three_tuple(1))) && install(three_tuple(2)));
    send_number(peer, 1);
    CHECK(receive().tag == 1);
    expect_once(nic, 1, 2);
    CHECK(install(five_tuple(3)));
    send_number(peer, 2);
    expect_once(nic, 2, 3);
    CHECK(!is_readable(kernel, 0));
}

CASE(rules_that_trap_groups_share_the_last_table) {
    open_nic(8);
    struct ipv4_rule narrow = five_tuple(1), wide = three_tuple(2);
    narrow.eth.val.dst_mac[0] = wide.eth.val.dst_mac[0] = 1;
    struct ibv_flow *rules[] = {install(narrow), install(copying(wide)), NULL};
    uint8_t frame[64];
    size_t length = write_frame(frame, false);
    frame[0] = 1;
    peer_sends_frame(frame, length);
    CHECK(receive().tag == 2 && receive().tag == 1);
    rules[2] = install(wide);
    for (int i = 0; i < 3; i++)
        CHECK(ibv_destroy_flow(rules[i]) == 0);
    close_nic();
    CHECK(reported("tables_created") == 2);
}

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

CASE(rules_and_tables_take_time, .traits = "rule-us=20000,table-us=30000") {
    open_nic(0);
    long started = milliseconds();
    struct ibv_flow *rule = install(three_tuple(1));
    CHECK(milliseconds() - started >= 50 && ibv_destroy_flow(rule) == 0);
    CHECK(milliseconds() - started >= 100);
}

CASE(a_busy_clock_leaves_the_completion, .inject = "clock-retry=0") {
    open_nic(4);
    CHECK(install(three_tuple(1)));
    send_number(peer_socket(NEAR), 9);
    nic.extended->wr_id = 77;
    for (int i = 0; i < 3; i++)
        CHECK(ibv_start_poll(nic.extended, &(struct ibv_poll_cq_attr){0}) == EBUSY);
    CHECK(nic.extended->wr_id == 77 && number_in(receive()) == 9);
}

CASE(real_time_stamps_hold_seconds_and_nanoseconds, .traits = "real-time-clock") {
    open_nic(4);
    CHECK(install(three_tuple(1)));
    send_number(peer_socket(NEAR), 0);
    uint64_t stamp = receive().time;
    CHECK(labs(time(NULL) - (long)(stamp >> 32)) < 60 && (uint32_t)stamp < 1000000000);
}

CASE(gid_table_names_any_device_on_top) {
    create_network();
    CHECK(system("ip link add link near name upper type macvlan") == 0);
    open_context();
    struct ibv_gid_entry entries[8];
    CHECK(ibv_query_gid_table(nic.context, entries, 8, 0) == 4);
    CHECK(entries[2].ndev_ifindex == if_nametoindex("upper"));
}
