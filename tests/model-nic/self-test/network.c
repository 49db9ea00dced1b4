#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <netpacket/packet.h>
#include <poll.h>
#include <sched.h>

#include "support.h"

static int host, peer;

static int new_namespace(void) {
    CHECK(unshare(CLONE_NEWNET) == 0);
    return open("/proc/self/ns/net", O_RDONLY);
}

static void enter(int namespace) { CHECK(setns(namespace, CLONE_NEWNET) == 0); }

static void run_on_peer(const char *command) {
    enter(peer);
    CHECK(system(command) == 0);
    enter(host);
}

/* A link that has just come up drops frames until the kernel has started its queues. */
static void await_network(void) {
    run_on_peer(
        "timeout 20 sh -c 'until ip link show far | grep -q state.UP; do sleep 0.01; done'");
}

/* The neighbours are fixed, so that a datagram has arrived when its send returns. */
void create_network(void) {
    peer = new_namespace();
    host = new_namespace();
    char command[256];
    snprintf(command, sizeof command,
             "ip link add near address 2:0:0:0:0:1 type veth peer name far address 2:0:0:0:0:2 "
             "netns /proc/self/fd/%d",
             peer);
    CHECK(system(command) == 0);
    CHECK(system("ip address add " NEAR "/24 dev near && ip link set near up") == 0);
    run_on_peer("ip address add " FAR "/24 dev far && ip address add fd00::2/64 dev far nodad && "
                "ip link set far up && ip neighbour add " NEAR " lladdr 2:0:0:0:0:1 dev far && "
                "ip neighbour add " NEAR6 " lladdr 2:0:0:0:0:1 dev far");
    await_network();
}

static int bound_socket(int family, int port) {
    /* The port is at the same place in both families, and the rest is the wildcard. */
    struct sockaddr_in6 any = {.sin6_family = family, .sin6_port = htons(port)};
    int fd = socket(family, SOCK_DGRAM, 0);
    CHECK(bind(fd, (struct sockaddr *)&any, sizeof any) == 0);
    return fd;
}

int kernel_socket(void) { return bound_socket(AF_INET, PORT); }

int peer_socket(const char *address) {
    struct addrinfo *target, hints = {.ai_flags = AI_NUMERICHOST};
    CHECK(getaddrinfo(address, NULL, &hints, &target) == 0);
    ((struct sockaddr_in *)target->ai_addr)->sin_port = htons(PORT);
    enter(peer);
    int fd = bound_socket(target->ai_family, PEER_PORT);
    enter(host);
    CHECK(connect(fd, target->ai_addr, target->ai_addrlen) == 0);
    freeaddrinfo(target);
    return fd;
}

void peer_sends_frame(const void *frame, size_t length) {
    enter(peer);
    struct sockaddr_ll far = {.sll_family = AF_PACKET, .sll_ifindex = if_nametoindex("far")};
    int fd = socket(AF_PACKET, SOCK_RAW, 0);
    enter(host);
    CHECK(sendto(fd, frame, length, 0, (struct sockaddr *)&far, sizeof far) > 0);
    close(fd);
}

bool is_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

size_t write_frame(uint8_t *frame, bool is_to_peer) {
    static const uint8_t macs[2][12] = {{NEAR_MAC, FAR_MAC}, {FAR_MAC, NEAR_MAC}};
    static const uint8_t type_and_ip[] = {8, 0, 0x45, 0, 0, 32, 0, 0, 0, 0, 64, IPPROTO_UDP, 0, 0};
    in_addr_t addresses[] = {inet_addr(is_to_peer ? NEAR : FAR),
                             inet_addr(is_to_peer ? FAR : NEAR)};
    uint16_t udp[] = {htons(is_to_peer ? PORT : PEER_PORT), htons(is_to_peer ? PEER_PORT : PORT),
                      htons(12), 0};
    uint8_t *end = mempcpy(frame, macs[is_to_peer], sizeof *macs);
    end = mempcpy(end, type_and_ip, sizeof type_and_ip);
    end = mempcpy(end, addresses, sizeof addresses);
    end = mempcpy(end, udp, sizeof udp);
    return (uint8_t *)mempcpy(end, "data", 4) - frame;
}

long reported(const char *count) {
    FILE *report = fopen(getenv("MODEL_NIC_REPORT"), "r");
    char name[64];
    long value;
    do
        CHECK(report && fscanf(report, "%63s %ld", name, &value) == 2);
    while (strcmp(name, count) != 0);
    fclose(report);
    return value;
}

void send_number(int peer, uint32_t number) { CHECK(send(peer, &number, 4, 0) == 4); }

uint32_t number_from(int fd) {
    uint32_t number;
    CHECK(is_readable(fd, PATIENCE_MS) && recv(fd, &number, 4, 0) == 4);
    return number;
}
