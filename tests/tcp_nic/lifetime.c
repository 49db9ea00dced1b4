/* The process that has borrowed a flow ends or is killed. */
#include "support.h"

#include <sys/resource.h>
#include <time.h>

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
    note("the end: %s", strerror(receive_to_end(&stream)));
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
    peer_run(flow, expect_all_and_a_clean_end, 0);
}

static void fill_and_die(struct estate *estate) {
    fill_a_borrowed_flow(estate);
    raise(SIGKILL);
}

SCENARIO(killed_with_unsent_bytes, NICS | DRIVERS) {
    struct estate estate = outlive(fill_and_die, SIGKILL);
    peer_run(estate.flow, expect_all_and_a_clean_end, estate.sent);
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
    peer_run(estate.flow, expect_all_and_a_clean_end, estate.sent);
}

SCENARIO(killed_under_a_bare_preload, NICS | BARE_PRELOAD) {
    struct estate estate = outlive(lose_the_first_send_and_die, SIGKILL);
    peer_run(estate.flow, drop_input, NOTHING);
    peer_run(estate.flow, expect_all_and_a_clean_end, estate.sent);
}

static void die_with_unread_input(struct estate *estate) {
    estate->flow = borrowed_flow();
    peer_sends(estate->flow, "unread");
    raise(SIGTERM);
}

SCENARIO(killed_with_unread_input, NICS) {
    peer_run(outlive(die_with_unread_input, SIGTERM).flow, read_once, 0);
}

/* The reset then has a number that the peer does not expect. */
static void lose_a_send_and_die_with_unread_input(struct estate *estate) {
    struct flow flow = estate->flow = borrowed_flow();
    peer_sends(flow, "unread");
    peer_run(flow, await_acknowledgement, 0);
    peer_run(flow, drop_input, ALL_DATA);
    send_next(&(struct stream){.fd = flow.fd}, 1000);
    peer_run(flow, await_drop, 0);
    raise(SIGKILL);
}

SCENARIO(killed_with_unread_input_and_a_lost_send, XDP) {
    struct flow flow = outlive(lose_a_send_and_die_with_unread_input, SIGKILL).flow;
    peer_run(flow, wait_in_poll, 0);
    peer_run(flow, read_once, 0);
}

static void read_on_after_the_parent(int fd, int gate) {
    REQUIRE(read(gate, &(char){0}, 1) == 0);
    check_pattern(fd, IN_FLIGHT);
    send_text(fd, (intptr_t) "from the heir");
    exit(0);
}

static void fork_and_die(struct estate *estate) {
    struct flow flow = estate->flow = borrowed_flow();
    int gate[2];
    MUST(pipe(gate));
    peer_sends_pattern(flow, IN_FLIGHT);
    if (MUST(fork()) == 0) {
        MUST(close(gate[1]));
        read_on_after_the_parent(flow.fd, gate[0]);
    }
    raise(SIGKILL);
}

SCENARIO(child_reads_on_after_its_parent_is_killed, NICS) {
    peer_run(outlive(fork_and_die, SIGKILL).flow, receive_text, strlen("from the heir"));
}

/* What a victim and the peer have counted. */
struct tally {
    long sent, received;
    int error;
    bool is_parked;
};

static void accept_and_read_to_the_end(int listener, intptr_t unused UNUSED) {
    struct tally *tally = peer_shared();
    struct stream stream = {.fd = accept_from(listener)};
    if (random() % 2)
        sleep_ms(random() % 50);
    tally->error = receive_to_end(&stream);
    tally->received = stream.received;
    MUST(close(stream.fd));
}

static void die_within(long microseconds) {
    static const int fatal[] = {SIGKILL, SIGTERM, SIGABRT};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = fatal[random() % 3]};
    struct itimerspec when = {.it_value.tv_nsec = 1 + random() % (1000 * microseconds)};
    timer_t timer;
    MUST(timer_create(CLOCK_MONOTONIC, &event, &timer));
    MUST(timer_settime(timer, 0, &when, NULL));
}

/* The blow falls in the first borrow, on the ring, or about a give-back. */
static _Noreturn void send_until_killed(enum family family, int port) {
    struct tally *tally = peer_shared();
    struct stream stream = {.fd = connect_to(remote_ip(family), port)};
    int moment = random() % 8, calls_on_ring = 0;
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    if (moment == 0 || !is_under_shim())
        die_within(60000);
    for (long deadline = now_ms() + 2 * PATIENCE_MS; now_ms() < deadline;) {
        if (!try_sending(&stream, 1 + random() % (calls_on_ring ? 4000 : 20)))
            poll(&(struct pollfd){stream.fd, POLLOUT, 0}, 1, NAP_MS);
        tally->sent = stream.sent;
        tally->is_parked = is_parked(stream.fd);
        calls_on_ring += tally->is_parked;
        if (calls_on_ring == 0)
            usleep(200);
        if (moment > 0 && tally->is_parked && calls_on_ring == 20) {
            die_within(moment < 3 ? 300 : 20 << moment);
            if (moment < 3)
                force_give_back(stream.fd, 0);
        }
    }
    fail("the flow was never borrowed");
}

/* KILLS sets their number, and KILL_SEED the first seed. The model NIC's rules cannot outlive a
 * process, so there a rare segment meets the rebuild and draws a reset. */
SCENARIO(killed_at_random_moments_under_loss, XDP) {
    int kills = atoi(getenv("KILLS") ?: "12"), first = atoi(getenv("KILL_SEED") ?: "0");
    struct flow listeners[2];
    int parked = 0;
    struct tally *tally = peer_shared();
    add_router();
    lose_at_router("", 2);
    for (enum family family = IPV4; family <= IPV6; family++)
        listeners[family] = peer_listener(remote_ip(family));
    for (int seed = first; seed < first + kills; seed++) {
        enum family family = seed % 2;
        int port = peer_run(listeners[family], tell_port, 0), status;
        *tally = (struct tally){0};
        srandom(seed);
        pid_t victim = MUST(fork());
        if (victim == 0)
            send_until_killed(family, port);
        peer_run(listeners[family], accept_and_read_to_the_end, 0);
        MUST(waitpid(victim, &status, 0));
        if (!WIFSIGNALED(status) || tally->error || tally->received < tally->sent)
            fail("seed %d: wait status %#x, and %s after %ld of %ld bytes", seed, status,
                 strerror(tally->error), tally->received, tally->sent);
        parked += tally->is_parked;
    }
    REQUIRE(!is_under_shim() || parked > kills / 2);
    note("every byte and a clean end, %d times", kills);
}
