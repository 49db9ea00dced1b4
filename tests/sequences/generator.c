/* Chooses the steps of each seed, and forces borrows between them.
 *
 * Each step has dice of its own, so SEQUENCE_STEPS can leave some out and the rest stay alike. */
#include "model.h"

enum { STEPS = 100, FIRST_ENDING = 80, FIRST_DUPLICATE = 100 };

static step borrow_again, wake_up, grow_buffers;

static const struct {
    step *run;
    int weight;
    /* A seed leaves out half of the rare kinds, so that one cannot always hide another. */
    enum { COMMON, RARE, ENDING } frequency;
} kinds[] = {
    {send_some, 20, COMMON},      {receive_some, 20, COMMON}, {borrow_again, 7, COMMON},
    {give_back, 4, COMMON},       {wake_up, 5, COMMON},       {count_unread, 4, RARE},
    {wait_by_poll, 8, RARE},      {wait_by_select, 5, RARE},  {change_registration, 8, RARE},
    {wait_by_epoll, 10, COMMON},  {duplicate, 4, RARE},       {close_duplicate, 3, RARE},
    {set_some_option, 6, RARE},   {fork_idler, 2, RARE},      {fork_user, 2, RARE},
    {shut_down_some, 10, ENDING}, {close_end, 6, ENDING},     {die, 10, ENDING},
    {wait_unseen, 1, RARE},       {spawn_bystander, 2, RARE}, {run_out_of_descriptors, 1, RARE},
    {grow_buffers, 1, RARE},
};

/* How often the kernel's counters have shown a flow to be on its ring. */
static long proved_borrows, steps_made;
static uint64_t step_seed;

static void do_step(int seed, intptr_t run) {
    play_end(1, seed);
    start_record(NULL, 0);
    ((step *)run)();
}

static void start_at_peer(step *run) {
    peer_start((struct flow){.peer_fd = step_seed}, do_step, (intptr_t)run);
}

static void at(int end, step *run) {
    play_end(0, step_seed = mix(step_seed));
    if (end == 0)
        return run();
    start_at_peer(run);
    peer_join();
}

static long kernel_traffic(void) {
    return model->is_stream ? tcp_counter("OutSegs") : kernel_datagrams();
}

/* Leaves some unread, so that borrows happen with bytes in the queues. */
static void make_room(void) {
    stop_delaying();
    long excess = other->sent - other->taken - (model->is_stream ? ROOMY_BYTES / 2 : BATCH / 2);
    if (excess > 0)
        receive_units(excess);
}

static void send_batch(void) { send_units(BATCH); }

static void receive_batch(void) { receive_units(BATCH); }

static void echo_batch(void) {
    receive_batch();
    send_batch();
}

static long carried_during_a_batch(void) {
    long before = kernel_traffic();
    at(0, send_batch);
    at(1, echo_batch);
    at(0, receive_batch);
    return kernel_traffic() - before;
}

static bool is_ending(void) {
    return own->has_shut_reading || own->has_shut_writing || other->has_shut_reading ||
           other->has_shut_writing;
}

static void borrow_again(void) {
    enum { BATCHES_IF_PINNED = 8 };
    if (is_ending())
        return;
    record("borrow");
    at(0, make_room);
    at(1, make_room);
    long deadline = now_ms() + 2 * PATIENCE_MS, batches = 0;
    for (; carried_during_a_batch() > 0; batches++) {
        if (!is_under_shim() || (model->may_be_pinned && batches == BATCHES_IF_PINNED))
            return record(": on the kernel");
        if (now_ms() > deadline) {
            on_host("accel stats >&2");
            fail("the flow never left the kernel");
        }
    }
    /* A counter that could not see this traffic would prove nothing. */
    REQUIRE(is_under_shim());
    record(": on the ring after %ld batches", batches);
    proved_borrows++;
}

static void wait_somehow(void) {
    static step *const waits[] = {receive_some, wait_by_poll, wait_by_select, wait_by_epoll};
    waits[pick(COUNT(waits))]();
}

/* The model knows of the unit already, and only the waiter changes what it knows of arrivals. */
static void send_late(void) {
    unsigned char unit;
    usleep(ONE_OF(0, 50, 2000));
    if (pick(3) == 0) {
        record(" <give back>");
        force_give_back(any_descriptor(), 0);
    }
    fill_pattern(&unit, 1, pattern_offset(own->sent));
    REQUIRE(MUST(write(any_descriptor(), &unit, 1)) == 1);
}

/* One end waits while the other sends. */
static void wake_up(void) {
    int sender = pick(2);
    play_end(sender, 0);
    struct end *end = own;
    if (is_ending() || !has_room_for(1) || end->has_flooded)
        return;
    record("the %s sends one during ", sender ? "peer" : "host");
    end->lengths[end->sent % ROOMY_DATAGRAMS] = 1;
    end->offered++;
    start_at_peer(sender ? send_late : wait_somehow);
    at(0, sender ? wait_somehow : send_late);
    peer_join();
    end->sent++;
}

enum { BULK_PIECE = 64 << 10, BULK = 32 * BULK_PIECE };

static void receive_all(void) { receive_units(other->sent - other->taken); }

static void move_bulk(short events) {
    static unsigned char piece[BULK_PIECE];
    for (long moved = 0, fd = any_descriptor(); moved < BULK;) {
        long most = BULK - moved < BULK_PIECE ? BULK - moved : BULK_PIECE;
        await_events(fd, events);
        fill_pattern(piece, events == POLLOUT ? most : 0, moved);
        long count = events == POLLOUT ? send(fd, piece, most, MSG_DONTWAIT)
                                       : recv(fd, piece, most, MSG_DONTWAIT);
        REQUIRE(count > 0 ? is_pattern(piece, count, moved) : count < 0 && errno == EAGAIN);
        moved += count > 0 ? count : 0;
    }
}

static void send_bulk(void) {
    move_bulk(POLLOUT);
    own->has_flooded = true;
}

static void receive_bulk(void) { move_bulk(POLLIN); }

/* Linux grows its buffers with the traffic. The model does not count these bytes. */
static void grow_buffers(void) {
    int sender = pick(2);
    if (is_ending() || !model->is_stream)
        return;
    record("the %s sends in bulk", sender ? "peer" : "host");
    at(sender, stop_delaying);
    at(!sender, receive_all);
    start_at_peer(sender ? send_bulk : receive_bulk);
    at(0, sender ? receive_bulk : send_bulk);
    peer_join();
}

static int choose_kind(uint64_t enabled, int number) {
    for (;;) {
        int kind = pick(COUNT(kinds));
        bool is_allowed = kinds[kind].frequency == ENDING
                              ? number >= FIRST_ENDING && model->is_stream
                              : kinds[kind].frequency == COMMON || enabled >> kind & 1;
        if (pick(20) < kinds[kind].weight && is_allowed)
            return kind;
    }
}

static void create_set(void) {
    own->set = MUST(epoll_create1(EPOLL_CLOEXEC));
    own->process = getpid();
}

static void open_ends(bool is_stream) {
    enum family family = pick(3), wire = family == IPV6 ? IPV6 : IPV4;
    struct flow flow;
    bool is_peer_mortal = pick(2);
    if (is_peer_mortal)
        at(1, become_mortal);
    if (!is_stream) {
        flow = open_datagrams(family, CONNECTED);
    } else if (pick(2)) {
        flow = open_flow_from(listen_on(wildcard[family != IPV4]), host_ip(wire));
    } else {
        flow.fd = connect_to(peer_ip(family), peer_listens(peer_ip(wire)));
        flow.peer_fd = peer_accepts(0);
    }
    *model = (struct model){.is_stream = is_stream, .is_peer_mortal = is_peer_mortal};
    for (int end = 0; end < 2; end++) {
        for (int slot = 1; slot < SLOTS; slot++)
            model->ends[end].fds[slot] = FIRST_DUPLICATE + slot;
        model->ends[end].fds[0] = end ? flow.peer_fd : flow.fd;
        model->ends[end].is_open[0] = true;
        at(end, create_set);
    }
}

static bool is_selected(int number) {
    const char *list = getenv("SEQUENCE_STEPS");
    for (char *rest; list && *list; list = rest + (*rest != '\0'))
        if (strtol(list, &rest, 10) == number)
            return true;
    return !list;
}

static void run_sequence(bool is_stream, long seed) {
    play_end(0, step_seed = mix(seed));
    start_record(is_stream ? "tcp" : "udp", seed);
    open_ends(is_stream);
    for (int number = 0; number < STEPS; number++) {
        play_end(0, step_seed = mix(seed * STEPS + number));
        step *run = number ? kinds[choose_kind(mix(~seed), number)].run : borrow_again;
        bool takes_both = run == borrow_again || run == wake_up || run == grow_buffers;
        int end = takes_both ? 0 : pick(2);
        if (!is_selected(number) || model->ends[end].is_closed)
            continue;
        record("\n%2d %s: ", number, takes_both ? "both" : end ? "peer" : "host");
        at(end, run);
        steps_made++;
    }
    for (int end = 0; end < 2; end++) {
        record("\n   ");
        if (!model->ends[end].is_closed)
            at(end, close_end);
    }
    at(1, die);
}

static void run_seeds(bool is_stream) {
    long first, last;
    int numbers = sscanf(setting("SEQUENCE_SEEDS"), "%ld-%ld", &first, &last);
    if (numbers < 1 || first < 0)
        fail("SEQUENCE_SEEDS has to be a number, or a range such as 1-100");
    for (long seed = first; seed <= (numbers == 2 ? last : first); seed++)
        run_sequence(is_stream, seed);
    long counted = is_under_shim() ? process_stat(".closed.borrows") : 0;
    REQUIRE(!is_under_shim() || getenv("SEQUENCE_STEPS") || (proved_borrows > 0 && counted > 0));
    note("%ld steps, %ld proofs by the kernel's counters, %ld borrows in accel stats", steps_made,
         proved_borrows, counted);
}

SCENARIO(tcp, LOCAL | NICS | CONTAINERS | CONTAINERS_LOSSY) { run_seeds(true); }

SCENARIO(udp, LOCAL | NICS) { run_seeds(false); }
