/* The rarer options of udp(7) and ip(7), and what threads and processes do around a UDP socket. */
#include "support.h"

#include <dlfcn.h>
#include <linux/errqueue.h>
#include <linux/filter.h>

static char text[64];

/* Enough traffic to borrow a flow that can be, for one that must not. */
static void keep_busy_by(void (*play)(struct flow), struct flow flow) {
    for (int batch = 0; batch < 20; batch++)
        play(flow);
}

SCENARIO(error_queue_names_the_refused_datagram, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    set_option(flow.fd, IPPROTO_IP, IP_RECVERR, 1);
    keep_busy_by(play_both_ways, flow);
    aim(flow.fd, address_of(peer_ip(IPV4), 7999));
    send_word(flow.fd, (intptr_t) "refused");
    await_events(flow.fd, 0);
    struct control control;
    struct address to;
    struct iovec buffer = {text, sizeof text};
    struct msghdr message = {&to, sizeof to.v4, &buffer, 1, &control, sizeof control.bytes, 0};
    SHOW_READ(recvmsg(flow.fd, &message, MSG_ERRQUEUE), text);
    struct sock_extended_err *error = (void *)CMSG_DATA((struct cmsghdr *)control.bytes);
    note("%s, origin %d, to %s", strerrorname_np(error->ee_errno), error->ee_origin,
         address_text(&to));
    note_readiness(flow.fd);
}

SCENARIO(original_destination_comes_with_a_datagram, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    set_option(flow.fd, IPPROTO_IP, IP_RECVORIGDSTADDR, 1);
    keep_busy_by(play_inward, flow);
    deliver(flow, "word");
    note_control(flow.fd, 256);
}

SCENARIO(peek_offset_walks_the_queue, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "abcd");
    set_option(flow.fd, SOL_SOCKET, SO_PEEK_OFF, 0);
    peer_sends(flow, "efgh");
    for (int i = 0; i < 3; i++)
        SHOW_READ(recv(flow.fd, text, 3, MSG_PEEK), text);
    note_datagram(flow.fd, 0);
    note_datagram(flow.fd, 0);
}

SCENARIO(filter_trims_datagrams, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct sock_filter keep_four = BPF_STMT(BPF_RET, sizeof(struct udphdr) + 4);
    struct sock_fprog program = {1, &keep_four};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program));
    keep_busy_by(play_both_ways, flow);
    peer_sends(flow, "kept, trimmed");
    note_datagram(flow.fd, 0);
}

SCENARIO(datagram_raises_sigio, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    on_signal(SIGIO, count_signal, SA_RESTART);
    MUST(fcntl(flow.fd, F_SETOWN, getpid()));
    MUST(fcntl(flow.fd, F_SETFL, O_ASYNC));
    peer_sends(flow, "input");
    UNTIL(signals > 0);
    note_datagram(flow.fd, 0);
}

SCENARIO(bound_to_another_device_hears_nothing, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    on_host("ip link add spare0 type veth peer name spare1");
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_BINDTODEVICE, "spare0", sizeof "spare0"));
    peer_sends(flow, "elsewhere");
    SHOW(has_input_within(flow.fd, NAP_MS));
}

SCENARIO(routing_flags_and_empty_reads, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    static const int flags[] = {MSG_CONFIRM, MSG_DONTROUTE, MSG_NOSIGNAL | MSG_EOR};
    for (int i = 0; i < COUNT(flags); i++) {
        SHOW(send(flow.fd, "flag", 4, flags[i]));
        peer_hears(flow);
    }
    borrow(flow);
    deliver(flow, "kept by read, taken by recv");
    SHOW(read(flow.fd, text, 0));
    SHOW(unread_bytes(flow.fd));
    SHOW(recv(flow.fd, text, 0, 0));
    SHOW(unread_bytes(flow.fd));
    expect_still_borrowed(flow);
}

SCENARIO(borrowed_after_a_jump_out_of_a_receive, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    jump_out_of(read_once, flow.fd);
    borrow(flow);
    jump_out_of(read_once, flow.fd);
    trade_words(flow);
    expect_still_borrowed(flow);
}

SCENARIO(cancel_in_a_receive, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct job reader = {.run = read_once, .fd = flow.fd};
    pthread_t thread = start_blocked(&reader);
    pthread_cancel(thread);
    SHOW(join_thread(thread) == PTHREAD_CANCELED);
    trade_words(flow);
    expect_still_borrowed(flow);
}

SCENARIO(rights_carry_unread_datagrams, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    int channel[2], original = flow.fd;
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
    deliver(flow, "unread");
    pass_descriptor(channel[0], &original, true);
    close_socket(original, 0);
    pass_descriptor(channel[1], &flow.fd, false);
    read_once(flow.fd, 0);
    trade_words(flow);
}

static void serve_through_the_set(int set, intptr_t inherited) {
    struct flow flow = *(struct flow *)inherited;
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 's');
    borrow(flow);
    peer_sends_later(flow, "wake");
    note_wait(set, PATIENCE_MS);
    peer_join();
    note_datagram(flow.fd, 0);
    expect_still_borrowed(flow);
}

SCENARIO(worker_inherits_the_socket_and_the_set, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    in_child(serve_through_the_set, MUST(epoll_create1(0)), (intptr_t)&flow);
}

SCENARIO(interface_gets_its_address_later, NICS | XDP_FOUR_QUEUES) {
    on_host("ip -4 address flush dev $RING_INTERFACE");
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    for (int call = 0; call < 300; call++)
        REQUIRE(try_send(flow.fd, "x", 1) < 0 && recv(flow.fd, text, 1, MSG_DONTWAIT) < 0);
    on_host("ip address add %s/24 dev $RING_INTERFACE", host_ip(IPV4));
    borrow(flow);
    trade_words(flow);
    expect_still_borrowed(flow);
}

SCENARIO(under_jemalloc, LOCAL | NICS | XDP_FOUR_QUEUES) {
    const char *present = getenv("LD_PRELOAD") ?: "";
    char preload[4096];
    snprintf(preload, sizeof preload, "libjemalloc.so.2 %s", present);
    run_with("LD_PRELOAD", strstr(present, "jemalloc") ? present : preload);
    REQUIRE(dlsym(RTLD_DEFAULT, "mallctl"));
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    trade_words(flow);
    expect_still_borrowed(flow);
}
