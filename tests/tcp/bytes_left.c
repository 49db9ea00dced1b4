/* TCP_INQ, under which each recvmsg says how much is left to read. */
#include "../support/scenario.h"

static char text[64];

/* Notes a receive with `room` bytes for control messages, and all that it wrote there. */
static void note_message(int fd, size_t length, int flags, void *place, size_t room) {
    static _Alignas(struct cmsghdr) int control[16];
    memset(control, 0xff, sizeof control);
    struct msghdr message = {NULL, 0, &(struct iovec){text, length}, 1, place ?: control, room, 0};
    SHOW_READ(recvmsg(fd, &message, flags), text);
    note("flags %#x, %zu bytes: length %d, level %d, type %d, left %d", message.msg_flags,
         message.msg_controllen, control[0], control[2], control[3], control[4]);
}

static void note_left(int fd, size_t length, int flags) {
    note_message(fd, length, flags, NULL, 64);
}

static struct flow reporting_flow(void) {
    struct flow flow = open_flow();
    set_option(flow.fd, IPPROTO_TCP, TCP_INQ, 1);
    warm_up(flow);
    return flow;
}

SCENARIO(bytes_left_come_with_a_receive, LOOPBACK | NICS | RDMA) {
    struct flow flow = reporting_flow();
    peer_sends(flow, "read, left");
    note_left(flow.fd, 4, MSG_PEEK);
    note_left(flow.fd, 4, 0);
    note_left(flow.fd, 0, 0);
    note_left(flow.fd, 2, MSG_WAITALL | MSG_CMSG_CLOEXEC);
    note_left(flow.fd, sizeof text, 0);
    note_left(flow.fd, sizeof text, MSG_DONTWAIT);
    peer_sends_later(flow, "late");
    note_left(flow.fd, 3, 0);
    peer_join();
    set_timeout(flow.fd, SO_RCVTIMEO, NAP_MS);
    note_left(flow.fd, sizeof text, MSG_WAITALL);
    expect_on_ring(flow);
}

SCENARIO(bytes_left_follow_the_option, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "abcdef");
    for (int round = 0; round < 3; round++) {
        note_left(flow.fd, 2, 0);
        set_option(flow.fd, IPPROTO_TCP, TCP_INQ, round == 0);
    }
    expect_on_ring(flow);
}

SCENARIO(bytes_left_with_too_little_room, LOOPBACK | NICS) {
    static const size_t rooms[] = {0, 15, 16, 18, 20, 22, 24};
    struct flow flow = reporting_flow();
    peer_sends(flow, "0123456789");
    for (int i = 0; i < COUNT(rooms); i++)
        note_message(flow.fd, 1, 0, NULL, rooms[i]);
    void *closed = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    note_message(flow.fd, 1, 0, closed, 64);
    struct mmsghdr batch[2] = {{{.msg_iov = &(struct iovec){text, 1}, .msg_iovlen = 1}, 0}};
    batch[1] = batch[0];
    SHOW(recvmmsg(flow.fd, batch, 2, 0, NULL));
    SHOW(batch[1].msg_hdr.msg_flags);
    expect_on_ring(flow);
}

static void check_ending(struct flow flow) {
    await_events(flow.fd, POLLRDHUP);
    for (int reads = 0; reads < 3; reads++)
        note_left(flow.fd, 2, 0);
}

SCENARIO(bytes_left_count_the_end_of_file, LOOPBACK | NICS) {
    struct flow flow = reporting_flow();
    peer_sends(flow, "last");
    expect_no_segments();
    peer_run(flow, shut_down, SHUT_WR);
    check_ending(flow);
}

/* Its bytes are still on the ring, and its end of file is on the kernel socket. */
SCENARIO(bytes_left_by_a_killed_peer, LOCAL) {
    struct flow flow = reporting_flow();
    peer_sends(flow, "last");
    expect_no_segments();
    peer_kill();
    check_ending(flow);
}

static void send_in_pieces(int fd, intptr_t count) {
    static unsigned char piece[700];
    for (int i = 0; i < count; i++) {
        fill_pattern(piece, sizeof piece, i * sizeof piece);
        REQUIRE(write(fd, piece, sizeof piece) == sizeof piece);
        if (i % 500 == 499)
            force_give_back(fd, 0);
    }
    MUST(shutdown(fd, SHUT_WR));
}

/* As gRPC does: a wrong 0 would leave it waiting for an edge that has been. */
SCENARIO(edge_reader_trusts_the_bytes_left, LOOPBACK | NICS) {
    struct flow flow = reporting_flow();
    set_nonblocking(flow.fd, true);
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    peer_start(flow, send_in_pieces, 3000);
    long total = 0;
    for (long length = -1, left = 0; length != 0; total += length > 0 ? length : 0) {
        if (left == 0)
            REQUIRE(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
        unsigned char bytes[1000];
        _Alignas(struct cmsghdr) int control[6] = {0};
        struct iovec buffer = {bytes, sizeof bytes};
        struct msghdr message = {NULL, 0, &buffer, 1, control, sizeof control, 0};
        length = recvmsg(flow.fd, &message, 0);
        REQUIRE(length < 0 ? errno == EAGAIN : control[3] == TCP_CM_INQ);
        REQUIRE(length < 0 || is_pattern(bytes, length, total));
        left = control[4];
    }
    peer_join();
    SHOW(total);
}
