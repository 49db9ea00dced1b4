/* What signal handlers are given, how they are installed, and what they leave behind. */
#include "../support/scenario.h"

#include <ucontext.h>

static struct flow flow;
static volatile sig_atomic_t calls;

static void count_call(int number UNUSED) { calls++; }

static void check_borrowed_after_a_jump(task *wait, bool is_on_set) {
    flow = open_flow();
    int set = set_of(flow.fd, EPOLLIN);
    jump_out_of(wait, is_on_set ? set : flow.fd);
    warm_up(flow);
    peer_sends_later(flow, "wake");
    wait(is_on_set ? set : flow.fd, 0);
    peer_join();
    expect_no_segments();
}

SCENARIO(borrowed_after_a_jump_out_of_read, LOOPBACK | NICS) {
    check_borrowed_after_a_jump(read_once, false);
}
SCENARIO(borrowed_after_a_jump_out_of_poll, LOOPBACK | NICS) {
    check_borrowed_after_a_jump(wait_in_poll, false);
}
SCENARIO(borrowed_after_a_jump_out_of_epoll, LOOPBACK | NICS) {
    check_borrowed_after_a_jump(wait_in_set, true);
}

static void make_the_flow_busy(int number UNUSED) {
    keep_busy(flow);
    peer_sends_later(flow, "after the handler");
}

static void *signal_later(void *thread) {
    sleep_ms(NAP_MS);
    pthread_kill(*(pthread_t *)thread, SIGUSR1);
    return NULL;
}

/* The read starts over in the kernel, so its bytes have to arrive there. */
SCENARIO(handler_makes_the_flow_busy_and_returns, LOOPBACK | NICS) {
    flow = open_flow();
    on_signal(SIGUSR1, make_the_flow_busy, SA_RESTART | SA_NODEFER);
    pthread_t self = pthread_self(), sender = start_thread(signal_later, &self);
    read_once(flow.fd, 0);
    peer_join();
    join_thread(sender);
    warm_up(flow);
}

static char other_stack[1 << 18];
static struct {
    siginfo_t info;
    bool is_on_other_stack, has_context, was_blocked, is_mask_applied;
} seen;

static void record(int number, siginfo_t *info, void *context) {
    ucontext_t *interrupted = context;
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    seen.info = *info;
    seen.is_on_other_stack = (uintptr_t)&mask - (uintptr_t)other_stack < sizeof other_stack;
    seen.has_context = interrupted->uc_stack.ss_sp == other_stack;
    seen.was_blocked = sigismember(&interrupted->uc_sigmask, number);
    seen.is_mask_applied = sigismember(&mask, number) && sigismember(&mask, SIGUSR2);
}

static void *queue_later(void *thread) {
    sleep_ms(NAP_MS);
    pthread_sigqueue(*(pthread_t *)thread, SIGRTMIN, (union sigval){42});
    return NULL;
}

SCENARIO(handler_gets_its_information_stack_and_mask, LOOPBACK | NICS) {
    flow = borrowed_flow();
    MUST(sigaltstack(&(stack_t){other_stack, 0, sizeof other_stack}, NULL));
    struct sigaction action = {.sa_sigaction = record, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaddset(&action.sa_mask, SIGUSR2);
    MUST(sigaction(SIGRTMIN, &action, NULL));
    pthread_t self = pthread_self(), sender = start_thread(queue_later, &self);
    while (!seen.info.si_signo)
        poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, 5 * NAP_MS);
    join_thread(sender);
    SHOW(seen.info.si_code == SI_QUEUE && seen.info.si_pid == getpid());
    SHOW(seen.info.si_value.sival_int);
    note("other stack %d, context %d, blocked before %d, masked now %d", seen.is_on_other_stack,
         seen.has_context, seen.was_blocked, seen.is_mask_applied);
    expect_on_ring(flow);
}

static void note_action(int number) {
    struct sigaction action;
    MUST(sigaction(number, NULL, &action));
    note("ours %d, default %d, flags %#x, masks SIGUSR2 %d", action.sa_handler == count_call,
         action.sa_handler == SIG_DFL, action.sa_flags, sigismember(&action.sa_mask, SIGUSR2));
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

SCENARIO(actions_read_back_as_installed, LOOPBACK | NICS) {
    flow = borrowed_flow();
    SHOW(signal(SIGUSR2, count_call) == SIG_DFL);
    note_action(SIGUSR2);
    SHOW(siginterrupt(SIGUSR2, true));
    SHOW(signal(SIGUSR2, count_call) == count_call);
    note_action(SIGUSR2);
    SHOW(sysv_signal(SIGUSR2, count_call) == count_call);
    note_action(SIGUSR2);
    raise(SIGUSR2);
    note_action(SIGUSR2);
    SHOW(sigset(SIGUSR2, count_call) == SIG_DFL);
    SHOW(sigset(SIGUSR2, SIG_HOLD) == count_call);
    raise(SIGUSR2);
    SHOW(sigset(SIGUSR2, count_call) == SIG_HOLD);
    struct sigaction action = {.sa_sigaction = record, .sa_flags = SA_SIGINFO}, old;
    SHOW(sigaction(SIGUSR2, &action, &old) == 0 && old.sa_handler == count_call);
    note_action(SIGUSR2);
    SHOW(sigaction(SIGKILL, &action, NULL));
    SHOW(signal(NSIG, count_call) == SIG_ERR);
    SHOW(signal(SIGUSR2, SIG_ERR) == SIG_ERR);
    SHOW(calls);
    expect_on_ring(flow);
}

SCENARIO(one_time_handler_runs_once, LOOPBACK | NICS) {
    flow = borrowed_flow();
    sysv_signal(SIGURG, count_call);
    struct job reader = {.run = read_once, .fd = flow.fd};
    pthread_t thread = start_blocked(&reader);
    pthread_kill(thread, SIGURG);
    join_thread(thread);
    note_action(SIGURG);
    SHOW(calls);
    expect_on_ring(flow);
}

enum { PEEKS = 1500 };

static volatile sig_atomic_t misses;
static atomic_bool is_done;

static void peek(int number UNUSED) {
    int saved = errno;
    misses += recv(flow.fd, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT) != 1;
    calls++;
    errno = saved;
}

static void *install_often(void *unused UNUSED) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    while (!is_done) {
        on_signal(SIGALRM, peek, SA_RESTART);
        signal(SIGALRM, peek);
    }
    return NULL;
}

/* A handler that ran inside a hook would not see the ring. */
SCENARIO(handler_is_installed_while_its_signal_arrives, LOCAL | NICS) {
    flow = borrowed_flow();
    peer_sends(flow, "unread");
    expect_no_segments();
    signal(SIGALRM, peek);
    pthread_t installer = start_thread(install_often, NULL);
    tick_every(100);
    for (long end = now_ms() + 5 * NAP_MS; calls == 0 || (calls < PEEKS && now_ms() < end);)
        REQUIRE(recv(flow.fd, &(char){0}, 1, MSG_PEEK) == 1);
    tick_every(0);
    is_done = true;
    join_thread(installer);
    SHOW(misses);
}

static char flood[32 << 20];

static void send_a_flood(int fd, intptr_t sent) {
    *(long *)sent = send(fd, flood, sizeof flood, 0);
}

static void read_to_the_end(int fd, intptr_t unused UNUSED) {
    long total = 0;
    for (long got; (got = MUST(read(fd, flood, 1 << 16)));)
        total += got;
    peer_answer(total);
}

SCENARIO(interrupted_send_returns_what_it_sent, LOOPBACK | NICS) {
    flow = borrowed_flow();
    on_signal(SIGUSR1, count_call, SA_RESTART);
    long sent;
    struct job sender = {.run = send_a_flood, .fd = flow.fd, .argument = (intptr_t)&sent};
    pthread_t thread = start_blocked(&sender);
    pthread_kill(thread, SIGUSR1);
    join_thread(thread);
    SHOW(sent > 0 && sent < (long)sizeof flood);
    SHOW(calls);
    peer_start(flow, read_to_the_end, 0);
    MUST(shutdown(flow.fd, SHUT_WR));
    SHOW(peer_join() == sent);
}

SCENARIO(cancel_in_send, LOOPBACK | NICS) {
    flow = borrowed_flow();
    long sent;
    struct job sender = {.run = send_a_flood, .fd = flow.fd, .argument = (intptr_t)&sent};
    pthread_t thread = start_blocked(&sender);
    pthread_cancel(thread);
    join_thread(thread);
    peer_sends(flow, "still open");
    read_once(flow.fd, 0);
    close_socket(flow.fd, 0);
}

static void stop_continue_and_send(int fd, intptr_t process) {
    sleep_ms(NAP_MS);
    MUST(kill(process, SIGSTOP));
    sleep_ms(NAP_MS);
    MUST(kill(process, SIGCONT));
    send_text_later(fd, (intptr_t) "continued");
}

SCENARIO(read_goes_on_after_a_stop, LOCAL | NICS) {
    flow = borrowed_flow();
    peer_start(flow, stop_continue_and_send, getpid());
    read_once(flow.fd, 0);
    peer_join();
    warm_up(flow);
}
