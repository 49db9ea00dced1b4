/* Options read back as set, whatever the shim does to the kernel socket. */
#include "../support/scenario.h"

static const struct {
    int level, name, value;
} options[] = {
    {SOL_SOCKET, SO_SNDBUF, 50000},
    {SOL_SOCKET, SO_RCVBUF, 100000},
    {SOL_SOCKET, SO_KEEPALIVE, 1},
    {SOL_SOCKET, SO_REUSEADDR, 1},
    {IPPROTO_TCP, TCP_NODELAY, 1},
    {IPPROTO_TCP, TCP_KEEPIDLE, 300},
    {IPPROTO_TCP, TCP_NOTSENT_LOWAT, 60000},
    {IPPROTO_TCP, TCP_USER_TIMEOUT, 30000},
    {IPPROTO_IP, IP_TOS, 0x10},
};

static void note_linger_and_locks(int fd) {
    struct linger linger;
    SHOW(getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
    note("linger %d for %d s", linger.l_onoff, linger.l_linger);
    SHOW(get_option(fd, SOL_SOCKET, SO_BUF_LOCK));
    SHOW(get_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
    SHOW(get_option(fd, SOL_SOCKET, SO_ERROR));
}

static void note_options(int fd) {
    for (int i = 0; i < COUNT(options); i++)
        note("option %d is %d", i, get_option(fd, options[i].level, options[i].name));
    note_linger_and_locks(fd);
}

static void set_options(int fd) {
    for (int i = 0; i < COUNT(options); i++)
        set_option(fd, options[i].level, options[i].name, options[i].value);
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 9}, sizeof(struct linger)));
}

static void read_back_across_a_give_back(struct flow flow, void (*read_back)(int fd)) {
    read_back(flow.fd);
    send_pattern(flow.fd, IN_FLIGHT);
    force_give_back(flow.fd, 0);
    read_back(flow.fd);
    peer_run(flow, receive_pattern, IN_FLIGHT);
}

SCENARIO(default_options_read_back, LOOPBACK | NICS) {
    read_back_across_a_give_back(borrowed_flow(), note_linger_and_locks);
}

SCENARIO(options_set_before_the_borrow_read_back, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    set_options(flow.fd);
    warm_up(flow);
    read_back_across_a_give_back(flow, note_options);
}

SCENARIO(options_set_after_the_borrow_read_back, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    set_options(flow.fd);
    read_back_across_a_give_back(flow, note_options);
}
