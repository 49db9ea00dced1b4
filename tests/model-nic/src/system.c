#include "system.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/resource.h>

long raw_syscall(long number, long a, long b, long c, long d, long e, long f) {
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#elif defined(__aarch64__)
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#else
#error "The model NIC makes system calls only on x86-64 and AArch64."
#endif
}

void die(const char *kind, const char *format, ...) {
    char message[400], line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    int length = snprintf(line, sizeof line, "model-nic: %s: %s\n", kind, message);
    SYSCALL(write, 2, line, length);
    abort();
}

long must(long result, const char *what) {
    if (result < 0)
        die("failure", "cannot %s: %s", what, strerror(-result));
    return result;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    must(memory ? 0 : -ENOMEM, "allocate");
    return memory;
}

uint32_t round_up_to_power_of_two(uint32_t value) {
    return value <= 1 ? value : 2u << (31 - __builtin_clz(value - 1));
}

int moved_high(long fd) {
    if (fd < 0)
        return fd;
    struct rlimit limit = {0};
    SYSCALL(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
    int high = SYSCALL(fcntl, fd, F_DUPFD_CLOEXEC, MIN(limit.rlim_cur * 3 / 4, 3072));
    SYSCALL(close, fd);
    return high;
}

int lowest_copy(int fd) { return fd < 0 ? fd : SYSCALL(fcntl, fd, F_DUPFD_CLOEXEC, 0); }

void close_if_open(int *fd) {
    if (*fd >= 0)
        SYSCALL(close, *fd);
    *fd = -1;
}

int doorbell_open(struct doorbell *doorbell) {
    doorbell->pending_fd = moved_high(SYSCALL(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK));
    doorbell->fd = moved_high(SYSCALL(epoll_create1, EPOLL_CLOEXEC));
    int copy = doorbell->pending_fd < 0 ? doorbell->pending_fd : lowest_copy(doorbell->fd);
    if (copy < 0)
        doorbell_close(doorbell, &(int){-1});
    else
        doorbell_watch(doorbell, doorbell->pending_fd, true);
    return copy;
}

void doorbell_check(struct doorbell *doorbell, int copy) {
    struct epoll_event event = {.events = EPOLLIN};
    REQUIRE(SYSCALL(epoll_ctl, copy, EPOLL_CTL_MOD, doorbell->pending_fd, &event) == 0,
            "descriptor %d was closed or replaced", copy);
}

void doorbell_close(struct doorbell *doorbell, int *copy) {
    if (*copy >= 0)
        doorbell_check(doorbell, *copy);
    close_if_open(copy);
    close_if_open(&doorbell->fd);
    close_if_open(&doorbell->pending_fd);
}

void doorbell_set_pending(struct doorbell *doorbell, unsigned pending) {
    uint64_t value = 1;
    if (pending > doorbell->pending)
        must(SYSCALL(write, doorbell->pending_fd, &value, sizeof value), "raise an event");
    else if (!pending)
        SYSCALL(read, doorbell->pending_fd, &value, sizeof value);
    doorbell->pending = pending;
}

void doorbell_watch(struct doorbell *doorbell, int source, bool is_watched) {
    struct epoll_event event = {.events = EPOLLIN};
    int change = is_watched ? EPOLL_CTL_ADD : EPOLL_CTL_DEL;
    must(SYSCALL(epoll_ctl, doorbell->fd, change, source, &event), "watch a descriptor");
}

bool doorbell_wait(int fd) {
    struct pollfd readable = {.fd = fd, .events = POLLIN};
    long flags = SYSCALL(fcntl, fd, F_GETFL);
    REQUIRE(flags >= 0, "descriptor %d was closed", fd);
    long result = flags & O_NONBLOCK ? -EAGAIN : SYSCALL(ppoll, &readable, 1);
    if (result < 0)
        errno = -result;
    return result >= 0;
}
