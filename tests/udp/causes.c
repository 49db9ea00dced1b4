/* `accel stats` names the option or call that has sent a socket to the kernel. */
#include "support.h"

static void expect_cause(struct flow flow, const char *reason, const char *cause) {
    char filter[96];
    expect_fallback(play_both_ways, flow, reason);
    snprintf(filter, sizeof filter, ".cause == \"%s\"", cause);
    REQUIRE(!is_under_shim() || socket_stat(flow.fd, filter));
}

SCENARIO(cause_is_the_option, LOCAL | XDP) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    set_option(flow.fd, SOL_SOCKET, SO_NO_CHECK, 1);
    set_option(flow.fd, SOL_SOCKET, SO_BROADCAST, 1);
    expect_cause(flow, "socket_option", "SO_NO_CHECK");

    flow = borrowed_datagrams(IPV4, CONNECTED);
    MUST(fcntl(flow.fd, F_SETFL, O_ASYNC));
    expect_cause(flow, "socket_option", "O_ASYNC");
}

SCENARIO(cause_is_the_use_of_epoll, LOCAL | XDP) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    int outer = set_of(set_of(flow.fd, EPOLLIN), EPOLLIN), channel[2];
    expect_still_borrowed(flow);
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pass_descriptor(channel[0], &outer, true);
    expect_cause(flow, "epoll_use", "a set that was passed on");

    flow = borrowed_datagrams(IPV4, CONNECTED);
    watch(raw_call(SYS_epoll_create1, 0, 0, 0), EPOLL_CTL_ADD, flow.fd, EPOLLIN, 'u');
    expect_cause(flow, "epoll_use", "a set of unknown origin");

    flow = borrowed_datagrams(IPV4, CONNECTED);
    int copy = MUST(dup(flow.fd));
    set_of(copy, EPOLLIN);
    MUST(close(copy));
    expect_cause(flow, "epoll_use", "close after dup");
}

SCENARIO(passed_socket_is_listed, LOCAL) {
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    pass_descriptor(channel[0], &flow.fd, true);
    MUST(close(flow.fd));
    pass_descriptor(channel[1], &flow.fd, false);
    expect_cause(flow, "handed_over", "SCM_RIGHTS");
}
