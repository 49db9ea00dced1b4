/* The common things to do with one end of a UDP flow. */
#include "../support.h"

ssize_t try_send(int fd, const void *bytes, size_t length) {
    struct address to = aim_of(fd);
    return to.length ? sendto(fd, bytes, length, 0, &to.any, to.length)
                     : send(fd, bytes, length, 0);
}

void send_bytes(int fd, const void *bytes, size_t length) {
    REQUIRE(MUST(try_send(fd, bytes, length)) == (long)length);
}

size_t receive_bytes(int fd, void *bytes, size_t capacity) {
    ssize_t length;
    while ((length = recv(fd, bytes, capacity, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
        await_events(fd, POLLIN);
    return MUST(length);
}

bool has_input_within(int fd, int milliseconds) {
    return MUST(poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds));
}

void send_word(int fd, intptr_t text) {
    send_bytes(fd, (const char *)text, strlen((const char *)text));
}

void note_datagram(int fd, intptr_t unused UNUSED) {
    char text[64];
    struct address from = {.length = sizeof from.storage};
    await_events(fd, POLLIN);
    int length = MUST(recvfrom(fd, text, sizeof text, 0, &from.any, &from.length));
    note("\"%.*s\" from %s (%u bytes)", length, text, address_text(&from), from.length);
}

void send_numbered(int fd, intptr_t count) {
    for (int number = 0; number < count; number++)
        send_bytes(fd, &number, sizeof number);
}

void check_numbered(int fd, intptr_t count) {
    for (int expected = 0; expected < count; expected++) {
        int numbers[2] = {0};
        size_t length = receive_bytes(fd, numbers, sizeof numbers);
        if (length != sizeof expected || numbers[0] != expected)
            fail("descriptor %d expected datagram %d, and got %zu bytes that say %d", fd, expected,
                 length, numbers[0]);
    }
}

void send_sized(int fd, intptr_t length) {
    unsigned char bytes[LARGEST_DATAGRAM];
    fill_pattern(bytes, length, length);
    send_bytes(fd, bytes, length);
}

void check_sized(int fd, intptr_t length) {
    unsigned char bytes[LARGEST_DATAGRAM + 1];
    long got = receive_bytes(fd, bytes, sizeof bytes);
    if (got != length || !is_pattern(bytes, length, length))
        fail("a datagram of %ld bytes arrived damaged, with %ld", (long)length, got);
}

void discard_input(int fd, intptr_t unused UNUSED) {
    int count = 0;
    for (char byte; has_input_within(fd, NAP_MS); count++)
        MUST(recv(fd, &byte, 1, 0));
    peer_answer(count);
}

void peer_hears(struct flow flow) { peer_run(flow, note_datagram, 0); }

void deliver(struct flow flow, const char *text) {
    peer_sends(flow, text);
    await_events(flow.fd, POLLIN);
}

void trade_words(struct flow flow) {
    send_word(flow.fd, (intptr_t) "ping");
    peer_hears(flow);
    peer_sends(flow, "pong");
    note_datagram(flow.fd, 0);
}
