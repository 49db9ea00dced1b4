/* Workers that each serve a connection on one interface. */
#include "support.h"

enum { WORKERS = 4, ROUNDS = 16 };

struct worker {
    pid_t pid;
    struct flow flow;
};

static struct worker workers[WORKERS];
/* The one that the peer leaves out. */
static const struct worker *absent;

static void start_worker(struct worker *worker) {
    worker->flow = open_flow();
    if ((worker->pid = MUST(fork())) == 0) {
        char bytes[64];
        for (long length; (length = MUST(read(worker->flow.fd, bytes, sizeof bytes)));)
            REQUIRE(write(worker->flow.fd, bytes, length) == length);
        exit(0);
    }
    MUST(close(worker->flow.fd));
}

static void ask(int fd, intptr_t unused UNUSED) {
    for (int round = 0, answer[2]; round < ROUNDS; round++) {
        REQUIRE(write(fd, (int[]){fd, round}, sizeof answer) == sizeof answer);
        REQUIRE(recv(fd, answer, sizeof answer, MSG_WAITALL) == sizeof answer);
        REQUIRE(answer[0] == fd && answer[1] == round);
    }
}

static void ask_each(struct flow unused UNUSED) {
    for (int i = 0; i < WORKERS; i++)
        if (&workers[i] != absent)
            peer_run(workers[i].flow, ask, 0);
}

SCENARIO(workers_come_stop_and_die, NICS | XDP_FOUR_QUEUES | DRIVERS) {
    for (int i = 0; i < WORKERS; i++)
        start_worker(&workers[i]);
    warm_up_by(ask_each, workers[0].flow);
    long id = xdp_program_id();

    absent = &workers[1];
    stop_process(absent->pid);
    warm_up_by(ask_each, workers[0].flow);
    MUST(kill(absent->pid, SIGCONT));

    absent = &workers[2];
    ask_each(workers[0].flow);
    MUST(kill(absent->pid, SIGKILL));
    MUST(waitpid(absent->pid, NULL, 0));
    peer_run(absent->flow, read_once, 0);
    start_worker(&workers[2]);
    absent = NULL;
    warm_up_by(ask_each, workers[0].flow);
    REQUIRE(xdp_program_id() == id);
    for (int i = 0; i < WORKERS; i++) {
        peer_run(workers[i].flow, close_socket, 0);
        await_child(workers[i].pid);
    }
}
