/* Sends or receives 64-byte messages on the host that ring-hosts.sh made. The same thread plays the
 * peer, past the hooks, so that no call of the host's ever has to wait. The host's calls come in
 * runs while the model NIC holds its wire, and each has one frame to post or one completion to take.
 * Prints the nanoseconds of a bare system call.
 * usage: one-way tcp|udp send|recv MESSAGES */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 64, RUN = 200, WARM_UP = 1000, BARE_CALLS = 1000000 };

static char message[MESSAGE];
static long (*unhooked)(long, ...);
static void (*hold)(void), (*admit)(void), (*release)(void);
static int host, peer;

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

static void run_outward(void) {
    hold();
    for (int i = 0; i < RUN; i++) {
        admit();
        must(send(host, message, MESSAGE, 0));
    }
    release();
    for (int i = 0; i < RUN; i++)
        must(unhooked(SYS_recvfrom, peer, message, MESSAGE, MSG_WAITALL, NULL, NULL));
}

static void run_inward(void) {
    for (int i = 0; i < RUN; i++)
        must(unhooked(SYS_write, peer, message, MESSAGE));
    hold();
    for (int i = 0; i < RUN; i++) {
        admit();
        /* A frame that the kernel delivered late has not been taken in. */
        if (recv(host, message, MESSAGE, MSG_DONTWAIT) < 0) {
            release();
            must(recv(host, message, MESSAGE, 0));
        }
    }
    release();
}

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int count, char **arguments) {
    if (count != 4)
        errx(2, "usage: one-way tcp|udp send|recv MESSAGES");
    unhooked = dlsym(dlopen("libc.so.6", RTLD_NOW), "syscall");
    open_flow(strcmp(arguments[1], "tcp") == 0 ? SOCK_STREAM : SOCK_DGRAM);
    for (int trip = 0; trip < WARM_UP; trip++) {
        exchange();
        usleep(100);
    }
    void *model = dlopen("libibverbs.so.1", RTLD_NOW);
    hold = dlsym(model, "model_hold"), admit = dlsym(model, "model_admit");
    release = dlsym(model, "model_release");
    bool sends = strcmp(arguments[2], "send") == 0;
    for (long left = atol(arguments[3]); left > 0; left -= RUN)
        sends ? run_outward() : run_inward();

    double start = nanoseconds();
    for (int call = 0; call < BARE_CALLS; call++)
        unhooked(SYS_getppid);
    printf("%.0f\n", (nanoseconds() - start) / BARE_CALLS);
}
