/* Options and flags that change what a call gives, used while bytes are unread on the ring. */
#include "../support/scenario.h"

#include <linux/errqueue.h>
#include <linux/filter.h>

static char text[64];
static void await_signal(void) {
    UNTIL(signals);
    note("the signal came");
}

static struct flow flow_with(const char *unread) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, unread);
    expect_no_segments();
    return flow;
}

/* Notes a receive and its first control message, and returns that message's data. */
static void *note_message(int fd, int flags) {
    static _Alignas(struct cmsghdr) char control[256];
    struct msghdr message = {NULL, 0, &(struct iovec){text, 4}, 1, control, sizeof control, 0};
    SHOW_READ(recvmsg(fd, &message, flags), text);
    struct cmsghdr *first = CMSG_FIRSTHDR(&message);
    REQUIRE(first);
    note("level %d, type %d, %zu bytes", first->cmsg_level, first->cmsg_type, first->cmsg_len);
    return CMSG_DATA(first);
}

SCENARIO(flags_that_change_nothing, LOOPBACK | NICS) {
    struct flow flow = flow_with("abcd");
    static const int receiving[] = {MSG_CMSG_CLOEXEC, MSG_NOSIGNAL, MSG_WAITFORONE, MSG_EOR};
    static const int sending[] = {MSG_DONTROUTE, MSG_CONFIRM, MSG_WAITALL, MSG_PEEK, MSG_TRUNC};
    for (int i = 0; i < COUNT(receiving); i++)
        SHOW_READ(recv(flow.fd, text, 1, receiving[i]), text);
    for (int i = 0; i < COUNT(sending); i++)
        SHOW(send(flow.fd, "vwxyz" + i, 1, sending[i]));
    peer_receives(flow, COUNT(sending));
    SHOW(send(flow.fd, "late", 4, MSG_FASTOPEN));
    exchange(flow);
}

SCENARIO(zero_copy_send_is_confirmed, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_option(flow.fd, SOL_SOCKET, SO_ZEROCOPY, 1);
    send_text(flow.fd, (intptr_t) "ring ");
    SHOW(send(flow.fd, "pinned", 6, MSG_ZEROCOPY));
    peer_receives(flow, 11);
    await_events(flow.fd, 0);
    struct sock_extended_err *notice = note_message(flow.fd, MSG_ERRQUEUE);
    note("origin %d, sends %u to %u", notice->ee_origin, notice->ee_info, notice->ee_data);
    exchange(flow);
}

SCENARIO(peek_offset_moves_on, LOOPBACK | NICS) {
    struct flow flow = flow_with("abcdef");
    /* TCP has it from Linux 6.9. */
    SHOW(setsockopt(flow.fd, SOL_SOCKET, SO_PEEK_OFF, &(int){0}, sizeof(int)));
    for (int i = 0; i < 2; i++)
        SHOW_READ(recv(flow.fd, text, 2, MSG_PEEK), text);
    read_once(flow.fd, 0);
}

SCENARIO(low_water_mark_delays_a_read, LOOPBACK | NICS) {
    struct flow flow = flow_with("abc");
    set_option(flow.fd, SOL_SOCKET, SO_RCVLOWAT, 5);
    SHOW_READ(recv(flow.fd, text, sizeof text, MSG_PEEK | MSG_DONTWAIT), text);
    peer_sends_later(flow, "defgh");
    read_once(flow.fd, 0);
    peer_join();
}

SCENARIO(input_raises_sigio, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    on_signal(SIGIO, count_signal, SA_RESTART);
    MUST(fcntl(flow.fd, F_SETOWN, getpid()));
    MUST(fcntl(flow.fd, F_SETFL, O_ASYNC));
    peer_run(flow, send_text, (intptr_t) "input");
    await_signal();
    read_once(flow.fd, 0);
    MUST(ioctl(flow.fd, FIOASYNC, &(int){0}));
    warm_up(flow);
}

static void send_urgent_byte(int fd, intptr_t unused UNUSED) { SHOW(send(fd, "!", 1, MSG_OOB)); }

SCENARIO(urgent_byte_in_line_raises_sigurg, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    on_signal(SIGURG, count_signal, SA_RESTART);
    MUST(fcntl(flow.fd, F_SETOWN, getpid()));
    set_option(flow.fd, SOL_SOCKET, SO_OOBINLINE, 1);
    warm_up(flow);
    peer_sends(flow, "before");
    peer_run(flow, send_urgent_byte, 0);
    await_signal();
    read_once(flow.fd, 0);
    SHOW(sockatmark(flow.fd));
    read_once(flow.fd, 0);
    exchange(flow);
}

SCENARIO(filter_keeps_input_out, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct sock_fprog nothing = {1, &(struct sock_filter)BPF_STMT(BPF_RET, 0)};
    MUST(setsockopt(flow.fd, SOL_SOCKET, SO_ATTACH_FILTER, &nothing, sizeof nothing));
    peer_run(flow, send_text, (intptr_t) "held");
    SHOW(poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, NAP_MS));
    set_option(flow.fd, SOL_SOCKET, SO_DETACH_FILTER, 0);
    read_once(flow.fd, 0);
}

SCENARIO(buffers_shrink_around_unread_bytes, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    set_option(flow.fd, SOL_SOCKET, SO_SNDBUF, 1);
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUF, 2 * IN_FLIGHT);
    set_option(flow.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1);
    force_give_back(flow.fd, 0);
    unload(flow);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_SNDBUF));
}
