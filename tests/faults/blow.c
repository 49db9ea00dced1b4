/* The victim times its own blow, since a supervisor's timing would drown in the machine's load. */
#include "faults.h"

#include <sys/resource.h>
#include <time.h>

static struct account *own;
static bool is_victim;
static unsigned calls;
static timer_t timer;

static int signal_number(void) { return ledger->plan.blow == STOP ? SIGSTOP : SIGKILL; }

void prepare_blow(enum role role) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal_number()};
    own = &ledger->accounts[role];
    is_victim = ledger->plan.victim == role && ledger->plan.blow != NO_BLOW;
    MUST(timer_create(CLOCK_MONOTONIC, &event, &timer));
}

static void set_timer(unsigned microseconds) {
    struct itimerspec setting = {.it_value.tv_nsec = microseconds * 1000};
    MUST(timer_settime(timer, 0, &setting, NULL));
}

static bool is_due(void) {
    return is_victim && !ledger->is_struck && ledger->phase >= ledger->plan.phase &&
           calls++ >= ledger->plan.call;
}

void before_call(void) {
    own->is_in_call = true;
    if (!is_due())
        return;
    if (ledger->plan.blow == EXHAUST_MEMORY) {
        /* Linux takes 0 for no limit here. */
        MUST(setrlimit(RLIMIT_DATA, &(struct rlimit){1, 1}));
        ledger->is_struck = true;
    } else {
        set_timer(1 + ledger->plan.delay_us);
        is_victim = ledger->plan.is_within_call;
    }
}

void after_call(void) {
    int error = errno;
    if (is_victim && calls > ledger->plan.call)
        set_timer(0);
    own->is_in_call = false;
    errno = error;
}

void strike_at_last(void) {
    enum blow blow = ledger->plan.blow;
    bool is_own = own == &ledger->accounts[ledger->plan.victim];
    if (is_own && (blow == KILL || blow == STOP) && !ledger->is_struck) {
        set_timer(0);
        raise(signal_number());
    }
}
