/* Streams of the pattern, compared byte by byte with what belongs at each offset. */
#include "../support.h"

enum { SIZE_BITS = 16, LARGEST_CALL = 1 << SIZE_BITS };

static const char *this_end(void) {
    return is_under_shim() ? "the accelerated end" : "a Linux end";
}

static _Noreturn void fail_stream(const struct stream *stream, const char *problem) {
    fail("%s, after sending %ld bytes and receiving %ld: %s", this_end(), stream->sent,
         stream->received, problem);
}

bool try_sending(struct stream *stream, long most) {
    unsigned char bytes[LARGEST_CALL];
    long length = most < LARGEST_CALL ? most : LARGEST_CALL;
    fill_pattern(bytes, length, stream->sent);
    long sent = send(stream->fd, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN)
        fail_stream(stream, strerror(errno));
    stream->sent += sent > 0 ? sent : 0;
    return sent > 0;
}

/* Returns what recv does. */
static long receive_checked(struct stream *stream, long most) {
    unsigned char bytes[LARGEST_CALL];
    long got = recv(stream->fd, bytes, most < LARGEST_CALL ? most : LARGEST_CALL, MSG_DONTWAIT);
    if (got > 0 && !is_pattern(bytes, got, stream->received)) {
        for (int i = 0; is_pattern(bytes + i, 1, stream->received); i++)
            stream->received++;
        fail_stream(stream, "the next byte is wrong");
    }
    stream->received += got > 0 ? got : 0;
    return got;
}

bool try_receiving(struct stream *stream, long most) {
    long got = receive_checked(stream, most);
    if (got == 0 || (got < 0 && errno != EAGAIN))
        fail_stream(stream, got ? strerror(errno) : "an early end of file");
    return got > 0;
}

/* Timeouts back off, so a run of losses can outlast the usual patience. */
static void await_progress(const struct stream *stream, short events) {
    if (MUST(poll(&(struct pollfd){stream->fd, events, 0}, 1, 3 * PATIENCE_MS)) == 0)
        fail_stream(stream, events & POLLIN ? "nothing more arrives" : "no room comes");
}

void send_next(struct stream *stream, long length) {
    for (long end = stream->sent + length; stream->sent < end;)
        if (!try_sending(stream, end - stream->sent))
            await_progress(stream, POLLOUT);
}

void receive_next(struct stream *stream, long length) {
    for (long end = stream->received + length; stream->received < end;)
        if (!try_receiving(stream, end - stream->received))
            await_progress(stream, POLLIN);
}

void fill(struct stream *stream) {
    long limit = stream->sent + 256 * MB;
    do {
        while (try_sending(stream, LARGEST_CALL))
            if (stream->sent > limit)
                fail_stream(stream, "sends never block, though nobody reads");
    } while (MUST(poll(&(struct pollfd){stream->fd, POLLOUT, 0}, 1, NAP_MS)));
}

int receive_to_end(struct stream *stream) {
    for (long got; (got = receive_checked(stream, LARGEST_CALL));) {
        if (got < 0 && errno != EAGAIN)
            return errno;
        if (got < 0)
            await_progress(stream, POLLIN);
    }
    return 0;
}

/* Small sizes are as likely as large. */
static long random_size(unsigned *seed, long most) {
    int bits = rand_r(seed) % (SIZE_BITS + 1);
    long size = 1 + rand_r(seed) % (1 << bits);
    return size < most ? size : most;
}

void pump(int fd, intptr_t length) {
    struct stream stream = {.fd = fd};
    for (unsigned seed = 1; stream.sent < length || stream.received < length;) {
        long unsent = length - stream.sent, awaited = length - stream.received;
        bool has_sent = unsent && try_sending(&stream, random_size(&seed, unsent));
        bool has_received = awaited && try_receiving(&stream, random_size(&seed, awaited));
        if (!has_sent && !has_received)
            await_progress(&stream, (unsent ? POLLOUT : 0) | (awaited ? POLLIN : 0));
    }
}

void transfer(struct flow flow, long length) {
    peer_start(flow, pump, length);
    pump(flow.fd, length);
    peer_join();
}
