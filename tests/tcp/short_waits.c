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
    for (int left = 10; poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 0; left--) {
        REQUIRE(left > 0);
        drip(fd, gap_ms);
    }
}

SCENARIO(raw_write_arrives_while_the_ring_stays_busy, LOOPBACK) {
    struct flow flow = borrowed_flow();
    peer_start(flow, drip_around_a_raw_write, 2);
    char byte;
    do
        REQUIRE(read(flow.fd, &byte, 1) == 1);
    while (byte == '.');
    note("%c", byte);
    send_text(flow.fd, (intptr_t) "enough");
    peer_join();
}
