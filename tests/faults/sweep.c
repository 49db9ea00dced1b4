/* Strikes each site of one kind of step in turn, with the switch in core/src/sys/fault_switch.rs.
 */
#include "faults.h"

#include <sys/stat.h>

#define MOST_TRIALS 5000

void run_sweep(const char *action, const char *step, unsigned one_in) {
    bool is_failure = strcmp(action, "fail") == 0;
    /* A socket that cannot be rebuilt, or whose state is in doubt, has to be reset. */
    bool may_reset = !is_failure || strcmp(step, "socket") == 0;
    unsigned roles = is_local() ? 2 : 1, trials = 0, reset = 0;
    struct plan plan = {.is_panic = strstr(action, "panic"),
                        .has_pauses = strcmp(action, "late-panic") == 0};
    snprintf(plan.sites, sizeof plan.sites, "%s/sites", getenv("RING_DIRECTORY"));
    snprintf(plan.fault, sizeof plan.fault, "%s %s %u %s", action, step, one_in, plan.sites);
    MUST(mkdir(plan.sites, 0700));
    for (plan.style = BLOCKING; plan.style <= last_style(); plan.style++) {
        for (unsigned idle = 0; idle < roles; idle = ledger->is_struck ? 0 : idle + 1) {
            if (++trials > MOST_TRIALS)
                fail("there is no end to the sites");
            plan.seed = trials;
            plan.victim = trials % roles;
            start_trial(&plan);
            struct outcome outcome = finish_trial();
            if (outcome.was_reset && !(may_reset && ledger->is_struck))
                fail("the connection was reset");
            if (outcome.was_killed && strcmp(action, "kill") != 0)
                fail("the victim was killed");
            reset += outcome.was_reset;
        }
    }
    printf("%s %s: %u sites, %u reset\n", action, step, count_entries(plan.sites), reset);
    if (count_entries(plan.sites) == 0)
        fail("no site was struck");
}
