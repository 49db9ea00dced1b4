/* What the scenarios for real drivers use. They run in real-drivers.sh. Those with the flag DRIVERS
 * leave the hosts as they found them, and the others get hosts of their own. */
#pragma once

#include "../tcp_nic/support.h"

/* The NIC (nic.c) */

/* Whether real-drivers.sh expects the ring in this mode. */
bool is_mode(const char *name);
/* A file under /sys/class/net/INTERFACE. The text lasts until the next call. */
const char *link_text(const char *interface, const char *file);
long link_number(const char *interface, const char *file);
void set_link(const char *interface, const char *file, const char *text);
/* How many lines of ACCEL_LOG_FILE have the text. */
int times_logged(const char *text);
/* Opens the ring, waits for the links that a first attach may reset, and borrows a stream. */
struct flow attach(void);
/* TCP and UDP of both families and a group, with full frames, all on the ring. */
void check_traffic(void);

/* A thread of the peer that pings the host, with frames of every size up to the MTU (bystander.c).
 * Its traffic is in neither the TCP nor the UDP counters. */

void start_bystander(int mtu);
/* Fails unless every ping has come back intact. Returns their number. */
int finish_bystander(void);

/* Stacked devices (stacks.c). Each takes both ends' addresses from the device under it. */

/* Call it first, with the name of the device that will be on top. */
void accelerate_only(const char *interface);
/* `bond0`, of both NICs. The peer gets a device of the type `peer_type`. */
void add_bond(const char *options, const char *peer_type);
/* Waits until both ports are up, and with 802.3ad carry traffic. */
void await_ports(void);
/* `vlan5` */
void add_vlan(void);
/* `bridge0`, at the host only. */
void add_bridge(void);
/* The device that has the addresses, at both ends. */
extern const char *host_top, *peer_top;

/* Moves `bond0` from one port to the other that many times, each time under a TCP and a UDP stream
 * that are checked at both ends and are on the ring (failover.c). */
void check_failovers(int count);
