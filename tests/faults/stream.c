/* Both ends send at once, each at most a window ahead of what it has received, so that a fault
 * finds bytes in every queue. */
#include "faults.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define LARGEST_WINDOW (32 << 10)

static unsigned char bytes[LARGEST_WINDOW];

struct stream {
    int fd, set;
    enum role role;
    struct account *own;
    uint64_t *random, window, kernel_total;
    bool is_sending, is_full;
};

/* The library would answer for the ring, even through syscall(). */
static void ask_kernel(long number, long a, long b, long c, void *d, void *e) {
    register void *r10 __asm__("r10") = d, *r8 __asm__("r8") = e;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
}

static bool has_bypassed_kernel(struct stream *stream) {
    struct tcp_info info = {0};
    int queued = 0;
    uint64_t before = stream->kernel_total;
    ask_kernel(SYS_ioctl, stream->fd, SIOCOUTQ, (long)&queued, NULL, NULL);
    ask_kernel(SYS_getsockopt, stream->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    stream->kernel_total = info.tcpi_bytes_acked + queued;
    return stream->kernel_total == before;
}

static bool wants_to_send(const struct stream *stream) {
    return stream->is_sending && stream->own->sent < stream->own->received + stream->window;
}

static void send_some(struct stream *stream) {
    struct account *own = stream->own;
    size_t len = 1 + below(stream->random, stream->window / 2);
    fill(bytes, len, stream->role, own->sent);
    pause_sometimes(stream->random);
    before_call();
    ssize_t sent = send(stream->fd, bytes, len, MSG_NOSIGNAL);
    own->sent += sent > 0 ? sent : 0;
    after_call();
    stream->is_full = sent == -1 && errno == EAGAIN;
    if (sent == -1 && errno != EAGAIN) {
        /* After EPIPE, what is left to read still has to be complete or end in an error. */
        own->error = errno == EPIPE ? 0 : errno;
        stream->is_sending = false;
    } else if (sent > 0 && stream->role == LEADER &&
               !advance_script(stream->fd, has_bypassed_kernel(stream))) {
        stream->is_sending = false;
        before_call();
        shutdown(stream->fd, SHUT_WR);
        after_call();
    }
}

/* Returns whether there was anything. */
static bool receive_some(struct stream *stream) {
    struct account *own = stream->own;
    size_t len = 1 + below(stream->random, stream->window);
    before_call();
    ssize_t received = recv(stream->fd, bytes, len, 0);
    after_call();
    if (received > 0) {
        check(bytes, received, !stream->role, own->received);
        own->received += received;
    } else if (received == 0) {
        own->saw_end_of_file = true;
    } else if (errno != EAGAIN) {
        own->error = errno;
    }
    return received != -1 || errno != EAGAIN;
}

static void await_readiness(struct stream *stream) {
    struct pollfd entry = {stream->fd, POLLIN | (stream->is_full ? POLLOUT : 0), 0};
    struct epoll_event event = {.data.u64 = stream->fd};
    int count = stream->set == -1 ? poll(&entry, 1, -1) : epoll_wait(stream->set, &event, 1, -1);
    /* Linux interrupts epoll_wait for a stop too. */
    if (count != 1 && (stream->set == -1 || errno != EINTR))
        fail("a wait gave %d: %m", count);
    if (count == 1 && event.data.u64 != (uint64_t)stream->fd)
        fail("epoll_wait gave an event that nobody asked for");
}

void exchange_stream(int fd, enum role role, uint64_t *random) {
    static const unsigned windows[] = {64, 2048, 2048, LARGEST_WINDOW};
    uint64_t shared = ledger->plan.seed + ledger->plan.is_soak * ledger->connections;
    enum style style = ledger->plan.is_soak ? below(random, DATAGRAMS) : ledger->plan.style;
    struct stream stream = {.fd = fd,
                            .set = -1,
                            .role = role,
                            .own = &ledger->accounts[role],
                            .random = random,
                            .window = windows[below(&shared, COUNT(windows))],
                            .is_sending = true};
    if (style != BLOCKING)
        MUST(fcntl(fd, F_SETFL, O_NONBLOCK));
    if (style == EDGE_TRIGGERED) {
        struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.u64 = fd}};
        stream.set = MUST(epoll_create1(0));
        MUST(epoll_ctl(stream.set, EPOLL_CTL_ADD, fd, &event));
    }
    while (!stream.own->error && !stream.own->saw_end_of_file) {
        if (wants_to_send(&stream)) {
            send_some(&stream);
            if (!stream.is_full)
                continue;
        }
        if (!receive_some(&stream))
            await_readiness(&stream);
    }
    if (stream.set != -1)
        MUST(close(stream.set));
}
