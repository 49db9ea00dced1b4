/* System calls that a preloaded shim cannot hook, and what is built directly on them. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

/* Gives the result or a negated error number, and leaves errno alone. */
#define SYSCALL(name, ...) SYSCALL_PADDED(SYS_##name, ##__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYSCALL_PADDED(number, a, b, c, d, e, f, ...)                                              \
    raw_syscall(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
long raw_syscall(long number, long a, long b, long c, long d, long e, long f);

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

__attribute__((noreturn, format(printf, 2, 3))) void die(const char *kind, const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : die("violation", __VA_ARGS__))

/* For a call that only fails when the model itself cannot go on. */
long must(long result, const char *what);
/* Zeroed. */
void *allocate(size_t count, size_t size);
uint32_t round_up_to_power_of_two(uint32_t value);

/* Moves a new descriptor out of the program's way. An error passes through. */
int moved_high(long fd);
/* What the program gets, at the number that the real library would have. An error passes through.
 */
int lowest_copy(int fd);
void close_if_open(int *fd);

/* One descriptor, readable while events are pending or a watched source is readable. */
struct doorbell {
    int fd, pending_fd;
    unsigned pending;
};
/* Gives a copy of that descriptor for the program, which may move it. */
int doorbell_open(struct doorbell *doorbell);
/* Checks that `copy` is still one. */
void doorbell_check(struct doorbell *doorbell, int copy);
void doorbell_close(struct doorbell *doorbell, int *copy);
void doorbell_set_pending(struct doorbell *doorbell, unsigned pending);
void doorbell_watch(struct doorbell *doorbell, int source, bool is_watched);
/* Sleeps until it is readable. Fails with errno set if it is non-blocking, or on a signal. */
bool doorbell_wait(int fd);
