/* Kills or stops an end, or takes all further memory from it, at a seeded moment. */
#include "faults.h"

static struct plan plan_for(uint64_t seed, bool exhausts_memory) {
    uint64_t random = seed * 0x9E3779B97F4A7C15;
    struct plan plan = {.seed = seed};
    plan.style = below(&random, exhausts_memory ? last_style() + 1 : DATAGRAMS);
    plan.blow = exhausts_memory ? EXHAUST_MEMORY : below(&random, 2) ? KILL : STOP;
    plan.victim = below(&random, is_local() ? 2 : 4) == 0 ? FOLLOWER : LEADER;
    plan.phase = below(&random, PHASES);
    bool is_brief = plan.phase == GIVING_BACK || plan.phase == CLOSING;
    plan.call = is_brief ? 0 : below(&random, 48);
    plan.delay_us = below(&random, 20 << below(&random, 4));
    plan.is_within_call = !is_brief && plan.phase != ON_RING && below(&random, 2);
    return plan;
}

void run_blows(bool exhausts_memory, unsigned trials, uint64_t first_seed) {
    static const char *const names[] = {"borrowing",       "on the ring",       "giving back",
                                        "borrowing again", "on the ring again", "closing"};
    unsigned by_phase[PHASES] = {0}, killed = 0, reset = 0, in_call = 0, borrows = 0;
    for (uint64_t seed = first_seed; seed < first_seed + trials; seed++) {
        struct plan plan = plan_for(seed, exhausts_memory);
        start_trial(&plan);
        struct outcome outcome = finish_trial();
        if (outcome.was_reset && !outcome.was_killed)
            fail("a connection was reset although both ends lived");
        by_phase[exhausts_memory ? plan.phase : outcome.phase]++;
        killed += outcome.was_killed;
        reset += outcome.was_reset;
        in_call += outcome.was_in_call;
        borrows += ledger->borrows;
    }
    printf("%u trials, %u borrows, %u killed, %u reset, %u within a call\n", trials, borrows,
           killed, reset, in_call);
    for (enum phase phase = 0; phase < PHASES; phase++)
        printf("%6u while %s\n", by_phase[phase], names[phase]);
}
