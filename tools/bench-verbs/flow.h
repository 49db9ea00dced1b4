/* A flow from the host that ring-hosts.sh made. The same thread plays the peer, past the hooks, so
 * that no call of the host's ever has to wait. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 64, WARM_UP = 1000 };

static char message[MESSAGE];
static int host, peer;

/* libc's `syscall` is hooked, however it is looked up. */
long unhooked(long number, ...);
__asm__("unhooked: mov %rdi, %rax; mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rdx\n"
        "mov %r8, %r10; mov %r9, %r8; mov 8(%rsp), %r9; syscall; ret");

static long must(long result) {
    if (result < 0)
        err(1, "a call failed");
    return result;
}

static int socket_in(const char *variable, int type) {
    must(setns(must(open(getenv(variable), O_RDONLY)), CLONE_NEWNET));
    return must(unhooked(SYS_socket, AF_INET, type, 0));
}

static void open_flow(int type) {
    struct sockaddr_in near = {AF_INET, htons(7000), {inet_addr("10.9.0.1")}, {0}};
    struct sockaddr_in far = {AF_INET, htons(7001), {inet_addr("10.9.0.2")}, {0}};
    peer = socket_in("RING_PEER_NAMESPACE", type);
    must(setns(must(open(getenv("RING_HOST_NAMESPACE"), O_RDONLY)), CLONE_NEWNET));
    host = must(socket(AF_INET, type, 0));
    must(bind(host, &near, sizeof near));
    must(unhooked(SYS_bind, peer, &far, sizeof far));
    must(type == SOCK_STREAM ? unhooked(SYS_listen, peer, 1)
                             : unhooked(SYS_connect, peer, &near, sizeof near));
    must(connect(host, &far, sizeof far));
    if (type == SOCK_STREAM) {
        peer = must(unhooked(SYS_accept, peer, NULL, NULL));
        must(setsockopt(host, SOL_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
        must(unhooked(SYS_setsockopt, peer, SOL_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    }
}

static void exchange(void) {
    must(send(host, message, MESSAGE, 0));
    must(unhooked(SYS_read, peer, message, MESSAGE));
    must(unhooked(SYS_write, peer, message, MESSAGE));
    must(recv(host, message, MESSAGE, 0));
}

static inline double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void borrow_flow(const char *protocol) {
    open_flow(strcmp(protocol, "tcp") == 0 ? SOCK_STREAM : SOCK_DGRAM);
    for (int trip = 0; trip < WARM_UP; trip++) {
        exchange();
        usleep(100);
    }
}
