/* What Linux would say about one end, and what each answer reveals. */
#include "model.h"

struct model *model;
struct end *own, *other;

static uint64_t dice;

uint64_t mix(uint64_t value) {
    for (int round = 0; round < 3; round++)
        value = (value ^ value >> 29) * 0x9e3779b97f4a7c15 + 1;
    return value ^ value >> 32;
}

void play_end(int end, uint64_t seed) {
    _Static_assert(sizeof *model <= SHARED_BYTES / 2, "commands and addresses use the first half");
    model = (struct model *)((char *)peer_shared() + SHARED_BYTES / 2);
    own = &model->ends[end];
    other = &model->ends[!end];
    dice = seed;
}

int pick(int bound) { return mix(dice++) % bound; }

int open_slot(void) {
    int slot = pick(SLOTS);
    while (!own->is_open[slot])
        slot = (slot + 1) % SLOTS;
    return slot;
}

int any_descriptor(void) { return own->fds[open_slot()]; }

static unsigned events_with(bool has_input, bool has_room, bool has_ended) {
    unsigned events = has_input ? POLLIN : 0;
    if (has_room || own->has_shut_writing)
        events |= POLLOUT;
    if (has_ended || own->has_shut_reading)
        events |= POLLIN | POLLRDHUP | (own->has_shut_writing ? POLLHUP : 0);
    return events;
}

struct readiness readiness(void) {
    bool is_light = own->sent - own->taken <= ROOMY_BYTES / 4;
    struct readiness state = {
        .now = events_with(other->arrived > other->taken, is_light && !own->has_flooded,
                           own->has_seen_end || own->has_seen_error),
        .possible = events_with(other->offered > other->taken, true, other->has_shut_writing),
    };
    state.soon = state.now;
    if (own->may_be_reset)
        state.possible |= POLLIN | POLLRDHUP | POLLHUP | (own->has_seen_error ? 0 : POLLERR);
    else
        state.soon |= events_with(other->offered > other->taken, is_light, other->has_shut_writing);
    if (own->is_owed_reset)
        state.soon |= POLLIN | POLLOUT | POLLRDHUP | POLLHUP;
    return state;
}

void learn_unread(long count) {
    /* A give-back moves unread bytes to the sender's kernel socket, and the receiver's window
     * decides how many of them are readable again at once. */
    if (count > ROOMY_BYTES)
        count = ROOMY_BYTES;
    if (other->arrived < other->taken + count)
        other->arrived = other->taken + count;
}

void learn_of_end(void) {
    own->has_seen_end = true;
    other->arrived = other->sent;
}

void check_events(struct readiness before, unsigned asked, unsigned reported) {
    unsigned missing = before.now & asked & ~reported;
    unsigned unfounded = reported & ~(before.possible & asked);
    if (missing)
        fail("these events are missing: %s", event_names(missing));
    if (unfounded)
        fail("these events have no cause: %s", event_names(unfounded));
    if (reported & POLLIN && !(before.possible & POLLRDHUP))
        learn_unread(1);
    if (reported & POLLRDHUP && !own->has_shut_reading && !own->may_be_reset)
        learn_of_end();
}

void check_error(int error) {
    if (!own->may_be_reset || (error != ECONNRESET && error != EPIPE))
        fail("%s has no cause", strerrorname_np(error));
    if (error == ECONNRESET && own->has_seen_error)
        fail("the reset is reported twice");
    own->has_seen_error = true;
}
