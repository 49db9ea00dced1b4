/* Borrows and give-backs while the sequence numbers of one direction pass 2^31 or 2^32. */
#include "../support/scenario.h"

enum { REPAIR_SEND_QUEUE = 2, REPAIR_OFF_QUIETLY = -1 };

/* A socket keeps the first sequence number that it was given in repair mode. */
static int connect_from(uint32_t sequence, const char *host, int port) {
    int fd = MUST(socket(AF_INET, SOCK_STREAM, 0));
    set_option(fd, IPPROTO_TCP, TCP_REPAIR, 1);
    set_option(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, REPAIR_SEND_QUEUE);
    set_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ, sequence);
    set_option(fd, IPPROTO_TCP, TCP_REPAIR, REPAIR_OFF_QUIETLY);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    struct sockaddr_in address = {AF_INET, htons(port), {inet_addr(host)}, {0}};
    MUST(connect(fd, (struct sockaddr *)&address, sizeof address));
    return fd;
}

static void connect_to_host(int port, intptr_t sequence) {
    peer_answer(connect_from(sequence, ends.ipv4, port));
}

static void note_sequence(int fd, intptr_t unused UNUSED) {
    set_option(fd, IPPROTO_TCP, TCP_REPAIR, 1);
    set_option(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, REPAIR_SEND_QUEUE);
    note("the first byte is number %#x", get_option(fd, IPPROTO_TCP, TCP_QUEUE_SEQ));
    set_option(fd, IPPROTO_TCP, TCP_REPAIR, REPAIR_OFF_QUIETLY);
}

static void cross(struct flow flow, bool is_given_back) {
    warm_up(flow);
    send_pattern(flow.fd, IN_FLIGHT);
    peer_sends_pattern(flow, IN_FLIGHT);
    await_arrival(flow, IN_FLIGHT);
    if (is_given_back)
        force_give_back(flow.fd, 0);
    unload(flow);
    warm_up(flow);
    force_give_back(flow.fd, 0);
    exchange(flow);
}

static const uint32_t points[] = {0, 0, 1u << 31};

SCENARIO(sent_bytes_cross_the_wrap, LOCAL | NICS) {
    for (int i = 0; i < COUNT(points); i++) {
        int port = peer_listens(ends.peer_ipv4);
        struct flow flow = {connect_from(points[i] - IN_FLIGHT / 2, ends.peer_ipv4, port), 0};
        flow.peer_fd = peer_accepts(0);
        note_sequence(flow.fd, 0);
        cross(flow, i > 0);
    }
}

SCENARIO(received_bytes_cross_the_wrap, LOCAL | NICS) {
    for (int i = 0; i < COUNT(points); i++) {
        int listener = listen_on(ends.ipv4);
        struct flow flow = {-1, port_of(listener)};
        flow.peer_fd = peer_run(flow, connect_to_host, points[i] - IN_FLIGHT / 2);
        flow.fd = accept_from(listener);
        peer_run(flow, note_sequence, 0);
        cross(flow, i > 0);
    }
}
