/* Steps that move no bytes themselves: descriptors, options, forks and endings. */
#include "model.h"

#include <sys/prctl.h>

static bool has_registrations(void) {
    bool any = false;
    for (int slot = 0; slot < SLOTS; slot++)
        any |= own->registrations[slot].is_present;
    return any;
}

/* What a NIC ring holds reaches the kernel socket behind any newer datagrams. */
static void empty_the_nic_ring(void) {
    if (!model->is_stream && !is_ring("local"))
        receive_units(other->sent - other->taken);
}

static void prepare_to_close(int slot) {
    if (own->registrations[slot].is_present) {
        model->may_be_pinned = true;
        empty_the_nic_ring();
    }
}

void duplicate(void) {
    int from = any_descriptor(), slot = pick(SLOTS), to = own->fds[slot];
    if (from == to)
        return;
    int form = pick(own->is_open[slot] ? 3 : 4);
    record("%s(%d) to %d", (const char *[]){"dup2", "dup3", "dup, dup2", "F_DUPFD"}[form], from,
           to);
    prepare_to_close(slot);
    int between = form == 2 ? MUST(dup(from)) : from;
    int result = form == 1   ? dup3(from, to, O_CLOEXEC)
                 : form == 3 ? fcntl(from, ONE_OF(F_DUPFD, F_DUPFD_CLOEXEC), to)
                             : dup2(between, to);
    REQUIRE(result == to);
    if (between != from && between != to)
        MUST(close(between));
    own->is_open[slot] = true;
}

/* Its registration lasts as long as any duplicate does. */
void close_duplicate(void) {
    int slot = open_slot();
    if (slot == open_slot())
        return;
    record("close(%d)", own->fds[slot]);
    prepare_to_close(slot);
    MUST(pick(2) ? close(own->fds[slot]) : close_range(own->fds[slot], own->fds[slot], 0));
    own->is_open[slot] = false;
}

static void set_flag(bool *flag, bool on, int level, int name, bool is_inverted) {
    REQUIRE(get_option(any_descriptor(), level, name) == (*flag != is_inverted));
    set_option(any_descriptor(), level, name, on != is_inverted);
    *flag = on;
}

void stop_delaying(void) {
    if (own->is_corked)
        set_flag(&own->is_corked, false, IPPROTO_TCP, TCP_CORK, false);
    if (own->uses_nagle)
        set_flag(&own->uses_nagle, false, IPPROTO_TCP, TCP_NODELAY, true);
}

void set_some_option(void) {
    int fd = any_descriptor(), on = pick(2);
    switch (pick(model->is_stream ? 8 : 6)) {
    case 0:
        record("O_NONBLOCK(%d, %d)", fd, on);
        REQUIRE(!!(MUST(fcntl(fd, F_GETFL)) & O_NONBLOCK) == own->is_nonblocking);
        set_nonblocking(fd, own->is_nonblocking = on);
        break;
    case 1:
        record("FIONBIO(%d, %d)", fd, on);
        MUST(ioctl(fd, FIONBIO, &on));
        own->is_nonblocking = on;
        break;
    case 2:
        record("SO_RCVTIMEO(%d, %d ms)", fd, on);
        set_timeout(fd, SO_RCVTIMEO, own->has_timeout = on);
        break;
    case 3:
        record("SO_KEEPALIVE(%d)", on);
        set_flag(&own->keeps_alive, on, SOL_SOCKET, SO_KEEPALIVE, false);
        break;
    case 4:
        record("%s(%d, 200000)", on ? "SO_SNDBUF" : "SO_RCVBUF", fd);
        set_option(fd, SOL_SOCKET, on ? SO_SNDBUF : SO_RCVBUF, 200000);
        break;
    case 5:
        record("SO_ERROR(%d)", fd);
        int error = record_result(get_option(fd, SOL_SOCKET, SO_ERROR));
        if (error)
            check_error(error);
        break;
    case 6:
        record("TCP_NODELAY(%d)", !on);
        set_flag(&own->uses_nagle, on, IPPROTO_TCP, TCP_NODELAY, true);
        break;
    default:
        on = on && pick(2);
        record("TCP_CORK(%d)", on);
        set_flag(&own->is_corked, on, IPPROTO_TCP, TCP_CORK, false);
    }
}

void give_back(void) {
    record("give back");
    force_give_back(any_descriptor(), 0);
}

void prepare_to_fork(void) { model->may_be_pinned |= has_registrations(); }

static pid_t fork_child(void) {
    prepare_to_fork();
    pid_t child = MUST(fork());
    if (child == 0)
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    return child;
}

void end_idler(void) {
    if (own->idler) {
        MUST(kill(own->idler, SIGKILL));
        MUST(waitpid(own->idler, NULL, 0));
    }
    own->idler = 0;
}

void fork_idler(void) {
    record(own->idler ? "kill the idle child" : "fork an idle child");
    if (own->idler)
        return end_idler();
    pid_t child = fork_child();
    if (child == 0) {
        pause();
        _exit(0);
    }
    own->idler = child;
}

void fork_user(void) {
    static step *const steps[] = {send_some, receive_some, wait_by_poll, count_unread};
    empty_the_nic_ring();
    record("fork { ");
    pid_t child = fork_child();
    if (child == 0) {
        for (int left = pick(4); left > 0; left--) {
            steps[pick(COUNT(steps))]();
            record("; ");
        }
        /* The model keeps in high descriptors what a real NIC has in the kernel. */
        if (pick(2))
            getenv("MODEL_NIC_INTERFACE") ? (void)MUST(close_range(3, 511, 0)) : closefrom(3);
        (pick(2) ? exit : _exit)(0);
    }
    await_child(child);
    record("}");
}

/* Bytes that reach an end which has shut down both ways draw a reset. */
static void foresee_reset(void) {
    if (own->has_shut_reading && own->has_shut_writing && other->sent > other->arrived)
        own->may_be_reset = other->may_be_reset = true;
}

void shut_down_some(void) {
    int fd = any_descriptor(), how = ONE_OF(SHUT_WR, SHUT_WR, SHUT_WR, SHUT_RD, SHUT_RDWR);
    record("shutdown(%d, %s)", fd, (const char *[]){"RD", "WR", "RDWR"}[how]);
    bool may_have_ended = own->may_be_reset || (own->has_shut_writing && other->has_shut_writing);
    REQUIRE(record_result(shutdown(fd, how)) == 0 || (errno == ENOTCONN && may_have_ended));
    model->may_be_pinned = true;
    own->has_shut_reading |= how != SHUT_WR;
    own->has_shut_writing |= how != SHUT_RD;
    foresee_reset();
}

void close_end(void) {
    bool is_abrupt = model->is_stream && pick(5) == 0;
    record(is_abrupt ? "close all, with SO_LINGER 0" : "close all");
    end_idler();
    if (is_abrupt) {
        struct linger none = {1, 0};
        MUST(setsockopt(any_descriptor(), SOL_SOCKET, SO_LINGER, &none, sizeof none));
    }
    for (int slot = 0; slot < SLOTS; slot++)
        if (own->is_open[slot])
            MUST(close(own->fds[slot]));
    struct epoll_event event = {0};
    if (MUST(epoll_wait(own->set, &event, 1, 0)) > 0)
        fail("closed descriptor %d has %s", own->fds[event.data.u64], event_names(event.events));
    MUST(close(own->set));
    note_closed(is_abrupt);
}

void note_closed(bool is_abrupt) {
    other->is_owed_reset = (is_abrupt || other->arrived > other->taken) && !own->has_shut_writing &&
                           !other->may_be_reset;
    other->may_be_reset |= is_abrupt || other->sent > other->taken;
    own->is_closed = own->has_shut_reading = own->has_shut_writing = model->may_be_pinned = true;
}
