/* Blocking reads whose bytes keep coming a millisecond or two late: too late for a spin, and soon
 * enough for the lightest kind of sleep. */
#include "../support/scenario.h"

enum { DOTS = 30 };

static void drip(int fd, intptr_t gap_ms) {
    for (int i = 0; i < DOTS; i++) {
        sleep_ms(gap_ms);
        MUST(send(fd, ".", 1, 0));
    }
}

static void read_drips(int fd) {
    char byte;
    for (int i = 0; i < DOTS; i++)
        REQUIRE(read(fd, &byte, 1) == 1 && byte == '.');
}

SCENARIO(signal_ends_a_wait_that_follows_short_ones, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, drip, 1);
    read_drips(flow.fd);
    on_signal(SIGALRM, count_signal, 0);
    tick_every(2000);
    read_once(flow.fd, 0);
    tick_every(0);
    peer_join();
    expect_on_ring(flow);
}

static void drip_and_close(int fd, intptr_t gap_ms) {
    drip(fd, gap_ms);
    sleep_ms(gap_ms);
    close_socket(fd, 0);
}

SCENARIO(close_ends_a_wait_that_follows_short_ones, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_start(flow, drip_and_close, 1);
    read_drips(flow.fd);
    read_once(flow.fd, 0);
    peer_join();
}

static void drip_around_a_raw_write(int fd, intptr_t gap_ms) {
    drip(fd, gap_ms);
    MUST(raw_write(fd, "R", 1));
    for (int left = PATIENCE_MS; poll(&(struct pollfd){fd, POLLIN, 0}, 1, gap_ms) == 0; left--) {
        REQUIRE(left > 0);
        send(fd, "-", 1, MSG_NOSIGNAL);
    }
}

/* Its place among the ring's bytes is unknown, so a reset may come instead. */
SCENARIO(raw_write_is_noticed_while_the_ring_stays_busy, LOOPBACK) {
    struct flow flow = borrowed_flow();
    peer_start(flow, drip_around_a_raw_write, 2);
    char byte, before = '.';
    long result;
    while ((result = read(flow.fd, &byte, 1)) == 1 && byte != 'R')
        before = byte;
    REQUIRE(result == 1 ? before == '.' : errno == ECONNRESET);
    send(flow.fd, "enough", 6, MSG_NOSIGNAL);
    peer_join();
}
