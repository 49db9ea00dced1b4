/* Moments that only many repetitions reach, and calls that overlap. */
#include "../support/scenario.h"

#include <sys/resource.h>

static void drain_eagerly(int fd, intptr_t length) {
    static char bytes[1 << 20];
    while (length > 0) {
        long received = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
        REQUIRE(received > 0 || errno == EAGAIN);
        length -= received > 0 ? received : 0;
    }
}

/* The reader makes room in the very moment after a write has come short. */
SCENARIO(every_short_write_is_followed_by_an_edge, LOOPBACK | NICS) {
    static char bytes[1 << 20];
    int listener = listen_on(ends.ipv4);
    set_option(listener, SOL_SOCKET, SO_RCVBUF, 4096);
    struct flow flow = open_flow_from(listener, ends.ipv4);
    warm_up(flow);
    set_nonblocking(flow.fd, true);
    int set = set_of(flow.fd, EPOLLOUT | EPOLLET);
    peer_start(flow, drain_eagerly, ends.flood);
    for (long left = ends.flood; left > 0;) {
        long wanted = left < (long)sizeof bytes ? left : (long)sizeof bytes;
        long sent = write(flow.fd, bytes, wanted);
        left -= sent > 0 ? sent : 0;
        if (sent < wanted)
            REQUIRE(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
    }
    peer_join();
}

static void *poll_until_cancelled(void *fd) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (char byte;;)
        recv((intptr_t)fd, &byte, 1, MSG_DONTWAIT);
    return NULL;
}

SCENARIO(asynchronous_cancellation, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    for (int round = 0; round < 200; round++) {
        pthread_t thread = start_thread(poll_until_cancelled, (void *)(intptr_t)flow.fd);
        usleep(200);
        pthread_cancel(thread);
        REQUIRE(join_thread(thread) == PTHREAD_CANCELED);
    }
    expect_on_ring(flow);
}

SCENARIO(closed_while_another_thread_reads, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    pthread_t reader = start_blocked(&(struct job){.run = read_once, .fd = flow.fd});
    MUST(dup2(MUST(open("/dev/null", O_RDONLY)), flow.fd));
    peer_run(flow, send_text, (intptr_t) "for the old socket");
    join_thread(reader);
    peer_run(flow, read_once, 0);
}

SCENARIO(select_with_a_count_beyond_its_sets, LOOPBACK | NICS) {
    struct rlimit limit;
    MUST(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = limit.rlim_max < 4096 ? limit.rlim_max : 4096;
    MUST(setrlimit(RLIMIT_NOFILE, &limit));
    struct flow flow = borrowed_flow();
    struct {
        fd_set readable;
        unsigned char beyond[512];
    } memory = {0};
    memset(memory.beyond, 0xff, sizeof memory.beyond);
    FD_SET(flow.fd, &memory.readable);
    peer_sends(flow, "data");
    SHOW(select(getdtablesize(), &memory.readable, NULL, NULL, NULL));
    note("beyond the set: %#x", memory.beyond[100]);
}

static void send_and_reset(int fd, intptr_t unused UNUSED) {
    send_text(fd, (intptr_t) "data");
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
    sleep_ms(5 * NAP_MS);
    MUST(close(fd));
}

SCENARIO(reset_in_the_middle_of_a_batch, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    char text[8];
    struct iovec buffer = {text, sizeof text};
    struct msghdr message = {.msg_iov = &buffer, .msg_iovlen = 1};
    struct mmsghdr batch[] = {{message, 0}, {message, 0}};
    peer_start(flow, send_and_reset, 0);
    SHOW(recvmmsg(flow.fd, batch, COUNT(batch), 0, NULL));
    read_once(flow.fd, 0);
    peer_join();
}
