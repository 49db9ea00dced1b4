/* An ordinary echo server for TCP and UDP. */
#include "mock.h"

struct sockaddr_in loopback_port(int port) {
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

static int bound(int type) {
    struct sockaddr_in address = loopback_port(VICTIM_PORT);
    int fd = MUST(socket(AF_INET, type, 0));
    MUST(bind(fd, (struct sockaddr *)&address, sizeof address));
    return fd;
}

static int datagram_socket;

/* Returns whether the socket is still open. */
static bool echo(int fd, int flags) {
    char bytes[2048];
    struct sockaddr_in source;
    socklen_t length = sizeof source;
    long got = recvfrom(fd, bytes, sizeof bytes, flags, (struct sockaddr *)&source, &length);
    if (fd != datagram_socket && (got == 0 || (got < 0 && errno != EAGAIN))) {
        MUST(close(fd));
        return false;
    }
    if (got >= 0)
        sendto(fd, bytes, got, flags | MSG_NOSIGNAL, length ? (void *)&source : NULL, length);
    return true;
}

static void *keep_echoing(void *fd) {
    while (echo((intptr_t)fd, 0))
        ;
    return NULL;
}

static void add_to(int set, int fd) {
    MUST(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

static _Noreturn void serve_by_epoll(int listener) {
    int set = MUST(epoll_create1(0));
    add_to(set, listener);
    add_to(set, datagram_socket);
    for (;;) {
        struct epoll_event events[16];
        int count = epoll_wait(set, events, COUNT(events), -1);
        REQUIRE(count > 0 || errno == EINTR);
        for (int i = 0; i < count; i++) {
            if (events[i].data.fd == listener)
                add_to(set, accept_from(listener));
            else
                echo(events[i].data.fd, MSG_DONTWAIT);
        }
    }
}

void serve_as_victim(const char *style) {
    int listener = bound(SOCK_STREAM);
    MUST(listen(listener, 64));
    datagram_socket = bound(SOCK_DGRAM);
    /* Tells the parent that it is ready. */
    raise(SIGSTOP);
    if (strcmp(style, "epoll") == 0)
        serve_by_epoll(listener);
    for (intptr_t fd = datagram_socket;; fd = accept_from(listener))
        pthread_detach(start_thread(keep_echoing, (void *)fd));
}
