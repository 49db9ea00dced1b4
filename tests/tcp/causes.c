/* `accel stats` names the option or call that has sent a connection to the kernel. */
#include "../support/scenario.h"

#include <linux/io_uring.h>
#include <sys/resource.h>

/* The flow must not be inherited by the tool, which would be a cause of its own. */
static struct flow private_flow(void) {
    struct flow flow = borrowed_flow();
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    return flow;
}

static void expect_cause_in(pid_t process, int fd, const char *reason, const char *cause) {
    char command[256], expected[96], shown[96] = "";
    if (!is_under_shim())
        return;
    snprintf(command, sizeof command,
             "accel stats --json --pid %d | jq -j '.processes[0].sockets[] | select(.fd == %d) | "
             "\"\\(.reason_code): \\(.cause)\"'",
             process, fd);
    snprintf(expected, sizeof expected, "%s: %s", reason, cause);
    FILE *tool = popen(command, "r");
    REQUIRE(tool && fgets(shown, sizeof shown, tool) && pclose(tool) == 0);
    if (strcmp(shown, expected) != 0)
        fail("accel stats shows \"%s\", and not \"%s\"", shown, expected);
}

static void expect_cause(struct flow flow, const char *reason, const char *cause) {
    expect_cause_in(getpid(), flow.fd, reason, cause);
}

/* As under inetd. */
SCENARIO(cause_is_standard_input, LOCAL | ONE_NAMESPACE) {
    struct flow flow = private_flow();
    pid_t child = MUST(fork());
    if (child == 0) {
        dup2(flow.fd, STDIN_FILENO);
        dup2(flow.fd, STDOUT_FILENO);
        _exit(execlp("cat", "cat", NULL));
    }
    peer_run(flow, send_text, (intptr_t) "echo");
    peer_run(flow, receive_text, 4);
    expect_cause_in(child, STDIN_FILENO, "stdio", "descriptor 0, 1 or 2");
    peer_run(flow, close_socket, 0);
    await_child(child);
}

SCENARIO(cause_is_the_limit_on_processes, LOCAL | ONE_NAMESPACE | NEEDS_ROOT) {
    struct flow flow = open_flow();
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    struct rlimit usual;
    MUST(getrlimit(RLIMIT_NPROC, &usual));
    MUST(setrlimit(RLIMIT_NPROC, &(struct rlimit){1, usual.rlim_max}));
    send_text(flow.fd, (intptr_t) "listed");
    peer_run(flow, receive_text, 6);
    MUST(seteuid(100000 + getpid()));
    for (int batch = 0; batch < 4; batch++)
        play_ping_pong(flow);
    MUST(seteuid(0));
    MUST(setrlimit(RLIMIT_NPROC, &usual));
    expect_cause(flow, "out_of_resources", "RLIMIT_NPROC");
}

SCENARIO(cause_is_the_option, LOCAL | XDP) {
    struct flow flow = private_flow();
    set_option(flow.fd, SOL_SOCKET, SO_RCVLOWAT, 2);
    expect_cause(flow, "socket_option", "SO_RCVLOWAT");
    set_option(flow.fd, SOL_SOCKET, SO_RCVLOWAT, 1);
    set_option(flow.fd, SOL_SOCKET, SO_MAX_PACING_RATE, 1 << 30);
    for (int rounds = 0; rounds < 8; rounds++)
        keep_busy(flow);
    expect_cause(flow, "socket_option", "SO_MAX_PACING_RATE");
}

SCENARIO(cause_is_the_call, LOCAL | XDP) {
    struct flow flow = private_flow();
    int pipe_ends[2];
    MUST(pipe(pipe_ends));
    SHOW(splice(pipe_ends[0], NULL, flow.fd, NULL, 1, SPLICE_F_NONBLOCK));
    expect_cause(flow, "unserved_call", "splice");

    flow = private_flow();
    SHOW(recv(flow.fd, NULL, 1, MSG_TRUNC | MSG_DONTWAIT));
    expect_cause(flow, "unserved_call", "MSG_TRUNC");

    flow = private_flow();
    REQUIRE(fdopen(flow.fd, "r"));
    expect_cause(flow, "stdio", "fdopen");

    flow = private_flow();
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pass_descriptor(channel[0], &flow.fd, true);
    expect_cause(flow, "handed_over", "SCM_RIGHTS");

    flow = private_flow();
    struct flow other = private_flow();
    int ring = MUST(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}));
    SHOW(syscall(SYS_io_uring_register, ring, IORING_REGISTER_FILES, &flow.fd, 1));
    expect_cause(flow, "io_uring", "io_uring_register");
    expect_cause(other, "io_uring", "io_uring_register");
}
