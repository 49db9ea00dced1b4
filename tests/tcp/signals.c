/* Signals that arrive during a wait. Timers repeat, so a tick just before the call is harmless. */
#include "../support/scenario.h"

static struct flow flow;
static volatile sig_atomic_t ticks;
static char text[64];

static void count_tick(int number UNUSED) { ticks++; }

static void start_ticking(void (*handler)(int), int flags) {
    on_signal(SIGALRM, handler, flags);
    tick_every(10000);
}

static void finish(void) {
    tick_every(0);
    expect_on_ring(flow);
}

SCENARIO(interrupted_without_restart, LOOPBACK | NICS | RDMA_THREADS) {
    flow = borrowed_flow();
    start_ticking(count_tick, 0);
    read_once(flow.fd, 0);
    SHOW(recvmsg(flow.fd, &(struct msghdr){.msg_iov = &(struct iovec){text, 1}, .msg_iovlen = 1},
                 0));
    peer_sends(flow, "part");
    SHOW_READ(recv(flow.fd, text, 8, MSG_WAITALL), text);
    finish();
}

SCENARIO(waits_and_timed_reads_never_restart, LOOPBACK | NICS) {
    flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    fd_set readable = {0};
    FD_SET(flow.fd, &readable);
    start_ticking(count_tick, SA_RESTART);
    SHOW(poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, -1));
    SHOW(select(flow.fd + 1, &readable, NULL, NULL, NULL));
    SHOW(epoll_wait(set, &(struct epoll_event){0}, 1, -1));
    set_timeout(flow.fd, SO_RCVTIMEO, PATIENCE_MS);
    read_once(flow.fd, 0);
    finish();
}

static void write_on_third_tick(int number UNUSED) {
    if (++ticks == 3)
        send_text(flow.fd, (intptr_t) "handler");
}

static void answer_the_handler(int fd, intptr_t unused UNUSED) {
    receive_text(fd, 7);
    send_text(fd, (intptr_t) "answer");
}

static void check_restart(void) {
    peer_start(flow, answer_the_handler, 0);
    read_once(flow.fd, 0);
    peer_join();
    finish();
}

SCENARIO(read_restarts_around_a_handler_that_writes, LOOPBACK | NICS) {
    flow = borrowed_flow();
    start_ticking(write_on_third_tick, SA_RESTART);
    check_restart();
}

SCENARIO(handler_from_signal_restarts, LOOPBACK | NICS) {
    signal(SIGALRM, write_on_third_tick);
    flow = borrowed_flow();
    tick_every(10000);
    check_restart();
}

SCENARIO(ignored_and_blocked_signals_do_not_interrupt, LOOPBACK | NICS) {
    flow = borrowed_flow();
    start_ticking(SIG_IGN, 0);
    peer_sends_later(flow, "ignored");
    read_once(flow.fd, 0);
    peer_join();

    sigset_t mask;
    sigemptyset(&mask);
    sigaddset(&mask, SIGALRM);
    sigprocmask(SIG_BLOCK, &mask, NULL);
    on_signal(SIGALRM, count_tick, 0);
    peer_sends_later(flow, "blocked");
    read_once(flow.fd, 0);
    peer_join();
    SHOW(ticks);
    finish();
}

SCENARIO(masks_of_the_waits, LOOPBACK | NICS) {
    flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    struct epoll_event event;
    fd_set readable = {0};
    FD_SET(flow.fd, &readable);
    sigset_t blocked, open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, &open);
    on_signal(SIGUSR1, count_tick, SA_RESTART);

    raise(SIGUSR1);
    SHOW(ppoll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, &(struct timespec){0, 1000000}, &blocked));
    SHOW(ppoll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, NULL, &open));
    raise(SIGUSR1);
    SHOW(pselect(flow.fd + 1, &readable, NULL, NULL, NULL, &open));
    raise(SIGUSR1);
    SHOW(epoll_pwait(set, &event, 1, -1, &open));
    raise(SIGUSR1);
    SHOW(epoll_pwait2(set, &event, 1, NULL, &open));
    raise(SIGUSR1);
    SHOW(ticks);
    finish();
}

static void leave_by_jump(task *wait, int fd) {
    jump_out_of(wait, fd);
    exchange(flow);
}

SCENARIO(handler_leaves_by_siglongjmp, LOOPBACK | NICS) {
    flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    leave_by_jump(read_once, flow.fd);
    leave_by_jump(wait_in_poll, flow.fd);
    leave_by_jump(wait_in_set, set);
    peer_sends_later(flow, "wake");
    note_wait(set, -1);
    peer_join();
    read_once(flow.fd, 0);
    finish();
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

enum { STORM_TICKS = 300 };

static void write_a_tick(int number UNUSED) {
    if (ticks < STORM_TICKS) {
        ticks++;
        send_text(flow.fd, (intptr_t) "t");
    }
}

static void echo_all_but_ticks(int fd, intptr_t unused UNUSED) {
    int seen = 0;
    for (char byte = 0; byte != 'q';) {
        REQUIRE(read(fd, &byte, 1) == 1);
        if (byte == 't')
            seen++;
        else if (byte != 'q')
            MUST(write(fd, &byte, 1));
    }
    SHOW(seen);
}

/* The handler lands inside sends and receives, and may give the flow back. */
SCENARIO(handler_writes_during_busy_traffic, LOOPBACK | NICS) {
    flow = borrowed_flow();
    peer_start(flow, echo_all_but_ticks, 0);
    on_signal(SIGALRM, write_a_tick, SA_RESTART);
    tick_every(300);
    for (char digit = 0; ticks < STORM_TICKS; digit = (digit + 1) % 10) {
        MUST(write(flow.fd, &digit, 1));
        REQUIRE(read(flow.fd, text, sizeof text) == 1 && *text == digit);
    }
    tick_every(0);
    send_text(flow.fd, (intptr_t) "q");
    peer_join();
}

SCENARIO(sigpipe_after_the_peer_closed, LOOPBACK | NICS) {
    flow = borrowed_flow();
    on_signal(SIGPIPE, count_tick, 0);
    peer_run(flow, close_socket, 0);
    SHOW(write(flow.fd, "first", 5));
    await_events(flow.fd, 0);
    SHOW(send(flow.fd, "quiet", 5, MSG_NOSIGNAL));
    SHOW(ticks);
    SHOW(write(flow.fd, "loud", 4));
    SHOW(ticks);
}

SCENARIO(sigpipe_after_shutdown, LOOPBACK | NICS) {
    flow = loaded_flow();
    on_signal(SIGPIPE, count_tick, 0);
    shut_down(flow.fd, SHUT_WR);
    SHOW(write(flow.fd, "loud", 4));
    SHOW(ticks);
    peer_run(flow, receive_pattern, IN_FLIGHT);
}

/* gunicorn stops a worker in this way. */
SCENARIO(sent_sigabrt_interrupts_a_read, LOCAL | XDP) {
    struct flow flow = borrowed_flow();
    on_signal(SIGABRT, count_signal, 0);
    pthread_t reader = start_blocked(&(struct job){read_once, flow.fd, 0, 0});
    REQUIRE(pthread_kill(reader, SIGABRT) == 0);
    join_thread(reader);
    SHOW(signals);
    expect_on_ring(flow);
}
