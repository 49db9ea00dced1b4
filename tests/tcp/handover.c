/* A borrowed socket with unread bytes goes to another program. */
#include "../support/scenario.h"

#include <spawn.h>

/* The program reads five bytes from this descriptor, which the shell needs below 10, and answers.
 */
#define SOCKET 9
#define SCRIPT "head -c 5 <&9 | tr a-z A-Z >&9"

static char *const arguments[] = {"sh", "-c", SCRIPT, NULL};
static char *const without_shim[] = {"PATH=/usr/bin:/bin", NULL};

static void move_to_socket_number(int fd, intptr_t unused UNUSED) {
    MUST(dup2(fd, SOCKET));
    MUST(close(fd));
}

static void check_handover(void (*run_program)(void)) {
    struct flow flow = borrowed_flow();
    move_to_socket_number(flow.fd, 0);
    flow.fd = SOCKET;
    peer_sends(flow, "child, parent");
    send_text(flow.fd, (intptr_t) "before ");
    expect_no_segments();
    run_program();
    send_text(flow.fd, (intptr_t) " after");
    receive_text(flow.fd, 8);
    peer_receives(flow, 18);
    exchange(flow);
}

static void by_fork_and(char *const environment[]) {
    pid_t child = MUST(fork());
    if (child == 0)
        _exit(execve("/bin/sh", arguments, environment));
    await_child(child);
}

static void by_fork(void) { by_fork_and(environ); }

static void by_fork_without_shim(void) { by_fork_and(without_shim); }

static void by_vfork(void) {
    pid_t child = vfork();
    if (child == 0)
        _exit(execl("/bin/sh", "sh", "-c", SCRIPT, NULL));
    await_child(MUST(child));
}

static void by_spawn(void) {
    pid_t child;
    REQUIRE(posix_spawn(&child, "/bin/sh", NULL, NULL, arguments, without_shim) == 0);
    await_child(child);
}

/* Only the file action gives the program the socket. */
static void by_spawn_with_action(void) {
    MUST(fcntl(SOCKET, F_SETFD, FD_CLOEXEC));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, SOCKET, 8);
    char *const renumbered[] = {"sh", "-c", "exec 9<&8; " SCRIPT, NULL};
    pid_t child;
    REQUIRE(posix_spawnp(&child, "sh", &actions, NULL, renumbered, environ) == 0);
    await_child(child);
}

static void by_system(void) { REQUIRE(system(SCRIPT) == 0); }

static void by_popen(void) { REQUIRE(pclose(popen(SCRIPT, "r")) == 0); }

SCENARIO(fork_and_exec, LOOPBACK | NICS | RDMA) { check_handover(by_fork); }

SCENARIO(fork_and_exec_without_the_shim, LOOPBACK | NICS) { check_handover(by_fork_without_shim); }

SCENARIO(vfork_and_exec, LOOPBACK | NICS) { check_handover(by_vfork); }

SCENARIO(spawn, LOOPBACK | NICS) { check_handover(by_spawn); }

SCENARIO(spawn_with_a_file_action, LOOPBACK | NICS) { check_handover(by_spawn_with_action); }

SCENARIO(system_call, LOOPBACK | NICS) { check_handover(by_system); }

SCENARIO(popen_call, LOOPBACK | NICS) { check_handover(by_popen); }

SCENARIO(vfork_child_rearranges_only_its_own_descriptors, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int fd = flow.fd;
    pid_t child = vfork();
    if (child == 0) {
        dup2(STDIN_FILENO, fd);
        closefrom(3);
        _exit(execlp("true", "true", NULL));
    }
    await_child(MUST(child));
    unload(flow);
}

static void become_the_script(int fd, intptr_t environment) {
    move_to_socket_number(fd, 0);
    MUST(execvpe("sh", arguments, environment ? (char *const *)environment : environ));
}

static void check_exec(char *const environment[]) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "child");
    peer_sends(flow, "before ");
    peer_start(flow, become_the_script, (intptr_t)environment);
    receive_text(flow.fd, 20);
    peer_await_end();
}

SCENARIO(exec_in_place, LOCAL | RDMA) { check_exec(NULL); }

SCENARIO(exec_in_place_without_the_shim, LOCAL) { check_exec(without_shim); }

static void exec_and_lose_the_socket(int fd, intptr_t unused UNUSED) {
    MUST(fcntl(fd, F_SETFD, FD_CLOEXEC));
    MUST(execlp("true", "true", NULL));
}

SCENARIO(close_on_exec_delivers_what_was_sent, LOCAL) {
    struct flow flow = borrowed_flow();
    peer_run(flow, send_pattern, IN_FLIGHT);
    peer_start(flow, exec_and_lose_the_socket, 0);
    peer_await_end();
    receive_pattern(flow.fd, IN_FLIGHT);
    read_once(flow.fd, 0);
}

SCENARIO(failed_exec_changes_nothing, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    SHOW(execv("/nonexistent", arguments));
    unload(flow);
}

/* `accel run` leaves it the guardian's door. */
SCENARIO(new_program_inherits_nothing_under_a_bare_preload, LOOPBACK | NICS | BARE_PRELOAD) {
    struct flow flow = borrowed_flow();
    note_wait(set_of(flow.fd, EPOLLIN), NAP_MS);
    pid_t child = MUST(fork());
    if (child == 0)
        _exit(execle("/bin/ls", "ls", "/proc/self/fd", NULL, without_shim));
    await_child(child);
}

/* `use` gets the socket in a child that was forked before it existed. */
static void check_rights(void (*use)(int fd)) {
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pid_t child = MUST(fork());
    if (child == 0) {
        int fd = -1;
        pass_descriptor(channel[1], &fd, false);
        use(fd);
        exit(0);
    }
    struct flow flow = borrowed_flow();
    peer_sends(flow, "child");
    send_text(flow.fd, (intptr_t) "before ");
    pass_descriptor(channel[0], &flow.fd, true);
    await_child(child);
    close_socket(flow.fd, 0);
    peer_receives(flow, 20);
}

static void answer(int fd) {
    receive_text(fd, 5);
    send_text(fd, (intptr_t) "answer");
}

static void answer_without_shim(int fd) { become_the_script(fd, (intptr_t)without_shim); }

SCENARIO(rights_to_a_process_with_the_shim, LOOPBACK | NICS) { check_rights(answer); }

SCENARIO(rights_to_a_process_without_the_shim, LOOPBACK | NICS | RDMA) {
    check_rights(answer_without_shim);
}

SCENARIO(rights_to_this_process, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int channel[2], original = flow.fd;
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
    pass_descriptor(channel[0], &original, true);
    close_socket(original, 0);
    pass_descriptor(channel[1], &flow.fd, false);
    unload(flow);
}
