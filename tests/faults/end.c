/* One end of a trial: its connections, and the script that the leader takes each through. */
#include "faults.h"

#include <arpa/inet.h>
#include <math.h>
#include <netinet/tcp.h>
#include <time.h>

/* So many sends in a row that the kernel has not seen show that the flow is borrowed. */
#define PROOF 8
#define SENDS_ON_RING 24
/* A struck process may never borrow again. */
#define SENDS_AFTER_BLOW 60
/* The service thread takes two rounds of 5 ms to find a ring neglected. */
#define PAUSE_US 12000
/* Keeps a soak's share of a core small. */
#define SOAK_IDLENESS 45

static unsigned sends_in_phase, streak;

static unsigned char byte_at(enum role sender, uint64_t offset) {
    return ((offset + 1 + sender * 0x5555) * 0x9E3779B97F4A7C15) >> 56;
}

void fill(unsigned char *bytes, size_t len, enum role sender, uint64_t offset) {
    for (size_t at = 0; at < len; at++)
        bytes[at] = byte_at(sender, offset + at);
}

void check(const unsigned char *bytes, size_t len, enum role sender, uint64_t offset) {
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != byte_at(sender, offset + at))
            fail("byte %lu is wrong", offset + at);
}

void pause_sometimes(uint64_t *random) {
    bool is_on_ring = ledger->phase == ON_RING || ledger->phase == ON_RING_AGAIN;
    if (ledger->plan.has_pauses && is_on_ring && !ledger->is_struck && below(random, 8) == 0)
        usleep(PAUSE_US);
}

static void enter(enum phase phase) {
    ledger->phase = phase;
    sends_in_phase = streak = 0;
}

/* Setting these options gives a stream and a datagram socket back, and their default values let
 * them be borrowed again. */
static void force_give_back(int fd) {
    enter(GIVING_BACK);
    before_call();
    MUST(setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int)));
    MUST(setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &(int){0}, sizeof(int)));
    after_call();
    enter(BORROWING_AGAIN);
}

bool advance_script(int fd, bool was_on_ring) {
    enum phase phase = ledger->phase;
    bool is_borrowing = phase == BORROWING || phase == BORROWING_AGAIN;
    sends_in_phase++;
    streak = was_on_ring ? streak + 1 : 0;
    ledger->borrows += is_borrowing && streak == PROOF;
    if (is_borrowing ? streak == PROOF || (ledger->is_struck && sends_in_phase > SENDS_AFTER_BLOW)
                     : sends_in_phase > SENDS_ON_RING) {
        if (phase == ON_RING)
            force_give_back(fd);
        else
            enter(phase + 1);
    }
    return ledger->phase != CLOSING;
}

static struct sockaddr_in follower_address(void) {
    return (struct sockaddr_in){
        .sin_family = AF_INET,
        .sin_port = htons(ledger->port),
        .sin_addr.s_addr = inet_addr(is_local() && !is_bridged() ? "127.0.0.1" : "10.9.0.2")};
}

static int open_socket(void) {
    bool is_stream = ledger->plan.style != DATAGRAMS;
    int fd = MUST(socket(AF_INET, is_stream ? SOCK_STREAM : SOCK_DGRAM, 0));
    if (is_stream)
        MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    return fd;
}

static void exchange(int fd, enum role role, uint64_t *random) {
    struct account *own = &ledger->accounts[role];
    own->sent = own->received = own->saw_end_of_file = 0;
    (ledger->plan.style == DATAGRAMS ? exchange_datagrams : exchange_stream)(fd, role, random);
    before_call();
    MUST(close(fd));
    after_call();
    if (ledger->plan.is_soak && !own->saw_end_of_file)
        fail("a connection ended with %s", strerror(own->error));
}

static void follow(uint64_t *random) {
    struct sockaddr_in address = follower_address();
    int listener = open_socket();
    MUST(bind(listener, (void *)&address, sizeof address));
    MUST(getsockname(listener, (void *)&address, &(socklen_t){sizeof address}));
    if (ledger->plan.style == DATAGRAMS) {
        ledger->port = ntohs(address.sin_port);
        return exchange(listener, FOLLOWER, random);
    }
    MUST(listen(listener, 1));
    ledger->port = ntohs(address.sin_port);
    for (bool is_last = false; !is_last;) {
        int fd = MUST(accept(listener, NULL, NULL));
        is_last = !ledger->plan.is_soak || ledger->must_finish;
        ledger->accounts[FOLLOWER].is_resting = false;
        exchange(fd, FOLLOWER, random);
        ledger->accounts[FOLLOWER].is_resting = true;
    }
}

static double processor_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

static void lead(uint64_t *random) {
    AWAIT(ledger->port != 0, "the follower to listen");
    for (bool is_last = false; !is_last; ledger->connections++) {
        double used = processor_seconds();
        struct sockaddr_in address = follower_address();
        int fd = open_socket();
        is_last = !ledger->plan.is_soak || ledger->must_finish;
        enter(BORROWING);
        if (connect(fd, (void *)&address, sizeof address) == -1) {
            ledger->accounts[LEADER].error = errno;
            return;
        }
        exchange(fd, LEADER, random);
        if (is_last)
            continue;
        usleep(fmin(0.5, SOAK_IDLENESS * (processor_seconds() - used)) * 1e6);
        if (ledger->must_rest) {
            ledger->accounts[LEADER].is_resting = true;
            AWAIT(!ledger->must_rest, "the supervisor");
            ledger->accounts[LEADER].is_resting = false;
        }
    }
}

void run_end(enum role role) {
    uint64_t random = 2 * ledger->plan.seed + role;
    prepare_blow(role);
    (role == LEADER ? lead : follow)(&random);
    strike_at_last();
}
