/* The mock's honest use of a flow's queues, which shows that it has the layout right. */
#include "mock.h"

/* A victim has one for each thread that sleeps. */
enum { DOORBELLS_IN_USE = 80 };

static void post(struct mock *mock, struct tag_set *set) {
    uint64_t index = (mock->header->tags[!mock->side] - 1) % 65536;
    set->words[index / 4096][index / 64 % 64] |= 1UL << index % 64;
    set->summary[index / 4096] |= 1UL << index / 64 % 64;
}

void wake_victim(struct mock *mock) {
    post(mock, &mock->ring->mailboxes[!mock->side].activity);
    int clapper = MUST(socket(AF_UNIX, SOCK_DGRAM, 0));
    for (int number = 0; number < DOORBELLS_IN_USE; number++) {
        struct sockaddr_un name = doorbell_of(mock->heard.token, number);
        if (!send_attached(clapper, &name, "", 0, NULL, 0) && errno == ECONNREFUSED)
            break;
    }
    MUST(close(clapper));
}

void ask_for_attention(struct mock *mock) {
    post(mock, &mock->ring->mailboxes[!mock->side].attention);
    send_attached(mock->control, NULL, &(char){ATTENTION}, 1, NULL, 0);
}

static char *byte_at(struct mock *mock, int side, uint64_t position) {
    size_t offset = (position - mock->header->queues[side].base) % mock->capacity;
    return (char *)mock->header + PAGE + side * (flow_bytes(mock) - PAGE) / 2 + offset;
}

/* Returns whether the answer came on the ring. */
static bool send_on_ring(struct mock *mock) {
    struct cursors *out = &mock->header->queues[mock->side];
    struct cursors *in = &mock->header->queues[!mock->side];
    int before = mock->type == SOCK_DGRAM ? ENVELOPE : 0, stride = before ? SMALL_DATAGRAM : 1;
    char *slot = byte_at(mock, mock->side, out->tail), answer;
    slot[0] = 1;
    slot[before] = 'r';
    out->tail += stride;
    wake_victim(mock);
    for (long deadline = now_ms() + PATIENCE_MS; in->tail == in->head; usleep(100)) {
        if (recv(mock->fd, &answer, 1, MSG_DONTWAIT) == 1)
            return false;
        REQUIRE(now_ms() < deadline);
    }
    REQUIRE(byte_at(mock, !mock->side, in->head)[before ? BRIEF_ENVELOPE : 0] == 'r');
    in->taken++;
    in->head = in->tail;
    return true;
}

void ping_on_ring(struct mock *mock) {
    for (long deadline = now_ms() + PATIENCE_MS; !send_on_ring(mock);)
        REQUIRE(now_ms() < deadline);
}

void switch_to_ring(struct mock *mock) {
    struct cursors *out = &mock->header->queues[mock->side];
    struct cursors *in = &mock->header->queues[!mock->side];
    for (long deadline = now_ms() + PATIENCE_MS; out->reader_phase != INVITING; ping(mock))
        REQUIRE(now_ms() < deadline);
    in->limit = mock->capacity;
    in->reader_phase = INVITING;
    out->kernel_bytes = mock->sent + 1;
    out->writer_phase = OPEN;
    ping_on_ring(mock);
}
