/* The process that has borrowed a flow drops its privileges, ends or is killed. */
#include "support.h"

#include <grp.h>
#include <sys/stat.h>

static void prepare_for_nobody(int unused_fd UNUSED, intptr_t unused UNUSED) {
    follow_an_unprivileged_parent();
}

static void become_nobody(void) {
    peer_run((struct flow){0}, prepare_for_nobody, 0);
    MUST(chmod(setting("ACCEL_STATS_DIR"), 01777));
    MUST(setgroups(0, NULL));
    MUST(setgid(NOBODY));
    MUST(setuid(NOBODY));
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

/* The model NIC itself needs root for every steering rule. */
SCENARIO(privileges_go_after_the_borrow, XDP) {
    struct flow flow = loaded_flow();
    become_nobody();
    unload(flow);
    check_full_service(flow);
    check_full_service(open_stream(IPV6, CONNECTING));
}

SCENARIO(privileges_go_before_the_first_flow, XDP) {
    become_nobody();
    check_full_service(open_flow());
}

SCENARIO(privileges_go_under_a_bare_preload, NICS | BARE_PRELOAD) {
    struct flow flow = loaded_flow();
    become_nobody();
    unload(flow);
    expect_refusal(flow, "no_privilege");
    transfer(flow, MB);
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

/* What a child leaves behind. */
struct estate {
    struct flow flow;
    long sent;
};

/* `live` has to end the child, with this wait status. */
static struct estate outlive(void (*live)(struct estate *), int expected_status) {
    struct estate *estate = peer_shared();
    pid_t child = MUST(fork());
    if (child == 0) {
        *estate = (struct estate){0};
        live(estate);
    }
    int status;
    MUST(waitpid(child, &status, 0));
    if (status != expected_status)
        fail("the child ended with wait status %#x", status);
    return *estate;
}

static void fill_a_borrowed_flow(struct estate *estate) {
    estate->flow = borrowed_flow();
    struct stream stream = {.fd = estate->flow.fd};
    fill(&stream);
    estate->sent = stream.sent;
}

static void expect_all_and_a_clean_end(int fd, intptr_t sent) {
    struct stream stream = {.fd = fd};
    SHOW(receive_to_end(&stream));
    SHOW(stream.received == sent);
}

static void fill_and_exit(struct estate *estate) {
    fill_a_borrowed_flow(estate);
    exit(0);
}

static void fill_and_exit_at_once(struct estate *estate) {
    fill_a_borrowed_flow(estate);
    _exit(0);
}

static void fill_and_exec(struct estate *estate) {
    fill_a_borrowed_flow(estate);
    MUST(execlp("true", "true", NULL));
}

static void check_orderly_end(void (*live)(struct estate *)) {
    struct estate estate = outlive(live, 0);
    peer_run(estate.flow, expect_all_and_a_clean_end, estate.sent);
}

SCENARIO(exit_delivers_unsent_bytes, NICS) { check_orderly_end(fill_and_exit); }
SCENARIO(exit_at_once_delivers_unsent_bytes, NICS) { check_orderly_end(fill_and_exit_at_once); }
SCENARIO(exec_delivers_unsent_bytes, NICS) { check_orderly_end(fill_and_exec); }

/* Linux delivers everything and closes. The shim may reset instead. */
static void expect_an_honest_end(int fd, intptr_t sent) {
    struct stream stream = {.fd = fd};
    int error = receive_to_end(&stream);
    if (error ? error != ECONNRESET && error != EPIPE : stream.received != sent)
        fail("the peer saw %s after %ld of %ld bytes", error ? strerror(error) : "a clean end",
             stream.received, (long)sent);
    note("a reset, or every byte and a clean end");
}

/* The aim is a second. The rest is for a busy machine. */
static void await_news(int fd, intptr_t unused UNUSED) {
    if (MUST(poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, PATIENCE_MS / 2)) == 0)
        fail("the idle peer has not heard that the process was killed");
}

static void die_idle(struct estate *estate) {
    estate->flow = borrowed_flow();
    /* No retransmission of the peer's may bring the news. */
    peer_run(estate->flow, await_acknowledgement, 0);
    raise(SIGKILL);
}

SCENARIO(killed_with_an_idle_peer, NICS) {
    struct flow flow = outlive(die_idle, SIGKILL).flow;
    peer_run(flow, await_news, 0);
    peer_run(flow, expect_an_honest_end, 0);
}

static void fill_and_die(struct estate *estate) {
    fill_a_borrowed_flow(estate);
    raise(SIGKILL);
}

SCENARIO(killed_with_unsent_bytes, NICS) {
    struct estate estate = outlive(fill_and_die, SIGKILL);
    peer_run(estate.flow, expect_an_honest_end, estate.sent);
}

static void only_listen(struct flow flow) {
    for (int round = 0; round < 32; round++) {
        peer_run(flow, send_text, (intptr_t) "x");
        REQUIRE(read(flow.fd, &(char){0}, 1) == 1);
    }
}

/* The peer has had no byte since the borrow, so it would take a FIN from the kernel's socket. */
static void lose_the_first_send_and_die(struct estate *estate) {
    struct flow flow = estate->flow = open_flow();
    warm_up_by(only_listen, flow);
    peer_run(flow, await_acknowledgement, 0);
    peer_run(flow, drop_input, ALL_DATA);
    send_next(&(struct stream){.fd = flow.fd}, estate->sent = 1000);
    peer_run(flow, await_drop, 0);
    raise(SIGKILL);
}

SCENARIO(killed_after_a_lost_first_send, NICS) {
    struct estate estate = outlive(lose_the_first_send_and_die, SIGKILL);
    peer_run(estate.flow, drop_input, NOTHING);
    peer_run(estate.flow, await_news, 0);
    peer_run(estate.flow, expect_an_honest_end, estate.sent);
}

static void ask_again(int fd, intptr_t unused UNUSED) {
    /* It would use up the error of a reset that has come already. */
    if (MUST(poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 5 * NAP_MS)) == 0)
        MUST(send(fd, "?", 1, MSG_NOSIGNAL));
}

/* With no guardian, the peer learns only when it sends. */
SCENARIO(killed_under_a_bare_preload, NICS | BARE_PRELOAD) {
    struct estate estate = outlive(lose_the_first_send_and_die, SIGKILL);
    peer_run(estate.flow, ask_again, 0);
    peer_run(estate.flow, expect_an_honest_end, estate.sent);
}
