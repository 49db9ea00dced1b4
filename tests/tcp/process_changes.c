/* What a process does around a borrowed socket without meaning to touch it. */
#include "../support/scenario.h"

#include <sched.h>
#include <spawn.h>
#include <sys/resource.h>

static char *const true_arguments[] = {"true", NULL};

static int run_true(void *unused UNUSED) { return execv("/bin/true", true_arguments); }

static void check_borrowed_again_after(void (*run_program)(void)) {
    struct flow flow = loaded_flow();
    run_program();
    unload(flow);
    warm_up(flow);
}

static void by_popen(void) { REQUIRE(pclose(popen("true", "r")) == 0); }

static void by_system(void) { REQUIRE(system("true") == 0); }

static void by_spawn(void) {
    pid_t child;
    REQUIRE(posix_spawn(&child, "/bin/true", NULL, NULL, true_arguments, environ) == 0);
    await_child(child);
}

static void exec_after(void (*prepare)(void)) {
    pid_t child = MUST(fork());
    if (child == 0) {
        prepare();
        _exit(run_true(NULL));
    }
    await_child(child);
}

static void change_nothing(void) {}

static void leave_the_network(void) { MUST(unshare(CLONE_NEWNET)); }

static void forbid_descriptors(void) {
    for (int fd = 0; fd < 3; fd++)
        MUST(fcntl(fd, F_SETFD, FD_CLOEXEC));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}));
}

static void by_fork(void) { exec_after(change_nothing); }

static void by_fork_in_a_new_network(void) { exec_after(leave_the_network); }

static void by_fork_with_no_descriptors(void) { exec_after(forbid_descriptors); }

SCENARIO(borrowed_again_after_popen, LOCAL | NICS) { check_borrowed_again_after(by_popen); }
SCENARIO(borrowed_again_after_system, LOCAL | NICS) { check_borrowed_again_after(by_system); }
SCENARIO(borrowed_again_after_spawn, LOCAL | NICS) { check_borrowed_again_after(by_spawn); }
SCENARIO(borrowed_again_after_exec, LOCAL | NICS) { check_borrowed_again_after(by_fork); }
SCENARIO(exec_in_a_new_network, LOCAL | NICS) {
    check_borrowed_again_after(by_fork_in_a_new_network);
}
SCENARIO(exec_with_no_descriptors, LOCAL | NICS) {
    check_borrowed_again_after(by_fork_with_no_descriptors);
}

static int close_and_exit(void *fd) { _exit(close((intptr_t)fd)); }

static void check_clone(int flags) {
    static char stack[1 << 18];
    struct flow flow = loaded_flow();
    await_child(
        MUST(clone(close_and_exit, stack + sizeof stack, flags, (void *)(intptr_t)flow.fd)));
    unload(flow);
}

SCENARIO(clone_as_fork, LOCAL | NICS) { check_clone(SIGCHLD); }
SCENARIO(clone_as_vfork, LOCAL | NICS) { check_clone(SIGCHLD | CLONE_VM | CLONE_VFORK); }

SCENARIO(vfork_child_reuses_the_number, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    pid_t child = vfork();
    if (child == 0) {
        close(flow.fd);
        dup2(open("/dev/null", O_RDONLY), flow.fd);
        _exit(dup2(flow.fd, STDIN_FILENO));
    }
    await_child(MUST(child));
    unload(flow);
}

static int handlers_fd = -1;

static void send_from_fork_handler(void) {
    if (handlers_fd >= 0)
        MUST(write(handlers_fd, "2", 1));
}

/* Runs before the shim's constructor, as that of a linked library does. */
static void register_early(void) { pthread_atfork(send_from_fork_handler, NULL, NULL); }
__attribute__((used, section(".preinit_array"))) static void (*early)(void) = register_early;

static void idle(int fd UNUSED, intptr_t unused UNUSED) {}

SCENARIO(fork_handler_sends, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    handlers_fd = flow.fd;
    send_text(flow.fd, (intptr_t) "1");
    in_child(idle, flow.fd, 0);
    send_text(flow.fd, (intptr_t) "3");
    peer_receives(flow, 3);
    expect_on_ring(flow);
}

static void read_while_exiting(void) { check_pattern(handlers_fd, IN_FLIGHT); }

static void exit_quickly(int fd, intptr_t unused UNUSED) {
    handlers_fd = fd;
    at_quick_exit(read_while_exiting);
    quick_exit(0);
}

SCENARIO(exit_handler_reads, LOCAL) {
    peer_start(loaded_flow(), exit_quickly, 0);
    peer_await_end();
}

static void end_main_thread(int fd UNUSED, intptr_t unused UNUSED) { pthread_exit(NULL); }

SCENARIO(last_thread_ends, LOCAL) {
    struct flow flow = borrowed_flow();
    peer_start(flow, end_main_thread, 0);
    read_once(flow.fd, 0);
    peer_await_end();
}

static void read_through_a_duplicate(int fd, intptr_t unused UNUSED) {
    int copy = MUST(dup(fd));
    MUST(close(fd));
    receive_text(copy, 4);
}

SCENARIO(child_keeps_only_a_duplicate_of_a_registered_socket, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    set_of(flow.fd, EPOLLIN);
    peer_sends(flow, "data");
    in_child(read_through_a_duplicate, flow.fd, 0);
    exchange(flow);
}

/* Linux delivers the bytes. The rdma ring cannot, and has to fail the read. */
static void read_without_a_clean_end(int fd, intptr_t unused UNUSED) {
    char text[8];
    REQUIRE(read(fd, text, sizeof text) != 0);
}

SCENARIO(child_never_sees_a_clean_end_after_missing_bytes, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "last");
    peer_kill();
    /* On the rdma ring it has been reset already. */
    REQUIRE(shutdown(flow.fd, SHUT_WR) == 0 || errno == ENOTCONN);
    in_child(read_without_a_clean_end, flow.fd, 0);
}

SCENARIO(chroot_after_the_borrow, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    MUST(chroot("/proc/self/fdinfo"));
    peer_sends_later(flow, "wake");
    read_once(flow.fd, 0);
    peer_join();
    peer_sends(flow, "unread");
    force_give_back(flow.fd, 0);
    receive_text(flow.fd, 6);
}
