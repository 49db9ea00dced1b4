/*
 * Moves bytes through an io_uring for each thread.
 *
 * LIBC_CALLS: a thread's first calls go through libc, so that its flow looks worth borrowing.
 * MIXED: after those, some sends still go through libc.
 * LATE_SETUP: the io_uring is set up only after those.
 * LIBC_SETUP: it is set up through libc's syscall(). liburing makes raw system calls.
 */
#include <err.h>
#include <errno.h>
#include <liburing.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "transport.h"

#ifndef LIBC_CALLS
#define LIBC_CALLS 0
#endif
#ifndef MIXED
#define MIXED 0
#endif

static __thread struct io_uring ring;
static __thread int calls;

static void set_up(void) {
    struct io_uring_params parameters = {0};
#ifdef LIBC_SETUP
    int fd = syscall(SYS_io_uring_setup, 4, &parameters);
    errno = fd < 0 ? errno : -io_uring_queue_mmap(fd, &parameters, &ring);
    ring.ring_fd = ring.enter_ring_fd = fd;
    for (unsigned slot = 0; errno == 0 && slot < parameters.sq_entries; slot++)
        ring.sq.array[slot] = slot;
#else
    errno = -io_uring_queue_init_params(4, &ring, &parameters);
#endif
    if (errno != 0)
        err(1, "io_uring_setup");
}

static int is_for_libc(int is_send) {
#ifdef LATE_SETUP
    if (calls == LIBC_CALLS)
#else
    if (calls == 0)
#endif
        set_up();
    calls++;
    return calls <= LIBC_CALLS || (MIXED && is_send && calls % 3 == 0);
}

static ssize_t complete(void) {
    struct io_uring_cqe *completion;
    io_uring_submit(&ring);
    errno = -io_uring_wait_cqe(&ring, &completion);
    if (errno != 0)
        return -1;
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    errno = result < 0 ? -result : 0;
    return result < 0 ? -1 : result;
}

ssize_t receive_some(int fd, void *buffer, size_t length) {
    if (is_for_libc(0))
        return recv(fd, buffer, length, 0);
    io_uring_prep_recv(io_uring_get_sqe(&ring), fd, buffer, length, 0);
    return complete();
}

ssize_t send_some(int fd, const void *buffer, size_t length) {
    if (is_for_libc(1))
        return send(fd, buffer, length, 0);
    io_uring_prep_send(io_uring_get_sqe(&ring), fd, buffer, length, 0);
    return complete();
}
