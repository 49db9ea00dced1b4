/* What the TCP scenarios for the NIC rings use. This end is the host, and the peer is plain Linux
 * in another namespace. The hosts, the shell commands and `accel stats` are as for UDP. */
#pragma once

#include "../rings/support.h"

#include <linux/sockios.h>

/* SIOCOUTQ: bytes that are unsent or unacknowledged. */
int queued_bytes(int fd);
