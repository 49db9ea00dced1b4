/* Further connections between two processes that have met, which pair with no handshake. */
#include "../support/scenario.h"

#include <sched.h>
#include <sys/stat.h>

enum { ROUNDS = 24, PARALLEL = 40, FEW_SEGMENTS = 20 };

static int listener;

static void connect_here(int port, intptr_t unused UNUSED) {
    peer_answer(connect_to(ends.ipv4, port));
}

static struct flow next_flow(void) {
    int peer_fd = peer_run((struct flow){.peer_fd = port_of(listener)}, connect_here, 0);
    return (struct flow){accept_from(listener), peer_fd};
}

static void say(int fd, intptr_t tag) { REQUIRE(write(fd, &tag, sizeof tag) == sizeof tag); }

static void hear(int fd, intptr_t tag) {
    intptr_t heard;
    REQUIRE(recv(fd, &heard, sizeof heard, MSG_WAITALL) == sizeof heard && heard == tag);
}

static void ask(int fd, intptr_t tag) {
    for (int round = 0; round < ROUNDS; round++)
        say(fd, tag + round), hear(fd, ~(tag + round));
}

static void converse(struct flow flow, intptr_t tag) {
    peer_start(flow, ask, tag);
    for (int round = 0; round < ROUNDS; round++)
        hear(flow.fd, tag + round), say(flow.fd, ~(tag + round));
    peer_join();
}

static void close_quietly(int fd, intptr_t unused UNUSED) { MUST(close(fd)); }

static void finish(struct flow flow) {
    peer_run(flow, close_quietly, 0);
    REQUIRE(read(flow.fd, &(char){0}, 1) == 0);
    MUST(close(flow.fd));
}

/* Makes connections until one has left the kernel within its first few calls, and keeps that. */
static struct flow offered_flow(void) {
    static intptr_t tag;
    if (!listener)
        listener = listen_on(ends.ipv4);
    for (long deadline = now_ms() + PATIENCE_MS; now_ms() < deadline;) {
        long before = kernel_segments();
        struct flow flow = next_flow();
        converse(flow, tag += 1000);
        long segments = kernel_segments() - before;
        REQUIRE(is_under_shim() || segments >= 2 * ROUNDS);
        if (!is_under_shim() || segments < FEW_SEGMENTS)
            return flow;
        finish(flow);
    }
    fail("no short connection left the kernel");
}

SCENARIO(short_connections_come_to_leave_the_kernel, LOCAL | LOCAL_THREADS | ONE_NAMESPACE) {
    for (int count = 0; count < 100; count++)
        finish(offered_flow());
}

SCENARIO(offered_flow_is_given_back_with_its_bytes, LOCAL | ONE_NAMESPACE) {
    for (int count = 0; count < 20; count++) {
        struct flow flow = offered_flow();
        send_pattern(flow.fd, IN_FLIGHT);
        peer_sends_pattern(flow, IN_FLIGHT);
        if (count % 2)
            force_give_back(flow.fd, 0);
        unload(flow);
        finish(flow);
    }
}

SCENARIO(offered_flow_with_unread_bytes_is_reset_by_a_close, LOCAL | ONE_NAMESPACE) {
    struct flow flow = offered_flow();
    say(flow.fd, 1);
    peer_run(flow, close_quietly, 0);
    await_events(flow.fd, 0);
    read_once(flow.fd, 0);
    MUST(close(flow.fd));
    finish(offered_flow());
}

SCENARIO(offered_flows_never_cross, LOCAL | ONE_NAMESPACE) {
    struct flow flows[PARALLEL];
    for (int i = 0; i < PARALLEL; i++)
        flows[i] = offered_flow();
    for (int turn = 0; turn < 200; turn++) {
        for (int i = 0; i < PARALLEL; i++)
            say(flows[i].fd, turn * PARALLEL + i);
        for (int i = 0; i < PARALLEL; i++)
            peer_run(flows[i], hear, turn * PARALLEL + i);
        finish(flows[turn * 7 % PARALLEL]);
        flows[turn * 7 % PARALLEL] = offered_flow();
    }
}

SCENARIO(later_connection_has_its_own_options, LOCAL | ONE_NAMESPACE) {
    finish(offered_flow());
    struct flow flow = next_flow();
    set_option(flow.fd, SOL_SOCKET, SO_RCVLOWAT, sizeof(intptr_t));
    converse(flow, 0);
    peer_sends(flow, "few");
    note_readiness(flow.fd);
}

static void accept_and_answer(int unused UNUSED, intptr_t tag) {
    int fd = accept_from(listener);
    for (int round = 0; round < ROUNDS; round++)
        hear(fd, tag + round), say(fd, ~(tag + round));
}

SCENARIO(another_process_accepts_an_offered_connection, LOCAL | ONE_NAMESPACE) {
    finish(offered_flow());
    struct flow flow = {.peer_fd =
                            peer_run((struct flow){.peer_fd = port_of(listener)}, connect_here, 0)};
    peer_start(flow, ask, 7);
    in_child(accept_and_answer, -1, 7);
    peer_join();
    peer_run(flow, read_once, 0);
}

/* Calls `visit` for each mapping that has flows, until it says so. */
static bool any_arena(bool (*visit)(char *start, size_t length)) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], *start, *end;
    bool found = false;
    while (!found && fgets(line, sizeof line, maps))
        found = strstr(line, "sockaccel-flow") && sscanf(line, "%p-%p", &start, &end) == 2 &&
                visit(start, end - start);
    fclose(maps);
    return found;
}

static bool exists(char *start UNUSED, size_t length UNUSED) { return true; }

static const intptr_t secret = 0x5ec4e75ec4e7;

static bool has_secret(char *start, size_t length) {
    return memmem(start, length, &secret, sizeof secret);
}

SCENARIO(child_keeps_its_flow_and_sees_no_later_one, LOCAL | ONE_NAMESPACE) {
    int gate[2];
    MUST(pipe(gate));
    struct flow flow = offered_flow();
    peer_sends_pattern(flow, IN_FLIGHT);
    pid_t child = MUST(fork());
    if (child == 0) {
        MUST(read(gate[0], &(char){0}, 1));
        REQUIRE(any_arena(exists) == is_under_shim() && !any_arena(has_secret));
        receive_pattern(flow.fd, IN_FLIGHT);
        read_once(flow.fd, 0);
        exit(0);
    }
    MUST(close(flow.fd));
    peer_run(flow, close_quietly, 0);
    for (int count = 0; count < 20; count++) {
        struct flow later = offered_flow();
        say(later.fd, secret);
        peer_run(later, hear, secret);
        finish(later);
    }
    MUST(write(gate[1], "", 1));
    await_child(child);
}

static void await_no_arena(int fd UNUSED, intptr_t unused UNUSED) { UNTIL(!any_arena(exists)); }

SCENARIO(unanswered_offer_lapses, LOCAL | ONE_NAMESPACE) {
    for (int count = 0; count < 8; count++)
        finish(offered_flow());
    struct flow flow = next_flow();
    peer_run(flow, say, 1);
    peer_run(flow, await_no_arena, 0);
    await_no_arena(-1, 0);
    hear(flow.fd, 1);
    warm_up(flow);
}

/* An entry of an arena's directory, as in core/src/shm/arena.rs. */
struct entry {
    _Atomic uint64_t state, inodes[2];
};
enum { DIRECTORY_OFFSET = 2048, OFFERED = 4, SLOT_BYTES = 4096 + (512 << 10) };

static struct entry *forged;

static bool find_last_slot(char *start, size_t length) {
    forged = (struct entry *)(start + DIRECTORY_OFFSET) + length / SLOT_BYTES - 1;
    return length > SLOT_BYTES && (forged->state & 3) == 0;
}

/* By raw calls, so that the library makes no offer itself. */
static void connect_as(int port, intptr_t user) {
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = raw_call(SYS_socket, AF_INET, SOCK_STREAM, 0);
    MUST(fchown(fd, user, -1));
    REQUIRE(raw_call(SYS_connect, fd, (long)&address, sizeof address) == 0);
    peer_answer(fd);
}

/* It cannot know its side, so it is told. Answers whether it has found a slot. */
static void forge_offer(int fd, intptr_t side) {
    struct stat status;
    MUST(fstat(fd, &status));
    REQUIRE(raw_write(fd, "r", 1) == 1);
    bool found = any_arena(find_last_slot);
    if (found) {
        forged->inodes[side] = status.st_ino;
        forged->state = port_of(fd) << 8 | OFFERED | 1 << side;
    }
    peer_answer(found);
}

static void withdraw(int fd, intptr_t unused UNUSED) {
    peer_answer(!(atomic_exchange(&forged->state, 0) & OFFERED));
    MUST(close(fd));
}

static bool is_believed(uid_t owner, int side) {
    struct flow flow = {
        .peer_fd = peer_run((struct flow){.peer_fd = port_of(listener)}, connect_as, owner)};
    flow.fd = accept_from(listener);
    bool is_made = peer_run(flow, forge_offer, side);
    MUST(read(flow.fd, &(char){0}, 1));
    bool was_joined = is_made && peer_run(flow, withdraw, 0);
    MUST(close(flow.fd));
    return was_joined;
}

static bool believes_only_the_owner(int side) {
    /* It keeps the arena mapped. */
    struct flow flow = offered_flow();
    REQUIRE(!is_believed(1234, side));
    bool has_proved_it = is_believed(geteuid(), side);
    finish(flow);
    return has_proved_it;
}

SCENARIO(offer_for_another_users_socket_is_refused, LOCAL | ONE_NAMESPACE | NEEDS_ROOT) {
    UNTIL(!is_under_shim() || believes_only_the_owner(0) || believes_only_the_owner(1));
}

static long shared_kib(void) { return status_kib("RssShmem:"); }

SCENARIO(locking_memory_fills_no_spare_slot, LOCAL | ONE_NAMESPACE | NEEDS_ROOT) {
    finish(offered_flow());
    long before = shared_kib();
    MUST(mlockall(MCL_CURRENT));
    REQUIRE(shared_kib() < before + 1024);
}

static void expect_no_arena(int fd UNUSED, intptr_t unused UNUSED) { REQUIRE(!any_arena(exists)); }

static void fork_without_arena(int fd UNUSED, intptr_t unused UNUSED) {
    in_child(expect_no_arena, -1, 0);
}

SCENARIO(child_gets_no_arena_for_an_offer, LOCAL | ONE_NAMESPACE) {
    for (int count = 0; count < 8; count++)
        finish(offered_flow());
    struct flow flow = next_flow();
    peer_run(flow, say, 1);
    peer_run(flow, fork_without_arena, 0);
    hear(flow.fd, 1);
}

enum { PEEKED = 60000 };

static void close_after(int fd, intptr_t microseconds) {
    usleep(microseconds);
    MUST(close(fd));
}

/* The peer leaves the slot while we may be copying from it. */
SCENARIO(peeks_stay_right_while_the_peer_closes, LOCAL | ONE_NAMESPACE) {
    static unsigned char bytes[PEEKED], expected[PEEKED];
    fill_pattern(expected, PEEKED, 0);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    MUST(sched_setaffinity(0, sizeof one, &one));
    MUST(sched_setaffinity(peer_pid(), sizeof one, &one));
    for (int round = 0; round < 60; round++) {
        struct flow flow = offered_flow();
        peer_sends_pattern(flow, PEEKED);
        peer_start(flow, close_after, 200);
        for (long until = now_ms() + 6; now_ms() < until;)
            REQUIRE(memcmp(bytes, expected, MUST(recv(flow.fd, bytes, PEEKED, MSG_PEEK))) == 0);
        peer_join();
        check_pattern(flow.fd, PEEKED);
        MUST(close(flow.fd));
    }
}

/* Our thread ends each meeting, while a lasting flow keeps it alive. */
SCENARIO(ended_meetings_leave_no_descriptor, LOCAL | ONE_NAMESPACE) {
    struct flow lasting = borrowed_flow();
    int first = 0;
    for (int round = 0; round < 3; round++) {
        finish(offered_flow());
        for (long until = now_ms() + 2000; is_under_shim() && now_ms() < until; sleep_ms(50))
            play_ping_pong(lasting);
        first = first ?: count_open_descriptors();
    }
    UNTIL(count_open_descriptors() <= first);
}
