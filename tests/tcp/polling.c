/* select and poll in all their forms, over borrowed and kernel descriptors together. */
#include "../support/scenario.h"

#include <sys/resource.h>

#include <sys/eventfd.h>
#include <sys/select.h>
#include <sys/timerfd.h>

int __poll_chk(struct pollfd *entries, nfds_t count, int timeout_ms, size_t room);
int __ppoll_chk(struct pollfd *entries, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t room);

/* Any of the calls, in the shape of poll. */
typedef int poll_form(struct pollfd *entries, nfds_t count, int timeout_ms);

#define TIMESPEC(ms) ((ms) < 0 ? NULL : &(struct timespec){(ms) / 1000, (ms) % 1000 * 1000000L})

static int by_ppoll(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return ppoll(entries, count, TIMESPEC(timeout_ms), NULL);
}

static int by_checked_poll(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return __poll_chk(entries, count, timeout_ms, count * sizeof *entries);
}

static int by_checked_ppoll(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return __ppoll_chk(entries, count, TIMESPEC(timeout_ms), NULL, count * sizeof *entries);
}

static int by_syscall(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return syscall(SYS_ppoll, entries, count, TIMESPEC(timeout_ms), NULL, 0);
}

static int through_sets(struct pollfd *entries, nfds_t count, int timeout_ms, bool is_pselect) {
    static const short meanings[] = {POLLIN, POLLOUT, POLLPRI};
    fd_set sets[3] = {0};
    for (nfds_t i = 0; i < count; i++)
        for (int set = 0; set < COUNT(sets); set++)
            if (entries[i].events & meanings[set])
                FD_SET(entries[i].fd, &sets[set]);
    struct timeval timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000};
    int result = is_pselect
                     ? pselect(64, sets, sets + 1, sets + 2, TIMESPEC(timeout_ms), NULL)
                     : select(64, sets, sets + 1, sets + 2, timeout_ms < 0 ? NULL : &timeout);
    for (nfds_t i = 0; i < count; i++) {
        entries[i].revents = 0;
        for (int set = 0; set < COUNT(sets); set++)
            entries[i].revents |= FD_ISSET(entries[i].fd, &sets[set]) ? meanings[set] : 0;
    }
    return result;
}

static int by_select(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return through_sets(entries, count, timeout_ms, false);
}

static int by_pselect(struct pollfd *entries, nfds_t count, int timeout_ms) {
    return through_sets(entries, count, timeout_ms, true);
}

static void note_poll(poll_form *wait, struct pollfd *entries, int count, int timeout_ms) {
    SHOW(wait(entries, count, timeout_ms));
    for (int i = 0; i < count; i++)
        if (entries[i].revents)
            note("  entry %d: %s", i, event_names(entries[i].revents));
}

static void check_form(poll_form *wait) {
    struct flow quiet = borrowed_flow(), flow = borrowed_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    int counter = MUST(eventfd(0, 0)), timer = MUST(timerfd_create(CLOCK_MONOTONIC, 0));
    struct pollfd entries[] = {
        {flow.fd, POLLIN | POLLPRI, -1}, {quiet.fd, POLLIN, -1}, {pipe_ends[0], POLLIN, -1},
        {counter, POLLIN, -1},           {timer, POLLIN, -1},
    };

    note("nothing is ready");
    note_poll(wait, entries, COUNT(entries), 0);
    long start = now_ms();
    note_poll(wait, entries, COUNT(entries), 20);
    SHOW(now_ms() - start >= 20);

    note("the socket ends a sleep, alone and among others");
    for (int count = 1; count <= COUNT(entries); count += COUNT(entries) - 1) {
        peer_sends_later(flow, "wake");
        note_poll(wait, entries, count, -1);
        peer_join();
        read_once(flow.fd, 0);
    }

    note("a timer ends a sleep");
    MUST(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, NAP_MS * 1000000L}}, NULL));
    note_poll(wait, entries, COUNT(entries), PATIENCE_MS);

    note("many are ready");
    peer_sends(flow, "data");
    send_text(pipe_ends[1], (intptr_t) "x");
    MUST(eventfd_write(counter, 1));
    entries[0].events |= POLLOUT;
    note_poll(wait, entries, COUNT(entries), 0);
    read_once(flow.fd, 0);
    note_poll(wait, entries, COUNT(entries), -1);
    expect_on_ring(flow);

    note("the peer closes during a sleep");
    peer_start(quiet, close_later, 0);
    note_poll(wait, entries + 1, 1, PATIENCE_MS);
    peer_join();
}

SCENARIO(with_poll, LOOPBACK | NICS | RDMA) { check_form(poll); }

SCENARIO(with_ppoll, LOOPBACK | NICS) { check_form(by_ppoll); }

SCENARIO(with_checked_poll, LOOPBACK | NICS) { check_form(by_checked_poll); }

SCENARIO(with_checked_ppoll, LOOPBACK | NICS) { check_form(by_checked_ppoll); }

SCENARIO(with_ppoll_through_syscall, LOOPBACK | NICS) { check_form(by_syscall); }

SCENARIO(with_select, LOOPBACK | NICS) { check_form(by_select); }

SCENARIO(with_pselect, LOOPBACK | NICS) { check_form(by_pselect); }

SCENARIO(odd_poll_entries, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "data");
    struct pollfd entries[] = {
        {flow.fd, POLLIN, 0},  {flow.fd, POLLOUT, 0}, {flow.fd, 0, -1},    {-1, POLLIN, -1},
        {~flow.fd, POLLIN, 0}, {50, POLLIN, 0},       {flow.fd, 0x3ff, 0},
    };
    note_poll(poll, entries, COUNT(entries), 0);
    SHOW(entries[0].fd == flow.fd && entries[0].events == POLLIN);
    note_poll(by_select, (struct pollfd[]){entries[0], entries[5]}, 2, 0);
    SHOW(ppoll(entries, 1, &(struct timespec){0, -1}, NULL));
    read_once(flow.fd, 0);
    SHOW(ppoll(entries, 1, &(struct timespec){0, 200000}, NULL));
    expect_on_ring(flow);
}

/* Only libc's wrappers hide it. */
SCENARIO(system_calls_report_the_time_left, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct timespec left = {0, 20000000};
    SHOW(syscall(SYS_ppoll, &(struct pollfd){flow.fd, POLLIN, 0}, 1, &left, NULL, 0));
    SHOW(left.tv_sec + left.tv_nsec);
    fd_set readable = {0};
    FD_SET(flow.fd, &readable);
    left = (struct timespec){0, 20000000};
    SHOW(syscall(SYS_pselect6, flow.fd + 1, &readable, NULL, NULL, &left, NULL));
    SHOW(left.tv_sec + left.tv_nsec);
    static const struct timespec read_only = {0, 1000000};
    SHOW(syscall(SYS_ppoll, &(struct pollfd){flow.fd, POLLIN, 0}, 1, &read_only, NULL, 0));
    expect_on_ring(flow);
}

SCENARIO(select_reports_the_time_left, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct timeval left = {0, 300};
    SHOW(select(0, NULL, NULL, NULL, &left));
    fd_set readable = {0};
    FD_SET(flow.fd, &readable);
    left = (struct timeval){0, 20000};
    SHOW(select(flow.fd + 1, &readable, NULL, NULL, &left));
    SHOW(left.tv_sec + left.tv_usec);

    FD_SET(flow.fd, &readable);
    left = (struct timeval){100, 0};
    peer_sends_later(flow, "wake");
    SHOW(select(flow.fd + 1, &readable, NULL, NULL, &left));
    SHOW(timercmp(&left, &((struct timeval){100, 0}), <=) && left.tv_sec > 50);
    peer_join();
    /* The socket is ready, but not below the limit. */
    SHOW(select(flow.fd, &readable, NULL, NULL, &(struct timeval){0}));
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

static void select_with(int fd, intptr_t wake) {
    fd_set readable = {0};
    FD_SET(fd, &readable);
    FD_SET(wake, &readable);
    SHOW(select(64, &readable, NULL, NULL, NULL) > 0);
}

SCENARIO(select_outlasts_the_close_of_a_descriptor, LOCAL | XDP) {
    int wake[2];
    MUST(pipe(wake));
    struct flow flow = borrowed_flow();
    pthread_t waiter = start_blocked(&(struct job){select_with, flow.fd, wake[0], 0});
    MUST(close(flow.fd));
    sleep_ms(NAP_MS);
    MUST(write(wake[1], "", 1));
    join_thread(waiter);
}

/* Linux stops at the end of the table of descriptors, and exec keeps its size. */
__attribute__((constructor)) static void select_with_a_huge_count(int argc, char **argv) {
    if (argc != 2 || strcmp(argv[1], "--huge-select") != 0)
        return;
    struct {
        fd_set writable;
        char beyond[4096];
    } memory = {0};
    memset(memory.beyond, 0xff, sizeof memory.beyond);
    FD_SET(STDOUT_FILENO, &memory.writable);
    _exit(select(getdtablesize(), NULL, &memory.writable, NULL, NULL) != 1 ||
          syscall(SYS_pselect6, getdtablesize(), NULL, &memory.writable, NULL, NULL, NULL) != 1);
}

static void start_huge_select(int unused_fd UNUSED, intptr_t unused UNUSED) {
    MUST(execl("/proc/self/exe", "program", "--huge-select", NULL));
}

SCENARIO(new_program_selects_with_a_huge_count, LOCAL | ONE_NAMESPACE) {
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){4096, 4096}));
    MUST(fcntl(borrowed_flow().fd, F_SETFD, FD_CLOEXEC));
    in_child(start_huge_select, -1, 0);
}

SCENARIO(huge_count_keeps_a_high_descriptor, LOCAL) {
    enum { HIGH = 2000, BITS = 8 * sizeof(long) };
    long writable[4096 / BITS] = {[HIGH / BITS] = 1L << HIGH % BITS};
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){4096, 4096}));
    borrowed_flow();
    MUST(dup2(STDOUT_FILENO, HIGH));
    SHOW(select(4096, NULL, (fd_set *)writable, NULL, &(struct timeval){0}));
}

SCENARIO(waits_need_no_descriptors, LOCAL | XDP) {
    struct flow flow = borrowed_flow();
    peer_sends_later(flow, "late");
    MUST(prlimit(0, RLIMIT_NOFILE, &(struct rlimit){0, 1024}, NULL));
    read_once(flow.fd, 0);
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
    peer_join();
}
