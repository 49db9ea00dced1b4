/* The echo program of README.md, with a thread for each connection. Link it with a with_*.c. */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "transport.h"

enum { CONNECTIONS = 4, ROUNDS = 2000, LONGEST = 100000, PERIOD = 251 };

static struct sockaddr_in address = {.sin_family = AF_INET};
static char pattern[LONGEST + PERIOD];

static ssize_t must(ssize_t result, const char *call) {
    if (result < 0)
        err(1, "%s", call);
    return result;
}

static int open_socket(void) {
    int fd = must(socket(AF_INET, SOCK_STREAM, 0), "socket");
    must(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "setsockopt");
    return fd;
}

static pthread_t start(void *(*run)(void *), intptr_t argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, (void *)argument) != 0)
        errx(1, "cannot start a thread");
    return thread;
}

static void send_all(int fd, const char *bytes, size_t length) {
    for (size_t sent = 0; sent < length;)
        sent += must(send_some(fd, bytes + sent, length - sent), "send");
}

static void *echo(void *argument) {
    int fd = (intptr_t)argument;
    char buffer[65536];
    for (size_t length; (length = must(receive_some(fd, buffer, sizeof buffer), "receive")) > 0;)
        send_all(fd, buffer, length);
    close(fd);
    return NULL;
}

static void serve(void) {
    int listener = open_socket();
    must(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), "setsockopt");
    must(bind(listener, (struct sockaddr *)&address, sizeof address), "bind");
    must(listen(listener, CONNECTIONS), "listen");
    for (;;)
        pthread_detach(start(echo, must(accept(listener, NULL, NULL), "accept")));
}

static void *converse(void *argument) {
    int fd = (intptr_t)argument;
    char echoed[LONGEST];
    must(connect(fd, (struct sockaddr *)&address, sizeof address), "connect");
    for (int round = 0; round < ROUNDS; round++) {
        size_t length = round % 100 == 99 ? LONGEST : 1 + round * round % 4096;
        const char *sent = pattern + round % PERIOD;
        send_all(fd, sent, length);
        for (size_t received = 0, piece; received < length; received += piece)
            if ((piece = must(receive_some(fd, echoed + received, length - received), "receive")) ==
                0)
                errx(1, "end of file in round %d", round);
        if (memcmp(sent, echoed, length) != 0)
            errx(1, "round %d differs", round);
    }
    must(shutdown(fd, SHUT_WR), "shutdown");
    if (receive_some(fd, echoed, 1) != 0)
        errx(1, "no end of file after the last echo");
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 3)
        errx(2, "usage: echo server|client PORT");
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = htons(atoi(arguments[2]));
    if (strcmp(arguments[1], "server") == 0)
        serve();

    for (size_t index = 0; index < sizeof pattern; index++)
        pattern[index] = index % PERIOD;
    pthread_t threads[CONNECTIONS];
    for (int index = 0; index < CONNECTIONS; index++)
        threads[index] = start(converse, open_socket());
    for (int index = 0; index < CONNECTIONS; index++)
        pthread_join(threads[index], NULL);
    printf("%d echoes\n", CONNECTIONS * ROUNDS);
}
