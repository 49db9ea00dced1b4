/* Plays both ends of a flow on one thread, so that no call waits and every run takes the same path.
 * callgrind counts what happens inside the `counted_` functions. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MESSAGE = 64, HEADER = 16, WARM_UP = 300 };

static char message[MESSAGE];
static struct iovec parts[] = {{message, HEADER}, {message + HEADER, MESSAGE - HEADER}};
static struct msghdr in_parts = {.msg_iov = parts, .msg_iovlen = 2};

static long must(long result) {
    if (result < 0)
        err(1, "a call failed");
    return result;
}

#define COUNTED(name, call)                                                                        \
    __attribute__((noipa)) void counted_##name(int fd) { must(call); }

COUNTED(tcp_send, send(fd, message, MESSAGE, 0))
COUNTED(tcp_recv, recv(fd, message, MESSAGE, 0))
COUNTED(tcp_writev, writev(fd, parts, 2))
COUNTED(tcp_readv, readv(fd, parts, 2))
COUNTED(tcp_sendmsg, sendmsg(fd, &in_parts, 0))
COUNTED(tcp_recvmsg, recvmsg(fd, &in_parts, 0))
COUNTED(udp_send, send(fd, message, MESSAGE, 0))
COUNTED(udp_recv, recv(fd, message, MESSAGE, 0))
COUNTED(epoll_wait, epoll_wait(fd, &(struct epoll_event){0}, 1, -1))
COUNTED(poll, poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1))
COUNTED(file_read, read(fd, message, 1))

static int bound(int type, struct sockaddr_in *address) {
    int fd = must(socket(AF_INET, type, 0));
    *address = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    must(bind(fd, address, sizeof *address));
    must(getsockname(fd, address, &(socklen_t){sizeof *address}));
    return fd;
}

static void open_flow(int type, int ends[2]) {
    struct sockaddr_in near, far;
    ends[0] = bound(type, &near);
    ends[1] = bound(type, &far);
    if (type == SOCK_STREAM)
        must(listen(ends[1], 1));
    else
        must(connect(ends[1], &near, sizeof near));
    must(connect(ends[0], &far, sizeof far));
    if (type == SOCK_STREAM)
        ends[1] = must(accept(ends[1], NULL, NULL));
    for (int trip = 0; trip < 2 * WARM_UP; trip++) {
        must(send(ends[trip % 2], message, MESSAGE, 0));
        must(recv(ends[1 - trip % 2], message, MESSAGE, 0));
    }
}

int main(int count, char **arguments) {
    int tcp[2], udp[2], calls = count == 2 ? atoi(arguments[1]) : 0;
    int set = must(epoll_create1(0)), file = must(open("/dev/zero", O_RDONLY));
    open_flow(SOCK_STREAM, tcp);
    open_flow(SOCK_DGRAM, udp);
    must(epoll_ctl(set, EPOLL_CTL_ADD, tcp[1], &(struct epoll_event){EPOLLIN, {0}}));
    for (int call = 0; call < calls; call++) {
        counted_tcp_send(tcp[0]);
        counted_epoll_wait(set);
        counted_poll(tcp[1]);
        counted_tcp_recv(tcp[1]);
        counted_tcp_writev(tcp[0]);
        counted_tcp_readv(tcp[1]);
        counted_tcp_sendmsg(tcp[0]);
        counted_tcp_recvmsg(tcp[1]);
        counted_udp_send(udp[0]);
        counted_udp_recv(udp[1]);
        counted_file_read(file);
    }
}
