/* A supervisor, which is not accelerated, runs trials. In each, two ends in processes of their own
 * exchange checked bytes and keep a ledger that outlives them. */
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MUST(call) must((long)(call), #call)

/* The leader is always accelerated, and sets the pace. The follower is on the local ring only. */
enum role { LEADER, FOLLOWER };
enum style { BLOCKING, POLLING, EDGE_TRIGGERED, DATAGRAMS };
enum phase { BORROWING, ON_RING, GIVING_BACK, BORROWING_AGAIN, ON_RING_AGAIN, CLOSING, PHASES };
enum blow { NO_BLOW, KILL, STOP, EXHAUST_MEMORY };

struct plan {
    uint64_t seed;
    enum style style;
    enum role victim;
    enum blow blow;
    /* The blow falls `delay_us` after the start of the victim's `call`th call in `phase`. */
    enum phase phase;
    unsigned call, delay_us;
    /* Only a call that lasts that long draws it: most likely one that borrows or gives back. */
    bool is_within_call;
    /* SOCKACCEL_FAULT for the victim, and the directory in which it leaves its mark. */
    char fault[512], sites[256];
    bool is_panic;
    /* The ends pause before some sends, which leaves their rings to the service thread. */
    bool has_pauses;
    /* A soak goes on making connections until the supervisor ends it. */
    bool is_soak;
};

struct account {
    /* Only bytes whose send has returned count as sent. */
    _Atomic uint64_t sent, received;
    /* The first error of a stream, other than EPIPE. */
    _Atomic int error;
    _Atomic bool saw_end_of_file, is_in_call, is_resting;
};

struct ledger {
    struct plan plan;
    struct account accounts[2];
    _Atomic enum phase phase;
    _Atomic unsigned port, connections, borrows;
    /* From then on the leader does not wait for a borrow. */
    _Atomic bool is_struck;
    _Atomic bool must_rest, must_finish;
};

extern struct ledger *ledger;

/* support.c */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
long must(long result, const char *call);
uint64_t below(uint64_t *state, uint64_t limit);
double seconds(void);
/* The ends are in two containers, which is on the local ring too. */
bool is_bridged(void);
bool is_local(void);
/* Between containers only TCP is borrowed. */
enum style last_style(void);
unsigned count_entries(const char *directory);
/* Polls for a long time, and fails as a hang. */
#define AWAIT(condition, what)                                                                     \
    for (double since = seconds(); !(condition); usleep(300 + (seconds() - since) * 1e4))          \
        if (seconds() - since > HANG_SECONDS)                                                      \
    fail("still waiting for %s", what)
#define HANG_SECONDS atoi(getenv("RING_HANG_SECONDS"))

/* blow.c: brackets each socket call of an end. */
void prepare_blow(enum role role);
void before_call(void);
void after_call(void);
void strike_at_last(void);

/* end.c, stream.c and datagrams.c */
void run_end(enum role role);
/* The leader's script. It says whether to go on sending. */
bool advance_script(int fd, bool was_on_ring);
void pause_sometimes(uint64_t *random);
void fill(unsigned char *bytes, size_t len, enum role sender, uint64_t offset);
void check(const unsigned char *bytes, size_t len, enum role sender, uint64_t offset);
void exchange_stream(int fd, enum role role, uint64_t *random);
void exchange_datagrams(int fd, enum role role, uint64_t *random);

/* trial.c */
struct outcome {
    bool was_killed, was_reset, was_in_call;
    enum phase phase;
};
void start_trial(const struct plan *plan);
struct outcome finish_trial(void);
void describe_trial(void);
size_t list_children(pid_t *pids, size_t most);
void expect_no_process_left(void);

/* The supervisor's modes. */
void run_blows(bool exhausts_memory, unsigned trials, uint64_t first_seed);
void run_sweep(const char *action, const char *step, unsigned one_in);
void run_soak(unsigned duration);
