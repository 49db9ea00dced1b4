/* More threads wait for a flow each than there are doorbells to spare. */
#include "../support/scenario.h"

enum { CROWD = 48 };

static struct flow crowd[CROWD];
static struct job jobs[CROWD];
static pthread_t threads[CROWD];

static void read_a_byte(int fd, intptr_t unused UNUSED) { REQUIRE(read(fd, &(char){0}, 1) == 1); }

static void poll_and_read(int fd, intptr_t unused UNUSED) {
    REQUIRE(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1) == 1);
    read_a_byte(fd, 0);
}

static void write_a_byte(int fd, intptr_t unused UNUSED) { REQUIRE(write(fd, "b", 1) == 1); }

static void write_unseen(int fd, intptr_t unused UNUSED) { REQUIRE(raw_write(fd, "u", 1) == 1); }

/* The last to fall asleep do so on a futex, which shows nothing of the kernel socket. */
SCENARIO(crowd_of_sleepers_misses_nothing, LOCAL | ONE_NAMESPACE) {
    for (int i = 0; i < CROWD; i++)
        crowd[i] = borrowed_flow();
    struct flow spare = borrowed_flow();
    int before = count_open_descriptors();
    for (int i = 0; i < CROWD; i++) {
        jobs[i] = (struct job){i % 2 ? read_a_byte : poll_and_read, crowd[i].fd, 0, 0};
        threads[i] = start_blocked(&jobs[i]);
    }
    REQUIRE(count_open_descriptors() < before + CROWD - 8);

    set_timeout(spare.fd, SO_RCVTIMEO, 50);
    read_once(spare.fd, 0);
    SHOW(poll(&(struct pollfd){spare.fd, POLLIN, 0}, 1, 50));
    set_timeout(spare.fd, SO_RCVTIMEO, 0);
    jump_out_of(read_a_byte, spare.fd);
    peer_start(spare, close_later, 0);
    read_once(spare.fd, 0);
    peer_join();

    MUST(pthread_cancel(threads[CROWD - 1]));
    SHOW(join_thread(threads[CROWD - 1]) == PTHREAD_CANCELED);
    for (int i = CROWD - 2; i >= 0; i--) {
        long start = now_ms();
        peer_run(crowd[i], i % 4 < 2 ? write_a_byte : write_unseen, 0);
        join_thread(threads[i]);
        /* Not by the sleep's own limit. */
        REQUIRE(now_ms() - start < PATIENCE_MS / 2);
    }
}
