/* What other threads and processes do while a give-back is under way. */
#include "../support/scenario.h"

#include <sys/prctl.h>

static atomic_bool is_done;

/* The timer slack stretches the give-back's first pause. */
static void *raise_low_mark_slowly(void *fd) {
    MUST(prctl(PR_SET_TIMERSLACK, 300000000));
    set_option((intptr_t)fd, SOL_SOCKET, SO_RCVLOWAT, 2);
    is_done = true;
    return NULL;
}

static void send_pair(int fd, intptr_t unused UNUSED) { REQUIRE(write(fd, "ab", 2) == 2); }

static void receive_pair(int fd, intptr_t unused UNUSED) {
    REQUIRE(recv(fd, (char[2]){0}, 2, MSG_WAITALL) == 2);
}

SCENARIO(flow_gets_busy_again_before_a_give_back_returns, LOCAL) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "unread");
    pthread_t thread = start_thread(raise_low_mark_slowly, (void *)(intptr_t)flow.fd);
    sleep_ms(NAP_MS);
    receive_text(flow.fd, 6);
    while (!is_done) {
        peer_run(flow, send_pair, 0);
        receive_pair(flow.fd, 0);
    }
    join_thread(thread);
    peer_sends(flow, "x");
    SHOW(poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, NAP_MS));
}

enum { ROUNDS = 3000 };

static void leave_a_child_to_answer(int fd, intptr_t unused UNUSED) {
    if (MUST(fork()) > 0)
        return;
    alarm(PATIENCE_MS / 1000);
    for (pid_t parent = getppid(); getppid() == parent;)
        sleep_ms(1);
    sleep_ms(NAP_MS);
    for (int round = 0; round < ROUNDS; round++) {
        receive_pair(fd, 0);
        send_pair(fd, 0);
    }
    for (int piece = 0; piece < 2; piece++) {
        sleep_ms(NAP_MS);
        send_pair(fd, 0);
    }
    _exit(0);
}

/* Bytes that are unread at a death usually bring a reset. Here none comes. */
SCENARIO(child_carries_on_for_a_killed_peer, LOCAL) {
    struct flow flow = borrowed_flow();
    send_pair(flow.fd, 0);
    peer_run(flow, leave_a_child_to_answer, 0);
    sleep_ms(NAP_MS);
    peer_kill();
    for (int round = 1; round <= ROUNDS; round++) {
        receive_pair(flow.fd, 0);
        if (round < ROUNDS)
            send_pair(flow.fd, 0);
    }
    receive_text(flow.fd, 4);
}

SCENARIO(unread_bytes_stay_readable_while_they_are_taken_back, LOCAL) {
    for (int round = 0; round < 10; round++) {
        struct flow flow = borrowed_flow();
        int set = round % 2 ? set_of(flow.fd, EPOLLIN) : -1;
        peer_sends(flow, "x");
        expect_input_across_a_give_back(flow, set);
        read_once(flow.fd, 0);
    }
}
