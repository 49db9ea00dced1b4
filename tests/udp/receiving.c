/* Every way to receive a datagram. */
#include "support.h"

ssize_t __read_chk(int fd, void *bytes, size_t length, size_t capacity);
ssize_t __recv_chk(int fd, void *bytes, size_t length, size_t capacity, int flags);
ssize_t __recvfrom_chk(int fd, void *bytes, size_t length, size_t capacity, int flags,
                       struct sockaddr *from, socklen_t *from_length);

SCENARIO(words_both_ways, LOCAL | NICS | XDP_FOUR_QUEUES | MODEL_IPOIB) {
    on_every_flow(trade_words);
}

SCENARIO(stats_show_the_ring, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    expect_still_borrowed(flow);
    if (!is_under_shim())
        return;
    REQUIRE(socket_stat(flow.fd, is_ring("local") ? ".path == \"local\""
                                 : is_ring("xdp") ? ".path == \"xdp\""
                                                  : ".path == \"verbs\""));
    REQUIRE(socket_stat(flow.fd, ".protocol == \"udp\" and .reason == null"));
    REQUIRE(socket_stat(flow.fd, "[.ring.sends, .ring.receives] | min") >= BATCH);
}

static void receive_in_every_form(struct flow flow) {
    char text[16];
    struct iovec parts[] = {{text, 2}, {NULL, 0}, {text + 2, sizeof text - 2}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts), .msg_flags = -1};
    for (int i = 0; i < 10; i++)
        peer_sends(flow, i % 2 ? "odd" : "even");
    SHOW_READ(read(flow.fd, text, sizeof text), text);
    SHOW_READ(readv(flow.fd, parts, COUNT(parts)), text);
    SHOW_READ(preadv2(flow.fd, parts, COUNT(parts), -1, 0), text);
    SHOW_READ(recv(flow.fd, text, sizeof text, 0), text);
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_WAITALL), text);
    SHOW_READ(recvfrom(flow.fd, text, sizeof text, 0, NULL, NULL), text);
    SHOW_READ(recvmsg(flow.fd, &message, 0), text);
    note("flags %#x, %zu control bytes", message.msg_flags, message.msg_controllen);
    SHOW_READ(__read_chk(flow.fd, text, sizeof text, sizeof text), text);
    SHOW_READ(__recv_chk(flow.fd, text, sizeof text, sizeof text, 0), text);
    SHOW_READ(__recvfrom_chk(flow.fd, text, sizeof text, sizeof text, 0, NULL, NULL), text);
}

SCENARIO(every_receive_call, LOCAL | NICS | XDP_FOUR_QUEUES) {
    on_every_flow(receive_in_every_form);
}

SCENARIO(peek_and_truncate, LOCAL | NICS | XDP_FOUR_QUEUES) {
    char text[64] = "";
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    struct msghdr message = {.msg_iov = &(struct iovec){text, 3}, .msg_iovlen = 1};
    deliver(flow, "first datagram");
    peer_sends(flow, "second");
    peer_sends(flow, "third");
    peer_sends(flow, "fourth");
    SHOW_READ(recv(flow.fd, text, 5, MSG_PEEK), text);
    SHOW(recv(flow.fd, NULL, 0, MSG_PEEK | MSG_TRUNC));
    SHOW_READ(recvmsg(flow.fd, &message, MSG_PEEK), text);
    note("flags %#x", message.msg_flags);
    SHOW_READ(recv(flow.fd, text, 7, 0), text);
    SHOW_READ(recvmsg(flow.fd, &message, MSG_TRUNC), text);
    note("flags %#x", message.msg_flags);
    /* Only the second of these takes a datagram. */
    SHOW(read(flow.fd, text, 0));
    SHOW(recv(flow.fd, text, 0, 0));
    note_datagram(flow.fd, 0);
    expect_still_borrowed(flow);
}

SCENARIO(nothing_to_receive, LOCAL | NICS | XDP_FOUR_QUEUES) {
    char text[8];
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    SHOW(recv(flow.fd, text, sizeof text, MSG_DONTWAIT));
    SHOW(recv(flow.fd, text, sizeof text, MSG_DONTWAIT | MSG_PEEK));
    set_nonblocking(flow.fd, true);
    SHOW(read(flow.fd, text, sizeof text));
    MUST(ioctl(flow.fd, FIONBIO, &(int){0}));
    peer_sends_later(flow, "late");
    SHOW_READ(read(flow.fd, text, sizeof text), text);
    peer_join();
    expect_still_borrowed(flow);
    deliver(flow, "kept");
    SHOW(recv(flow.fd, text, sizeof text, MSG_ERRQUEUE));
    note_datagram(flow.fd, 0);
}

SCENARIO(fionread_is_the_next_datagram, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV6, UNCONNECTED);
    SHOW(unread_bytes(flow.fd));
    deliver(flow, "four");
    peer_sends(flow, "");
    peer_sends(flow, "eleven long");
    for (int i = 0; i < 3; i++) {
        await_events(flow.fd, POLLIN);
        SHOW(unread_bytes(flow.fd));
        note_datagram(flow.fd, 0);
    }
    SHOW(unread_bytes(flow.fd));
    expect_still_borrowed(flow);
}

SCENARIO(receive_timeout, LOCAL | NICS | XDP_FOUR_QUEUES) {
    char text[8];
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    set_timeout(flow.fd, SO_RCVTIMEO, NAP_MS);
    borrow(flow);
    long start = now_ms();
    SHOW(recv(flow.fd, text, sizeof text, 0));
    /* Linux counts it in ticks of up to 10 ms. */
    REQUIRE(now_ms() - start >= NAP_MS - 10);
    expect_still_borrowed(flow);
}

static void receive_into_short_addresses(struct flow flow) {
    static const socklen_t capacities[] = {0, 3, 8, 16, 28, 40};
    for (int i = 0; i < COUNT(capacities); i++) {
        unsigned char from[40];
        char text[8], hex[2 * sizeof from + 1];
        socklen_t length = capacities[i];
        memset(from, 0xee, sizeof from);
        deliver(flow, "word");
        struct msghdr message = {from, length, &(struct iovec){text, sizeof text}, 1, NULL, 0, 0};
        MUST(recvmsg(flow.fd, &message, MSG_PEEK));
        MUST(recvfrom(flow.fd, text, sizeof text, 0, (struct sockaddr *)from, &length));
        for (int byte = 0; byte < COUNT(from); byte++)
            sprintf(hex + 2 * byte, "%02x", from[byte]);
        note("room for %u: %u and %u, %s", capacities[i], message.msg_namelen, length, hex);
    }
}

SCENARIO(short_address_buffers, LOCAL | NICS | XDP_FOUR_QUEUES) {
    on_every_flow(receive_into_short_addresses);
}

SCENARIO(several_sources, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(DUAL_STACK, UNCONNECTED);
    struct flow others[] = {peer_socket_to(IPV4, 8001, 7000), peer_socket_to(IPV6, 8002, 7000)};
    for (int i = 0; i < COUNT(others); i++) {
        others[i].fd = flow.fd;
        borrow_by(play_inward, others[i]);
    }
    for (int i = 0; i < COUNT(others); i++) {
        peer_sends(others[i], "other");
        note_datagram(flow.fd, 0);
        trade_words(flow);
    }
    expect_still_borrowed(flow);
}

struct batch {
    struct mmsghdr messages[8];
    struct iovec parts[8];
    struct address sources[8];
    char texts[8][6];
};

static void note_batch(int fd, int count, int flags, struct timespec *timeout) {
    struct batch batch = {0};
    for (int i = 0; i < count; i++) {
        batch.parts[i] = (struct iovec){batch.texts[i], sizeof batch.texts[i]};
        batch.messages[i].msg_hdr = (struct msghdr){
            &batch.sources[i], sizeof batch.sources[i].storage, &batch.parts[i], 1, NULL, 0, 0};
    }
    int received = SHOW(recvmmsg(fd, batch.messages, count, flags, timeout));
    for (int i = 0; i < received; i++) {
        struct mmsghdr *message = &batch.messages[i];
        note("  %u \"%.6s\", flags %#x, from %s (%u bytes)", message->msg_len, batch.texts[i],
             message->msg_hdr.msg_flags, address_text(&batch.sources[i]),
             message->msg_hdr.msg_namelen);
    }
}

static void receive_batches(struct flow flow) {
    static const char *const words[] = {"one", "", "much too long", "four", "also too long"};
    note_batch(flow.fd, 8, MSG_DONTWAIT, NULL);
    for (int i = 0; i < COUNT(words); i++)
        peer_sends(flow, words[i]);
    note_batch(flow.fd, 0, 0, NULL);
    note_batch(flow.fd, 2, MSG_PEEK, NULL);
    note_batch(flow.fd, 4, 0, NULL);
    note_batch(flow.fd, 8, MSG_WAITFORONE | MSG_TRUNC, NULL);
    deliver(flow, "alone");
    note_batch(flow.fd, 8, MSG_DONTWAIT, NULL);
}

SCENARIO(recvmmsg_batches, LOCAL | NICS | XDP_FOUR_QUEUES) { on_every_flow(receive_batches); }

SCENARIO(recvmmsg_waits, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    deliver(flow, "early");
    peer_sends_later(flow, "late");
    note_batch(flow.fd, 2, 0, NULL);
    peer_join();
    peer_sends_later(flow, "only");
    note_batch(flow.fd, 8, MSG_WAITFORONE, NULL);
    peer_join();
    /* Linux looks at the timeout only after each datagram. */
    peer_sends_later(flow, "past");
    note_batch(flow.fd, 8, 0, &(struct timespec){0, 1});
    peer_join();
    expect_still_borrowed(flow);
    note_batch(flow.fd, 8, 0, &(struct timespec){0, -1});
}

/* Each local sender has a queue of its own, and the first of those goes. */
SCENARIO(peeked_datagram_is_read_next_after_another_sender_has_left, LOCAL) {
    struct flow first = borrowed_datagrams(IPV4, UNCONNECTED), others[2];
    for (int i = 0; i < COUNT(others); i++) {
        others[i] = peer_socket_to(IPV4, 8000 + i, local_port(first.fd));
        others[i].fd = first.fd;
        borrow_by(play_inward, others[i]);
    }
    play_inward(first);
    deliver(others[0], "short");
    peer_sends(others[1], "a longer one");
    char text[32];
    SHOW_READ(recv(first.fd, text, sizeof text, MSG_PEEK), text);
    peer_run(first, close_socket, 0);
    sleep_ms(NAP_MS);
    SHOW(unread_bytes(first.fd));
    for (int i = 0; i < COUNT(others); i++)
        SHOW_READ(recv(first.fd, text, sizeof text, 0), text);
}

SCENARIO(peeked_datagram_is_read_next_after_its_sender_has_left, LOCAL) {
    struct flow first = borrowed_datagrams(IPV4, UNCONNECTED);
    struct flow other = {first.fd, peer_socket_to(IPV4, 8000, local_port(first.fd)).peer_fd};
    borrow_by(play_inward, other);
    deliver(first, "short");
    char text[32];
    SHOW_READ(recv(first.fd, text, sizeof text, MSG_PEEK), text);
    peer_sends(other, "a longer one");
    peer_run(first, close_socket, 0);
    sleep_ms(NAP_MS);
    for (int i = 0; i < 2; i++)
        SHOW_READ(recv(first.fd, text, sizeof text, 0), text);
}

SCENARIO(bad_names_and_control_data_do_no_harm, LOCAL | NICS) {
    char text[32], *bad = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_IP, IP_PKTINFO, 1);
    borrow(flow);
    struct iovec buffer = {text, sizeof text};
    struct msghdr named = {bad, 16, &buffer, 1, NULL, 0, 0};
    struct msghdr described = {NULL, 0, &buffer, 1, bad, 64, 0};
    deliver(flow, "lost");
    SHOW(recvmsg(flow.fd, &named, 0));
    SHOW(sendmmsg(flow.fd, &(struct mmsghdr){described, 0}, 1, 0));
    deliver(flow, "kept");
    SHOW_READ(recvmsg(flow.fd, &described, 0), text);
    SHOW(described.msg_controllen);
    trade_words(flow);
}
