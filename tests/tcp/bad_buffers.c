/* Memory that faults: the program's buffers, and the stats file. */
#include "../support/scenario.h"

#include <glob.h>
#include <setjmp.h>

enum { PAGE = 4096 };

static char *pages_that_allow(int access) {
    char *pages = mmap(NULL, 2 * PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(pages != MAP_FAILED);
    return pages;
}

static void use_bad_buffer(struct flow flow, char *bad) {
    struct iovec part = {bad, 5};
    SHOW(write(flow.fd, bad, 5));
    SHOW(writev(flow.fd, &part, 1));
    SHOW(send(flow.fd, bad, PAGE, MSG_DONTWAIT));
    peer_sends(flow, "kept");
    await_events(flow.fd, POLLIN);
    SHOW(read(flow.fd, bad, 5));
    SHOW(readv(flow.fd, &part, 1));
    SHOW(recv(flow.fd, bad, 5, MSG_PEEK));
    read_once(flow.fd, 0);
    exchange(flow);
}

SCENARIO(unmapped_buffer_gives_efault, LOOPBACK | NICS) {
    use_bad_buffer(borrowed_flow(), pages_that_allow(PROT_NONE));
}

SCENARIO(buffer_past_a_files_end_gives_efault, LOCAL | NICS) {
    char *empty = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, pattern_file(0), 0);
    REQUIRE(empty != MAP_FAILED);
    use_bad_buffer(borrowed_flow(), empty);
}

SCENARIO(bad_second_buffer_moves_nothing, LOCAL | NICS) {
    char good[] = "ab";
    struct iovec parts[] = {{good, 2}, {pages_that_allow(PROT_NONE), 5}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    for (int as_message = 0; as_message < 2; as_message++) {
        struct flow flow = borrowed_flow();
        peer_sends(flow, "kept");
        await_events(flow.fd, POLLIN);
        SHOW(as_message ? recvmsg(flow.fd, &message, 0) : readv(flow.fd, parts, COUNT(parts)));
        read_once(flow.fd, 0);
        SHOW(as_message ? sendmsg(flow.fd, &message, 0) : writev(flow.fd, parts, COUNT(parts)));
        exchange(flow);
    }
}

SCENARIO(bad_arguments_give_efault, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    int set = set_of(flow.fd, EPOLLIN);
    void *bad = pages_that_allow(PROT_NONE), *read_only = pages_that_allow(PROT_READ);
    peer_sends(flow, "kept");
    await_events(flow.fd, POLLIN);
    SHOW(writev(flow.fd, bad, 1));
    SHOW(sendmsg(flow.fd, bad, 0));
    SHOW(recvmsg(flow.fd, bad, 0));
    SHOW(read(flow.fd, read_only, 4));
    SHOW(poll(bad, 1, 0));
    SHOW(epoll_ctl(set, EPOLL_CTL_MOD, flow.fd, bad));
    SHOW(epoll_wait(set, read_only, 1, 0));
    SHOW(epoll_pwait(set, &(struct epoll_event){0}, 1, 0, bad));
    SHOW(syscall(SYS_pselect6, 0, NULL, NULL, NULL, &(struct timespec){0}, bad));
    SHOW(syscall(SYS_clone3, bad, 64));
    SHOW(syscall(SYS_io_submit, 0, 1, bad));
    SHOW(poll(read_only, 1, 0));
    SHOW(ioctl(flow.fd, FIONREAD, bad));
    read_once(flow.fd, 0);
}

static int faulting_fd;

static void write_bad_buffer(int unused UNUSED) {
    SHOW(write(faulting_fd, pages_that_allow(PROT_NONE), 5));
}

static void *write_bad_buffer_first(void *unused UNUSED) {
    write_bad_buffer(0);
    return NULL;
}

SCENARIO(bad_buffer_gives_efault_while_faults_are_blocked, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    struct sigaction action = {.sa_handler = write_bad_buffer};
    sigset_t *all = &action.sa_mask;
    faulting_fd = flow.fd;
    sigfillset(all);
    MUST(sigaction(SIGUSR1, &action, NULL));
    MUST(raise(SIGUSR1));
    MUST(sigprocmask(SIG_BLOCK, all, NULL));
    write_bad_buffer(0);
    MUST(syscall(SYS_rt_sigprocmask, SIG_SETMASK, all, NULL, 8));
    write_bad_buffer(0);
    pthread_t thread;
    pthread_attr_t attributes;
    REQUIRE(pthread_attr_init(&attributes) == 0);
    REQUIRE(pthread_attr_setsigmask_np(&attributes, all) == 0);
    REQUIRE(pthread_create(&thread, &attributes, write_bad_buffer_first, NULL) == 0);
    join_thread(thread);
    exchange(flow);
}

SCENARIO(bad_buffer_gives_efault_while_faults_are_ignored, LOCAL) {
    struct flow flow = borrowed_flow();
    faulting_fd = flow.fd;
    MUST(fcntl(flow.fd, F_SETFD, FD_CLOEXEC));
    SHOW(signal(SIGSEGV, SIG_IGN) == SIG_DFL);
    write_bad_buffer(0);
    SHOW(raise(SIGSEGV));
    /* A new program ignores it too. */
    SHOW(system("kill -SEGV $$"));
    write_bad_buffer(0);
    SHOW(execl("/nowhere", "nowhere", NULL));
    write_bad_buffer(0);
    SHOW(signal(SIGSEGV, SIG_DFL) == SIG_IGN);
    exchange(flow);
}

SCENARIO(blocked_fault_that_was_sent_stays_pending, LOCAL) {
    sigset_t faults;
    struct flow flow = borrowed_flow();
    sigemptyset(&faults);
    sigaddset(&faults, SIGBUS);
    MUST(sigprocmask(SIG_BLOCK, &faults, NULL));
    MUST(raise(SIGBUS));
    MUST(fcntl(STDOUT_FILENO, F_GETFL));
    exchange(flow);
    SHOW(sigwaitinfo(&faults, NULL));
}

static sigjmp_buf after_fault;

static void leave_fault(int number) { siglongjmp(after_fault, number); }

static void fault(void) { *(volatile char *)pages_that_allow(PROT_NONE) = 1; }

SCENARIO(programs_own_faults_reach_its_handler, LOCAL) {
    struct flow flow = borrowed_flow();
    struct sigaction action;
    MUST(sigaction(SIGSEGV, NULL, &action));
    SHOW(action.sa_handler == SIG_DFL);
    on_signal(SIGSEGV, leave_fault, SA_RESETHAND);
    SHOW(write(flow.fd, pages_that_allow(PROT_NONE), 1));
    int number = sigsetjmp(after_fault, 1);
    if (number == 0)
        fault();
    note("the handler got signal %d", number);
    MUST(sigaction(SIGSEGV, NULL, &action));
    SHOW(action.sa_handler == SIG_DFL);
    exchange(flow);
}

SCENARIO(programs_own_faults_still_kill_it, LOCAL) {
    borrowed_flow();
    for (int is_sent = 0; is_sent < 2; is_sent++) {
        int status;
        pid_t child = MUST(fork());
        if (child == 0) {
            is_sent ? (void)raise(SIGBUS) : fault();
            _exit(0);
        }
        MUST(waitpid(child, &status, 0));
        note("ended by signal %d", WTERMSIG(status));
    }
}

SCENARIO(truncated_stats_file_does_no_harm, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    char pattern[256];
    glob_t files;
    snprintf(pattern, sizeof pattern, "%s/*.stats", getenv("ACCEL_STATS_DIR"));
    REQUIRE((glob(pattern, 0, NULL, &files) == 0) == is_under_shim());
    for (size_t i = 0; i < files.gl_pathc; i++)
        MUST(truncate(files.gl_pathv[i], 0));
    expect_on_ring(flow);
    sleep_ms(NAP_MS);
    exchange(borrowed_flow());
}

SCENARIO(bad_names_and_empty_buffers_are_refused, LOCAL | NICS) {
    char text[8] = "text", name[16] = "";
    struct iovec parts[] = {{text, 4}, {(void *)-4096, 0}};
    struct msghdr messages[] = {
        {.msg_name = name, .msg_namelen = -1, .msg_iov = parts, .msg_iovlen = 1},
        {.msg_iov = parts, .msg_iovlen = COUNT(parts)},
    };
    for (int i = 0; i < 2 * COUNT(messages); i++) {
        struct flow flow = borrowed_flow();
        peer_sends(flow, "kept");
        await_events(flow.fd, POLLIN);
        SHOW(i % 2 ? recvmsg(flow.fd, &messages[i / 2], 0) : sendmsg(flow.fd, &messages[i / 2], 0));
        read_once(flow.fd, 0);
    }
    struct msghdr unreadable = {pages_that_allow(PROT_NONE), 16, parts, 1, NULL, 0, 0};
    SHOW(sendmsg(borrowed_flow().fd, &unreadable, 0));
    SHOW(sendto(borrowed_flow().fd, text, 4, 0, unreadable.msg_name, 16));
}
