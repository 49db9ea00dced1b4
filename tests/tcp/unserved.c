/* Calls that only the kernel serves, made while bytes are unread on the ring. */
#include "../support/scenario.h"

#include <linux/sockios.h>

static char text[64];

SCENARIO(splice_from_the_socket, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    for (long left = IN_FLIGHT, moved; left > 0; left -= moved)
        REQUIRE((moved = splice(flow.fd, NULL, pipe_ends[1], NULL, left, 0)) > 0);
    receive_pattern(pipe_ends[0], IN_FLIGHT);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    exchange(flow);
}

SCENARIO(splice_to_the_socket, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    send_text(pipe_ends[1], (intptr_t) "spliced");
    SHOW(splice(pipe_ends[0], NULL, flow.fd, NULL, 7, 0));
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_receives(flow, 7);
    receive_pattern(flow.fd, IN_FLIGHT);
}

static void send_urgent(int fd, intptr_t unused UNUSED) {
    send_text(fd, (intptr_t) "before");
    SHOW(send(fd, "!", 1, MSG_OOB));
    send_text(fd, (intptr_t) "after");
}

SCENARIO(urgent_data, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_run(flow, send_urgent, 0);
    await_events(flow.fd, POLLPRI);
    note_readiness(flow.fd);
    SHOW(sockatmark(flow.fd));
    read_once(flow.fd, 0);
    SHOW(sockatmark(flow.fd));
    SHOW_READ(recv(flow.fd, text, 1, MSG_OOB), text);
    receive_text(flow.fd, 5);
}

SCENARIO(urgent_read_with_none_sent, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    SHOW(recv(flow.fd, text, 1, MSG_OOB));
    unload(flow);
}

SCENARIO(truncating_read_discards, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "dropkeep");
    SHOW(recv(flow.fd, NULL, 4, MSG_TRUNC));
    read_once(flow.fd, 0);
}

SCENARIO(stream_on_the_socket, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "a line\n");
    send_text(flow.fd, (intptr_t) "ring ");
    FILE *stream = fdopen(flow.fd, "r+");
    REQUIRE(stream && fgets(text, sizeof text, stream));
    SHOW_READ(strlen(text), text);
    fputs("stream", stream);
    SHOW(fclose(stream));
    peer_receives(flow, 20);
}

int __dprintf_chk(int fd, int level, const char *format, ...);

SCENARIO(formatted_writes_keep_their_place, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow(), checked = borrowed_flow();
    send_text(flow.fd, (intptr_t) "one ");
    SHOW(dprintf(flow.fd, "%s %d %.1f ", "two", 2, 2.0));
    send_text(flow.fd, (intptr_t) "three");
    peer_receives(flow, 19);
    send_text(checked.fd, (intptr_t) "one ");
    SHOW(__dprintf_chk(checked.fd, 1, "%d", 2));
    peer_receives(checked, 5);
}

SCENARIO(socket_as_standard_input, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "a line\n");
    SHOW(dup2(flow.fd, STDIN_FILENO));
    REQUIRE(fgets(text, sizeof text, stdin));
    SHOW_READ(strlen(text), text);
    exchange(flow);
}

SCENARIO(socket_as_standard_output_and_error, LOOPBACK | NICS) {
    FILE *streams[] = {stdout, stderr};
    for (int i = 0; i < COUNT(streams); i++) {
        struct flow flow = borrowed_flow();
        int fd = fileno(streams[i]), saved = MUST(dup(fd));
        send_text(flow.fd, (intptr_t) "ring ");
        MUST(dup2(flow.fd, fd));
        fputs("stdio", streams[i]);
        fflush(streams[i]);
        MUST(dup2(saved, fd));
        send_text(flow.fd, (intptr_t) " after");
        peer_receives(flow, 16);
    }
}

/* A socket that is parked for a NIC ring refuses it. */
SCENARIO(write_that_no_hook_sees, LOOPBACK) {
    struct flow flow = borrowed_flow();
    SHOW(raw_write(flow.fd, "raw", 3));
    peer_receives(flow, 3);
    exchange(flow);
}

static void write_unseen(int fd, intptr_t unused UNUSED) { SHOW(raw_write(fd, "raw", 3)); }

/* The bytes on the kernel socket make the unread ones reach the peer's only after its FIN. */
static int flow_of_a_peer_that_died_unread(void) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "unread");
    peer_run(flow, write_unseen, 0);
    peer_kill();
    await_events(flow.fd, 0);
    return flow.fd;
}

SCENARIO(read_finds_the_reset_behind_kernel_bytes, LOCAL) {
    int fd = flow_of_a_peer_that_died_unread();
    for (int reads = 0; reads < 3; reads++)
        read_once(fd, 0);
}

SCENARIO(send_finds_the_reset_behind_kernel_bytes, LOCAL) {
    int fd = flow_of_a_peer_that_died_unread();
    for (int sends = 0; sends < 2; sends++)
        SHOW(send(fd, "late", 4, MSG_NOSIGNAL));
}

SCENARIO(low_water_mark_delays_readiness, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "abc");
    set_option(flow.fd, SOL_SOCKET, SO_RCVLOWAT, 5);
    note_readiness(flow.fd);
    peer_sends_later(flow, "def");
    await_events(flow.fd, POLLIN);
    peer_join();
    read_once(flow.fd, 0);
}

SCENARIO(corked_bytes_arrive_when_uncorked, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_CORK, 1);
    send_text(flow.fd, (intptr_t) "head ");
    send_text(flow.fd, (intptr_t) "body");
    set_option(flow.fd, IPPROTO_TCP, TCP_CORK, 0);
    peer_receives(flow, 9);
    expect_on_ring(flow);
}

SCENARIO(send_queue_drains, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    unload(flow);
    int queued = -1;
    for (long start = now_ms(); queued != 0 && now_ms() - start < PATIENCE_MS; sleep_ms(1))
        MUST(ioctl(flow.fd, SIOCOUTQ, &queued));
    SHOW(queued);
}
