/* Both ends send a little on both flows at every step, and check all that arrives. */
#include "support.h"

enum { STEP_MS = 2, STEPS_TO_SETTLE = 16, MOST_DATAGRAMS = 1 << 20, LONGEST = 1400 };
enum { HOST, PEER };
/* A switch leaves the old port's link up. A port that has failed returns as the backup. Each port's
 * failures are kept apart, since igb holds the one processor for most of a second at each.
 * A round with no failover shows what gaps the steps themselves leave. */
enum event { NONE, SWITCH, FAILURE, SECOND_PORTS_FAILURE, EVENTS };
enum { MOST_FAILOVERS = 1000, STREAMS = 4 };

struct progress {
    long last_ms, stall_ms;
};

struct end {
    struct stream stream;
    int datagram_fd, sent, received;
    struct progress tcp, udp;
};

/* The shared page carries the peer's commands too, so none may run meanwhile. */
static struct shared {
    struct end ends[2];
    atomic_bool is_ending;
} * shared;

static void advance(struct progress *progress) {
    long now = now_ms();
    if (now - progress->last_ms > progress->stall_ms)
        progress->stall_ms = now - progress->last_ms;
    progress->last_ms = now;
}

struct datagram {
    int number;
    unsigned char bytes[LONGEST];
};

static int length_of(int number) { return number * 131 % LONGEST; }

/* A failover loses those that are on their way, on Linux too. */
static void take_datagrams(struct end *end) {
    static bool is_seen[MOST_DATAGRAMS];
    struct datagram datagram;
    for (long got; (got = recv(end->datagram_fd, &datagram, sizeof datagram, MSG_DONTWAIT)) >= 0;) {
        int number = datagram.number, length = got - sizeof number;
        REQUIRE(number >= 0 && number < MOST_DATAGRAMS);
        if (length != length_of(number) || !is_pattern(datagram.bytes, length, number))
            fail("datagram %d arrived damaged", number);
        if (is_seen[number])
            fail("datagram %d arrived twice", number);
        is_seen[number] = true;
        end->received++;
        advance(&end->udp);
    }
    REQUIRE(errno == EAGAIN);
}

static void step(struct end *end) {
    struct datagram datagram = {.number = end->sent++};
    int length = length_of(datagram.number);
    fill_pattern(datagram.bytes, length, datagram.number);
    send_bytes(end->datagram_fd, &datagram, sizeof datagram.number + length);
    try_sending(&end->stream, 1 + length);
    sleep_ms(STEP_MS);
    take_datagrams(end);
    while (try_receiving(&end->stream, MB))
        advance(&end->tcp);
}

static void keep_stepping(int unused_fd UNUSED, intptr_t unused UNUSED) {
    for (shared = peer_shared(); !shared->is_ending;)
        step(&shared->ends[PEER]);
}

static bool has_all_arrived_since(long moment) {
    const struct end *host = &shared->ends[HOST], *peer = &shared->ends[PEER];
    return host->tcp.last_ms > moment && host->udp.last_ms > moment && peer->tcp.last_ms > moment &&
           peer->udp.last_ms > moment;
}

/* Steps until all four streams move, and under the shim the kernel carries none of them. */
static void settle(void) {
    for (long deadline = now_ms() + 3 * PATIENCE_MS; now_ms() < deadline;) {
        long before = kernel_segments() + kernel_datagrams(), halfway = 0;
        for (int i = 0; i < STEPS_TO_SETTLE; i++) {
            halfway = i == STEPS_TO_SETTLE / 2 ? now_ms() : halfway;
            step(&shared->ends[HOST]);
        }
        bool is_on_ring = kernel_segments() + kernel_datagrams() == before;
        if (has_all_arrived_since(halfway) && is_on_ring == is_under_shim())
            return;
    }
    shared->is_ending = true;
    peer_join();
    on_host("accel stats >&2");
    fail("the streams have not settled");
}

static void set_up(const char *port, bool is_up) {
    char flags[16];
    snprintf(flags, sizeof flags, "%ld", (link_number(port, "flags") & ~IFF_UP) | is_up * IFF_UP);
    set_link(port, "flags", flags);
}

static bool is_active(const char *port) {
    return strcmp(link_text("bond0", "bonding/active_slave"), port) == 0;
}

static void *fail_over(void *argument) {
    enum event *event = argument;
    char ports[2][IFNAMSIZ];
    REQUIRE(sscanf(link_text("bond0", "bonding/slaves"), "%15s %15s", ports[0], ports[1]) == 2);
    int active = is_active(ports[1]);
    const char *old = ports[active], *new = ports[!active];
    if (*event == NONE)
        return NULL;
    if (*event == FAILURE)
        set_up(old, false);
    else
        set_link("bond0", "bonding/active_slave", new);
    UNTIL(is_active(new));
    /* At once, since QEMU holds the peer's frames for a port that is down, and so blocks it. */
    set_up(old, true);
    UNTIL(strcmp(link_text(old, "bonding_slave/mii_status"), "up") == 0);
    if (*event == FAILURE && active)
        *event = SECOND_PORTS_FAILURE;
    return NULL;
}

/* The longest gap of each stream at each failover: TCP and UDP to the host, and then to the peer.
 */
static struct {
    int count;
    long ms[STREAMS][MOST_FAILOVERS];
} stalls[EVENTS];

static void go_through(enum event event) {
    struct end *host = &shared->ends[HOST], *peer = &shared->ends[PEER];
    struct progress *streams[STREAMS] = {&host->tcp, &host->udp, &peer->tcp, &peer->udp};
    for (int i = 0; i < STREAMS; i++)
        streams[i]->stall_ms = 0;
    pthread_t administrator = start_thread(fail_over, &event);
    while (pthread_tryjoin_np(administrator, NULL) == EBUSY)
        step(host);
    settle();
    for (int i = 0; i < STREAMS; i++)
        stalls[event].ms[i][stalls[event].count] = streams[i]->stall_ms;
    stalls[event].count++;
}

static int compare(const void *one, const void *other) { return *(long *)one - *(long *)other; }

static void report(const char *way, int from, int to) {
    const char *names[EVENTS] = {"no failover", "a switch", "the first port's failure",
                                 "the second port's failure"};
    const struct end *sender = &shared->ends[from], *receiver = &shared->ends[to];
    note("measured: %s, %ld bytes intact and %d of %d datagrams lost", way,
         receiver->stream.received, sender->sent - receiver->received, sender->sent);
    for (int i = 0; i < 2 * EVENTS; i++) {
        int event = i / 2, count = stalls[event].count;
        long *ms = stalls[event].ms[2 * to + i % 2];
        qsort(ms, count, sizeof *ms, compare);
        if (count > 0)
            note("measured: %s, %s's stall at %s: median %ld ms, 9th decile %ld, longest %ld", way,
                 i % 2 ? "UDP" : "TCP", names[event], ms[count / 2], ms[count * 9 / 10],
                 ms[count - 1]);
    }
}

static void take_the_rest(int unused UNUSED, intptr_t side) {
    struct end *end = &shared->ends[side];
    receive_next(&end->stream, shared->ends[!side].stream.sent - end->stream.received);
    while (has_input_within(end->datagram_fd, NAP_MS))
        take_datagrams(end);
}

void check_failovers(int count) {
    REQUIRE(count <= MOST_FAILOVERS);
    set_link("bond0", "bonding/primary", "\n");
    struct flow tcp = borrowed_flow(), udp = borrowed_datagrams(IPV4, CONNECTED);
    shared = peer_shared();
    *shared = (struct shared){.ends = {{.stream.fd = tcp.fd, .datagram_fd = udp.fd},
                                       {.stream.fd = tcp.peer_fd, .datagram_fd = udp.peer_fd}}};
    peer_start(tcp, keep_stepping, 0);
    settle();
    /* Each port is left in each way. */
    for (int number = 0; number < count; number++) {
        go_through(number % 4 < 2 ? SWITCH : FAILURE);
        if (number % 2)
            go_through(NONE);
    }
    shared->is_ending = true;
    peer_join();
    peer_run(tcp, take_the_rest, PEER);
    take_the_rest(-1, HOST);
    report("to the host", PEER, HOST);
    report("to the peer", HOST, PEER);
}
