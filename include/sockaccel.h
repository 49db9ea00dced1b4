/* Asks sockaccel where a socket's traffic goes. There is nothing to link with.
 *
 * Both functions return 0, or -1 with errno set:
 *   ENOSYS    The program runs without the library.
 *   ENOTSOCK  It is no TCP or UDP socket, or a sandbox keeps the library out.
 */
#ifndef SOCKACCEL_H
#define SOCKACCEL_H

#include <errno.h>
#include <sys/socket.h>

/* The names are those of `accel stats --json`. */
struct sockaccel_status {
  int on_ring;
  char path[16];   /* "kernel", "local", "xdp", "verbs" or "rdma" */
  char reason[32]; /* Why it is on the kernel, or empty */
  char cause[36];  /* The option or call behind that reason, or empty */
};

static inline int sockaccel_ask_(int fd, int question, void *value,
                                 socklen_t length) {
  int outcome = getsockopt(fd, 0x5341, question, value, &length);
  if (outcome < 0 && (errno == ENOPROTOOPT || errno == EOPNOTSUPP))
    errno = ENOSYS;
  return outcome;
}

static inline int sockaccel_get_status(int fd,
                                       struct sockaccel_status *status) {
  return sockaccel_ask_(fd, 1, status, sizeof *status);
}

/* Waits until the socket is on a ring, for ever if `milliseconds` is negative.
 * From this call on, the socket is borrowed and kept as under
 * ACCEL_PROFILE=latency. It also fails with:
 *   ETIMEDOUT  It is still on the kernel, and sockaccel_get_status says why.
 *   EPERM      It will stay there, as under a `use kernel` rule.
 *   ENOTCONN   It is a TCP socket that has not begun to connect.
 *   EINTR      A signal handler has run.
 */
static inline int sockaccel_await_ring(int fd, int milliseconds) {
  return sockaccel_ask_(fd, 2, &milliseconds, sizeof milliseconds);
}

#endif
