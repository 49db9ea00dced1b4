/* A gateway with a feed beside it, on the host that ring-hosts.sh made. It counts the system calls
 * and page faults inside its data calls, times round trips, and then joins many groups.
 * usage: desk TRACEPOINT ROUND_TRIPS SILENCE_SECONDS, or desk --exchange in the peer's namespace */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <linux/perf_event.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <sockaccel.h>

enum { MESSAGE = 64, PORT = 7000, FEED_EVERY = 100, JOIN_EVERY = 1000, GROUPS = 200 };
enum { SEND, RECEIVE, MOST_CALLS = 64 };

static char message[MESSAGE];
static int tracepoint = -1;
/* How many data calls of each kind made that many system calls. */
static long counts[2][MOST_CALLS + 1];

static long must(long result) {
    if (result < 0)
        err(1, "a call failed");
    return result;
}

static long now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void pin(int cpu) {
    cpu_set_t cpus = {0};
    CPU_SET(cpu, &cpus);
    must(sched_setaffinity(0, sizeof cpus, &cpus));
}

static struct sockaddr_in address(in_addr_t ip, int port) {
    return (struct sockaddr_in){AF_INET, htons(port), {ip}, {0}};
}

static in_addr_t group(int number) { return htonl(0xef090001 + number); }

static void set_membership(int fd, int option, int number) {
    struct ip_mreqn request = {{group(number)}, {0}, if_nametoindex(getenv("RING_INTERFACE"))};
    must(setsockopt(fd, SOL_IP, option, &request, sizeof request));
}

static int member(int number) {
    struct sockaddr_in local = address(INADDR_ANY, PORT + number);
    int fd = must(socket(AF_INET, SOCK_DGRAM, 0));
    must(bind(fd, &local, sizeof local));
    set_membership(fd, IP_ADD_MEMBERSHIP, number);
    return fd;
}

static int exchange(void) {
    struct sockaddr_in own = address(inet_addr("10.9.0.2"), PORT), to = address(group(0), PORT);
    int listener = must(socket(AF_INET, SOCK_STREAM, 0)), feed = socket(AF_INET, SOCK_DGRAM, 0);
    must(bind(listener, &own, sizeof own) | bind(feed, &own, sizeof own) | listen(listener, 1));
    puts("listening");
    fflush(stdout);
    int fd = must(accept(listener, NULL, NULL));
    pin(0);
    for (long orders = 0, length; (length = recv(fd, message, MESSAGE, MSG_DONTWAIT));) {
        if (length > 0 && ++orders % FEED_EVERY == 0)
            must(sendto(feed, message, MESSAGE, 0, &to, sizeof to));
        if (length > 0)
            must(send(fd, message, MESSAGE, 0));
    }
    return 0;
}

static long system_calls(void) {
    long count = 0;
    if (tracepoint >= 0)
        must(read(tracepoint, &count, sizeof count));
    return count;
}

static long data_call(int kind, int fd) {
    long before = system_calls();
    long length = kind == SEND ? must(send(fd, message, MESSAGE, 0))
                               : recv(fd, message, MESSAGE, MSG_DONTWAIT);
    long made = system_calls() - before - (tracepoint >= 0);
    counts[kind][made < MOST_CALLS ? made : MOST_CALLS]++;
    return length;
}

static void print_counts(const char *title) {
    printf("%s, as system calls: data calls\n", title);
    for (int kind = SEND; kind <= RECEIVE; kind++) {
        printf("  %-9s", kind == SEND ? "sends" : "receives");
        for (int made = 0; made <= MOST_CALLS; counts[kind][made++] = 0)
            if (counts[kind][made])
                printf(" %d: %ld ", made, counts[kind][made]);
        puts("");
    }
}

static long round_trip(int fd) {
    long start = now_ns(CLOCK_MONOTONIC);
    data_call(SEND, fd);
    while (data_call(RECEIVE, fd) < 0)
        ;
    return now_ns(CLOCK_MONOTONIC) - start;
}

static void trade(int fd, int feed, long *times, long count) {
    static int changes;
    for (long trip = 0; trip < count; trip++) {
        times[trip] = round_trip(fd);
        data_call(RECEIVE, feed);
        if (trip % JOIN_EVERY == 0)
            set_membership(feed, changes++ % 2 ? IP_DROP_MEMBERSHIP : IP_ADD_MEMBERSHIP, 1);
    }
}

static long page_faults(void) {
    struct rusage usage;
    must(getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_minflt + usage.ru_majflt;
}

static int compare(const void *a, const void *b) {
    return (*(long *)a > *(long *)b) - (*(long *)a < *(long *)b);
}

static void await_ring(int fd) {
    if (sockaccel_await_ring(fd, 10000) < 0 && errno != ENOSYS)
        err(1, "no ring");
}

static void join_many(void) {
    int fds[GROUPS];
    for (int i = 0; i < GROUPS; i++)
        fds[i] = member(2 + i);
    long joined = now_ns(CLOCK_MONOTONIC);
    struct sockaccel_status status;
    for (int i = 0; i < GROUPS; i++)
        while (sockaccel_get_status(fds[i], &status) == 0 && !status.on_ring)
            if (usleep(200), now_ns(CLOCK_MONOTONIC) - joined > 10e9)
                errx(1, "no ring: %s", status.reason);
    long waited = now_ns(CLOCK_MONOTONIC) - joined;
    sleep(1);
    long ours = now_ns(CLOCK_THREAD_CPUTIME_ID) - now_ns(CLOCK_PROCESS_CPUTIME_ID);
    sleep(3);
    ours += now_ns(CLOCK_PROCESS_CPUTIME_ID) - now_ns(CLOCK_THREAD_CPUTIME_ID);
    printf("%d groups: on the ring %.1f ms after the last join; our thread then takes %.2f%% of a "
           "core\n",
           GROUPS, waited / 1e6, ours / 3e7);
}

int main(int argc, char **argv) {
    if (argc != 4)
        return exchange();
    long count = atol(argv[2]), *times = calloc(count, sizeof *times);
    struct perf_event_attr event = {PERF_TYPE_TRACEPOINT, sizeof event, .config = atol(argv[1])};
    struct sockaddr_in far = address(inet_addr("10.9.0.2"), PORT);
    pin(1);
    must(mlockall(MCL_CURRENT | MCL_FUTURE));
    int fd = must(socket(AF_INET, SOCK_STREAM, 0)), feed = member(0);
    must(connect(fd, &far, sizeof far));
    await_ring(fd);
    await_ring(feed);

    tracepoint = must(syscall(SYS_perf_event_open, &event, 0, -1, -1, 0));
    round_trip(fd);
    print_counts("The first order");
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, 1000 * atoi(argv[3]));
    round_trip(fd);
    print_counts("An order after the silence");
    trade(fd, feed, times, count);
    print_counts("Round trips beside a feed");

    must(close(tracepoint));
    tracepoint = -1;
    long faults = page_faults();
    trade(fd, feed, times, count);
    faults = page_faults() - faults;
    qsort(times, count, sizeof *times, compare);
    double median = times[count / 2] / 1e3, tail = times[count - count / 1000 - 1] / 1e3;
    printf("The same, uncounted: median %.2f us, p99.9 %.2f us (%.1fx), %ld page faults\n", median,
           tail, tail / median, faults);
    must(close(fd));
    join_many();
}
