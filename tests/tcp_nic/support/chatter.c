/* A peer that sends a few thousand bytes every moment, whatever the host does. */
#include "../support.h"

enum { LARGEST_SEND = 3000, PAUSE_US = 100 };

/* These live in the peer. */
static struct stream chatter;
static pthread_t thread;
static atomic_bool is_deaf, is_ending;

static void *chat(void *unused UNUSED) {
    for (unsigned seed = 1; !is_ending; usleep(PAUSE_US)) {
        while (!is_deaf && try_receiving(&chatter, MB))
            continue;
        try_sending(&chatter, 1 + rand_r(&seed) % LARGEST_SEND);
    }
    return NULL;
}

static void start(int fd, intptr_t unused UNUSED) {
    chatter = (struct stream){.fd = fd};
    is_deaf = is_ending = false;
    thread = start_thread(chat, NULL);
}

struct stream start_chatter(struct flow flow) {
    peer_run(flow, start, 0);
    return (struct stream){.fd = flow.fd};
}

static void set_deaf(int unused UNUSED, intptr_t value) { is_deaf = value; }

void set_chatter_reading(bool is_reading) { peer_run((struct flow){0}, set_deaf, !is_reading); }

/* Makes at least one read, and waits for bytes that were not there at the start. */
static void await_new_bytes(struct stream *stream, int backlog) {
    long deadline = now_ms() + PATIENCE_MS, surplus = unread_bytes(stream->fd) - backlog;
    receive_next(stream, surplus > 0 ? surplus : 1);
    for (int look = 1, unread; (unread = unread_bytes(stream->fd)) <= backlog; look++) {
        if (now_ms() > deadline)
            fail("the peer keeps sending, but nothing arrives after byte %ld", stream->received);
        /* On Linux, the unread rest of a large buffer can keep the window closed. */
        if (look % 200 == 0)
            receive_next(stream, unread);
        usleep(PAUSE_US);
    }
}

void read_until_borrowed(struct stream *stream, int backlog) {
    for (long deadline = now_ms() + PATIENCE_MS; now_ms() < deadline;) {
        long segments = kernel_segments();
        /* The first arrival may have been counted just before. */
        for (int arrival = 0; arrival < 2; arrival++)
            await_new_bytes(stream, backlog);
        bool is_still = kernel_segments() == segments;
        REQUIRE(is_under_shim() || !is_still);
        if (is_still || !is_under_shim())
            return;
    }
    fail("the flow never left the kernel while the peer kept sending");
}

static void end(int unused UNUSED, intptr_t expected) {
    is_ending = true;
    join_thread(thread);
    receive_next(&chatter, expected - chatter.received);
    MUST(shutdown(chatter.fd, SHUT_WR));
    peer_answer(chatter.sent);
}

static void expect_end(int unused UNUSED, intptr_t expected) {
    REQUIRE(receive_to_end(&chatter) == 0 && chatter.received == expected);
}

void end_chatter(struct stream *stream) {
    long expected = peer_run((struct flow){0}, end, stream->sent);
    int error = receive_to_end(stream);
    if (error || stream->received != expected)
        fail("%s after %ld of %ld bytes", error ? strerror(error) : "end of file", stream->received,
             expected);
    MUST(shutdown(stream->fd, SHUT_WR));
    peer_run((struct flow){0}, expect_end, stream->sent);
    note("each end received what the other sent");
}
