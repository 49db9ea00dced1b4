/* A peer that is killed: its guardian sends the rest of the stream, and how it ends. */
#include "orders.h"

static void ask_under_shim(const char *command) {
    if (is_under_shim())
        ask_suite(0, (intptr_t)command);
}

/* Only the control connection can carry these bytes. */
static void check_kill_with_bytes_on_their_way(struct flow flow, const char *upset) {
    char count_opens[64];
    snprintf(count_opens, sizeof count_opens, "opens=$(stats %d 'ring(.opcodes.open)')\n",
             getpid());
    ask_under_shim(count_opens);
    ask_suite(0, (intptr_t)upset);
    peer_run(flow, send_pattern, IN_FLIGHT);
    peer_kill();
    receive_pattern(flow.fd, IN_FLIGHT);
    read_once(flow.fd, 0);
    /* Only a guardian says `open` a second time. */
    expect_stats("ring(.opcodes.rescue) > 0 and ring(.opcodes.open) > '$opens'");
}

SCENARIO(killed_peer_delivers_what_the_queue_pair_lost, RDMA) {
    check_kill_with_bytes_on_their_way(cuttable_flow(), "cut_rdma\n");
}

SCENARIO(killed_peer_delivers_once_the_link_is_back, RDMA) {
    check_kill_with_bytes_on_their_way(borrowed_flow(), "lose_briefly\n");
}

SCENARIO(killed_peer_ends_cleanly_after_a_half_close, RDMA) {
    struct flow flow = borrowed_flow();
    MUST(kill(peer_pid(), SIGSTOP));
    MUST(waitpid(peer_pid(), NULL, WUNTRACED));
    MUST(shutdown(flow.fd, SHUT_WR));
    peer_kill();
    read_once(flow.fd, 0);
}

SCENARIO(each_flow_of_a_killed_peer_has_its_own_ending, RDMA) {
    struct flow clean = borrowed_flow(), unread = borrowed_flow();
    send_text(unread.fd, (intptr_t) "unread");
    await_arrival(unread, 6);
    peer_run(clean, send_pattern, IN_FLIGHT);
    peer_kill();
    await_events(unread.fd, 0);
    read_once(unread.fd, 0);
    receive_pattern(clean.fd, IN_FLIGHT);
    read_once(clean.fd, 0);
}

SCENARIO(killed_peer_without_privilege_has_a_guardian_of_its_own, RDMA) {
    drop_every_capability(0, 0);
    peer_run((struct flow){0}, drop_every_capability, 0);
    struct flow flow = cuttable_flow();
    ask_under_shim("expect_guardians 2\n");
    check_kill_with_bytes_on_their_way(flow, "cut_rdma\n");
    ask_under_shim("expect_guardians 1\n");
}

SCENARIO(killed_guardian_is_replaced, RDMA) {
    struct flow flow = cuttable_flow();
    ask_under_shim("signal_guardians KILL\n");
    sleep_ms(1000);
    warm_up(flow);
    check_kill_with_bytes_on_their_way(flow, "cut_rdma\n");
}

/* Linux gives end of file. Nobody is left to say whether the last bytes have arrived. */
SCENARIO(peer_killed_with_its_guardian_is_a_reset_after_its_bytes, RDMA) {
    struct flow flow = borrowed_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    ask_under_shim("signal_guardians STOP\n");
    peer_kill();
    ask_under_shim("signal_guardians KILL\n");
    receive_pattern(flow.fd, IN_FLIGHT);
    long result = read(flow.fd, &(char){0}, 1);
    REQUIRE(is_under_shim() ? result < 0 && errno == ECONNRESET : result == 0);
}

/* Reads to the end, and gives whether that is a reset. What came before has to be the start of
 * `whole`. */
static bool read_start_of(int fd, const char *whole) {
    char text[32] = "";
    long length = 0, got;
    while ((got = read(fd, text + length, sizeof text - 1 - length)) > 0)
        length += got;
    bool is_reset = got < 0 && errno == ECONNRESET;
    if (strncmp(text, whole, is_reset ? length : (long)sizeof text) != 0)
        fail("read \"%s\" of \"%s\", and then %s", text, whole, is_reset ? "a reset" : "no reset");
    return is_reset;
}

static void write_round_the_ring_and_die(int fd, intptr_t unused UNUSED) {
    MUST(write(fd, "1", 1));
    MUST(raw_write(fd, "2", 1));
    MUST(write(fd, "3", 1));
    raise(SIGKILL);
}

static void check_kill_after_a_raw_write(struct flow flow, const char *upset) {
    ask_suite(0, (intptr_t)upset);
    peer_start(flow, write_round_the_ring_and_die, 0);
    peer_await_end();
    await_events(flow.fd, POLLRDHUP);
    read_start_of(flow.fd, "123");
}

/* The kernel has forgotten the dead peer's count by the time that its guardian asks. */
SCENARIO(raw_write_before_a_kill_is_in_order_or_resets, RDMA) {
    check_kill_after_a_raw_write(cuttable_flow(), "cut_rdma\n");
}

SCENARIO(late_raw_write_before_a_kill_is_in_order_or_resets, RDMA) {
    check_kill_after_a_raw_write(borrowed_flow(), "lose_briefly\n");
}

/* The child waits for SIGUSR1, and then writes if it can. */
static void fork_a_holder(int fd, intptr_t unused UNUSED) {
    pid_t child = MUST(fork());
    if (child > 0)
        return peer_answer(child);
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    if (sigtimedwait(&awaited, NULL, &(struct timespec){60, 0}) == SIGUSR1)
        send(fd, "holder", 6, MSG_NOSIGNAL);
    _exit(0);
}

static void kill_peer_alone(void) {
    MUST(kill(peer_pid(), SIGKILL));
    /* The holder has the peer's other descriptors too. */
    MUST(waitid(P_PID, peer_pid(), &(siginfo_t){0}, WEXITED | WNOWAIT));
}

SCENARIO(holder_carries_on_after_a_kill, RDMA) {
    struct flow flow = cuttable_flow();
    pid_t holder = peer_run(flow, fork_a_holder, 0);
    ask_suite(0, (intptr_t) "cut_rdma\n");
    peer_run(flow, send_text, (intptr_t) "ring ");
    kill_peer_alone();
    await_events(flow.fd, POLLIN);
    MUST(kill(holder, SIGUSR1));
    await_events(flow.fd, POLLRDHUP);
    REQUIRE(!read_start_of(flow.fd, "ring holder"));
    peer_await_end();
}

static void play_one_way(struct flow flow) {
    for (int i = 0; i < 64; i++) {
        unsigned char byte;
        fill_pattern(&byte, 1, 0);
        MUST(write(flow.fd, &byte, 1));
        peer_run(flow, check_pattern, 1);
    }
}

static void check_holder_after_a_lost_open(bool forks_first) {
    ask_suite(0, (intptr_t) "separate_rdma\n");
    struct flow flow = open_flow();
    pid_t holder = forks_first ? peer_run(flow, fork_a_holder, 0) : 0;
    /* While a thread reads the kernel socket, only our sending can switch. */
    pthread_t reader = start_blocked(&(struct job){check_pattern, flow.fd, 1, 0});
    warm_up_by(play_one_way, flow);
    peer_run(flow, send_pattern, 1);
    join_thread(reader);
    /* This call invites the peer, whose next one switches. */
    REQUIRE(recv(flow.fd, &(char){0}, 1, MSG_DONTWAIT) < 0);
    expect_stats("ring(.opcodes.open) == 0");
    ask_suite(0, (intptr_t) "cut_rdma\n");
    ask_under_shim("signal_guardians STOP\n");
    peer_run(flow, send_text, (intptr_t) "ring ");
    holder = forks_first ? holder : peer_run(flow, fork_a_holder, 0);
    kill_peer_alone();
    MUST(kill(holder, SIGUSR1));
    await_events(flow.fd, POLLRDHUP);
    char first = 0;
    recv(flow.fd, &first, 1, MSG_PEEK | MSG_DONTWAIT);
    ask_under_shim("signal_guardians CONT\n");
    REQUIRE(first != 'h');
    peer_await_end();
}

SCENARIO(holder_cannot_write_ahead_of_a_lost_open, RDMA) { check_holder_after_a_lost_open(true); }

SCENARIO(new_holder_cannot_write_ahead_of_a_lost_open, RDMA) {
    check_holder_after_a_lost_open(false);
}

enum { KILLS = 4, PERIOD = 251, LARGEST_WRITE = 1 << 16 };

static unsigned char source[PERIOD + LARGEST_WRITE];

static void make_source(void) {
    for (int i = 0; i < COUNT(source); i++)
        source[i] = i % PERIOD;
}

static void write_until_killed(int fd, intptr_t seed) {
    make_source();
    atomic_long *accepted = peer_shared();
    for (unsigned state = seed;;) {
        long size = 1 + rand_r(&state) % (LARGEST_WRITE >> rand_r(&state) % 12);
        *accepted += MUST(write(fd, source + *accepted % PERIOD, size));
    }
}

/* Says whether it ended with a reset. */
static bool read_through_a_kill(struct flow flow, unsigned seed) {
    static unsigned char bytes[LARGEST_WRITE];
    long offset = 0, got, kill_at = rand_r(&seed) % (1 << 19);
    peer_start(flow, write_until_killed, seed);
    for (; (got = read(flow.fd, bytes, sizeof bytes)) > 0; offset += got) {
        if (memcmp(bytes, source + offset % PERIOD, got) != 0)
            fail("the %ld bytes at offset %ld are not the stream's", got, offset);
        if (offset <= kill_at && kill_at < offset + got) {
            usleep(rand_r(&seed) % 20000);
            peer_kill();
        }
    }
    REQUIRE(offset > kill_at && (got == 0 || errno == ECONNRESET));
    long accepted = *(atomic_long *)peer_shared();
    if (got == 0 && offset < accepted)
        fail("a clean end after %ld of %ld bytes", offset, accepted);
    return got < 0;
}

/* RDMA_KILLS makes a longer run. */
SCENARIO(kills_at_random_moments_under_loss, RDMA) {
    int kills = getenv("RDMA_KILLS") ? atoi(getenv("RDMA_KILLS")) : KILLS, resets = 0;
    make_source();
    for (int seed = 0; seed < kills; seed++) {
        if (seed > 0)
            peer_create(false);
        struct flow flow = borrowed_flow();
        ask_suite(0, (intptr_t) "lose 2%\n");
        resets += read_through_a_kill(flow, seed);
        ask_suite(0, (intptr_t) "mend\n");
        MUST(close(flow.fd));
    }
    note("%d of %d ended with a reset", resets, kills);
}
