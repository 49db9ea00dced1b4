#pragma once

#include <err.h>
#include <linux/seccomp.h>

#include "../src/subnet.h"

/* calls.c */
/* Holds up the calls of this thread and its descendants that may need another answer than the
 * kernel's. Gives the descriptor on which they are announced. */
int trap_calls(void);
void answer_next_call(int announcements, int interface);

/* replies.c */
/* Copies routing messages, with `interface` and its neighbours as those of IPoIB. Gives the length,
 * which is at most twice what it was. */
size_t rewrite_replies(int interface, void *replies, int length, void *rewritten);
