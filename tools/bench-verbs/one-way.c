/* Sends or receives 64-byte messages. The host's calls come in runs while the model NIC holds its
 * wire, and each has one frame to post or one completion to take.
 * Prints when they began and ended, as `perf script --time` takes it.
 * usage: one-way tcp|udp send|recv MESSAGES */
#include "flow.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

enum { RUN = 200 };

static void (*hold)(void), (*admit)(void), (*release)(void);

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

int main(int count, char **arguments) {
    if (count != 4)
        errx(2, "usage: one-way tcp|udp send|recv MESSAGES");
    borrow_flow(arguments[1]);
    void *model = dlopen("libibverbs.so.1", RTLD_NOW);
    hold = dlsym(model, "model_hold"), admit = dlsym(model, "model_admit");
    release = dlsym(model, "model_release");
    bool sends = strcmp(arguments[2], "send") == 0;
    double start = seconds();
    for (long left = atol(arguments[3]); left > 0; left -= RUN)
        sends ? run_outward() : run_inward();
    printf("%.6f,%.6f\n", start, seconds());
}
