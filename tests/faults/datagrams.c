/* The follower echoes numbered datagrams. One may be lost to a fault, but none may be wrong or
 * doubled, and the exchange has to go on. */
#include "faults.h"

#include <poll.h>

#define RESEND_MS 50

static struct {
    uint64_t number;
    unsigned char bytes[1000];
} datagram;

static size_t length_of(uint64_t number) { return number * 37 % sizeof datagram.bytes; }

/* Returns false if nothing has come for a while. */
static bool receive(int fd, struct account *own, struct sockaddr_storage *source) {
    if (MUST(poll(&(struct pollfd){fd, POLLIN, 0}, 1, RESEND_MS)) == 0)
        return false;
    before_call();
    ssize_t len = recvfrom(fd, &datagram, sizeof datagram, MSG_DONTWAIT, (void *)source,
                           &(socklen_t){sizeof *source});
    after_call();
    if (len == -1 && (errno == EAGAIN || errno == ECONNREFUSED))
        return false;
    if ((size_t)MUST(len) != sizeof datagram.number + length_of(datagram.number))
        fail("datagram %lu has %zd bytes", datagram.number, len);
    check(datagram.bytes, length_of(datagram.number), LEADER, datagram.number);
    if (datagram.number == own->received)
        fail("datagram %lu came twice", datagram.number);
    own->received = datagram.number;
    return true;
}

static void transmit(int fd, const struct sockaddr_storage *destination) {
    size_t len = sizeof datagram.number + length_of(datagram.number);
    before_call();
    ssize_t sent =
        sendto(fd, &datagram, len, 0, (void *)destination, destination ? sizeof *destination : 0);
    after_call();
    if (sent == -1 && errno != ECONNREFUSED && !(errno == ENOBUFS && ledger->plan.is_panic))
        fail("sendto: %m");
}

/* The namespace's count of datagrams that its kernel has received and sent. */
static unsigned long kernel_datagrams(void) {
    char line[512];
    unsigned long in = 0, out = 0;
    FILE *table = fopen("/proc/net/snmp", "r");
    while (table && fgets(line, sizeof line, table))
        sscanf(line, "Udp: %lu %*u %*u %lu", &in, &out);
    if (table)
        fclose(table);
    return in + out;
}

void exchange_datagrams(int fd, enum role role, uint64_t *random) {
    struct account *own = &ledger->accounts[role];
    struct sockaddr_storage source;
    while (role == FOLLOWER && ledger->phase != CLOSING)
        if (receive(fd, own, &source))
            transmit(fd, &source);
    for (unsigned long before = 0, now; role == LEADER; before = now) {
        datagram.number = ++own->sent;
        fill(datagram.bytes, length_of(datagram.number), LEADER, datagram.number);
        pause_sometimes(random);
        transmit(fd, NULL);
        while (receive(fd, own, &source) && own->received != own->sent)
            ;
        now = kernel_datagrams();
        if (own->received == own->sent && !advance_script(fd, now == before))
            break;
    }
    own->saw_end_of_file = true;
}
