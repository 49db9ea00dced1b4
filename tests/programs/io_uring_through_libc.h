/* What liburing does by raw system calls, done through libc's syscall(). */
#include <errno.h>
#include <liburing.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Returns 0 or a negative error number. */
static inline int set_up_through_libc(struct io_uring *ring) {
    struct io_uring_params parameters = {0};
    int fd = syscall(SYS_io_uring_setup, 4, &parameters);
    int result = fd < 0 ? -errno : io_uring_queue_mmap(fd, &parameters, ring);
    ring->ring_fd = ring->enter_ring_fd = fd;
    for (unsigned slot = 0; result == 0 && slot < parameters.sq_entries; slot++)
        ring->sq.array[slot] = slot;
    return result;
}

static inline int submit_through_libc(struct io_uring *ring, unsigned count) {
    io_uring_smp_store_release(ring->sq.ktail, ring->sq.sqe_tail);
    return syscall(SYS_io_uring_enter, ring->ring_fd, count, 0, 0, NULL, 0L);
}
