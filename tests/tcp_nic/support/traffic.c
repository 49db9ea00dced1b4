/* Lanes of TCP and UDP that never block, so that they can be played under any rules. */
#include "../support.h"

#include <linux/capability.h>

enum side { HOST, PEER };
enum kind {
    /* UDP. The host's socket is unconnected and serves every group, or is the lane's own. */
    SHARED,
    CONNECTED_OUT,
    UNCONNECTED_IN,
    /* TCP. The first plays through a change. The second rests, and then sends a byte each way. */
    BUSY_OUT,
    RESTING_IN,
    KINDS,
};

enum {
    GROUPS = 3,
    LANES = GROUPS * 2 * KINDS,
    BURST = 4,
    /* Enough calls to borrow a lane, and some more. */
    MEASURED_ROUNDS = 40,
    ROUNDS_OF_A_PROOF = 500,
    /* What has not begun to arrive by then is blocked. */
    QUIET_MS = 80,
    /* The manual's 100 ms and 2 s, with room to spare. */
    TOLD_MS = 250,
    UNTOLD_MS = 2500,
    LONGEST_DELAY_MS = 1000,
};

struct end {
    int fd, listener, error;
    long sent, received;
    /* Where its datagrams go. The peer answers from the address that it was reached at. */
    struct address local, remote;
};

struct lane {
    int group, port;
    enum family family;
    enum kind kind;
    bool is_open, is_resting, passes[2];
    struct end ends[2];
};

/* Both ends map it, and take turns. */
static struct {
    /* Datagrams of an earlier one are not counted. */
    int epoch;
    struct lane lanes[LANES];
} * state;

struct datagram {
    int lane, port, epoch;
};

static const struct {
    const char *name, *ips[2];
} places[] = {
    {"FREE", {"10.9.0.2", "fd09::2"}}, {"A", {"10.9.0.66", "fd09::66"}},
    {"B", {"10.9.0.67", "fd09::67"}},  {"SPARE", {"10.9.0.77", "fd09::77"}},
    {"HOST", {"10.9.0.1", "fd09::1"}}, {"ALIAS", {"10.9.0.3", "fd09::3"}},
};
enum { HOST_PLACE = 4, ALIAS_PLACE, SHARED_PORT = 7000, PEER_PORTS = 10000 };

static enum side side;
static int shared_sockets[2] = {-1, -1}, effect_ms = TOLD_MS;

/* A set of lanes has a bit for each. */
#define EACH(lane, set)                                                                            \
    for (struct lane *lane = state->lanes; lane < state->lanes + LANES; lane++)                    \
        if (lane->is_open && ((set)&bit_of(lane)))

static long bit_of(const struct lane *lane) { return 1L << (lane - state->lanes); }
static bool is_stream(const struct lane *lane) { return lane->kind >= BUSY_OUT; }

static enum side opener(const struct lane *lane) {
    return lane->kind == UNCONNECTED_IN || lane->kind == RESTING_IN ? PEER : HOST;
}

static long lanes_of(int groups) {
    long set = 0;
    EACH (lane, -1)
        if (groups & 1 << lane->group && !(groups & ONLY_UDP && is_stream(lane)))
            set |= bit_of(lane);
    return set;
}

static void run_at_peer(task *run, long set) { peer_run((struct flow){0}, run, set); }

static void run_at_both(task *run, long set) {
    run(0, set);
    run_at_peer(run, set);
}

static void map_state(int unused UNUSED, intptr_t new_side) {
    char path[256];
    snprintf(path, sizeof path, "%s/traffic", setting("RING_DIRECTORY"));
    int file = MUST(open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    MUST(ftruncate(file, sizeof *state));
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(state != MAP_FAILED);
    MUST(close(file));
    side = new_side;
}

void prepare_traffic(void) {
    /* With the default, each give-back from a NIC ring doubles the wait for the next borrow. */
    run_with("ACCEL_BORROW_AFTER", "0");
    for (int i = 0; i < 2 * COUNT(places); i++) {
        char name[16];
        snprintf(name, sizeof name, "%s%d", places[i / 2].name, i % 2 ? 6 : 4);
        MUST(setenv(name, places[i / 2].ips[i % 2], true));
    }
    char lock[256];
    snprintf(lock, sizeof lock, "%s/xtables.lock", setting("RING_DIRECTORY"));
    MUST(setenv("XTABLES_LOCKFILE", lock, true));
    start_administrator();
    map_state(0, HOST);
    run_at_peer(map_state, PEER);
    /* A deprecated address is never chosen as a source. A stalled stream has to recover soon. */
    static const char add[] = "for ip in %s; do"
                              " echo address replace $ip dev ${%s-lo} nodad preferred_lft 0;"
                              "done | ip -batch - 2>/dev/null;"
                              "limit=/proc/sys/net/ipv4/tcp_rto_max_ms;"
                              "[ ! -e $limit ] || echo 1000 >$limit";
    on_peer(add, "$A4 $A6 $B4 $B6 $SPARE4 $SPARE6", "RING_PEER_INTERFACE");
    on_host(add, is_ring("local") ? "$HOST4 $HOST6 $FREE4 $FREE6" : "$ALIAS4 $ALIAS6",
            "RING_INTERFACE");
}

static void drop_capabilities(int unused_fd UNUSED, intptr_t unused UNUSED) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    MUST(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0}));
}

void drop_privileges(void) {
    run_at_both(drop_capabilities, 0);
    effect_ms = UNTOLD_MS;
}

/* Time for which the machine held an end up does not count, up to a point. */
struct stopwatch {
    long start, delay;
};

static struct stopwatch start_stopwatch(void) {
    return (struct stopwatch){now_ms(), machine_delay_ms()};
}

static bool has_run_for(struct stopwatch watch, int milliseconds) {
    long elapsed = now_ms() - watch.start;
    return elapsed >= milliseconds &&
           (elapsed >= milliseconds + LONGEST_DELAY_MS ||
            elapsed - (machine_delay_ms() - watch.delay) >= milliseconds);
}

/* Sending and receiving */

static void send_datagram(struct lane *lane) {
    struct end *end = &lane->ends[side];
    struct datagram datagram = {lane - state->lanes, lane->port, state->epoch};
    struct control control = {0};
    if (side == PEER && lane->family == IPV4)
        add_control(&control, SOL_IP, IP_PKTINFO,
                    &(struct in_pktinfo){.ipi_spec_dst = end->local.v4.sin_addr},
                    sizeof(struct in_pktinfo));
    else if (side == PEER)
        add_control(&control, SOL_IPV6, IPV6_PKTINFO,
                    &(struct in6_pktinfo){.ipi6_addr = end->local.v6.sin6_addr},
                    sizeof(struct in6_pktinfo));
    bool is_connected = side == HOST && lane->kind == CONNECTED_OUT;
    struct msghdr message = {.msg_name = is_connected ? NULL : &end->remote,
                             .msg_namelen = is_connected ? 0 : end->remote.length,
                             .msg_iov = &(struct iovec){&datagram, sizeof datagram},
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = is_ring("local") ? 0 : control.length};
    end->sent++;
    if (sendmsg(end->fd, &message, 0) < 0)
        end->error = errno;
}

static void receive_datagrams(int fd) {
    for (;;) {
        struct datagram datagram;
        struct address from = {0};
        struct control control;
        struct msghdr message = {.msg_name = &from,
                                 .msg_namelen = sizeof from.storage,
                                 .msg_iov = &(struct iovec){&datagram, sizeof datagram},
                                 .msg_iovlen = 1,
                                 .msg_control = control.bytes,
                                 .msg_controllen = sizeof control.bytes};
        if (!has_input_within(fd, 0) || recvmsg(fd, &message, 0) < 0)
            return;
        REQUIRE(datagram.lane >= 0 && datagram.lane < LANES);
        struct lane *lane = &state->lanes[datagram.lane];
        struct end *end = &lane->ends[side];
        if (datagram.port != lane->port)
            continue;
        end->received += datagram.epoch == state->epoch;
        from.length = message.msg_namelen;
        end->remote = from;
        struct cmsghdr *item = CMSG_FIRSTHDR(&message);
        if (item && lane->family == IPV4)
            end->local.v4.sin_addr = ((struct in_pktinfo *)CMSG_DATA(item))->ipi_addr;
        else if (item)
            end->local.v6.sin6_addr = ((struct in6_pktinfo *)CMSG_DATA(item))->ipi6_addr;
    }
}

static void send_byte(struct end *end) {
    if (send(end->fd, &(unsigned char){end->sent}, 1, MSG_NOSIGNAL) == 1)
        end->sent++;
    else
        end->error = errno;
}

static void receive_byte(struct end *end) {
    unsigned char byte;
    if (end->error || !has_input_within(end->fd, 0))
        return;
    long got = recv(end->fd, &byte, 1, 0);
    if (got == 1)
        REQUIRE(byte == (unsigned char)end->received++);
    else
        end->error = got ? errno : ESHUTDOWN;
}

/* The peer also answers a stream's byte, so that at most one is under way. */
static void receive_on(int unused UNUSED, intptr_t set) {
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        if (!is_stream(lane))
            receive_datagrams(end->fd);
        else
            receive_byte(end);
        if (is_stream(lane) && side == PEER && !lane->is_resting && end->received > end->sent)
            send_byte(end);
    }
}

static void play_on(int unused UNUSED, intptr_t set) {
    receive_on(0, set);
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        for (int i = 0; !is_stream(lane) && i < BURST; i++)
            send_datagram(lane);
        if (is_stream(lane) && side == HOST && !lane->is_resting && end->sent == end->received)
            send_byte(end);
    }
}

static bool has_arrived(const struct lane *lane, enum side at) {
    return lane->ends[at].received == lane->ends[!at].sent;
}

static bool is_settled(long set) {
    run_at_both(receive_on, set);
    EACH (lane, set)
        if (!has_arrived(lane, HOST) || !has_arrived(lane, PEER) ||
            (is_stream(lane) && lane->ends[HOST].sent != lane->ends[PEER].sent))
            return false;
    return true;
}

static void settle_or_stay_quiet(long set) {
    for (struct stopwatch watch = start_stopwatch();; sleep_ms(2)) {
        bool is_over = has_run_for(watch, QUIET_MS);
        if (is_settled(set) || is_over)
            return;
    }
}

static void start_epoch(void) {
    state->epoch++;
    EACH (lane, -1)
        for (struct end *end = lane->ends; !is_stream(lane) && end < lane->ends + 2; end++)
            end->sent = end->received = end->error = 0;
}

/* Opening and closing */

static int open_socket(const struct lane *lane, struct address local) {
    int type = is_stream(lane) ? SOCK_STREAM : SOCK_DGRAM;
    int fd = MUST(socket(local.any.sa_family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (lane->family == IPV6)
        set_option(fd, SOL_IPV6, IPV6_V6ONLY, 1);
    if (is_stream(lane))
        set_option(fd, SOL_TCP, TCP_NODELAY, 1);
    else if (side == PEER && lane->family == IPV4)
        set_option(fd, SOL_IP, IP_PKTINFO, 1);
    else if (side == PEER)
        set_option(fd, SOL_IPV6, IPV6_RECVPKTINFO, 1);
    /* On one host only a bound address tells the ends apart. */
    if (!is_ring("local") && !(is_stream(lane) && side == opener(lane)))
        local = address_of(wildcard[lane->family], ntohs(local.v4.sin_port));
    MUST(bind(fd, &local.any, local.length));
    return fd;
}

static void bind_on(int unused UNUSED, intptr_t set) {
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        int *shared = side == HOST && lane->kind == SHARED ? &shared_sockets[lane->family] : NULL;
        int fd = shared && *shared >= 0 ? *shared : open_socket(lane, end->local);
        if (shared)
            *shared = fd;
        if (is_stream(lane) && side != opener(lane))
            MUST(listen(end->listener = fd, 1));
        else
            end->fd = fd;
    }
}

/* The first packet decides a tracked flow's direction and translation. */
static void call_on(int unused UNUSED, intptr_t set) {
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        if (side != opener(lane))
            continue;
        if ((is_stream(lane) || lane->kind == CONNECTED_OUT) &&
            connect(end->fd, &end->remote.any, end->remote.length) < 0 && errno != EINPROGRESS)
            end->error = errno;
        else if (!is_stream(lane))
            send_datagram(lane);
    }
}

static void accept_on(int unused UNUSED, intptr_t set) {
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        if (end->fd >= 0)
            continue;
        struct address from = {.length = sizeof from.storage};
        end->fd = accept4(end->listener, &from.any, &from.length, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (end->fd >= 0) {
            end->remote = from;
            end->local = local_address(end->fd);
        }
    }
}

static void close_on(int unused UNUSED, intptr_t set) {
    EACH (lane, set) {
        struct end *end = &lane->ends[side];
        if (end->listener >= 0)
            MUST(close(end->listener));
        if (end->fd < 0 || (side == HOST && lane->kind == SHARED))
            continue;
        /* Nothing stays behind to retransmit. */
        if (is_stream(lane))
            MUST(setsockopt(end->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                            sizeof(struct linger)));
        MUST(close(end->fd));
    }
}

static void close_set(long set) {
    run_at_both(close_on, set);
    EACH (lane, set)
        lane->is_open = false;
}

void close_lanes(int groups) { close_set(lanes_of(groups)); }

void close_blocked_lanes(void) {
    long blocked = 0;
    EACH (lane, -1)
        if (lane->passes[HOST] + lane->passes[PEER] < 1 + is_stream(lane))
            blocked |= bit_of(lane);
    close_set(blocked);
}

static const char *name_of(const struct lane *lane) {
    static const char *const kinds[] = {"shared UDP", "connected UDP", "inbound UDP", "busy TCP",
                                        "resting TCP"};
    static char name[64];
    snprintf(name, sizeof name, "%s%d %s", places[lane->group].name, lane->family == IPV4 ? 4 : 6,
             kinds[lane->kind]);
    return name;
}

static long unaccepted(long set) {
    long waiting = 0;
    run_at_both(accept_on, set);
    EACH (lane, set)
        waiting |= lane->ends[!opener(lane)].fd < 0 ? bit_of(lane) : 0;
    return waiting;
}

void open_lanes(int groups, int to_alias) {
    static int next_port = SHARED_PORT + 1;
    long set = 0;
    for (int i = 0; i < LANES; i++) {
        struct lane *lane = &state->lanes[i];
        int group = i / (2 * KINDS), family = i / KINDS % 2, port = next_port++;
        REQUIRE(port < SHARED_PORT + PEER_PORTS);
        if (lane->is_open || !(groups & 1 << group))
            continue;
        *lane = (struct lane){.group = group, .port = port, .family = family, .kind = i % KINDS};
        int host_port = lane->kind == SHARED ? SHARED_PORT : port;
        int aim = to_alias & 1 << group && opener(lane) == PEER ? ALIAS_PLACE : HOST_PLACE;
        struct address host = address_of(places[HOST_PLACE].ips[family], host_port);
        struct address peer = address_of(places[group].ips[family], port + PEER_PORTS);
        lane->ends[HOST] = (struct end){-1, -1, .local = host, .remote = peer};
        lane->ends[PEER] = (struct end){-1, -1, .local = peer,
                                        .remote = address_of(places[aim].ips[family], host_port)};
        lane->is_open = lane->passes[HOST] = lane->passes[PEER] = true;
        set |= bit_of(lane);
    }
    run_at_both(bind_on, set);
    run_at_both(call_on, set);
    long failed = set;
    for (struct stopwatch watch = start_stopwatch(); failed; sleep_ms(2)) {
        bool is_over = has_run_for(watch, QUIET_MS);
        failed = unaccepted(set);
        if (is_over)
            break;
    }
    EACH (lane, set)
        failed |= lane->kind == CONNECTED_OUT && lane->ends[HOST].sent == 0 ? bit_of(lane) : 0;
    EACH (lane, failed) {
        int error = lane->ends[opener(lane)].error;
        note("%s: no connection, %s", name_of(lane), error ? strerrorname_np(error) : "no answer");
    }
    close_set(failed);
    settle_or_stay_quiet(set);
}

/* Observing */

static void send_if_resting(int unused UNUSED, intptr_t set) {
    EACH (lane, set)
        if (lane->is_resting)
            send_byte(&lane->ends[side]);
}

/* Where two translations would clash, Linux draws a port at random. */
static const char *source_text(const struct lane *lane, struct address source) {
    int port = ntohs(source.v4.sin_port);
    if (port != lane->port && port != lane->port + PEER_PORTS && port != SHARED_PORT &&
        port != MASQUERADE_PORT)
        source.v4.sin_port = 0;
    return address_text(&source);
}

static void note_lane(const struct lane *lane) {
    char texts[2][160];
    for (enum side at = HOST; at <= PEER; at++) {
        const struct end *end = &lane->ends[at];
        int error = lane->ends[!at].error;
        char *text = texts[at];
        if (!is_stream(lane))
            text += sprintf(text, "%ld of %ld", end->received, lane->ends[!at].sent);
        else
            text += sprintf(text, lane->passes[at] ? "passes" : "stalls");
        if (lane->passes[at]) {
            text += sprintf(text, " from %s", source_text(lane, end->remote));
            text += sprintf(text, " to %s", address_text(&end->local));
        }
        if (error)
            sprintf(text, " (%s)", strerrorname_np(error));
    }
    note("%s: in %s; out %s", name_of(lane), texts[HOST], texts[PEER]);
}

/* A lane that has delivered anything is given time to deliver the rest. */
static bool is_complete(long set) {
    run_at_both(receive_on, set);
    EACH (lane, set)
        for (enum side at = HOST; !is_stream(lane) && at <= PEER; at++)
            if (lane->ends[at].received > 0 && !has_arrived(lane, at))
                return false;
    return true;
}

void note_lanes(int groups) {
    long set = lanes_of(groups), before[LANES];
    start_epoch();
    EACH (lane, set)
        before[lane - state->lanes] = lane->ends[HOST].sent;
    run_at_both(send_if_resting, set);
    /* The free lanes set the pace, so that no queue overflows. */
    long pace = 0;
    EACH (lane, lanes_of(FREE))
        pace |= lane->is_resting ? 0 : bit_of(lane);
    for (int round = 0; round < MEASURED_ROUNDS; round++) {
        run_at_both(play_on, set | pace);
        UNTIL(is_settled(pace));
    }
    settle_or_stay_quiet(set);
    for (long deadline = now_ms() + PATIENCE_MS / 4; !is_complete(set) && now_ms() < deadline;)
        sleep_ms(2);
    EACH (lane, set) {
        /* A second byte is sent only after a whole round trip. */
        bool goes_round = lane->ends[HOST].sent > before[lane - state->lanes] + 1;
        for (enum side at = HOST; at <= PEER; at++)
            lane->passes[at] = !is_stream(lane)   ? lane->ends[at].received > 0
                               : lane->is_resting ? has_arrived(lane, at)
                                                  : goes_round;
        lane->is_resting = false;
        note_lane(lane);
    }
}

static long carried_in_a_round(long set) {
    long before = kernel_datagrams() + kernel_segments();
    run_at_both(play_on, set);
    UNTIL(is_settled(set));
    return kernel_datagrams() + kernel_segments() - before;
}

void borrow_lanes(int groups) {
    long set = 0, deadline = now_ms() + 2 * PATIENCE_MS;
    EACH (lane, lanes_of(groups))
        set |= lane->passes[HOST] && lane->passes[PEER] ? bit_of(lane) : 0;
    start_epoch();
    UNTIL(is_settled(set));
    /* Counters that could not see this traffic would prove nothing. */
    REQUIRE(is_under_shim() || !set || carried_in_a_round(set) > 0);
    /* A proof takes calls, however slow the machine. */
    for (int round = 0; is_under_shim() && carried_in_a_round(set) > 0; round++) {
        if (now_ms() < deadline || round < ROUNDS_OF_A_PROOF)
            continue;
        EACH (lane, set)
            if (carried_in_a_round(bit_of(lane)) > 0)
                fprintf(stderr, "%s, descriptor %d\n", name_of(lane), lane->ends[HOST].fd);
        on_host("accel stats >&2");
        fail("those lanes never left the kernel");
    }
}

static void send_if_opener(int unused UNUSED, intptr_t set) {
    EACH (lane, set)
        for (int i = 0; side == opener(lane) && i < BURST; i++)
            send_datagram(lane);
}

static long carried_from_openers(long set) {
    long before = kernel_datagrams();
    run_at_both(send_if_opener, set);
    UNTIL(is_settled(set));
    return kernel_datagrams() - before;
}

void borrow_from_openers(void) {
    UNTIL(!is_under_shim() || carried_from_openers(lanes_of(EVERY_GROUP | ONLY_UDP)) == 0);
}

/* Changes */

static void await_acknowledgements(int unused UNUSED, intptr_t set) {
    EACH (lane, set)
        await_acknowledgement(lane->ends[side].fd, 0);
}

static atomic_bool is_changed;

static void *run_change(void *command) {
    on_host("%s", (const char *)command);
    is_changed = true;
    return NULL;
}

static void play_slowly(long set) {
    run_at_both(play_on, set);
    sleep_ms(5);
}

static void play_until_in_effect(long set) {
    for (struct stopwatch watch = start_stopwatch(); !has_run_for(watch, effect_ms);)
        play_slowly(set);
}

void await_first_answers(void) {
    long set = lanes_of(EVERY_GROUP | ONLY_UDP);
    play_slowly(set);
    play_until_in_effect(set);
}

void change_rules(const char *command) {
    long set = lanes_of(EVERY_GROUP), resting = 0;
    EACH (lane, set)
        if (lane->kind == RESTING_IN && lane->passes[HOST] && lane->passes[PEER])
            resting |= bit_of(lane);
    /* A lost ACK would shrink the congestion window, and hold the next byte back. */
    UNTIL(is_settled(resting));
    run_at_both(await_acknowledgements, resting);
    EACH (lane, resting)
        lane->is_resting = true;
    is_changed = false;
    pthread_t administrator = start_thread(run_change, (void *)command);
    for (long deadline = now_ms() + 10 * PATIENCE_MS; !is_changed; play_slowly(set))
        REQUIRE(now_ms() < deadline);
    join_thread(administrator);
    play_until_in_effect(set);
}

void await_streams(void) {
    long streams = 0;
    EACH (lane, -1) {
        streams |= is_stream(lane) ? bit_of(lane) : 0;
        lane->passes[HOST] = lane->passes[PEER] = true;
    }
    UNTIL(is_settled(streams));
    note("every stream has delivered all its bytes");
}

void expect_stream_reasons(int groups, const char *reason) {
    EACH (lane, lanes_of(groups))
        if (is_stream(lane))
            await_reason(lane->ends[HOST].fd, reason);
}
