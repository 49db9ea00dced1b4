/*
 * Moves bytes through an io_uring for each thread. Each of these is defined as 0 or 1:
 *
 * WARM_UP: a thread's first calls go through libc, so that its flow looks worth borrowing.
 * MIXED: after those, some sends still do.
 * LATE_SETUP: the io_uring is set up only after those.
 * LIBC_SETUP, LIBC_ENTER: that call goes through syscall(). liburing makes raw system calls.
 */
#include <err.h>

#include "io_uring_through_libc.h"
#include "transport.h"

static __thread struct io_uring ring;
static __thread int calls;

static int is_for_libc(int is_send) {
    const int first_calls = WARM_UP ? 200 : 0;
    if (calls++ == (LATE_SETUP ? first_calls : 0)) {
        errno = -(LIBC_SETUP ? set_up_through_libc(&ring) : io_uring_queue_init(4, &ring, 0));
        if (errno != 0)
            err(1, "io_uring_setup");
    }
    return calls <= first_calls || (MIXED && is_send && calls % 3 == 0);
}

static ssize_t complete(void) {
    struct io_uring_cqe *completion;
    if ((LIBC_ENTER ? submit_through_libc(&ring, 1) : io_uring_submit(&ring)) != 1)
        errx(1, "cannot submit");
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
