/* What the TCP scenarios for the NIC rings use. This end is the host, and the peer is plain Linux
 * in another namespace. The hosts, the shell commands and `accel stats` are as for UDP. */
#pragma once

#include "../rings/support.h"

#include <linux/sockios.h>

enum { NOBODY = 65534 };

/* SIOCOUTQ: bytes that are unsent or unacknowledged. */
int queued_bytes(int fd);
/* Makes this child end with its parent, even if that becomes NOBODY. */
void follow_an_unprivileged_parent(void);
