/* One-line forms of the system calls that scenarios use as steps. */
#include "../support.h"

bool is_under_shim(void) {
    const char *preload = getenv("LD_PRELOAD");
    return preload && strstr(preload, "libsockaccel");
}

void sleep_ms(int milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0)
        REQUIRE(errno == EINTR);
}

long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void set_nonblocking(int fd, bool on) {
    int others = MUST(fcntl(fd, F_GETFL)) & ~O_NONBLOCK;
    MUST(fcntl(fd, F_SETFL, on ? others | O_NONBLOCK : others));
}

void set_option(int fd, int level, int name, int value) {
    MUST(setsockopt(fd, level, name, &value, sizeof value));
}

int get_option(int fd, int level, int name) {
    int value;
    MUST(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

void set_timeout(int fd, int name, int milliseconds) {
    struct timeval timeout = {milliseconds / 1000, milliseconds % 1000 * 1000};
    MUST(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof timeout));
}

int unread_bytes(int fd) {
    int count;
    MUST(ioctl(fd, FIONREAD, &count));
    return count;
}

void on_signal(int number, void (*handler)(int), int flags) {
    MUST(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

void *join_thread(pthread_t thread) {
    void *result;
    REQUIRE(pthread_join(thread, &result) == 0);
    return result;
}

void await_child(pid_t child) {
    int status;
    MUST(waitpid(child, &status, 0));
    if (status != 0)
        fail("a child ended with wait status %#x", status);
}

void in_child(task *run, int fd, intptr_t argument) {
    pid_t child = MUST(fork());
    if (child == 0) {
        run(fd, argument);
        exit(0);
    }
    await_child(child);
}

int pattern_file(size_t length) {
    int fd = MUST(memfd_create("pattern", 0));
    unsigned char *bytes = malloc(length);
    fill_pattern(bytes, length, 0);
    REQUIRE(pwrite(fd, bytes, length, 0) == (ssize_t)length);
    free(bytes);
    return fd;
}
