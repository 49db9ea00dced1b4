/* Unread datagrams belong to the receiver, whether their sender or its parent is stopped or dead.
 */
#include "support.h"

static struct flow flow_with_unread_datagrams(enum family family) {
    struct flow flow = borrowed_datagrams(family, CONNECTED);
    peer_run(flow, send_numbered, BATCH);
    expect_kernel_carried(0);
    return flow;
}

static void check_killed_sender(enum family family, bool is_parent_stopped) {
    struct flow flow = flow_with_unread_datagrams(family);
    peer_kill();
    pid_t child = MUST(fork());
    if (child == 0) {
        if (is_parent_stopped)
            stop_process(getppid());
        check_numbered(flow.fd, BATCH);
        MUST(kill(getppid(), SIGCONT));
        exit(0);
    }
    await_child(child);
    SHOW(has_input_within(flow.fd, NAP_MS));
}

SCENARIO(child_reads_a_killed_senders_datagrams, LOCAL) { check_killed_sender(IPV4, false); }
SCENARIO(child_reads_them_while_its_parent_is_stopped, LOCAL) { check_killed_sender(IPV6, true); }

SCENARIO(program_reads_a_killed_senders_datagram, LOCAL) {
    struct flow flow = borrowed_datagrams(DUAL_STACK, CONNECTED);
    peer_run(flow, send_word, (intptr_t) "for head\n");
    peer_kill();
    char command[64];
    snprintf(command, sizeof command, "LD_PRELOAD= head -n 1 <&%d", flow.fd);
    SHOW(system(command));
}

static void send_until_heard(int fd, intptr_t unused UNUSED) {
    atomic_bool *is_heard = peer_shared();
    UNTIL((send_word(fd, (intptr_t) "word"), *is_heard));
}

static void check_stopped_borrower(struct flow flow) {
    borrow_by(play_inward, flow);
    atomic_bool *is_heard = peer_shared();
    *is_heard = false;
    pid_t child = MUST(fork());
    if (child == 0) {
        stop_process(getppid());
        peer_start(flow, send_until_heard, 0);
        note_datagram(flow.fd, 0);
        *is_heard = true;
        peer_join();
        MUST(kill(getppid(), SIGCONT));
        exit(0);
    }
    await_child(child);
    MUST(close(flow.fd));
}

SCENARIO(child_receives_while_the_borrower_is_stopped, XDP) {
    check_stopped_borrower(open_datagrams(IPV6, UNCONNECTED));
    check_stopped_borrower(
        feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]));
}

SCENARIO(stopped_member_is_evicted_beside_an_interface_for_verbs, XDP) {
    run_with("ACCEL_VERBS", "other0");
    need_linux(6, 15, "listing the host's groups");
    on_host("ip link add other0 type veth peer name other1");
    check_stopped_borrower(
        feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]));
}

SCENARIO(child_trades_datagrams_while_its_parent_is_stopped, LOCAL) {
    struct flow flow = flow_with_unread_datagrams(IPV4);
    send_word(flow.fd, (intptr_t) "parent");
    pid_t child = MUST(fork());
    if (child == 0) {
        stop_process(getppid());
        send_word(flow.fd, (intptr_t) "child");
        check_numbered(flow.fd, BATCH);
        MUST(kill(getppid(), SIGCONT));
        exit(0);
    }
    await_child(child);
    peer_hears(flow);
    peer_hears(flow);
    trade_words(flow);
}
