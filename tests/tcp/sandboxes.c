/* seccomp filters, namespaces and credentials: what a second thread or a new call would break. */
#include "../support/scenario.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>

/* The listed calls get one action, and all others the other. */
static void install_filter(const int *calls, int count, unsigned listed, unsigned others) {
    struct sock_filter steps[128] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0)};
    for (int i = 0; i < count; i++)
        steps[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, calls[i], count - i, 0);
    steps[count + 1] = (struct sock_filter)BPF_STMT(BPF_RET, others);
    steps[count + 2] = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    MUST(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
                 &(struct sock_fprog){count + 3, steps}));
}

static void forbid(const int *calls, int count, unsigned action) {
    install_filter(calls, count, action, SECCOMP_RET_ALLOW);
}

static void allow_only_transfers(void) {
    static const int calls[] = {SYS_read, SYS_write, SYS_close, SYS_exit_group};
    install_filter(calls, COUNT(calls), SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}

static void echo_to_the_end(int fd) {
    for (char byte; read(fd, &byte, 1) == 1 && byte != 'q';)
        if (write(fd, &byte, 1) != 1)
            _exit(1);
    close(fd);
    _exit(0);
}

static void ask(int fd, int rounds) {
    for (char byte = 'a'; rounds--; REQUIRE(read(fd, &byte, 1) == 1 && byte == 'a'))
        MUST(write(fd, &byte, 1));
}

/* A child echoes. It is confined before its first byte, or else once its flow is on the ring. */
static void serve_confined(void (*confine)(void), bool is_late) {
    int listener = listen_on(ends.ipv4), port = port_of(listener);
    pid_t child = MUST(fork());
    if (child == 0) {
        int fd = connect_to(ends.ipv4, port);
        for (char byte = 0; is_late && byte != 'c'; MUST(write(fd, &byte, 1)))
            REQUIRE(read(fd, &byte, 1) == 1);
        confine();
        echo_to_the_end(fd);
    }
    int fd = accept_from(listener);
    if (is_late) {
        long before;
        UNTIL((before = kernel_segments(), ask(fd, 20),
               !is_under_shim() || kernel_segments() == before));
        send_text(fd, (intptr_t) "cunread");
        receive_text(fd, 7);
    }
    ask(fd, 200);
    sleep_ms(NAP_MS);
    ask(fd, 200);
    send_text(fd, (intptr_t) "q");
    await_child(child);
    read_once(fd, 0);
}

SCENARIO(tight_filter_before_the_first_byte, LOCAL) { serve_confined(allow_only_transfers, false); }

SCENARIO(tight_filter_on_a_borrowed_flow, LOCAL) { serve_confined(allow_only_transfers, true); }

static void forbid_shared_memory(void) {
    forbid((int[]){SYS_memfd_create, SYS_ppoll}, 2, SECCOMP_RET_TRAP);
}

SCENARIO(filter_that_traps_one_call_of_ours, LOCAL) { serve_confined(forbid_shared_memory, true); }

static void answer_from_a_sandbox(int fd, intptr_t set) {
    forbid_shared_memory();
    send_text(fd, (intptr_t) "child");
    note_wait(set, PATIENCE_MS);
    read_once(fd, 0);
}

static void hear_and_answer(int fd, intptr_t length) {
    receive_text(fd, length);
    send_text(fd, (intptr_t) "answer");
}

SCENARIO(child_sandboxes_itself_before_it_uses_the_flow, LOCAL) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    send_text(flow.fd, (intptr_t) "parent");
    peer_start(flow, hear_and_answer, 11);
    in_child(answer_from_a_sandbox, flow.fd, set);
    peer_join();
    keep_busy(flow);
}

SCENARIO(second_filter_after_one_that_allows_only_threads, LOCAL) {
    struct flow flow = loaded_flow();
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_clone, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JSET, CLONE_THREAD, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    for (int i = 0; i < 2; i++)
        SHOW(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}));
    unload(flow);
}

enum { SWEEP_ROUNDS = 60 };

static void ask_through(int set, int asker, int answerer) {
    char byte = 'a';
    for (int round = 0; round < SWEEP_ROUNDS; round++) {
        if (write(asker, &byte, 1) != 1 || epoll_wait(set, &(struct epoll_event){0}, 1, -1) != 1 ||
            read(answerer, &byte, 1) != 1 || write(answerer, &byte, 1) != 1 ||
            read(asker, &byte, 1) != 1)
            _exit(1);
        /* A wait that sleeps, which also lets the service thread start. */
        if (round % 16 == 15)
            epoll_wait(set, &(struct epoll_event){0}, 1, 1);
    }
}

static _Noreturn void live_a_flows_life(int forbidden) {
    forbid(&forbidden, 1, SECCOMP_RET_KILL_PROCESS);
    struct sockaddr_in addresses[3];
    int fds[3];
    for (int i = 0; i < COUNT(fds); i++) {
        addresses[i] = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
        fds[i] = socket(AF_INET, i == 0 ? SOCK_STREAM : SOCK_DGRAM, 0);
        bind(fds[i], (void *)&addresses[i], sizeof *addresses);
        getsockname(fds[i], (void *)&addresses[i], &(socklen_t){sizeof *addresses});
    }
    int client = socket(AF_INET, SOCK_STREAM, 0);
    listen(fds[0], 1);
    connect(client, (void *)&addresses[0], sizeof *addresses);
    connect(fds[1], (void *)&addresses[2], sizeof *addresses);
    connect(fds[2], (void *)&addresses[1], sizeof *addresses);
    int server = accept(fds[0], NULL, NULL), set = set_of(server, EPOLLIN);
    watch(set, EPOLL_CTL_ADD, fds[2], EPOLLIN, 'u');
    ask_through(set, client, server);
    ask_through(set, fds[1], fds[2]);
    /* Bytes to take back. */
    _exit(write(client, "x", 1) != 1 || close(client) != 0 || read(server, &(char){0}, 1) != 1);
}

/* A call that we make and do not try out first would show as one more death. */
SCENARIO(filter_that_kills_any_one_call, LOCAL) {
    int on_ring = 0;
    MUST(prctl(PR_SET_DUMPABLE, 0, 0, 0, 0));
    for (int number = 0; number < 470; number = number == SYS_rseq ? 424 : number + 1) {
        long before = kernel_segments();
        int status;
        pid_t child = MUST(fork());
        if (child == 0)
            live_a_flows_life(number);
        MUST(waitpid(child, &status, 0));
        if (status != 0)
            note("call %d: wait status %#x", number, status);
        on_ring += status == 0 && kernel_segments() - before < 2 * SWEEP_ROUNDS;
    }
    REQUIRE(!is_under_shim() || on_ring > 0);
}

/* Starts the scenario again under the filter. */
static void inherit_filter(void (*confine)(void), const char *scenario) {
    if (getenv("IS_CONFINED"))
        return;
    pid_t child = MUST(fork());
    if (child == 0) {
        setenv("IS_CONFINED", "1", 1);
        confine();
        MUST(execl("/proc/self/exe", "tcp", scenario, NULL));
    }
    await_child(child);
    peer_finish();
    exit(0);
}

static void forbid_locks(void) { forbid((int[]){SYS_flock}, 1, SECCOMP_RET_KILL_PROCESS); }

SCENARIO(inherited_filter_that_would_kill_us, LOCAL) {
    inherit_filter(forbid_locks, __func__);
    struct flow flow = open_flow();
    keep_busy(flow);
    exchange(flow);
}

/* Some of what Docker's default profile and systemd's @system-service leave out. */
static const int privileged[] = {SYS_bpf,        SYS_perf_event_open, SYS_ptrace, SYS_mount,
                                 SYS_chroot,     SYS_pidfd_getfd,     SYS_kcmp,   SYS_userfaultfd,
                                 SYS_pivot_root, SYS_io_uring_setup};

static void confine_like_docker(void) {
    forbid(privileged, COUNT(privileged), SECCOMP_RET_ERRNO | EPERM);
    forbid((int[]){SYS_clone3}, 1, SECCOMP_RET_ERRNO | ENOSYS);
}

static void confine_like_systemd(void) {
    forbid(privileged, COUNT(privileged), SECCOMP_RET_KILL_PROCESS);
    /* Many units add ~@resources. */
    forbid((int[]){SYS_sched_setaffinity, SYS_setrlimit}, 2, SECCOMP_RET_KILL_PROCESS);
}

SCENARIO(accelerated_under_dockers_kind_of_filter, LOCAL) {
    inherit_filter(confine_like_docker, __func__);
    exchange(borrowed_flow());
}

SCENARIO(accelerated_under_systemds_kind_of_filter, LOCAL) {
    inherit_filter(confine_like_systemd, __func__);
    exchange(borrowed_flow());
}

SCENARIO(mild_filter_leaves_the_flow_on_the_ring, LOCAL) {
    struct flow flow = borrowed_flow();
    confine_like_systemd();
    expect_on_ring(flow);
    exchange(borrowed_flow());
}

SCENARIO(nic_ring_ends_before_a_filter_that_forbids_it, NICS) {
    struct flow flow = loaded_flow();
    confine_like_systemd();
    unload(flow);
    keep_busy(flow);
}

SCENARIO(namespaces_change_as_with_one_thread, LOCAL | NEEDS_ROOT) {
    struct flow flow = loaded_flow();
    int mounts = MUST(open("/proc/self/ns/mnt", O_RDONLY));
    SHOW(unshare(CLONE_NEWNS));
    SHOW(setns(mounts, CLONE_NEWNS));
    unload(flow);
    warm_up(flow);
    SHOW(unshare(CLONE_NEWUSER));
    exchange(flow);
}

/* The partner's last message is often unread, and a second thread of ours then closes that socket. */
SCENARIO(namespaces_change_again_and_again, LOCAL | NEEDS_ROOT) {
    int mounts = MUST(open("/proc/self/ns/mnt", O_RDONLY));
    for (int i = 0; i < 30; i++) {
        borrowed_flow();
        for (int again = 0; again < 5; again++)
            MUST(setns(mounts, CLONE_NEWNS));
    }
}

SCENARIO(filter_leaves_a_new_pid_namespace_empty, LOCAL | NEEDS_ROOT) {
    MUST(unshare(CLONE_NEWPID));
    confine_like_docker();
    in_child(do_nothing, 0, 0);
    note("the first child has started");
}

static void *change_credentials(void *is_over) {
    while (!*(atomic_bool *)is_over)
        MUST(prctl(PR_SET_KEEPCAPS, 0, 0, 0, 0));
    return NULL;
}

static void connect_and_echo(int unused UNUSED, intptr_t port) {
    for (int i = 0; i < 40; i++) {
        pid_t child = MUST(fork());
        if (child == 0)
            echo_to_the_end(connect_to(ends.ipv4, port));
        await_child(child);
    }
}

/* Each change starts our thread anew. */
SCENARIO(credentials_change_while_new_partners_pair, LOCAL) {
    int listener = listen_on(ends.ipv4);
    atomic_bool is_over = false;
    pthread_t changer = start_thread(change_credentials, &is_over);
    peer_start((struct flow){0}, connect_and_echo, port_of(listener));
    for (int i = 0; i < 40; i++) {
        int fd = accept_from(listener);
        ask(fd, 200);
        MUST(close(fd));
    }
    peer_join();
    is_over = true;
    join_thread(changer);
    exchange(borrowed_flow());
}

/* libc makes every thread follow setresgid, and aborts if they do not all succeed. */
SCENARIO(capabilities_kept_across_a_change_of_user, LOCAL | NEEDS_ROOT) {
    struct flow flow = borrowed_flow();
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2] = {{1 << CAP_SETGID, 1 << CAP_SETGID, 0}};
    SHOW(prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0));
    SHOW(setresuid(1234, 1234, 1234));
    SHOW(syscall(SYS_capset, &header, sets));
    SHOW(setresgid(1234, 1234, 1234));
    exchange(flow);
}

SCENARIO(last_thread_exits_in_a_chroot, LOCAL | NEEDS_ROOT) {
    pid_t child = MUST(fork());
    if (child == 0) {
        int listener = listen_on(ends.ipv4);
        struct flow flow = {.fd = connect_to(ends.ipv4, port_of(listener))};
        flow.peer_fd = accept_from(listener);
        warm_up_by(play_both_ends, flow);
        REQUIRE(dlopen("libgcc_s.so.1", RTLD_NOW));
        MUST(chroot("/proc/sys/net"));
        pthread_exit(NULL);
    }
    await_child(child);
    note("the process has ended");
}
