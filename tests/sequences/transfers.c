/* Sends and receives in each of their forms. */
#include "model.h"

#include <sys/sendfile.h>

enum form { PLAIN, VECTOR, SOCKET, ADDRESSED, MESSAGE, BATCH_OF_ONE, FROM_FILE };

static unsigned char bytes[LARGEST_CALL];

static int any_length(void) {
    return pick(ONE_OF(2, 10, 10, 200, 200, 200, 3000, 3000, 9000, ROOMY_BYTES));
}

/* The first `length` of `bytes` in three pieces, any of which may be empty. */
static struct mmsghdr scattered(int length) {
    static struct iovec pieces[3];
    int first = pick(length + 1), second = pick(length - first + 1);
    pieces[0] = (struct iovec){bytes, first};
    pieces[1] = (struct iovec){bytes + first, second};
    pieces[2] = (struct iovec){bytes + first + second, length - first - second};
    return (struct mmsghdr){.msg_hdr = {.msg_iov = pieces, .msg_iovlen = COUNT(pieces)}};
}

static long send_from_file(int fd, int length) {
    int file = MUST(memfd_create("bytes", 0));
    REQUIRE(write(file, bytes, length) == length);
    long result = sendfile(fd, file, &(off_t){0}, length);
    int error = errno;
    MUST(close(file));
    errno = error;
    return result;
}

static long call_send(enum form form, int fd, int length, int flags) {
    struct mmsghdr entry = scattered(length);
    switch (form) {
    case PLAIN:
        return write(fd, bytes, length);
    case VECTOR:
        return writev(fd, entry.msg_hdr.msg_iov, entry.msg_hdr.msg_iovlen);
    case SOCKET:
        return send(fd, bytes, length, flags);
    case ADDRESSED:
        return sendto(fd, bytes, length, flags, NULL, 0);
    case MESSAGE:
        return sendmsg(fd, &entry.msg_hdr, flags);
    case BATCH_OF_ONE:
        return sendmmsg(fd, &entry, 1, flags) == 1 ? (long)entry.msg_len : -1;
    default:
        return send_from_file(fd, length);
    }
}

static long call_receive(enum form form, int fd, int length, int flags) {
    struct mmsghdr entry = scattered(length);
    struct address source = {.length = sizeof source.storage};
    switch (form) {
    case PLAIN:
        return read(fd, bytes, length);
    case VECTOR:
        return readv(fd, entry.msg_hdr.msg_iov, entry.msg_hdr.msg_iovlen);
    case SOCKET:
        return recv(fd, bytes, length, flags);
    case ADDRESSED:
        return recvfrom(fd, bytes, length, flags, &source.any, &source.length);
    case MESSAGE:
        return recvmsg(fd, &entry.msg_hdr, flags);
    default:
        return recvmmsg(fd, &entry, 1, flags, NULL) == 1 ? (long)entry.msg_len : -1;
    }
}

/* Where a byte or datagram starts in the pattern. */
static size_t pattern_offset(long position) { return model->is_stream ? position : position * 257; }

bool has_room_for(int count) {
    return own->sent - own->taken + count <= (model->is_stream ? ROOMY_BYTES : ROOMY_DATAGRAMS);
}

/* Loopback has delivered by the time that a send returns, unless the congestion window is full. */
static bool is_delivered_at_once(int flags) {
    enum { FEW_SEGMENTS = 3 };
    if (own->acknowledged_by && other->arrived >= own->acknowledged_by)
        own->unacknowledged = 0;
    own->acknowledged_by = 0;
    return is_ring("local") && (own->unacknowledged++ < FEW_SEGMENTS || !model->is_stream) &&
           !own->uses_nagle && !own->is_corked && !(flags & MSG_MORE) && !own->has_flooded &&
           own->arrived == own->sent;
}

static void account_for_sent(long count, int flags) {
    bool is_prompt = is_delivered_at_once(flags);
    own->offered = own->sent += count;
    if (count > 0 && other->arrived == other->sent && !other->acknowledged_by)
        other->acknowledged_by = own->sent;
    if (count > 0 && other->has_shut_reading && other->has_shut_writing)
        own->may_be_reset = other->may_be_reset = true;
    else if (is_prompt && !own->may_be_reset)
        own->arrived = own->sent;
}

static void checked_send(enum form form, int length, int flags, bool is_recorded) {
    static const char *const names[] = {"write",   "writev",   "send",    "sendto",
                                        "sendmsg", "sendmmsg", "sendfile"};
    int fd = any_descriptor(), count = model->is_stream ? length : 1;
    bool waits = !own->is_nonblocking && !(flags & MSG_DONTWAIT);
    own->has_flooded |= !has_room_for(count);
    own->lengths[own->sent % ROOMY_DATAGRAMS] = length;
    if (own->offered < own->sent + count)
        own->offered = own->sent + count;
    fill_pattern(bytes, length, pattern_offset(own->sent));
    if (is_recorded)
        record("%s(%d, %d bytes, flags %#x)", names[form], fd, length, flags);
    long result = call_send(form, fd, length, flags);
    if (is_recorded)
        record_result(result);

    bool may_fall_short = (own->has_flooded && !waits) || own->may_be_reset;
    if (own->has_shut_writing || own->has_seen_error)
        REQUIRE(result < 0 && errno != EAGAIN);
    if (result >= 0)
        REQUIRE(result == length || (may_fall_short && result > 0 && result < length));
    else if (errno == EAGAIN)
        REQUIRE(own->has_flooded && !waits);
    else if (errno != EPIPE || !own->has_shut_writing)
        check_error(errno);
    else
        /* It may have used up the pending error. */
        own->is_owed_reset = false;
    account_for_sent(result < 0 ? 0 : model->is_stream ? result : 1, flags);
}

void send_some(void) {
    enum form form = pick(model->is_stream ? FROM_FILE + 1 : FROM_FILE);
    int flags = ONE_OF(0, 0, MSG_DONTWAIT, MSG_NOSIGNAL), length = any_length();
    if (!model->is_stream)
        length %= is_ring("local") ? 3000 : 1400;
    else if (pick(40) == 0)
        length = pick(LARGEST_CALL);
    else if (pick(40) == 0)
        flags |= MSG_MORE;
    if (!has_room_for(model->is_stream ? length : 1)) {
        if (!model->is_stream)
            return;
        flags |= MSG_DONTWAIT;
        form = own->is_nonblocking ? form : SOCKET + form % 4;
    }
    /* These two return before they reach the socket if there is nothing to send. */
    if (length == 0 && (form == VECTOR || form == FROM_FILE))
        form = SOCKET;
    checked_send(form, length, form < SOCKET || form == FROM_FILE ? 0 : flags, true);
}

void send_units(int count) {
    while (count--) {
        if (own->has_flooded)
            await_events(any_descriptor(), POLLOUT);
        checked_send(SOCKET, 1, 0, false);
    }
}

static void check_end_of_file(void) {
    if (own->has_shut_reading || own->has_seen_error)
        return;
    if (own->is_owed_reset)
        fail("a reset looks like a clean end");
    /* A refused send of ours may have used up the error. */
    if (own->may_be_reset && own->has_shut_writing)
        return;
    if (!other->has_shut_writing || other->taken < other->sent)
        fail("a clean end after %ld of %ld bytes", other->taken, other->sent);
    learn_of_end();
}

static void check_bytes(long result, int length, int flags, bool waits) {
    long least = other->arrived - other->taken, most = other->offered - other->taken;
    bool is_cut_short = own->has_shut_reading || own->may_be_reset || own->has_timeout;
    if (waits && flags & MSG_WAITALL && !is_cut_short)
        least = most;
    if (result > length || result > most || result < (least < length ? least : length))
        fail("%ld to %ld bytes were there to be read", least, most);
    if (!(flags & MSG_TRUNC) && !is_pattern(bytes, result, other->taken))
        fail("wrong bytes at offset %ld", other->taken);
    if (result == 0)
        check_end_of_file();
    learn_unread(result);
    other->taken += flags & MSG_PEEK ? 0 : result;
    learn_unread(0);
}

static void check_datagram(long result, int length, int flags) {
    REQUIRE(other->offered > other->taken);
    int whole = other->lengths[other->taken % ROOMY_DATAGRAMS];
    int copied = whole < length ? whole : length;
    if (result != (flags & MSG_TRUNC ? whole : copied) ||
        !is_pattern(bytes, copied, pattern_offset(other->taken)))
        fail("the %s got %ld bytes that start with %d, and not datagram %ld, of %d bytes",
             own == model->ends ? "host" : "peer", result, bytes[0], other->taken, whole);
    learn_unread(1);
    other->taken += !(flags & MSG_PEEK);
}

static void checked_receive(enum form form, int length, int flags, bool is_recorded) {
    static const char *const names[] = {"read", "readv", "recv", "recvfrom", "recvmsg", "recvmmsg"};
    int fd = any_descriptor();
    bool waits = !own->is_nonblocking && !(flags & MSG_DONTWAIT);
    unsigned certain = readiness().now;
    memset(bytes, 0, length);
    if (is_recorded)
        record("%s(%d, %d bytes, flags %#x)", names[form], fd, length, flags);
    long result = call_receive(form, fd, length, flags);
    if (is_recorded)
        record_result(result);

    if (result >= 0 && model->is_stream) {
        check_bytes(result, length, flags, waits);
    } else if (result >= 0) {
        check_datagram(result, length, flags);
    } else if (errno == EAGAIN) {
        if (certain & POLLIN || (waits && !own->has_timeout))
            fail("EAGAIN, with %ld unread", other->arrived - other->taken);
    } else {
        check_error(errno);
        /* Only recvmmsg puts an error before the bytes. */
        REQUIRE(other->arrived == other->taken || form == BATCH_OF_ONE);
    }
}

void receive_some(void) {
    enum form form = pick(FROM_FILE);
    int length = 1 + (pick(8) ? any_length() : pick(LARGEST_CALL));
    int flags = ONE_OF(0, 0, MSG_DONTWAIT) | ONE_OF(0, 0, 0, MSG_PEEK) |
                ONE_OF(0, 0, 0, MSG_WAITALL) | (pick(30) ? 0 : MSG_TRUNC);
    long coming = other->offered - other->taken;
    bool could_hang = !(readiness().soon & POLLIN) && !own->has_timeout && !own->is_nonblocking;
    if (could_hang) {
        flags |= MSG_DONTWAIT;
        form = SOCKET + form % 4;
    }
    if (flags & MSG_WAITALL && model->is_stream) {
        /* A peek can wait only for what the receiver's buffer holds. */
        long most = flags & MSG_PEEK && coming > ROOMY_BYTES ? ROOMY_BYTES : coming;
        if (most == 0 || own->may_be_reset || (flags & MSG_PEEK && other->has_flooded))
            flags &= ~MSG_WAITALL;
        else if (length > most && (flags & MSG_PEEK || !other->has_shut_writing))
            length = most;
    }
    checked_receive(form, length, form < SOCKET ? 0 : flags, true);
}

void receive_units(int count) {
    for (long goal = other->taken + count; other->taken < goal;) {
        if (own->is_nonblocking || own->has_timeout)
            await_events(any_descriptor(), POLLIN);
        long left = goal - other->taken;
        checked_receive(SOCKET, left > BATCH ? left % LARGEST_CALL / 2 + 1 : 1, 0, false);
    }
}

void count_unread(void) {
    int fd = any_descriptor();
    record("FIONREAD(%d)", fd);
    long count = record_result(unread_bytes(fd));
    long least = other->arrived - other->taken, most = other->offered - other->taken;
    if (model->is_stream) {
        /* After a reset Linux may count a FIN as a byte. */
        if (count < least || count > most + own->may_be_reset)
            fail("%ld to %ld bytes are unread", least, most);
        learn_unread(count < most ? count : most);
    } else if (count > 0 || least > 0) {
        REQUIRE(most > 0 && count == other->lengths[other->taken % ROOMY_DATAGRAMS]);
        learn_unread(1);
    }
}
