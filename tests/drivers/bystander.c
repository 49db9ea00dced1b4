/* Traffic of the host's that no accelerated program has any part in. */
#include "support.h"

#include <netinet/ip.h>
#include <netinet/ip_icmp.h>

enum { GAP_MS = 20, LARGEST_MTU = 9000, MOST_PINGS = UINT16_MAX };

struct ping {
    struct icmphdr header;
    unsigned char bytes[LARGEST_MTU];
};

/* These live in the peer. */
static pthread_t thread;
static atomic_bool is_ending;
static int longest, sent, answered;

/* Every other one fills a frame. */
static int length_of(int number) { return number % 2 ? number * 131 % longest : longest; }

static void send_ping(int fd) {
    REQUIRE(sent < MOST_PINGS);
    struct ping ping = {.header = {.type = ICMP_ECHO, .un.echo.sequence = sent}};
    fill_pattern(ping.bytes, length_of(sent), sent);
    MUST(send(fd, &ping, sizeof ping.header + length_of(sent++), 0));
}

static void take_answer(int fd) {
    struct ping ping;
    int length = MUST(recv(fd, &ping, sizeof ping, 0)) - sizeof ping.header;
    int number = ping.header.un.echo.sequence;
    if (length != length_of(number) || !is_pattern(ping.bytes, length, number))
        fail("the bystander's ping %d came back damaged", number);
    answered++;
}

static void *keep_pinging(void *unused UNUSED) {
    int fd = MUST(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, IPPROTO_ICMP));
    struct address host = address_of(host_ip(IPV4), 0);
    MUST(connect(fd, &host.any, host.length));
    do {
        send_ping(fd);
        sleep_ms(GAP_MS);
        while (has_input_within(fd, 0))
            take_answer(fd);
    } while (!is_ending);
    while (answered < sent && has_input_within(fd, PATIENCE_MS))
        take_answer(fd);
    MUST(close(fd));
    return NULL;
}

static void start(int unused UNUSED, intptr_t mtu) {
    int groups = MUST(open("/proc/sys/net/ipv4/ping_group_range", O_WRONLY | O_CLOEXEC));
    MUST(write(groups, "0 0", 3));
    MUST(close(groups));
    longest = mtu - sizeof(struct iphdr) - sizeof(struct icmphdr);
    sent = answered = is_ending = 0;
    thread = start_thread(keep_pinging, NULL);
}

static void finish(int unused_fd UNUSED, intptr_t unused UNUSED) {
    is_ending = true;
    join_thread(thread);
    if (answered != sent)
        fail("the bystander got %d answers to %d pings", answered, sent);
    peer_answer(sent);
}

void start_bystander(int mtu) { peer_run((struct flow){0}, start, mtu); }

int finish_bystander(void) { return peer_run((struct flow){0}, finish, 0); }

/* suite.sh runs it without the shim beside other scenarios, until it closes the input. */
SCENARIO(bystander, 0) {
    const char *nic = setting("RING_INTERFACE");
    long changes = link_number(nic, "carrier_changes");
    start_bystander(link_number(nic, "mtu"));
    note("started");
    REQUIRE(read(STDIN_FILENO, &(char){0}, 1) == 0);
    int pings = finish_bystander();
    changes = link_number(nic, "carrier_changes") - changes;
    note("measured: a bystander's %d pings all came back; %ld changes of carrier", pings, changes);
    REQUIRE(changes == 0);
}
