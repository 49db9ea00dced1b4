/* Less common ways to start a program or to reach a socket, and changes of the process's standing.
 */
#include "../support/scenario.h"

#include <aio.h>
#include <dirent.h>
#include <dlfcn.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <spawn.h>

static char text[64];

typedef int spawn_form(int *, const char *, const posix_spawn_file_actions_t *,
                       const posix_spawnattr_t *, char *const[], char *const[]);

/* Does as a program that has to run on any glibc: pidfd_spawnp came with 2.39. */
static void run_by_pidfd(char *const arguments[]) {
    spawn_form *by_pidfd = dlsym(RTLD_DEFAULT, "pidfd_spawnp");
    int child;
    REQUIRE((by_pidfd ? by_pidfd : posix_spawnp)(&child, "sh", NULL, NULL, arguments, environ) ==
            0);
    siginfo_t end;
    MUST(waitid(by_pidfd ? (idtype_t)3 /* P_PIDFD */ : P_PID, child, &end, WEXITED));
    SHOW(end.si_status);
}

SCENARIO(spawn_with_a_pidfd, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "child, parent");
    snprintf(text, sizeof text, "head -c 5 <&%d", flow.fd);
    run_by_pidfd((char *[]){"sh", "-c", text, NULL});
    read_once(flow.fd, 0);
    warm_up(flow);
}

static void submit(int fd, int operation, uint64_t argument, size_t length) {
    static aio_context_t context;
    if (!context)
        MUST(syscall(SYS_io_setup, 1, &context));
    struct iocb request = {
        .aio_lio_opcode = operation, .aio_fildes = fd, .aio_buf = argument, .aio_nbytes = length};
    struct io_event done;
    SHOW(syscall(SYS_io_submit, context, 1, &(struct iocb *){&request}));
    SHOW(
        syscall(SYS_io_getevents, context, 1, 1, &done, &(struct timespec){PATIENCE_MS / 1000, 0}));
    SHOW(done.res);
}

SCENARIO(kernel_aio_polls_reads_and_writes, LOOPBACK | NICS) {
    struct flow polled = borrowed_flow(), flow = borrowed_flow();
    peer_sends(polled, "unread");
    peer_sends(flow, "unread");
    send_text(flow.fd, (intptr_t) "ring ");
    expect_no_segments();
    submit(polled.fd, IOCB_CMD_POLL, POLLIN, 0);
    submit(flow.fd, IOCB_CMD_PWRITE, (uintptr_t) "aio", 3);
    submit(flow.fd, IOCB_CMD_PREAD, (uintptr_t)text, sizeof text);
    note("%s", text);
    peer_receives(flow, 8);
}

static void *map_queue(int ring, size_t length, off_t offset) {
    return (void *)MUST(mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, ring, offset));
}

/* The pending request holds the socket open for as long as the io_uring lives. */
SCENARIO(closed_io_uring_lets_go_of_the_socket, LOCAL) {
    struct flow flow = borrowed_flow();
    struct io_uring_params layout = {0};
    int ring = MUST(syscall(SYS_io_uring_setup, 1, &layout));
    size_t length = layout.sq_off.array + sizeof(unsigned);
    char *cursors = map_queue(ring, length, IORING_OFF_SQ_RING);
    struct io_uring_sqe *request = map_queue(ring, sizeof *request, IORING_OFF_SQES);
    *request = (struct io_uring_sqe){
        .opcode = IORING_OP_RECV, .fd = flow.fd, .addr = (uintptr_t)text, .len = sizeof text};
    *(unsigned *)(cursors + layout.sq_off.tail) = 1;
    SHOW(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0L));
    MUST(munmap(request, sizeof *request));
    MUST(munmap(cursors, length));
    MUST(close(ring));
    close_socket(flow.fd, 0);
    peer_run(flow, wait_in_poll, 0);
}

SCENARIO(posix_aio_reads, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "unread");
    struct aiocb request = {.aio_fildes = flow.fd, .aio_buf = text, .aio_nbytes = sizeof text};
    request.aio_sigevent.sigev_notify = SIGEV_NONE;
    MUST(aio_read(&request));
    MUST(aio_suspend(&(const struct aiocb *){&request}, 1, NULL));
    SHOW_READ(aio_return(&request), text);
}

static int entries_in(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    while (directory && readdir(directory))
        count++;
    if (directory)
        closedir(directory);
    return count;
}

enum { EXECS = 100 };

/* Each program borrows a flow, leaves it open, and becomes the next. */
__attribute__((constructor)) static void continue_the_chain(int argc, char **argv) {
    if (argc != 4 || strcmp(argv[1], "--chain") != 0)
        return;
    int left = atoi(argv[2]), at_first = atoi(argv[3]), now = entries_in("/proc/self/fd");
    if (left == 0) {
        SHOW(now - at_first);
        SHOW(entries_in(getenv("ACCEL_STATS_DIR") ?: "") < EXECS / 10);
        exit(0);
    }
    int listener = listen_on(ends.ipv4);
    struct flow flow = {connect_to(ends.ipv4, port_of(listener)), accept_from(listener)};
    warm_up_by(play_both_ends, flow);
    MUST(close_range(listener, flow.peer_fd, CLOSE_RANGE_CLOEXEC));
    char numbers[2][12];
    sprintf(numbers[0], "%d", left - 1);
    sprintf(numbers[1], "%d", at_first ?: now);
    MUST(execl("/proc/self/exe", "chain", "--chain", numbers[0], numbers[1], NULL));
}

static void start_the_chain(int unused_fd UNUSED, intptr_t unused UNUSED) {
    sprintf(text, "%d", EXECS);
    MUST(execl("/proc/self/exe", "chain", "--chain", text, "0", NULL));
}

SCENARIO(hundred_execs_leak_nothing, LOCAL) { in_child(start_the_chain, -1, 0); }

static void check_service_after(void (*change)(void)) {
    struct flow flow = loaded_flow();
    change();
    unload(flow);
    peer_sends_later(flow, "wake");
    read_once(flow.fd, 0);
    peer_join();
    peer_sends(flow, "unread");
    send_text(flow.fd, (intptr_t) "unread");
    force_give_back(flow.fd, 0);
    receive_text(flow.fd, 6);
    close_socket(flow.fd, 0);
    peer_receives(flow, 7);
}

static void leave_the_namespaces(void) { MUST(unshare(CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWIPC)); }

/* It fails in a user namespace that has only one user. */
static void become_another_user(void) { SHOW(setresuid(65534, 65534, -1)); }

SCENARIO(new_namespaces_after_the_borrow, LOCAL | NICS) {
    check_service_after(leave_the_namespaces);
}
SCENARIO(another_user_after_the_borrow, LOCAL) { check_service_after(become_another_user); }

static void (*wait_for_echo)(int fd);

static void echo_bytes(int fd, intptr_t rounds) {
    for (char byte; rounds--; MUST(write(fd, &byte, 1))) {
        REQUIRE(read(fd, &byte, 1) == 1);
        usleep(200);
    }
}

static void play_without_blocking(struct flow flow) {
    enum { ROUNDS = 64 };
    peer_start(flow, echo_bytes, ROUNDS);
    for (char round = 0, byte; round < ROUNDS; round++) {
        MUST(write(flow.fd, &round, 1));
        while (read(flow.fd, &byte, 1) < 0)
            wait_for_echo(flow.fd);
        REQUIRE(byte == round);
    }
    peer_join();
}

static void wait_through_libc(int fd) { await_events(fd, POLLIN); }

static void try_again(int fd UNUSED) {}

static void borrow_after_unseen_waits(void (*seen_wait)(int fd)) {
    struct flow flow = open_flow();
    set_nonblocking(flow.fd, true);
    wait_for_echo = await_input_unseen;
    for (int batch = 0; batch < 16; batch++)
        play_without_blocking(flow);
    note("every round was answered");
    wait_for_echo = seen_wait;
    warm_up_by(play_without_blocking, flow);
}

SCENARIO(unseen_waits_and_then_poll, LOOPBACK | NICS) {
    borrow_after_unseen_waits(wait_through_libc);
}
SCENARIO(unseen_waits_and_then_a_busy_loop, LOOPBACK | NICS) {
    borrow_after_unseen_waits(try_again);
}

static void wait_in_a_new_set(int fd) {
    int set = set_of(fd, EPOLLIN);
    REQUIRE(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1);
    MUST(close(set));
}

SCENARIO(unseen_waits_and_then_a_set_for_each, LOOPBACK | NICS) {
    borrow_after_unseen_waits(wait_in_a_new_set);
}

static void feed(struct flow flow) {
    enum { MESSAGES = 64 };
    peer_start(flow, check_pattern, MESSAGES);
    for (unsigned char at = 0, byte; at < MESSAGES; at++) {
        fill_pattern(&byte, 1, at);
        MUST(write(flow.fd, &byte, 1));
    }
    peer_join();
}

/* It reads a request that is there already, and then only sends. */
SCENARIO(feed_that_never_waits, LOOPBACK | ONE_NAMESPACE) {
    struct flow flow = open_flow();
    set_nonblocking(flow.fd, true);
    peer_sends(flow, "request");
    read_once(flow.fd, 0);
    warm_up_by(feed, flow);
    peer_sends_later(flow, "late");
    await_input_unseen(flow.fd);
    peer_join();
    read_once(flow.fd, 0);

    /* A wait for room that we cannot see would not end for a full ring. */
    static const char block[4096];
    long accepted = 0;
    for (long len; (len = write(flow.fd, block, sizeof block)) > 0;)
        accepted += len;
    REQUIRE(errno == EAGAIN && accepted > ends.buffered / 2);
}
