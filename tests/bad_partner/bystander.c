/* The victim's honest client, and the checks that the victim is well. */
#include "mock.h"

enum { ROUNDS = 16, QUIET_MS = 50, QUIET_CPU_NS = 500000 };

const char secret[] = "the bystander's secret";

static struct flow stream, datagrams;

static void connect_from(int port, intptr_t type) {
    struct sockaddr_in local = loopback_port(port), remote = loopback_port(VICTIM_PORT);
    int fd = MUST(socket(AF_INET, type, 0));
    MUST(bind(fd, (struct sockaddr *)&local, sizeof local));
    MUST(connect(fd, (struct sockaddr *)&remote, sizeof remote));
    peer_answer(fd);
}

struct flow bystander_flow(int type, int port) {
    return (struct flow){-1, peer_run((struct flow){-1, port}, connect_from, type)};
}

void tell_secrets(int fd, intptr_t unused UNUSED) {
    for (int round = 0; round < ROUNDS; round++) {
        char answer[sizeof secret];
        REQUIRE(write(fd, secret, sizeof secret) == sizeof secret);
        await_events(fd, POLLIN);
        REQUIRE(recv(fd, answer, sizeof answer, MSG_WAITALL) == sizeof answer);
        REQUIRE(memcmp(answer, secret, sizeof secret) == 0);
    }
}

/* Whatever the kernel carries on loopback is a packet there. */
static long kernel_packets(void) {
    FILE *file = fopen("/proc/net/dev", "re");
    long packets = -1;
    for (char line[256]; file && fgets(line, sizeof line, file);)
        sscanf(line, " lo: %*d %ld", &packets);
    REQUIRE(packets > 0 && fclose(file) == 0);
    return packets;
}

void expect_bystander_on_ring(struct flow flow) {
    for (long deadline = now_ms() + 2 * PATIENCE_MS; now_ms() < deadline;) {
        long before = kernel_packets();
        peer_run(flow, tell_secrets, 0);
        if (kernel_packets() == before)
            return;
    }
    fail("the bystander's flow is not on the ring");
}

void start_bystander(void) {
    expect_bystander_on_ring(stream = bystander_flow(SOCK_STREAM, 0));
    expect_bystander_on_ring(datagrams = bystander_flow(SOCK_DGRAM, 0));
}

static long victim_cpu_ns(void) {
    clockid_t clock;
    struct timespec used;
    REQUIRE(clock_getcpuclockid(victim, &clock) == 0);
    MUST(clock_gettime(clock, &used));
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

/* On a busy machine a thread that spins may get no time for a while, but it stays runnable. */
static bool is_victim_runnable(void) {
    char command[96];
    snprintf(command, sizeof command, "grep -qs '^State:.R' /proc/%d/task/*/status", victim);
    return system(command) == 0;
}

static void expect_victim_asleep(void) {
    for (long deadline = now_ms() + PATIENCE_MS; now_ms() < deadline;) {
        long before = victim_cpu_ns();
        sleep_ms(QUIET_MS);
        if (!is_victim_runnable() && victim_cpu_ns() - before < QUIET_CPU_NS)
            return;
    }
    fail("the victim spins");
}

void expect_unharmed(void) {
    expect_bystander_on_ring(stream);
    expect_bystander_on_ring(datagrams);
    expect_bystander_on_ring(bystander_flow(SOCK_STREAM, 0));
    expect_victim_asleep();
    REQUIRE(waitpid(victim, NULL, WNOHANG) == 0);
}
