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
