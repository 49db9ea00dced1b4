#include "hold.h"

#include "model.h"

enum { MOST_HELD = 1024, LONGEST_HELD = 1536 };

struct held {
    size_t first, end;
    struct {
        uint8_t bytes[LONGEST_HELD];
        struct arrival arrival;
    } frames[MOST_HELD];
};

static struct context *holdable;
static struct held incoming, outgoing;
static bool is_held;
static size_t admitted;

void note_holdable(struct context *context) { holdable = context; }

static void keep(struct held *held, struct arrival frame) {
    REQUIRE(held->end < MOST_HELD && frame.length <= LONGEST_HELD, "too much is held");
    frame.bytes = memcpy(held->frames[held->end].bytes, frame.bytes, frame.length);
    held->frames[held->end++].arrival = frame;
}

void model_hold(void) {
    REQUIRE(holdable, "model_hold: no device is open");
    ENTER(&holdable->verbs.context);
    if (incoming.first == incoming.end)
        incoming.first = incoming.end = 0;
    for (struct arrival arrival; wire_receive(&context->wire, &arrival);)
        keep(&incoming, arrival);
    admitted = incoming.first;
    is_held = true;
}

void model_admit(void) {
    ENTER(&holdable->verbs.context);
    admitted++;
}

void model_release(void) {
    ENTER(&holdable->verbs.context);
    for (size_t i = 0; i < outgoing.end; i++)
        wire_send(&context->wire, outgoing.frames[i].bytes, outgoing.frames[i].arrival.length);
    outgoing.end = 0;
    is_held = false;
}

void model_notice(void) {
    REQUIRE(holdable, "model_notice: no device is open");
    ENTER(&holdable->verbs.context);
    catch_up(context);
}

bool receive_unless_held(struct wire *wire, struct arrival *arrival) {
    if (incoming.first == incoming.end || (is_held && incoming.first == admitted))
        return !is_held && wire_receive(wire, arrival);
    *arrival = incoming.frames[incoming.first++].arrival;
    return true;
}

bool send_unless_held(struct wire *wire, uint8_t *frame, size_t length) {
    if (is_held)
        keep(&outgoing, (struct arrival){.bytes = frame, .length = length});
    return is_held || wire_send(wire, frame, length);
}
