/* poll, select and epoll. A wait has a long timeout only if the model says that it will end. */
#include "model.h"

enum { ALWAYS = POLLERR | POLLHUP, EDGE_REPEATS = 4 };

static unsigned any_events(void) {
    return ONE_OF(POLLIN, POLLIN, POLLIN, POLLIN | POLLRDHUP, POLLIN | POLLOUT, POLLOUT, POLLRDHUP);
}

static int any_timeout(bool will_end) { return will_end && pick(4) ? PATIENCE_MS : pick(8) == 0; }

/* A wait that finds its events only at its timeout has missed a wake-up. */
static void check_promptness(long started, int timeout, int count) {
    if (timeout == PATIENCE_MS && (count == 0 || now_ms() - started >= timeout))
        fail("the wait never woke");
}

void wait_by_poll(void) {
    struct pollfd entries[] = {{any_descriptor(), any_events(), 0}, {-1, POLLIN, 0}};
    struct readiness before = readiness();
    unsigned asked = entries[0].events | ALWAYS;
    int timeout = any_timeout(before.soon & asked);
    struct timespec limit = {timeout / 1000, timeout % 1000 * 1000000};
    record("poll(%d, %s, %d ms)", entries[0].fd, event_names(entries[0].events), timeout);
    long started = now_ms();
    int count = MUST(pick(2) ? poll(entries, 1, timeout) : ppoll(entries, 2, &limit, NULL));
    record(" = %s", event_names(entries[0].revents));
    REQUIRE(count == (entries[0].revents != 0));
    check_promptness(started, timeout, count);
    check_events(before, asked, entries[0].revents);
}

void wait_by_select(void) {
    int fd = any_descriptor();
    unsigned asked = ONE_OF(POLLIN, POLLIN, POLLOUT, POLLIN | POLLOUT);
    fd_set readable, writable;
    FD_ZERO(&readable);
    FD_ZERO(&writable);
    if (asked & POLLIN)
        FD_SET(fd, &readable);
    if (asked & POLLOUT)
        FD_SET(fd, &writable);
    struct readiness before = readiness();
    int timeout = any_timeout(before.soon & asked);
    struct timeval limit = {timeout / 1000, timeout % 1000 * 1000};
    record("select(%d, %s, %d ms)", fd, event_names(asked), timeout);
    long started = now_ms();
    int count = MUST(select(fd + 1, &readable, &writable, NULL, &limit));
    unsigned reported = FD_ISSET(fd, &readable) * POLLIN | FD_ISSET(fd, &writable) * POLLOUT;
    record(" = %s", event_names(reported));
    REQUIRE(count == __builtin_popcount(reported));
    check_promptness(started, timeout, count);
    check_events(before, asked, reported);
}

void change_registration(void) {
    int slot = open_slot();
    struct registration *entry = &own->registrations[slot];
    int usual = entry->is_present ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    int operation = pick(4) ? usual : ONE_OF(EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL);
    unsigned mode = ONE_OF(0, 0, EPOLLET, EPOLLET, EPOLLONESHOT, EPOLLET | EPOLLONESHOT);
    struct epoll_event event = {any_events() | mode, {.u64 = slot}};
    record("epoll_ctl(%s, %d, %s%s%s)", (const char *[]){"", "ADD", "DEL", "MOD"}[operation],
           own->fds[slot], event_names(event.events), mode & EPOLLET ? " ET" : "",
           mode & EPOLLONESHOT ? " ONESHOT" : "");
    long result = record_result(epoll_ctl(own->set, operation, own->fds[slot], &event));
    if ((operation == EPOLL_CTL_ADD) == entry->is_present) {
        REQUIRE(result < 0 && errno == (entry->is_present ? EEXIST : ENOENT));
        return;
    }
    REQUIRE(result == 0);
    *entry = (struct registration){
        .is_present = operation != EPOLL_CTL_DEL, .events = event.events, .is_fresh = true};
}

/* Whether a registration has to be reported, once the socket has `events` and that much input. */
static bool is_due(const struct registration *entry, unsigned events, long input) {
    if (!entry->is_present || entry->is_spent || !(events & (entry->events | ALWAYS)))
        return false;
    if (!(entry->events & EPOLLET) || entry->is_fresh)
        return true;
    /* Behind many unread bytes, new ones may wait for the window to open. */
    bool has_new_input = input > entry->offered_at_wait && input > other->taken &&
                         input - other->taken <= ROOMY_BYTES;
    bool has_new_end = events & POLLRDHUP && !entry->knew_of_end;
    return (entry->events & POLLIN && has_new_input && !own->may_be_reset) ||
           (entry->events & (POLLIN | POLLRDHUP) && has_new_end);
}

/* Returns whether an edge was reported. */
static bool checked_epoll_wait(void) {
    struct readiness before = readiness();
    bool will_end = false, is_owed[SLOTS], has_edge = false;
    for (int slot = 0; slot < SLOTS; slot++) {
        will_end |= is_due(&own->registrations[slot], before.soon, other->offered);
        is_owed[slot] = is_due(&own->registrations[slot], before.now, other->arrived);
    }
    int timeout = any_timeout(will_end);
    struct epoll_event events[SLOTS + 1];
    unsigned reported[SLOTS] = {0};
    record("epoll_wait(%d ms)", timeout);
    long started = now_ms();
    int count = MUST(record_result(epoll_wait(own->set, events, COUNT(events), timeout)));
    check_promptness(started, timeout, count);
    for (int i = 0; i < count; i++) {
        uint64_t slot = events[i].data.u64;
        REQUIRE(slot < SLOTS && !reported[slot] && events[i].events);
        reported[slot] = events[i].events;
        record(" [%d: %s]", own->fds[slot], event_names(reported[slot]));
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        struct registration *entry = &own->registrations[slot];
        if (reported[slot] && (!entry->is_present || entry->is_spent))
            fail("descriptor %d is reported, and is not armed", own->fds[slot]);
        if (reported[slot] || is_owed[slot])
            check_events(before, entry->events | ALWAYS, reported[slot]);
        entry->is_spent |= reported[slot] && entry->events & EPOLLONESHOT;
        entry->is_fresh = false;
        entry->knew_of_end = before.possible & POLLRDHUP;
        entry->offered_at_wait = other->offered;
        has_edge |= reported[slot] && entry->events & EPOLLET;
    }
    return has_edge;
}

/* Linux promises no exact count of edges, and a borrow or give-back may add one. But they stop. */
void wait_by_epoll(void) {
    bool is_calm = other->arrived == other->offered && !own->has_flooded && pick(2);
    for (int repeats = 0; checked_epoll_wait() && is_calm; repeats++) {
        if (repeats == EDGE_REPEATS)
            fail("an edge keeps being reported");
        record(", ");
    }
}
