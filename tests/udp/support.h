/* What every UDP scenario uses, beyond what the TCP scenarios have. This end is the host. On a NIC
 * ring the peer is unaccelerated and in another namespace; on the local ring it is preloaded too.
 *
 * A datagram may still be on its way when its send returns: wait for it before a call that does
 * not, and show that one was not delivered by sending another after it. */
#pragma once

#include "../support/scenario.h"

#include <linux/net_tstamp.h>
#include <net/if.h>
#include <netinet/udp.h>

/* The hosts that ring-hosts.sh made (main.c) */

bool is_ring(const char *name);
/* One of its RING_ variables. */
const char *setting(const char *name);
int interface_index(void);
/* Starts the scenario again unless the variable has this value already. Call it first. */
void run_with(const char *variable, const char *value);
/* On an older kernel, ends the scenario as skipped. Call it first. */
void need_linux(int major, int minor, const char *feature);

/* Sockets (sockets.c) */

/* DUAL_STACK is an IPv6 socket at the host and an IPv4 one at the peer. */
enum family { IPV4, IPV6, DUAL_STACK };
enum mode { UNCONNECTED, CONNECTED };

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_storage storage;
    };
    socklen_t length;
};

#define NOWHERE ((struct address){.length = 0})

struct address address_of(const char *ip, int port);
/* The text lasts until this thread's next call. */
const char *address_text(const void *address);
struct address local_address(int fd);
int local_port(int fd);
const char *host_ip(enum family family);
const char *peer_ip(enum family family);
/* `sharing` is SO_REUSEADDR, SO_REUSEPORT or 0. */
int bound_socket(struct address local, int sharing);
/* A socket at the peer, which is connected unless `remote` is NOWHERE. */
int peer_socket(struct address local, struct address remote);
/* Another socket at the peer that is connected to this port of the host. */
struct flow peer_socket_to(enum family family, int peer_port, int host_port);
/* A socket with SO_REUSEADDR that the peer's process holds in the host's namespace. */
int peer_socket_on_host(struct address local);
/* Makes `send_bytes` on an unconnected socket go there. */
void aim(int fd, struct address destination);
struct address aim_of(int fd);
/* Flows take ports in pairs from 7000: the host's, and then the peer's, which is connected. */
struct flow open_datagrams(enum family family, enum mode mode);
/* Runs `check` on a borrowed flow of each family and mode, and expects it to stay on the ring. */
void on_every_flow(void (*check)(struct flow));
void peer_sets_option(struct flow flow, int level, int name, int value);
/* A classic filter that keeps everything. */
task attach_own_filter;
/* Notes what SO_GET_FILTER says. */
void note_filter(int fd);

/* Datagrams (datagrams.c) */

enum { BATCH = 16, LARGEST_DATAGRAM = 65507 };

ssize_t try_send(int fd, const void *bytes, size_t length);
void send_bytes(int fd, const void *bytes, size_t length);
/* Fails if nothing comes. */
size_t receive_bytes(int fd, void *bytes, size_t capacity);
bool has_input_within(int fd, int milliseconds);
/* Sends the literal. */
task send_word;
/* Waits for one datagram, and notes it and its source. */
task note_datagram;
/* That many datagrams, numbered from 0. */
task send_numbered;
task check_numbered;
/* One datagram of that many bytes of the pattern. */
task send_sized;
task check_sized;
/* Reads until nothing comes for a while, and answers how many datagrams did. */
task discard_input;
void peer_hears(struct flow flow);
/* The peer sends the literal, and it is there to be read. */
void deliver(struct flow flow, const char *text);
/* Sends a word each way, and notes what arrives. */
void trade_words(struct flow flow);

/* Control messages (control.c) */

struct control {
    _Alignas(struct cmsghdr) char bytes[256];
    size_t length;
};

void add_control(struct control *control, int level, int type, const void *value, size_t length);
ssize_t send_with(int fd, const char *text, struct control *control);
/* Waits for a datagram, and notes its flags and what fits in that many bytes of control buffer. */
task note_control;

/* Multicast (groups.c) */

enum { GROUP_PORT = 7000, MOST_SINKS = 3 };

/* For IPV4 and IPV6. */
extern const char *const group_a[], *const group_b[], *const wildcard[];
/* The sockets that `play_to_sinks` reads. */
extern int sinks[MOST_SINKS], sink_count;

int level_of(const char *ip);
/* In the IP_ and IPV6_ forms. */
void set_membership(int fd, const char *group, bool is_member);
/* A socket that shares GROUP_PORT at the address `bound`. The second also joins a group. */
int receiver(const char *bound);
int member(const char *bound, const char *group);
/* A flow to `fd`, from a new socket of the peer that sends to GROUP_PORT of `group`. */
struct flow feed(int fd, const char *source, const char *group);
void play_to_sinks(struct flow flow);
/* On verbs: borrows until the NIC's copies are what is delivered, or expects that they never are.
 */
void borrow_copies(struct flow flow);
void expect_originals_alone(struct flow flow);
/* How many of the NIC's copies have been delivered. */
long delivered_copies(void);

/* The proof that a flow left the kernel (proof.c) */

/* InDatagrams and OutDatagrams of Udp and Udp6 in this namespace. */
long kernel_datagrams(void);
/* A batch to the host, a batch to the peer, and both. */
void play_inward(struct flow flow);
void play_outward(struct flow flow);
void play_both_ways(struct flow flow);
/* Under the shim, repeats `play` until the kernel carries none of it, or fails. */
void borrow_by(void (*play)(struct flow), struct flow flow);
void borrow(struct flow flow);
struct flow borrowed_datagrams(enum family family, enum mode mode);
/* Under the shim, fails if the kernel carried more than that since the last borrow. */
void expect_kernel_carried(long most);
/* Plays both ways, and expects that the kernel carried nothing since the last borrow. */
void expect_still_borrowed(struct flow flow);
/* Under the shim, repeats `play` until the socket shows a reason code that matches the regular
 * expression. The kernel has to carry the flow. */
void expect_fallback(void (*play)(struct flow), struct flow flow, const char *reason);
void expect_new_flow_on_kernel(const char *reason);
bool shows_reason(int fd, const char *reason);
/* Under the shim, waits for the reason with no traffic. */
void await_reason(int fd, const char *reason);

/* The latency profile (latency.c) */

/* Like `run_with`. */
void run_eagerly(void);
/* By sockaccel.h. It fails under the shim if the socket does not get there. */
void await_ring(int fd);
/* For a socket with SO_TIMESTAMPNS. */
void expect_time_of_arrival(struct flow flow);
/* Receives a byte, and gives the microseconds from `time` to its SO_TIMESTAMPNS. */
long stamped_after(int fd, struct timespec time);

/* Timestamps of sends (send_stamps.c). One socket has them at a time. */

enum {
    PLAIN_STAMPS = SOF_TIMESTAMPING_TX_SOFTWARE,
    NUMBERED_STAMPS = PLAIN_STAMPS | SOF_TIMESTAMPING_OPT_ID | SOF_TIMESTAMPING_OPT_TSONLY,
};

struct stamped_send {
    uint32_t id;
    long began;
};

/* With SO_TIMESTAMPING's flags. */
void ask_for_send_stamps(int fd, int flags);
struct stamped_send send_stamped(int fd);
/* Waits for all of that send's, checks their ids and times, and describes the last. */
const char *take_stamps(int fd, struct stamped_send send);
/* A batch of round trips. */
void play_stamped(struct flow flow);
/* Notes a stamp, and how polls and epoll sets show it. */
void check_send_stamps(struct flow flow);

/* Shell commands, which the peer starts so that the host's process is undisturbed (commands.c) */

#define on_host(...) ((void)run_command(true, false, __VA_ARGS__))
#define on_peer(...) ((void)run_command(false, false, __VA_ARGS__))
/* The number that a command prints on the host. */
#define number_from(...) run_command(true, true, __VA_ARGS__)
long run_command(bool is_for_host, bool needs_number, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Leaves them to a third process, so that the peer is undisturbed too and both ends may drop their
 * privileges. Call it before any socket is opened. */
void start_administrator(void);
/* What a jq filter makes of `accel stats --json` for this process, or for one of its sockets.
 * True is 1, and false and null are 0. */
long process_stat(const char *filter);
long socket_stat(int fd, const char *filter);
/* 0 if there is none. */
long xdp_program_id(void);
/* The two processes of the guardian that this namespace's programs have started. */
pid_t guardian_front(void);
pid_t guardian_steward(void);
/* Under the shim, sends the signal to both. */
void signal_guardian(const char *name);
/* Under the shim, kills both at once, and waits until they are gone. */
void kill_guardian(void);
