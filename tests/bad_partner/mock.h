/* A bad partner. This process has no shim, and speaks the local ring's protocol by hand to a victim
 * that it starts: an accelerated echo server. The peer is a bystander, an honest client of that.
 *
 * A scenario misbehaves, and then the victim has to be unharmed. */
#pragma once

#include "../support/scenario.h"

#include <sys/stat.h>
#include <sys/un.h>

/* Version 2 of the protocol */

struct message {
    uint64_t version, token, inode, capacity, ring_id, ring_side;
};

enum writer_phase { OPEN = 1, TAKING_BACK, CLOSED };
enum reader_phase { INVITING = 1, STOPPED };
enum notice { JOINED = 1, ATTENTION, WAKE_EVERYONE };
enum { PAGE = 4096, DOORBELLS = 512, ENVELOPE = 72, SMALL_DATAGRAM = 96, DATAGRAM_SLACK = 69632 };

/* What the victim writes before a datagram. */
enum { BRIEF_ENVELOPE = 16 };

/* SO_PASSRIGHTS */
enum { PASS_RIGHTS = 83 };

typedef _Atomic uint64_t word;

struct cursors {
    _Alignas(128) word tail;
    word base, writer_phase, drops, stamps[4], kernel_bytes;
    _Alignas(128) word head;
    word taken;
    _Alignas(128) word reader_phase;
    word limit, wants_time, wants_stamps, awaiting_bytes, awaiting_room;
};

/* The first page of a flow's memory. Both are indexed by the side that writes. */
struct header {
    struct cursors queues[2];
    word tags[2];
};

struct tag_set {
    word summary[16], words[16][64];
};

struct ring_memory {
    char private_page[PAGE];
    word lifelines[16];
    struct mailbox {
        struct tag_set activity, attention;
        word sleepers[64][DOORBELLS / 64];
        struct tag_set stirs;
        _Alignas(128) word wants_notice;
    } mailboxes[2];
};

enum { RING_BYTES = (sizeof(struct ring_memory) + PAGE - 1) / PAGE * PAGE };

/* The mock's end of a flow to the victim (pairing.c) */

struct mock {
    int type, fd, port;
    /* Bytes that it has sent through the kernel. */
    long sent;
    /* The pairing's connection, and the ring's control socket. */
    int connection, control;
    uint64_t token;
    /* The victim's hello or offer. */
    struct message heard;
    int side, flow_file, ring_file;
    size_t capacity;
    struct header *header;
    struct ring_memory *ring;
};

/* A bound socket of SOCK_STREAM or SOCK_DGRAM, which `connect_mock` connects. */
struct mock new_mock(int type);
void connect_mock(struct mock *mock);
/* One round trip through the kernel, which lets the victim take a step. */
void ping(struct mock *mock);
/* Pings until the descriptor is readable or closed. */
void ping_until_readable(struct mock *mock, int fd);
/* Takes the name of the flow from this port to the victim. */
int listen_for_pairing(int type, int port);
/* Pings until the victim listens, and connects to it. */
void call_victim(struct mock *mock);
/* A new mock that has had the victim's hello. */
struct mock greeted_mock(int type);
struct message honest_message(struct mock *mock);
/* Returns whether the receiver's socket took it. `to` may be NULL. */
bool send_attached(int socket, const struct sockaddr_un *to, const void *bytes, size_t length,
                   const int *fds, int count);
/* Whether the victim hangs up without a word. */
bool is_turned_away(struct mock *mock);
size_t flow_bytes(const struct mock *mock);
int memory_file(size_t length, int seals);
void *map_file(int file, size_t length);
/* Makes the memory and the control socket of an offer, and gives what to attach to it. */
void prepare_offer(struct mock *mock, int attached[3]);
/* Makes an honest one, which the victim has to take. */
void make_offer(struct mock *mock);
/* Pair honestly. A guest takes the victim's offer, and a host makes its own. */
struct mock paired_guest(int type);
struct mock paired_host(int type);
struct sockaddr_un doorbell_of(uint64_t token, int number);
socklen_t name_length(const struct sockaddr_un *name);

/* The flow on the ring (queues.c) */

/* Switches both directions honestly, and proves it by a round trip. */
void switch_to_ring(struct mock *mock);
void ping_on_ring(struct mock *mock);
/* Posts the flow's tag and rings the victim's doorbells. */
void wake_victim(struct mock *mock);
void ask_for_attention(struct mock *mock);

/* The victim (victim.c) and the bystander (bystander.c) */

enum { VICTIM_PORT = 7000, NOBODY = 65534 };

extern pid_t victim;
/* What the bystander sends. */
extern const char secret[];

/* `style` is epoll, for one thread that serves everyone, or threads, for one each. */
_Noreturn void serve_as_victim(const char *style);
struct sockaddr_in loopback_port(int port);
/* A flow of the bystander's from this port, or from any. */
struct flow bystander_flow(int type, int port);
task tell_secrets;
void expect_bystander_on_ring(struct flow flow);
void start_bystander(void);
/* The bystander's flows and a new one are on the ring, and the victim then falls asleep. */
void expect_unharmed(void);
