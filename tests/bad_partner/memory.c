/* Abuse of the shared memory. PARTNER_SEED chooses other scribbles. */
#include "mock.h"

#include <linux/falloc.h>

enum { MOCKS = 24 };

static uint64_t odd_value(const struct mock *mock, uint64_t old) {
    uint64_t any = (uint64_t)random() << 33 ^ random();
    uint64_t values[] = {0,
                         1,
                         2,
                         3,
                         old - 1,
                         old + 1,
                         old + 100,
                         any,
                         1UL << 63,
                         old | 1UL << 63,
                         old + mock->capacity,
                         -1};
    return values[random() % COUNT(values)];
}

static void scribble_on_a_cursor(struct mock *mock) {
    struct cursors *queue = &mock->header->queues[random() % 2];
    word *words[] = {
        &queue->tail,         &queue->tail,           &queue->base,
        &queue->writer_phase, &queue->kernel_bytes,   &queue->drops,
        &queue->head,         &queue->taken,          &queue->reader_phase,
        &queue->limit,        &queue->awaiting_bytes, &mock->header->tags[random() % 2]};
    word *target = words[random() % COUNT(words)];
    *target = odd_value(mock, *target);
}

static void scribble(void *memory, size_t length) {
    bool is_solid = random() % 3 == 0;
    for (size_t i = 0; i < length / sizeof(word); i++)
        ((word *)memory)[i] = is_solid ? -1UL : (uint64_t)random() << 33 ^ random();
}

static void provoke(struct mock *mock) {
    wake_victim(mock);
    if (random() % 2)
        send(mock->fd, "k", 1, MSG_NOSIGNAL);
    if (random() % 3 == 0)
        ask_for_attention(mock);
}

/* The victim keeps all of them open, so whatever state a scribble leaves, it lasts. */
static void scribble_with_many(int type, void (*spoil)(struct mock *)) {
    const char *seed = getenv("PARTNER_SEED");
    srandom(seed ? atoi(seed) : 1);
    for (int i = 0; i < MOCKS; i++) {
        struct mock mock = i % 2 ? paired_host(type) : paired_guest(type);
        if (i % 3)
            switch_to_ring(&mock);
        for (int rounds = 1 + random() % 3; rounds > 0; rounds--) {
            spoil(&mock);
            provoke(&mock);
        }
    }
}

static void spoil_everything(struct mock *mock) {
    switch (random() % 4) {
    case 0:
        return scribble(mock->header, flow_bytes(mock));
    case 1:
        scribble((char *)mock->header + PAGE, flow_bytes(mock) - PAGE);
        mock->header->queues[mock->side].tail += random() % PAGE;
        return;
    case 2:
        return scribble(mock->ring, RING_BYTES);
    default:
        scribble(mock->ring->mailboxes, sizeof mock->ring->mailboxes);
        for (int side = 0; side < 2; side++)
            mock->header->queues[side].awaiting_bytes = -1;
        mock->header->queues[mock->side].tail += SMALL_DATAGRAM;
    }
}

SCENARIO(wrong_cursors_of_tcp, LOOPBACK) { scribble_with_many(SOCK_STREAM, scribble_on_a_cursor); }

SCENARIO(wrong_cursors_of_udp, LOOPBACK) { scribble_with_many(SOCK_DGRAM, scribble_on_a_cursor); }

SCENARIO(garbage_in_tcp_memory_and_mailbox, LOOPBACK) {
    scribble_with_many(SOCK_STREAM, spoil_everything);
}

SCENARIO(garbage_in_udp_memory_and_mailbox, LOOPBACK) {
    scribble_with_many(SOCK_DGRAM, spoil_everything);
}

SCENARIO(bytes_in_a_queue_that_was_never_opened, LOOPBACK) {
    struct mock mock = paired_guest(SOCK_STREAM);
    mock.header->queues[mock.side].tail = 10;
    wake_victim(&mock);
}

SCENARIO(bytes_behind_others_that_never_come, LOOPBACK) {
    struct mock mock = paired_guest(SOCK_STREAM);
    struct cursors *out = &mock.header->queues[mock.side];
    out->kernel_bytes = mock.sent + 1000;
    out->writer_phase = OPEN;
    out->tail = 10;
    wake_victim(&mock);
}

static void begin_take_back(struct mock *mock) {
    struct cursors *out = &mock->header->queues[mock->side];
    out->writer_phase = TAKING_BACK;
    out->head |= 1UL << 63;
    out->tail += SMALL_DATAGRAM;
    mock->header->queues[!mock->side].reader_phase = STOPPED;
}

static long ms_without_delays(void) { return now_ms() - machine_delay_ms() - run_queue_ms(victim); }

/* One flow may be waited for 50 ms. If each of these were, the victim would stand still for 3 s. */
static void stall_with_many(int type) {
    enum { FLOWS = 60, STALL_MS = 1000 };
    static struct mock mocks[FLOWS];
    struct flow honest = bystander_flow(type, 0);
    expect_bystander_on_ring(honest);
    for (int i = 0; i < FLOWS; i++) {
        mocks[i] = paired_guest(type);
        switch_to_ring(&mocks[i]);
    }
    long started = ms_without_delays();
    for (int i = 0; i < FLOWS; i++)
        begin_take_back(&mocks[i]);
    for (int i = 0; i < FLOWS; i++) {
        MUST(send(mocks[i].fd, "k", 1, 0));
        wake_victim(&mocks[i]);
        ask_for_attention(&mocks[i]);
        peer_run(honest, tell_secrets, 0);
    }
    long stalled = ms_without_delays() - started;
    if (stalled > STALL_MS)
        fail("the bystander was held up for %ld ms", stalled);
}

SCENARIO(tcp_take_backs_that_never_end, LOOPBACK) { stall_with_many(SOCK_STREAM); }

SCENARIO(udp_take_backs_that_never_end, LOOPBACK) { stall_with_many(SOCK_DGRAM); }

static void *keep_full(void *argument) {
    struct mock *mock = argument;
    struct cursors *out = &mock->header->queues[mock->side];
    for (long deadline = now_ms() + 6 * PATIENCE_MS; mock->fd >= 0 && now_ms() < deadline;) {
        out->tail = out->head + mock->capacity / 2 / SMALL_DATAGRAM * SMALL_DATAGRAM;
        sleep_ms(1);
    }
    return NULL;
}

/* A closed queue is read before all others, so that its datagrams stay in order. */
SCENARIO(closed_datagram_queue_that_never_empties, LOOPBACK) {
    struct mock mock = greeted_mock(SOCK_DGRAM);
    mock.capacity = 64 << 20;
    make_offer(&mock);
    switch_to_ring(&mock);
    struct cursors *out = &mock.header->queues[mock.side];
    pthread_t feeder = start_thread(keep_full, &mock);
    while (out->tail == out->head)
        sleep_ms(1);
    mock.header->queues[!mock.side].reader_phase = STOPPED;
    ask_for_attention(&mock);
    wake_victim(&mock);
    expect_unharmed();
    mock.fd = -1;
    join_thread(feeder);
}

SCENARIO(shrinking_and_punching_holes, LOOPBACK) {
    for (int type = SOCK_STREAM; type <= SOCK_DGRAM; type++) {
        struct mock mock = paired_guest(type);
        switch_to_ring(&mock);
        int files[] = {mock.flow_file, mock.ring_file};
        for (int i = 0; i < COUNT(files); i++) {
            REQUIRE(ftruncate(files[i], 0) < 0 && errno == EPERM);
            REQUIRE(fcntl(files[i], F_ADD_SEALS, F_SEAL_FUTURE_WRITE) < 0 && errno == EPERM);
            MUST(fallocate(files[i], FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 30));
        }
        wake_victim(&mock);
        send(mock.fd, "k", 1, MSG_NOSIGNAL);
    }
}

SCENARIO(memory_shows_nothing_of_others, LOOPBACK) {
    for (int type = SOCK_STREAM; type <= SOCK_DGRAM; type++) {
        struct mock mock = paired_guest(type);
        switch_to_ring(&mock);
        expect_unharmed();
        REQUIRE(!memmem(mock.header, flow_bytes(&mock), secret, strlen(secret)));
        REQUIRE(!memmem(mock.ring, RING_BYTES, secret, strlen(secret)));
        /* The victim keeps addresses in its own copy of this page. */
        REQUIRE(memcmp(mock.ring->private_page, (char[PAGE]){0}, PAGE) == 0);
        ping_on_ring(&mock);
    }
}

SCENARIO(doorbells_that_are_never_answered, LOOPBACK) {
    struct mock mock = paired_guest(SOCK_STREAM);
    switch_to_ring(&mock);
    for (int number = 0; number < DOORBELLS; number++) {
        struct sockaddr_un name = doorbell_of(mock.token, number);
        int doorbell = MUST(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
        MUST(bind(doorbell, (struct sockaddr *)&name, name_length(&name)));
    }
    struct mailbox *own = &mock.ring->mailboxes[mock.side];
    for (int round = 0; round < 16; round++) {
        memset(own->sleepers, 0xff, sizeof own->sleepers);
        mock.header->queues[!mock.side].awaiting_bytes = -1;
        ping_on_ring(&mock);
    }
    REQUIRE(own->activity.summary[0] != 0);
}
