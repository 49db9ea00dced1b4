/* What every scenario uses. A scenario drives one end of a flow, tells the peer what to do with
 * the other, and prints a transcript that must not depend on timing or on the shim. */
#pragma once

#define _GNU_SOURCE
/* Scenarios choose between a call and its _chk form themselves. */
#undef _FORTIFY_SOURCE

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define UNUSED __attribute__((unused))

enum {
    /* Long enough for a waiter to stop spinning and sleep. */
    NAP_MS = 40,
    /* The timeout of a wait that should end well before it. */
    PATIENCE_MS = 10000,
    /* Bytes that fit in a ring and in a new connection's receive window. */
    IN_FLIGHT = 40000,
    SHARED_BYTES = 4096,
};

/* Scenarios (registry.c) */

/* The rings on which the tests run a scenario, by their names in scenario.sh, and what it needs. */
enum {
    /* The peer is accelerated too: in another process, or in a thread of this one. */
    LOCAL = 1 << 0,
    LOCAL_THREADS = 1 << 1,
    /* The peer is unaccelerated, across a veth pair. Closing every descriptor unplugs the model. */
    XDP = 1 << 2,
    XDP_FOUR_QUEUES = 1 << 3,
    MODEL = 1 << 4,
    MODEL_IPOIB = 1 << 5,
    /* Like the first two, in soft-roce.sh. */
    RDMA = 1 << 6,
    RDMA_THREADS = 1 << 7,
    /* LD_PRELOAD takes the place of `accel run`, so there is no door to a guardian. */
    BARE_PRELOAD = 1 << 8,
    NEEDS_ROOT = 1 << 9,
    /* Unread input ends the borrow, as by default. Other scenarios may leave it on the ring. */
    HEALS = 1 << 10,
    /* With ACCEL_TRUST_UNPRIVILEGED=1. */
    TRUSTED = 1 << 11,
    /* Also on emulated NICs with their real drivers, in real-drivers.sh. */
    DRIVERS = 1 << 12,
    /* The peer is accelerated, across a bridge. In tcp/, LOCAL implies it. */
    CONTAINERS = 1 << 13,
    /* The same with delay and loss. */
    CONTAINERS_LOSSY = 1 << 14,
    /* A scenario of tcp/ that cannot have its ends in two network namespaces. */
    ONE_NAMESPACE = 1 << 15,

    LOOPBACK = LOCAL | LOCAL_THREADS,
    NICS = XDP | MODEL,
};

struct scenario {
    const char *file, *name;
    int flags;
    void (*run)(void);
};

#define SCENARIO(name, flags)                                                                      \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        static const struct scenario scenario = {__FILE__, #name, flags, name};                    \
        add_scenario(&scenario);                                                                   \
    }                                                                                              \
    static void name(void)

void add_scenario(const struct scenario *scenario);
/* The one that the first argument names. It serves `--list` and `--peer` itself, and exits. */
const struct scenario *choose_scenario(int argc, char **argv);

/* The transcript (transcript.c) */

void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* If a suite sets it, `fail` calls it last. */
extern void (*explain_failure)(void);

/* No socket call sets it, so a call that succeeds must leave it in errno. */
#define UNTOUCHED_ERRNO EDOM
/* Notes a call's result and errno. */
#define SHOW(call) (errno = UNTOUCHED_ERRNO, show(#call, (long)(call), NULL))
/* The same, with as many bytes of `buffer` as the call returned. */
#define SHOW_READ(call, buffer) (errno = UNTOUCHED_ERRNO, show(#call, (long)(call), buffer))
/* For the steps that are not under test. */
#define MUST(call) must(__FILE__, __LINE__, #call, (long)(call))
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, #condition))
/* Repeats the next statement until `condition` holds, for what the shim learns a little late. */
#define UNTIL(condition)                                                                           \
    for (long deadline = now_ms() + PATIENCE_MS; !(condition);                                     \
         now_ms() < deadline ? sleep_ms(2)                                                         \
                             : fail("%s:%d: never %s", __FILE__, __LINE__, #condition))

long show(const char *call, long result, const char *buffer);
long must(const char *file, int line, const char *call, long result);
/* Names poll or epoll bits. The text lasts until this thread's next call. */
const char *event_names(unsigned events);
/* Notes every poll bit that `fd` has now. */
void note_readiness(int fd);
/* Waits for one of `events`, a hang-up or an error. */
void await_events(int fd, short events);

/* Repeats (repeats.c) */

/* A running total of the time for which either end's threads waited for a processor, or a
 * hypervisor took one away. */
long machine_delay_ms(void);
/* The first of those, for any process. */
long run_queue_ms(pid_t process);
/* For a try that went wrong. Fails, unless the delay has grown by `slack_ms`: then it reports a
 * repeat, and the caller tries again. `problem` is a format for `number`. */
void fail_unless_delayed(long delay_before, int slack_ms, const char *problem, long number);

/* Epoll sets (sets.c) */

/* Makes an epoll_ctl call that must succeed. `tag` names the descriptor in the transcript. */
void watch(int set, int operation, int fd, unsigned events, char tag);
/* A new set with one descriptor, tagged `s`. */
int set_of(int fd, unsigned events);
/* Notes the result of any of the epoll waits, in the order of the tags. */
void note_events(int count, struct epoll_event *events);
void note_wait(int set, int timeout_ms);

/* Flows (flow.c) */

struct flow {
    int fd;
    /* Only meaningful in the peer. */
    int peer_fd;
};

/* A socket that listens on the address `host`, at a port of the kernel's choice. */
int listen_on(const char *host);
int port_of(int fd);
int connect_to(const char *host, int port);
int accept_from(int listener);
/* The peer connects to `peer_host`, and this end accepts from `listener` and closes it. */
struct flow open_flow_from(int listener, const char *peer_host);
struct flow open_flow(void);
/* The peer listens on `host`, which must be a literal. Gives the listener's port. */
int peer_listens(const char *host);
/* The peer accepts from that listener, with accept4's flags, and closes it. */
int peer_accepts(int flags);
/* Plays ping-pong. Under the shim, goes on until the flow has left the kernel, or fails. */
void warm_up(struct flow flow);
/* One batch of round trips. */
void play_ping_pong(struct flow flow);
/* Enough of them to borrow a flow that can be, for one that must not. */
void keep_busy(struct flow flow);
/* `warm_up` with another way to play a batch. */
void warm_up_by(void (*play)(struct flow), struct flow flow);
/* A batch for a flow whose `peer_fd` is also ours. */
void play_both_ends(struct flow flow);
struct flow borrowed_flow(void);
/* Plays ping-pong. Under the shim, fails if anything took the kernel since the last warm-up. */
void expect_on_ring(struct flow flow);
/* The same without the ping-pong. */
void expect_no_segments(void);
/* A Tcp counter of this network namespace, such as OutSegs. */
long tcp_counter(const char *name);
/* The same from any snmp or netstat file. */
long counter_in(const char *table, const char *name);
/* A borrowed flow with IN_FLIGHT unread bytes each way. */
struct flow loaded_flow(void);
/* Has the peer give the flow back, and fails if `set`, or poll for -1, ever misses unread input. */
void expect_input_across_a_give_back(struct flow flow, int set);
/* Reads those bytes at both ends, and then exchanges a few more. */
void unload(struct flow flow);
/* Sends a word each way, and notes what arrives. */
void exchange(struct flow flow);

/* The peer (peer.c). It does one task at a time, with every signal blocked. */

typedef void task(int fd, intptr_t argument);

void peer_create(bool in_thread);
/* The peer is `command`, which has to start this program again and reach `peer_serve`. Tasks and
 * literals keep their addresses only in a program that is not position-independent. */
void peer_create_by(char *const command[]);
void peer_serve(void);
/* SHARED_BYTES that both ends see, for arguments that are more than a word. */
void *peer_shared(void);
void peer_finish(void);
void peer_start(struct flow flow, task *run, intptr_t argument);
/* Waits for the task, adds its notes to the transcript, and returns what it gave `peer_answer`. */
int peer_join(void);
int peer_run(struct flow flow, task *run, intptr_t argument);
void peer_answer(int value);
bool is_peer_a_process(void);
pid_t peer_pid(void);
/* Waits for the peer's process to end, and notes how it did. */
void peer_await_end(void);
/* Sends it SIGKILL first. */
void peer_kill(void);
/* In the peer, keeps a line for `peer_join` and returns true. */
bool peer_keeps_note(const char *line);

/* Where the two ends are (loopback.c, or tcp_nic/support/veth.c) */

extern const struct ends {
    /* This end's addresses, and one of the peer's. */
    const char *ipv4, *ipv6, *mapped, *peer_ipv4;
    /* Bytes that Linux takes from a new connection's sender while nobody reads. */
    long buffered;
    /* The length of a stream that has to reach rare moments. */
    long flood;
    /* Flows, at most 26, that a busy machine can warm up before the first counts as idle. */
    int many;
} ends;

/* A count that stands still while every flow is on a ring. */
long kernel_segments(void);
/* Runs a task that sends `length` bytes, and waits until they have reached this end. */
void peer_delivers(struct flow flow, task *run, intptr_t argument, int length);
/* Waits until that many bytes are unread at the peer. */
void await_arrival(struct flow flow, int length);

/* Tasks, which either end may do (tasks.c) */

task send_text;
/* After NAP_MS. */
task send_text_later;
/* Waits for that many bytes, or an ending, and notes them. */
task receive_text;
/* That many bytes of a sequence that shows any loss or reordering. */
task send_pattern;
task receive_pattern;
/* The same with no note. */
task check_pattern;
/* Notes the result of one blocking read, and ignores the argument. */
task read_once;
/* Waits for input and notes the events. The second takes an epoll set. */
task wait_in_poll;
task wait_in_set;
task close_socket;
/* After NAP_MS. */
task close_later;
/* Closes with a reset. */
task reset_socket;
/* The argument is shutdown's. */
task shut_down;
/* Makes the shim give the flow back for a while, and leaves the socket as it was. */
task force_give_back;
/* Answers with the number of unread bytes. */
task tell_unread;
task do_nothing;

/* `text` must be a literal: the peer may have its own memory. */
void peer_sends(struct flow flow, const char *text);
void peer_sends_pattern(struct flow flow, int length);
/* Follow it with `peer_join`. */
void peer_sends_later(struct flow flow, const char *text);
void peer_receives(struct flow flow, int length);
void fill_pattern(unsigned char *bytes, size_t length, size_t offset);
bool is_pattern(const unsigned char *bytes, size_t length, size_t offset);

/* Small conveniences (system.c) */

bool is_under_shim(void);
void sleep_ms(int milliseconds);
long now_ms(void);
void set_nonblocking(int fd, bool on);
void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);
void set_timeout(int fd, int name, int milliseconds);
int unread_bytes(int fd);
int count_open_descriptors(void);
/* A size from /proc/self/status, such as "RssAnon:". */
long status_kib(const char *field);
void on_signal(int number, void (*handler)(int), int flags);
/* A handler, and its count. */
void count_signal(int number);
extern volatile sig_atomic_t signals;
/* A system call, and a write, without libc, as a Go runtime makes them. */
long raw_call(long number, long first, long second, long third);
long raw_write(int fd, const char *bytes, long length);
/* Waits for input without libc, as smol does, and fails if none comes. */
void await_input_unseen(int fd);
/* Keeps the calling thread on that processor, where its wake-up displaces nobody. Returns `cpu`. */
int take_turns_on(int cpu);
pthread_t start_thread(void *(*run)(void *), void *argument);
void *join_thread(pthread_t thread);
/* Fails unless the child exits with status 0. */
void await_child(pid_t child);
/* Sends SIGSTOP, and waits until that has stopped every thread. */
void stop_process(pid_t process);
/* Does a task in a forked child, and waits for it. */
void in_child(task *run, int fd, intptr_t argument);
/* An unnamed file that holds `length` bytes of the pattern. */
int pattern_file(size_t length);
/* Sends `*fd` over a Unix socket, or receives it. */
void pass_descriptor(int channel, int *fd, bool is_sender);
/* Moves the calling thread to the network namespace that this variable names. */
void enter_namespace(const char *variable);
/* SIGALRM, until it is called with 0. */
void tick_every(int microseconds);
/* Starts a task that blocks, and leaves it by siglongjmp from a handler. */
void jump_out_of(task *wait, int fd);

struct job {
    task *run;
    int fd;
    intptr_t argument;
    atomic_int thread_id;
};

/* Starts a thread on a task that blocks, and waits until it is asleep. */
pthread_t start_blocked(struct job *job);
