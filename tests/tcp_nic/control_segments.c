/* FIN, RST and URG from the peer, which only the kernel handles. */
#include "support.h"

static void send_lost_bytes(struct flow flow) {
    peer_run(flow, drop_input, ALL_DATA);
    send_pattern(flow.fd, IN_FLIGHT / 4);
    peer_run(flow, await_drop, 0);
}

SCENARIO(fin_while_the_host_has_unacknowledged_bytes, NICS) {
    struct flow flow = borrowed_stream(IPV6, CONNECTING);
    peer_sends_pattern(flow, IN_FLIGHT);
    send_lost_bytes(flow);
    peer_run(flow, shut_down, SHUT_WR);
    await_events(flow.fd, POLLRDHUP);
    receive_pattern(flow.fd, IN_FLIGHT);
    read_once(flow.fd, 0);
    peer_run(flow, drop_input, NOTHING);
    peer_run(flow, receive_pattern, IN_FLIGHT / 4);
    peer_start(flow, receive_pattern, MB);
    send_pattern(flow.fd, MB);
    peer_join();
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

static void send_and_close(int fd, intptr_t length) {
    send_pattern(fd, length);
    close_socket(fd, 0);
}

SCENARIO(fin_on_the_heels_of_a_stream, NICS) {
    struct flow flow = borrowed_stream(DUAL_STACK, ACCEPTING);
    peer_start(flow, send_and_close, 4 * MB);
    receive_pattern(flow.fd, 4 * MB);
    read_once(flow.fd, 0);
    peer_join();
}

SCENARIO(fin_overtakes_lost_bytes, NICS) {
    add_router();
    struct flow flow = open_stream(IPV4, ACCEPTING);
    drop_at_router("meta length > 1000");
    warm_up(flow);
    peer_run(flow, send_and_close, 2000);
    sleep_ms(NAP_MS);
    note_readiness(flow.fd);
    heal_router();
    receive_pattern(flow.fd, 2000);
    read_once(flow.fd, 0);
}

static void await_acknowledged_fin(int fd, intptr_t unused UNUSED) {
    MUST(shutdown(fd, SHUT_WR));
    await_acknowledgement(fd, 0);
}

SCENARIO(fin_is_acknowledged_while_the_program_sleeps, NICS) {
    struct flow flow = borrowed_flow();
    peer_run(flow, await_acknowledged_fin, 0);
    note_readiness(flow.fd);
    read_once(flow.fd, 0);
}

static void note_reset(int fd) {
    read_once(fd, 0);
    read_once(fd, 0);
    SHOW(send(fd, "late", 4, MSG_NOSIGNAL));
    note_readiness(fd);
}

static void reset_later(int fd, intptr_t unused UNUSED) {
    sleep_ms(NAP_MS);
    reset_socket(fd, 0);
}

SCENARIO(reset_ends_a_blocked_read, NICS) {
    for (enum family family = IPV4; family <= DUAL_STACK; family++) {
        struct flow flow = borrowed_stream(family, CONNECTING);
        peer_start(flow, reset_later, 0);
        note_reset(flow.fd);
        peer_join();
    }
}

SCENARIO(reset_while_the_host_has_unacknowledged_bytes, NICS) {
    struct flow flow = borrowed_flow();
    send_lost_bytes(flow);
    peer_run(flow, reset_socket, 0);
    await_events(flow.fd, 0);
    note_reset(flow.fd);
}

SCENARIO(reset_while_the_window_is_closed, NICS) {
    struct flow flow = borrowed_flow();
    fill(&(struct stream){.fd = flow.fd});
    peer_run(flow, reset_socket, 0);
    await_events(flow.fd, 0);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    note_reset(flow.fd);
}

static void vanish(int fd, intptr_t unused UNUSED) {
    await_acknowledgement(fd, 0);
    /* In repair mode a socket closes without a word, as if its host had restarted. */
    set_option(fd, IPPROTO_TCP, TCP_REPAIR, 1);
    MUST(close(fd));
}

SCENARIO(peer_has_forgotten_the_connection, NICS) {
    struct flow flow = borrowed_flow();
    peer_run(flow, vanish, 0);
    SHOW(write(flow.fd, "anyone?", 7));
    await_events(flow.fd, 0);
    note_reset(flow.fd);
}

static void send_urgent_in_a_stream(int fd, intptr_t unused UNUSED) {
    send_pattern(fd, MB);
    SHOW(send(fd, "!", 1, MSG_OOB));
    send_pattern(fd, IN_FLIGHT);
}

static void receive_urgent_in_a_stream(int fd, intptr_t unused UNUSED) {
    char byte;
    receive_pattern(fd, MB);
    await_events(fd, POLLPRI);
    SHOW(sockatmark(fd));
    SHOW_READ(recv(fd, &byte, 1, MSG_OOB), &byte);
    receive_pattern(fd, IN_FLIGHT);
}

SCENARIO(urgent_byte_from_the_peer, NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, send_urgent_in_a_stream, 0);
    receive_urgent_in_a_stream(flow.fd, 0);
    peer_join();
    exchange(flow);
}

SCENARIO(urgent_byte_from_the_host, NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, receive_urgent_in_a_stream, 0);
    send_urgent_in_a_stream(flow.fd, 0);
    peer_join();
    exchange(flow);
}
