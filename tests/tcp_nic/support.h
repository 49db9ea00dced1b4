/* What the TCP scenarios for the NIC rings use. This end is the host, and the peer is plain Linux
 * in another namespace. The hosts, the shell commands and `accel stats` are as for UDP. */
#pragma once

#include "../udp/support.h"

#include <linux/sockios.h>

enum { MB = 1 << 20, NOBODY = 65534 };

/* Connections (veth.c) */

enum role { ACCEPTING, CONNECTING };

/* DUAL_STACK gives the host a mapped address. Both ends have TCP_NODELAY. */
struct flow open_stream(enum family family, enum role role);
struct flow borrowed_stream(enum family family, enum role role);
/* A listener that the peer keeps, at a literal address, and a task that answers with its port. */
struct flow peer_listener(const char *ip);
task tell_port;
/* SIOCOUTQ: bytes that are unsent or unacknowledged. */
int queued_bytes(int fd);
/* Waits until everything that was sent is acknowledged. */
task await_acknowledgement;

/* The shortest segment, with its TCP header, that `drop_input` drops. */
enum { EVERYTHING = 0, ALL_DATA = 61, NOTHING = 1 << 30 };
/* Unlike a firewall rule it takes effect at once. Data that is to be dropped needs 60 bytes. */
task drop_input;
/* Waits until the socket has dropped a segment. */
task await_drop;

/* A router between the ends (router.c) */

/* Call it before any flow. The peer moves to a third namespace, and its old one forwards from
 * $RING_PEER_INTERFACE to `router0`, one segment to a packet. */
void add_router(void);
/* The peer's address, wherever it is. IPv4 for DUAL_STACK is mapped. */
const char *remote_ip(enum family family);
void on_router(const char *command);
/* Drops the forwarded packets that match an nftables expression, until the next call. */
void drop_at_router(const char *match);
void heal_router(void);
/* The same for a share of them, but never for so long that the flow would be given back. */
void lose_at_router(const char *match, int percent);
/* Both ways, but not the one-byte segments of a warm-up. */
void lose_percent(int percent);
/* Moves the calling thread to the host's namespace. */
void enter_host(void);

/* Streams in which every byte is checked (transfer.c) */

struct stream {
    int fd;
    long sent, received;
};

/* One call that does not wait, for at most that many bytes. They return whether any moved. */
bool try_sending(struct stream *stream, long most);
bool try_receiving(struct stream *stream, long most);
void send_next(struct stream *stream, long length);
void receive_next(struct stream *stream, long length);
/* Sends until the socket has stayed full for a nap. */
void fill(struct stream *stream);
/* Reads up to the end. Returns 0 for a clean one, and otherwise the error. */
int receive_to_end(struct stream *stream);
/* Sends and receives that many bytes at once, in random sizes. The other end does the same. */
task pump;
void transfer(struct flow flow, long length);

/* A thread of the peer that keeps sending and reading (chatter.c). The peer still takes tasks. */

struct stream start_chatter(struct flow flow);
void set_chatter_reading(bool is_reading);
/* Reads, and leaves `backlog` bytes unread, until bytes arrive that the kernel did not carry. */
void read_until_borrowed(struct stream *stream, int backlog);
/* Closes both ways, and checks that each end got what the other sent. */
void end_chatter(struct stream *stream);

/* Traffic that goes on whatever the host's rules do to it (traffic.c). A lane is one flow. A group
 * has TCP and UDP lanes of both families, some opened by each end, to one address of the peer. One
 * UDP socket of each family serves every group. Commands may use these variables:
 *
 *   $FREE4 $FREE6, $A4 $A6, $B4 $B6   the groups' addresses
 *   $SPARE4 $SPARE6                   another address of the peer
 *   $HOST4 $HOST6, $ALIAS4 $ALIAS6    the host's addresses */

enum { FREE = 1 << 0, GROUP_A = 1 << 1, GROUP_B = 1 << 2, ONLY_UDP = 1 << 3 };
enum { RULED = GROUP_A | GROUP_B, EVERY_GROUP = FREE | RULED };
/* The only port that a rule may translate to. */
enum { MASQUERADE_PORT = 6000 };

/* Call it first. It starts the administrator. */
void prepare_traffic(void);
/* Both ends drop their capabilities, and so are told of no rule. */
void drop_privileges(void);
/* The peer opens its lanes of the groups in `to_alias` towards the host's alias. */
void open_lanes(int groups, int to_alias);
void close_lanes(int groups);
/* Closes those whose course after a change would depend on its moment: stalled streams, and UDP
 * lanes that pass nothing. */
void close_blocked_lanes(void);
/* Plays long enough to borrow what can be, and notes what each lane delivers, and from where. */
void note_lanes(int groups);
/* Under the shim, plays until the kernel carries nothing of those that last passed both ways. */
void borrow_lanes(int groups);
/* Runs the command on the host in the middle of traffic, and plays until it has to be in effect. */
void change_rules(const char *command);
/* Under the shim, has only the opener of each UDP lane send, until the kernel carries nothing. */
void borrow_from_openers(void);
/* Has both ends of each UDP lane send, and plays until what that changes has to be in effect. */
void await_first_answers(void);
/* Waits until every stream has delivered all that it was given. */
void await_streams(void);
/* Under the shim, waits until each stream shows a reason that matches the expression. */
void expect_stream_reasons(int groups, const char *reason);

/* Proofs (proof.c) */

/* Warms up and plays. `play` has to return true, and the kernel must carry none of it. It must note
 * nothing, since it is repeated if the machine spoilt it. */
void attempt_on_ring(bool (*play)(struct flow), struct flow flow);
void transfer_on_ring(struct flow flow, long length);
/* Plays ping-pong, which the kernel has to carry. */
void expect_on_kernel(struct flow flow);
/* Under the shim, first plays until the socket shows a reason that matches the expression. */
void expect_refusal(struct flow flow, const char *reason);
/* Whether the kernel's socket is in repair mode, as it is while its flow is on a NIC ring. */
bool is_parked(int fd);
/* Under the shim, waits until a jq condition holds for the socket's entry in `accel stats`. */
void expect_stat(int fd, const char *condition);

/* Makes this child end with its parent, even if that becomes NOBODY (witness.c). */
void follow_an_unprivileged_parent(void);
/* The same for the peer. */
void keep_peer_with_nobody(void);
