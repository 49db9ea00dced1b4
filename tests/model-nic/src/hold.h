/* For benchmarks of a process with one context. While the wire is held, frames wait in memory and
 * the model makes no system call, which would cool the caller's caches as no real device does. */
#pragma once

#include "wire.h"

/* Takes in the frames that have come, and keeps those that are sent from now on. */
void model_hold(void);
/* Lets one of the frames that were taken in arrive. */
void model_admit(void);
/* Sends what was kept. */
void model_release(void);
/* Completes and stamps the frames that have come, as a device does with nobody polling. */
void model_notice(void);

struct context;
void note_holdable(struct context *context);
/* As wire_receive and wire_send, unless the wire is held. */
bool receive_unless_held(struct wire *wire, struct arrival *arrival);
bool send_unless_held(struct wire *wire, uint8_t *frame, size_t length);
