/* Waits in epoll before each receive, and changes the set through an io_uring, as libuv does. */
#include <err.h>
#include <errno.h>
#include <sys/epoll.h>

#include "io_uring_through_libc.h"
#include "transport.h"

struct change {
    int operation, result;
};

static __thread struct io_uring ring;
static __thread int set = -1;

static void submit(int fd, const struct change changes[3]) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    for (int index = 0; index < 3; index++) {
        struct io_uring_sqe *request = io_uring_get_sqe(&ring);
        io_uring_prep_epoll_ctl(request, set, fd, changes[index].operation, &event);
        request->user_data = index;
    }
    if (submit_through_libc(&ring, 3) != 3)
        err(1, "io_uring_enter");
    for (int count = 0; count < 3; count++) {
        struct io_uring_cqe *done;
        if (io_uring_wait_cqe(&ring, &done) != 0)
            errx(1, "no completion");
        if (done->res != changes[done->user_data].result)
            errx(1, "change %llu gave %d", done->user_data, done->res);
        io_uring_cqe_seen(&ring, done);
    }
}

ssize_t receive_some(int fd, void *buffer, size_t length) {
    static const struct change watch[] = {
        {EPOLL_CTL_ADD, 0}, {EPOLL_CTL_ADD, -EEXIST}, {EPOLL_CTL_MOD, 0}};
    static const struct change forget[] = {
        {EPOLL_CTL_DEL, 0}, {EPOLL_CTL_DEL, -ENOENT}, {EPOLL_CTL_MOD, -ENOENT}};
    if (set < 0) {
        set = epoll_create1(0);
        if (set_up_through_libc(&ring) != 0)
            errx(1, "cannot set up an io_uring");
    }
    struct epoll_event event;
    submit(fd, watch);
    if (epoll_wait(set, &event, 1, -1) != 1 || event.data.fd != fd)
        errx(1, "the socket was not reported");
    submit(fd, forget);
    if (epoll_wait(set, &event, 1, 0) != 0)
        errx(1, "the socket is still reported");
    return recv(fd, buffer, length, MSG_DONTWAIT);
}

ssize_t send_some(int fd, const void *buffer, size_t length) { return send(fd, buffer, length, 0); }
