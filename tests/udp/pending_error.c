/* An error that recvmmsg meets after its first datagram stays pending, for any one call. */
#include "support.h"

static void *provoke_refusal(void *argument) {
    struct flow *flow = argument;
    UNTIL(unread_bytes(flow->fd) == 0);
    sleep_ms(NAP_MS);
    peer_run(*flow, close_socket, 0);
    send_word(flow->fd, (intptr_t) "refused");
    return NULL;
}

static int socket_with_pending_error(void) {
    char text[2][16];
    struct iovec buffers[] = {{text[0], sizeof *text}, {text[1], sizeof *text}};
    struct mmsghdr messages[] = {{{.msg_iov = &buffers[0], .msg_iovlen = 1}, 0},
                                 {{.msg_iov = &buffers[1], .msg_iovlen = 1}, 0}};
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "first");
    pthread_t thread = start_thread(provoke_refusal, &flow);
    SHOW(recvmmsg(flow.fd, messages, COUNT(messages), 0, NULL));
    join_thread(thread);
    return flow.fd;
}

static void note_error(int fd, intptr_t unused UNUSED) {
    SHOW(get_option(fd, SOL_SOCKET, SO_ERROR));
}

static void note_send(int fd, intptr_t unused UNUSED) { SHOW(send(fd, "x", 1, 0)); }

SCENARIO(pending_error_shows_to_every_call, LOCAL | NICS) {
    static task *const takers[] = {note_error, note_send, read_once};
    for (int i = 0; i < COUNT(takers); i++) {
        int fd = socket_with_pending_error(), set = set_of(fd, EPOLLIN);
        note_readiness(fd);
        note_wait(set, 0);
        takers[i](fd, 0);
        note_readiness(fd);
        note_wait(set, 0);
        note_error(fd, 0);
    }
}

SCENARIO(pending_error_is_reported_by_one_process, LOCAL | NICS) {
    int fd = socket_with_pending_error();
    in_child(note_error, fd, 0);
    note_readiness(fd);
    note_error(fd, 0);
}

SCENARIO(pending_error_in_a_poll_that_lists_it_twice, LOCAL | NICS) {
    int fd = socket_with_pending_error();
    struct pollfd entries[] = {{fd, POLLIN, 0}, {fd, POLLOUT, 0}};
    SHOW(poll(entries, COUNT(entries), NAP_MS));
    note("%s", event_names(entries[0].revents));
}

SCENARIO(pending_error_ends_with_its_socket, LOCAL | NICS) {
    int fd = socket_with_pending_error(), set = set_of(fd, EPOLLIN);
    note_wait(set, 0);
    MUST(close(fd));
    note_wait(set, 0);
}
