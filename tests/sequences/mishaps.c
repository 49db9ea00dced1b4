/* Steps that a ring does not expect: unseen calls, spawns, stops, deaths and tight limits. */
#include "model.h"

#include <sys/prctl.h>
#include <sys/resource.h>

void wait_unseen(void) {
    if (other->sent == other->taken || own->may_be_reset || own->has_shut_reading)
        return;
    record("an unseen wait");
    model->may_be_pinned = true;
    if (other->is_corked || other->uses_nagle || other->has_flooded)
        return;
    await_input_unseen(any_descriptor());
    learn_unread(1);
    /* A parked socket refuses a raw read. */
    if (model->is_stream && (is_ring("local") || is_ring("containers")) && pick(2)) {
        unsigned char unit;
        record(", and read");
        REQUIRE(raw_call(SYS_read, any_descriptor(), (long)&unit, 1) == 1);
        REQUIRE(is_pattern(&unit, 1, other->taken++));
    }
}

void spawn_bystander(void) {
    bool stops_peer = own == model->ends && !other->is_closed && pick(3) == 0;
    record(stops_peer ? "system, while the peer is stopped" : "system");
    prepare_to_fork();
    if (stops_peer) {
        MUST(kill(other->process, SIGSTOP));
        sleep_ms(2);
    }
    REQUIRE(system(":") == 0);
    if (stops_peer)
        MUST(kill(other->process, SIGCONT));
}

/* Only a mortal peer does, since a process borrows nothing for a while afterwards. */
void run_out_of_descriptors(void) {
    if (own == model->ends || !model->is_peer_mortal)
        return;
    record("take every descriptor");
    model->may_be_pinned = true;
    struct rlimit usual;
    int taken[TIGHT_LIMIT], count = 0;
    MUST(getrlimit(RLIMIT_NOFILE, &usual));
    while ((taken[count] = open("/dev/null", O_RDONLY)) >= 0)
        count++;
    REQUIRE(errno == EMFILE && taken[count - 1] == (int)usual.rlim_cur - 1);
    while (count--)
        MUST(close(taken[count]));
}

/* A child takes the peer's place. When it dies, the peer answers the task that killed it. */
void become_mortal(void) {
    pid_t child = MUST(fork());
    if (child > 0) {
        int status;
        MUST(waitpid(child, &status, 0));
        if (model->is_peer_mortal)
            fail("the peer ended early, with wait status %#x", status);
        return;
    }
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){TIGHT_LIMIT, TIGHT_LIMIT}));
}

void die(void) {
    if (own == model->ends || !model->is_peer_mortal)
        return;
    record("SIGKILL");
    end_idler();
    if (!own->is_closed)
        note_closed(false);
    model->is_peer_mortal = false;
    raise(SIGKILL);
}
