/* A connection that SCM_RIGHTS or exec has brought is borrowed, unless a holder is unaccounted for.
 */
#include "../support/scenario.h"

#include <sched.h>
#include <spawn.h>

enum { ROUNDS = 32 };

static int inherited = 9;

static char *const without_shim[] = {"PATH=/usr/bin:/bin", NULL};

/* A worker takes one-byte orders from a channel, and answers each when it is done. */
enum { TAKE = 't', PASS_BACK = 'p', PLAY = 'e', CLOSE = 'c', SPEAK = 's' };

static void serve(int channel, int fd) {
    for (char order; read(channel, &order, 1) == 1; MUST(write(channel, "", 1))) {
        if (order == TAKE || order == PASS_BACK)
            pass_descriptor(channel, &fd, order == PASS_BACK);
        else if (order == CLOSE)
            MUST(close(fd));
        else if (order == SPEAK)
            MUST(write(fd, "worker ", 7));
        for (char round = 0, byte; order == PLAY && round < ROUNDS; round++)
            REQUIRE(write(fd, &round, 1) == 1 && read(fd, &byte, 1) == 1 && byte == round);
    }
    exit(0);
}

__attribute__((constructor)) static void become_a_worker(int argc, char **argv) {
    if (argc == 4 && strcmp(argv[1], "--worker") == 0)
        serve(atoi(argv[2]), atoi(argv[3]));
}

enum start { FORK, FORK_WITHOUT_SHIM, SPAWN, VFORK };

/* Gives the channel to it. It gets `inherited`, if that is open, and ends with this process. */
static int start_worker(enum start how) {
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    MUST(fcntl(ends[0], F_SETFD, FD_CLOEXEC));
    char channel[12], connection[12];
    sprintf(channel, "%d", ends[1]);
    sprintf(connection, "%d", inherited);
    char *const arguments[] = {"worker", "--worker", channel, connection, NULL};
    if (how == SPAWN) {
        REQUIRE(posix_spawn(&(pid_t){0}, "/proc/self/exe", NULL, NULL, arguments, environ) == 0);
    } else if (how == VFORK) {
        if (vfork() == 0) {
            fcntl(inherited, F_SETFD, 0);
            _exit(execv("/proc/self/exe", arguments));
        }
    } else if (MUST(fork()) == 0) {
        _exit(execve("/proc/self/exe", arguments, how == FORK ? environ : without_shim));
    }
    MUST(close(ends[1]));
    return ends[0];
}

static void order(int worker, char what, int *fd) {
    MUST(write(worker, &what, 1));
    if (fd)
        pass_descriptor(worker, fd, what == TAKE);
    REQUIRE(read(worker, &what, 1) == 1);
}

static void echo(int fd, intptr_t unused UNUSED) {
    for (char round = 0, byte; round < ROUNDS; round++)
        REQUIRE(read(fd, &byte, 1) == 1 && write(fd, &byte, 1) == 1);
}

/* The flow's `fd` is the channel to the worker that holds it. */
static void play_by_worker(struct flow flow) {
    peer_start(flow, echo, 0);
    order(flow.fd, PLAY, NULL);
    peer_join();
}

static void warm_up_worker(int worker, struct flow flow) {
    warm_up_by(play_by_worker, (struct flow){worker, flow.peer_fd});
}

static void expect_on_kernel(void (*play)(struct flow), struct flow flow) {
    for (int batch = 0; batch < 20; batch++) {
        long before = kernel_segments();
        play(flow);
        REQUIRE(kernel_segments() - before >= ROUNDS);
    }
}

static void take_turns(int worker, struct flow flow) {
    send_text(flow.fd, (intptr_t) "sender ");
    order(worker, SPEAK, NULL);
    send_text(flow.fd, (intptr_t) "sender");
    peer_receives(flow, 20);
}

static void leave_to_worker(int worker, struct flow flow) {
    close_socket(flow.fd, 0);
    warm_up_worker(worker, flow);
    order(worker, SPEAK, NULL);
    order(worker, CLOSE, NULL);
    peer_receives(flow, 8);
}

static void check_passed(int worker, struct flow flow) {
    order(worker, TAKE, &flow.fd);
    leave_to_worker(worker, flow);
}

SCENARIO(passed_and_closed_is_borrowed, LOCAL | NICS) {
    int worker = start_worker(FORK);
    check_passed(worker, open_flow());
    check_passed(worker, borrowed_flow());
    /* The kernel counts the SYN of this end. */
    struct flow flow = {.fd = connect_to(ends.peer_ipv4, peer_listens(ends.peer_ipv4))};
    flow.peer_fd = peer_accepts(0);
    check_passed(worker, flow);
}

/* As Dovecot's login process does. */
SCENARIO(passed_from_a_chroot_is_borrowed, LOCAL | ONE_NAMESPACE) {
    int worker = start_worker(FORK);
    struct flow flow = open_flow();
    pid_t sender = MUST(fork());
    if (sender == 0) {
        MUST(chroot("/usr"));
        order(worker, TAKE, &flow.fd);
        _exit(0);
    }
    await_child(sender);
    leave_to_worker(worker, flow);
}

/* As Node's primary does, whose set the fork of its workers has shared. */
SCENARIO(passed_and_taken_out_of_a_set, LOCAL) {
    int set = MUST(epoll_create1(EPOLL_CLOEXEC)), worker = start_worker(FORK);
    struct flow flow = open_flow();
    watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLIN, 's');
    order(worker, TAKE, &flow.fd);
    watch(set, EPOLL_CTL_DEL, flow.fd, 0, 's');
    close_socket(flow.fd, 0);
    warm_up_worker(worker, flow);
    order(worker, SPEAK, NULL);
    peer_receives(flow, 7);
}

SCENARIO(passed_and_used_again_by_its_sender, LOCAL | NICS) {
    int worker = start_worker(FORK);
    struct flow flow = open_flow();
    order(worker, TAKE, &flow.fd);
    warm_up_worker(worker, flow);
    order(worker, SPEAK, NULL);
    peer_sends(flow, "unread");
    receive_text(flow.fd, 6);
    peer_receives(flow, 7);
    expect_on_kernel(play_by_worker, (struct flow){worker, flow.peer_fd});
    take_turns(worker, flow);
    order(worker, CLOSE, NULL);
    warm_up(flow);
}

SCENARIO(passed_on_and_on, LOCAL | NICS) {
    int workers[] = {start_worker(FORK), start_worker(FORK)};
    struct flow flow = open_flow();
    for (int turn = 0; turn < 3; turn++) {
        order(workers[turn % 2], TAKE, &flow.fd);
        close_socket(flow.fd, 0);
        warm_up_worker(workers[turn % 2], flow);
        order(workers[turn % 2], SPEAK, NULL);
        peer_run(flow, send_text, (intptr_t) "unread");
        order(workers[turn % 2], PASS_BACK, &flow.fd);
        order(workers[turn % 2], CLOSE, NULL);
        receive_text(flow.fd, 6);
        peer_receives(flow, 7);
    }
    warm_up(flow);
}

SCENARIO(passed_to_a_holder_without_the_shim, LOCAL | NICS) {
    int worker = start_worker(FORK_WITHOUT_SHIM);
    struct flow flow = borrowed_flow();
    order(worker, TAKE, &flow.fd);
    expect_on_kernel(play_ping_pong, flow);
    take_turns(worker, flow);
    /* The copy that comes back must not be taken for the one that went. */
    close_socket(flow.fd, 0);
    order(worker, PASS_BACK, &flow.fd);
    expect_on_kernel(play_ping_pong, flow);
    take_turns(worker, flow);
}

/* Neither could tell whether a program that the other has lent it to is still running. */
SCENARIO(passed_to_another_pid_namespace_stays_on_the_kernel, LOCAL) {
    MUST(unshare(CLONE_NEWPID));
    int worker = start_worker(FORK);
    struct flow flow = open_flow();
    order(worker, TAKE, &flow.fd);
    MUST(close(flow.fd));
    long before = 0;
    for (int batch = 0; batch < 20; batch++) {
        before = kernel_segments();
        play_by_worker((struct flow){worker, flow.peer_fd});
    }
    SHOW(kernel_segments() - before >= ROUNDS);
}

SCENARIO(passed_to_its_own_holder_is_a_duplicate, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow(), copy = flow;
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
    pass_descriptor(channel[0], &flow.fd, true);
    pass_descriptor(channel[1], &copy.fd, false);
    warm_up(copy);
    peer_sends(flow, "unread");
    receive_text(flow.fd, 6);
    close_socket(flow.fd, 0);
    expect_on_ring(copy);
}

SCENARIO(passed_in_a_batch_is_borrowed, LOCAL) {
    struct flow flow = borrowed_flow();
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pass_descriptor(channel[0], &flow.fd, true);
    MUST(close(flow.fd));
    struct {
        struct cmsghdr header;
        int fd;
    } rights;
    struct iovec byte = {&(char){0}, 1};
    struct mmsghdr batch = {{NULL, 0, &byte, 1, &rights, sizeof rights, 0}, 0};
    SHOW(recvmmsg(channel[1], &batch, 1, 0, NULL));
    flow.fd = rights.fd;
    warm_up(flow);
}

/* As Dovecot's login process does. */
SCENARIO(passed_before_the_accept_is_borrowed, LOCAL) {
    struct sockaddr_storage name = {.ss_family = AF_UNIX};
    socklen_t length = sizeof name;
    int listener = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
    int channel = MUST(socket(AF_UNIX, SOCK_STREAM, 0));
    MUST(bind(listener, (struct sockaddr *)&name, sizeof name.ss_family));
    MUST(listen(listener, 1));
    MUST(getsockname(listener, (struct sockaddr *)&name, &length));
    MUST(connect(channel, (struct sockaddr *)&name, length));
    struct flow flow = borrowed_flow();
    pass_descriptor(channel, &flow.fd, true);
    MUST(close(flow.fd));
    pass_descriptor(MUST(accept(listener, NULL, NULL)), &flow.fd, false);
    warm_up(flow);
    exchange(flow);
}

SCENARIO(pass_that_fails_leaves_no_mark, LOCAL) {
    struct flow flow = borrowed_flow();
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, channel));
    while (write(channel[0], &flow, sizeof flow) > 0)
        ;
    struct {
        struct cmsghdr header;
        int fd;
    } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, flow.fd};
    struct msghdr message = {NULL, 0, &(struct iovec){"", 1}, 1, &rights, sizeof rights, 0};
    SHOW(sendmsg(channel[0], &message, 0));
    warm_up(flow);
    SHOW(sendmmsg(channel[0], &(struct mmsghdr){message, 0}, 1, 0));
    warm_up(flow);
}

static struct flow inheritable(struct flow flow, int flags) {
    MUST(dup3(flow.fd, inherited, flags));
    MUST(close(flow.fd));
    return (struct flow){inherited, flow.peer_fd};
}

static void check_inherited(struct flow flow, enum start how) {
    int worker = start_worker(how);
    leave_to_worker(worker, flow);
}

SCENARIO(inherited_through_exec_is_borrowed, LOCAL | NICS) {
    check_inherited(inheritable(borrowed_flow(), 0), FORK);
}

SCENARIO(inherited_under_a_high_number_is_borrowed, LOCAL | XDP) {
    inherited = 300;
    check_inherited(inheritable(borrowed_flow(), 0), FORK);
}

SCENARIO(inherited_from_a_spawn_is_borrowed, LOCAL | NICS) {
    check_inherited(inheritable(borrowed_flow(), 0), SPAWN);
}

/* As Python's subprocess does for `pass_fds`. */
SCENARIO(inherited_from_a_vfork_is_borrowed, LOCAL | NICS) {
    check_inherited(inheritable(open_flow(), O_CLOEXEC), VFORK);
}

/* As under a JVM before 13, whose sockets are all inheritable. */
SCENARIO(borrowed_again_when_a_vforks_child_has_ended, LOCAL | NICS) {
    struct flow flow = inheritable(borrowed_flow(), 0);
    int gate[2];
    MUST(pipe2(gate, O_CLOEXEC));
    pid_t child = vfork();
    if (child == 0) {
        dup2(gate[0], STDIN_FILENO);
        _exit(execle("/bin/sh", "sh", "-c", "cat >&9", NULL, without_shim));
    }
    expect_on_kernel(play_ping_pong, flow);
    send_text(flow.fd, (intptr_t) "parent ");
    send_text(gate[1], (intptr_t) "child");
    MUST(close(gate[1]));
    await_child(child);
    peer_receives(flow, 12);
    warm_up(flow);
}

SCENARIO(inherited_and_used_again_by_the_parent, LOCAL | NICS) {
    struct flow flow = inheritable(open_flow(), 0);
    int worker = start_worker(FORK);
    warm_up_worker(worker, flow);
    take_turns(worker, flow);
    expect_on_kernel(play_ping_pong, flow);
    order(worker, CLOSE, NULL);
    warm_up(flow);
}

static void spawn_two_and_end(int fd UNUSED, intptr_t gate) {
    char *const arguments[] = {"sh", "-c", "exec cat >&9", NULL};
    MUST(dup2(gate, STDIN_FILENO));
    REQUIRE(posix_spawn(&(pid_t){0}, "/bin/sh", NULL, NULL, arguments, without_shim) == 0);
    REQUIRE(posix_spawn(&(pid_t){0}, "/bin/true", NULL, NULL, arguments, environ) == 0);
}

SCENARIO(orphan_without_the_shim_keeps_its_loan, LOCAL) {
    struct flow flow = inheritable(borrowed_flow(), 0);
    int gate[2];
    MUST(pipe2(gate, O_CLOEXEC));
    in_child(spawn_two_and_end, flow.fd, gate[0]);
    expect_on_kernel(play_ping_pong, flow);
    send_text(gate[1], (intptr_t) "orphan");
    peer_receives(flow, 6);
}

SCENARIO(bad_vector_for_another_socket_is_a_fault, LOCAL) {
    struct flow flow = borrowed_flow();
    int channel[2];
    MUST(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel));
    void *volatile nowhere = (void *)4096;
    SHOW(sendmmsg(channel[0], nowhere, 2, 0));
    struct mmsghdr message = {{.msg_control = nowhere, .msg_controllen = 64}, 0};
    SHOW(sendmmsg(channel[0], &message, 1, 0));
    expect_on_ring(flow);
}

SCENARIO(inherited_by_a_holder_without_the_shim_too, LOCAL | NICS) {
    struct flow flow = inheritable(borrowed_flow(), 0);
    int stranger = start_worker(FORK_WITHOUT_SHIM), worker = start_worker(SPAWN);
    order(stranger, SPEAK, NULL);
    close_socket(flow.fd, 0);
    peer_receives(flow, 7);
    expect_on_kernel(play_by_worker, (struct flow){worker, flow.peer_fd});
    order(worker, SPEAK, NULL);
    order(stranger, SPEAK, NULL);
    peer_receives(flow, 14);
}
