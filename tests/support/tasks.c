/* The common things to do with one end of a flow. */
#include "scenario.h"

static unsigned char pattern_at(size_t offset) {
    return offset ^ offset >> 8 ^ (offset >> 16) * 31 ^ offset >> 24;
}

void fill_pattern(unsigned char *bytes, size_t length, size_t offset) {
    for (size_t i = 0; i < length; i++)
        bytes[i] = pattern_at(offset + i);
}

bool is_pattern(const unsigned char *bytes, size_t length, size_t offset) {
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != pattern_at(offset + i))
            return false;
    return true;
}

void send_text(int fd, intptr_t text) {
    long length = strlen((const char *)text);
    REQUIRE(MUST(write(fd, (const char *)text, length)) == length);
}

void send_text_later(int fd, intptr_t text) {
    sleep_ms(NAP_MS);
    send_text(fd, text);
}

void receive_text(int fd, intptr_t length) {
    char text[256];
    REQUIRE(length <= COUNT(text));
    SHOW_READ(recv(fd, text, length, MSG_WAITALL), text);
}

void send_pattern(int fd, intptr_t length) {
    unsigned char *bytes = malloc(length);
    fill_pattern(bytes, length, 0);
    SHOW(send(fd, bytes, length, 0));
    free(bytes);
}

void check_pattern(int fd, intptr_t length) {
    unsigned char bytes[30011];
    for (long offset = 0, got; offset < length; offset += got) {
        got = read(fd, bytes, length - offset < COUNT(bytes) ? length - offset : COUNT(bytes));
        if (got <= 0)
            fail("after %ld of %ld bytes: %s", offset, (long)length,
                 got ? strerror(errno) : "end of file");
        if (!is_pattern(bytes, got, offset))
            fail("wrong bytes among the %ld at offset %ld", got, offset);
    }
}

void receive_pattern(int fd, intptr_t length) {
    check_pattern(fd, length);
    note("received %ld bytes intact", (long)length);
}

void read_once(int fd, intptr_t unused UNUSED) {
    char text[256];
    SHOW_READ(read(fd, text, sizeof text), text);
}

void wait_in_poll(int fd, intptr_t unused UNUSED) {
    await_events(fd, POLLIN);
    note_readiness(fd);
}

void wait_in_set(int set, intptr_t unused UNUSED) { note_wait(set, PATIENCE_MS); }

void close_socket(int fd, intptr_t unused UNUSED) { SHOW(close(fd)); }

void close_later(int fd, intptr_t unused UNUSED) {
    sleep_ms(NAP_MS);
    close_socket(fd, 0);
}

void reset_socket(int fd, intptr_t unused UNUSED) {
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    MUST(close(fd));
}

void shut_down(int fd, intptr_t how) { SHOW(shutdown(fd, how)); }

void force_give_back(int fd, intptr_t unused UNUSED) {
    if (get_option(fd, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM) {
        set_option(fd, SOL_SOCKET, SO_BROADCAST, 0);
        return;
    }
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 2);
    set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 1);
}

/* Loopback has delivered by the time that the send returns. Other layouts replace this. */
__attribute__((weak)) void peer_delivers(struct flow flow, task *run, intptr_t argument,
                                         int length UNUSED) {
    peer_run(flow, run, argument);
}

void peer_sends(struct flow flow, const char *text) {
    peer_delivers(flow, send_text, (intptr_t)text, strlen(text));
}

void peer_sends_pattern(struct flow flow, int length) {
    peer_delivers(flow, send_pattern, length, length);
}

void peer_sends_later(struct flow flow, const char *text) {
    peer_start(flow, send_text_later, (intptr_t)text);
}

void peer_receives(struct flow flow, int length) { peer_run(flow, receive_text, length); }

void tell_unread(int fd, intptr_t unused UNUSED) { peer_answer(unread_bytes(fd)); }

void do_nothing(int fd UNUSED, intptr_t unused UNUSED) {}
