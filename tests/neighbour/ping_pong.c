/* Two threads take turns at a variable, ordered by nothing but their connection.
 * usage: ping_pong [LIBRARY FUNCTION], to read through that function of a deeply bound library. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROUNDS = 20000 };

static typeof(read) *receive = read;
static int ends[2], turns;

static void check(int holds) {
    if (!holds)
        abort();
}

/* The program's own wrapper, which has to find something other than itself in libc. */
int listen(int fd, int backlog) {
    typeof(listen) *real = dlsym(dlopen("libc.so.6", RTLD_NOW), "listen");
    check(real != listen);
    return real(fd, backlog);
}

static void *answer(void *unused) {
    for (char byte; read(ends[1], &byte, 1) == 1; check(write(ends[1], &byte, 1) == 1))
        turns++;
    return unused;
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, &address, length) && !listen(listener, 1) &&
          !getsockname(listener, &address, &length) && !connect(ends[0], &address, length));
    ends[1] = accept(listener, NULL, NULL);
    pthread_t thread;
    check(!pthread_create(&thread, NULL, answer, NULL));
    for (int round = 0; round < ROUNDS; round++) {
        char byte = round;
        if (round == 100 && argc == 3)
            receive = dlsym(dlopen(argv[1], RTLD_NOW | RTLD_DEEPBIND), argv[2]);
        check(write(ends[0], &byte, 1) == 1 && receive(ends[0], &byte, 1) == 1);
        turns++;
    }
    check(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 10) == 0);
    close(ends[0]);
    pthread_join(thread, NULL);
    printf("%d turns\n", turns);
}
