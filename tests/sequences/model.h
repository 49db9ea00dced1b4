/* Random sequences of calls at both ends of one flow, checked against a model of Linux.
 *
 * What was sent may still be on its way, so the model keeps bounds: what must have arrived, and
 * what may have. Each result has to lie between them, and raises the lower one. */
#pragma once

#include "../udp/support.h"

enum {
    SLOTS = 4,
    /* Linux takes this many unread bytes, or datagrams, without waiting or dropping any. */
    ROOMY_BYTES = 24000,
    ROOMY_DATAGRAMS = 32,
    LARGEST_CALL = 400000,
    /* RLIMIT_NOFILE of a mortal peer. */
    TIGHT_LIMIT = 256,
};

struct registration {
    bool is_present, is_spent;
    unsigned events;
    /* For an edge: whether epoll_ctl has been called since the last wait, and what the other end
     * had offered and done by then. */
    bool is_fresh, knew_of_end;
    long offered_at_wait;
};

struct end {
    /* Duplicates of the socket. Each keeps its number while it is closed. */
    int fds[SLOTS];
    bool is_open[SLOTS];
    int set;
    struct registration registrations[SLOTS];
    pid_t process;
    /* A child that holds the socket and leaves it alone. */
    pid_t idler;
    bool is_nonblocking, has_timeout, uses_nagle, is_corked, keeps_alive;

    /* Of what this end sends, in bytes or datagrams: taken <= arrived <= sent <= offered. A send
     * that is under way has only been offered. */
    long taken, arrived, sent, offered;
    int lengths[ROOMY_DATAGRAMS];
    /* Sends that may be unacknowledged, and how much of the other's stream acknowledges them. */
    long unacknowledged, acknowledged_by;
    /* It has sent more than is roomy, so its buffer may be full. */
    bool has_flooded;

    bool has_shut_reading, has_shut_writing, is_closed, has_seen_end;
    bool may_be_reset, is_owed_reset, has_seen_error;
};

/* It lies in memory that both ends and their children share. */
struct model {
    struct end ends[2];
    bool is_stream;
    /* The peer's end is played by a process that lasts for this sequence at most. */
    bool is_peer_mortal;
    /* The program has done what may keep the flow on the kernel for good. */
    bool may_be_pinned;
};

/* The end that this thread plays, and the other (model.c) */

extern struct model *model;
extern struct end *own, *other;

void play_end(int end, uint64_t seed);
uint64_t mix(uint64_t value);
/* A random number below `bound`. */
int pick(int bound);
#define ONE_OF(...) ((const int[]){__VA_ARGS__}[pick(COUNT(((const int[]){__VA_ARGS__})))])
int open_slot(void);
int any_descriptor(void);

/* Poll events that the socket has for certain, that it will have, and that it may have. */
struct readiness {
    unsigned now, soon, possible;
};

struct readiness readiness(void);
/* Checks what a wait reported, of the events that it asked for. */
void check_events(struct readiness before, unsigned asked, unsigned reported);
/* Raises the lower bound to this many unread bytes or datagrams. */
void learn_unread(long count);
void learn_of_end(void);
/* Checks a call's error, other than EAGAIN. */
void check_error(int error);

/* The record of a sequence, which `fail` prints (record.c) */

void start_record(const char *scenario, long seed);
void record(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Records a call's result, and keeps errno. */
long record_result(long result);

/* Steps. One that does not apply just now does nothing. */

typedef void step(void);

/* transfers.c */
step send_some, receive_some, count_unread;
/* Calls that wait, for the steps that are made of several. */
void send_units(int count);
void receive_units(int count);
/* Where a byte or datagram starts in the pattern. */
size_t pattern_offset(long position);
bool has_room_for(int count);

/* waits.c */
step wait_by_poll, wait_by_select, wait_by_epoll, change_registration;

/* changes.c */
step duplicate, close_duplicate, set_some_option, give_back, fork_idler, fork_user;
step shut_down_some, close_end;
void stop_delaying(void);
void prepare_to_fork(void);
void end_idler(void);
void note_closed(bool is_abrupt);

/* mishaps.c */
step wait_unseen, spawn_bystander, run_out_of_descriptors, become_mortal, die;
