/* Bad buffers, idle pages, and the order of a set's events. */
#include "support.h"

SCENARIO(bad_buffer_gives_efault, LOCAL | NICS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    void *bad = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SHOW(send(flow.fd, bad, 5, 0));
    SHOW(sendto(flow.fd, "x", 1, 0, bad, sizeof(struct sockaddr_in)));
    SHOW(sendmmsg(flow.fd, bad, 1, 0));
    deliver(flow, "lost");
    SHOW(recv(flow.fd, bad, 5, 0));
    trade_words(flow);
}

/* On a NIC ring such a receive copies straight from the frame, unless another thread polls first.
 */
static ssize_t spin_for_datagram(int fd, void *bytes, size_t capacity, struct address *source) {
    ssize_t length;
    source->length = sizeof source->storage;
    int untouched = errno;
    for (long end = now_ms() + PATIENCE_MS; now_ms() < end;) {
        errno = untouched;
        length = recvfrom(fd, bytes, capacity, MSG_DONTWAIT, &source->any, &source->length);
        if (length >= 0 || errno != EAGAIN)
            return length;
    }
    fail("no datagram came");
}

static void send_three_words(int fd, intptr_t unused UNUSED) {
    usleep(2000);
    send_bytes(fd, "first", 5);
    send_bytes(fd, "", 0);
    send_bytes(fd, "third", 5);
}

static void spin_with_odd_buffers(struct flow flow) {
    char text[8], *bad = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct address source;
    for (int round = 0; round < 3; round++) {
        peer_start(flow, send_three_words, 0);
        SHOW_READ(spin_for_datagram(flow.fd, round == 2 ? bad : text, round ? 8 : 3, &source),
                  text);
        if (round < 2)
            note("from %s", address_text(&source));
        for (int i = 0; i < 2; i++)
            SHOW_READ(spin_for_datagram(flow.fd, text, sizeof text, &source), text);
        peer_join();
    }
}

SCENARIO(spinning_receive_with_a_short_or_bad_buffer, LOCAL | NICS) {
    on_every_flow(spin_with_odd_buffers);
}

SCENARIO(idle_socket_returns_its_pages, LOCAL | NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, 2 << 20);
    borrow(flow);
    const char *field = is_ring("local") ? "RssShmem:" : "RssAnon:";
    /* What fits without the cap of net.core.rmem_max getting in the way. */
    int burst = get_option(flow.fd, SOL_SOCKET, SO_RCVBUF) / 8192, burst_kib = burst * 1400 / 1024;
    for (int i = 0; i < burst; i++)
        peer_run(flow, send_sized, 1400);
    for (int i = 1; i < burst; i++)
        check_sized(flow.fd, 1400);
    long peak = status_kib(field);
    check_sized(flow.fd, 1400);
    expect_kernel_carried(0);
    UNTIL(!is_under_shim() || status_kib(field) < peak - burst_kib / 3);
}

SCENARIO(sockets_are_listed_as_they_became_ready, LOCAL | NICS) {
    int set = MUST(epoll_create1(0));
    struct flow flows[3];
    for (int i = 0; i < COUNT(flows); i++) {
        flows[i] = borrowed_datagrams(IPV4, CONNECTED);
        watch(set, EPOLL_CTL_ADD, flows[i].fd, EPOLLIN, 'a' + i);
    }
    for (int round = 0; round < 6; round++) {
        struct epoll_event events[COUNT(flows)];
        REQUIRE(epoll_wait(set, events, COUNT(events), 0) == 0);
        for (int i = 0; i < COUNT(flows); i++)
            peer_run(flows[(round + i * (1 + round % 2)) % COUNT(flows)], send_word,
                     (intptr_t) "x");
        sleep_ms(5);
        REQUIRE(epoll_wait(set, events, COUNT(events), 0) == COUNT(events));
        for (int i = 0; i < COUNT(flows); i++) {
            note("%c", (char)events[i].data.u64);
            MUST(recv(flows[i].fd, &(char){0}, 1, 0));
        }
    }
    expect_kernel_carried(0);
}
