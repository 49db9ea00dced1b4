/* Churns connections, and compares what the ends and the guardian hold, between two connections,
 * early and late in the run. */
#include "faults.h"

enum { SAMPLES = 30, FIFTH = SAMPLES / 5 };

enum { DESCRIPTORS, MAPPINGS, THREADS, RESIDENT_KB, ADDRESS_SPACE_KB, MEASURES };

static const char *const names[] = {"descriptors", "mappings", "threads", "resident KiB",
                                    "address space KiB"};
/* A heap grows in steps, and each path touches its pages when it is first taken. */
static const long slack[] = {0, 4, 0, 512, 1024};

static FILE *open_about(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "r");
}

static void add_process(pid_t pid, long *sample) {
    char line[4096];
    long value;
    FILE *status = open_about(pid, "status"), *maps = open_about(pid, "maps");
    while (fgets(line, sizeof line, status)) {
        if (sscanf(line, "RssAnon: %ld", &value) || sscanf(line, "RssShmem: %ld", &value))
            sample[RESIDENT_KB] += value;
        sample[ADDRESS_SPACE_KB] += sscanf(line, "VmSize: %ld", &value) ? value : 0;
        sample[THREADS] += sscanf(line, "Threads: %ld", &value) ? value : 0;
    }
    while (fgets(line, sizeof line, maps))
        sample[MAPPINGS]++;
    fclose(status);
    fclose(maps);
    snprintf(line, sizeof line, "/proc/%d/fd", pid);
    sample[DESCRIPTORS] += count_entries(line);
}

/* Leaves the ends resting. */
static void take_sample(long *sample) {
    pid_t pids[8];
    AWAIT(!ledger->accounts[LEADER].is_resting, "the leader to go on");
    ledger->must_rest = true;
    AWAIT(ledger->accounts[LEADER].is_resting && ledger->accounts[FOLLOWER].is_resting, "a rest");
    for (size_t count = list_children(pids, COUNT(pids)); count > 0; count--)
        add_process(pids[count - 1], sample);
}

/* From the most of one fifth of the samples to the least of the next but one. */
static long rise(long samples[][MEASURES], int measure, int start) {
    long most = 0, least = samples[start + 2 * FIFTH][measure];
    for (int index = start; index < start + FIFTH; index++) {
        long early = samples[index][measure], late = samples[index + 2 * FIFTH][measure];
        most = early > most ? early : most;
        least = late < least ? late : least;
    }
    return least - most;
}

void run_soak(unsigned duration) {
    long samples[SAMPLES][MEASURES] = {0};
    start_trial(&(struct plan){.seed = 1, .is_soak = true});
    for (int index = 0; index < SAMPLES; index++) {
        usleep(duration * 1e6 / SAMPLES);
        take_sample(samples[index]);
        ledger->must_finish = index == SAMPLES - 1;
        ledger->must_rest = false;
    }
    finish_trial();
    printf("%u connections, %u borrows in %u s\n", ledger->connections, ledger->borrows, duration);
    for (int measure = 0; measure < MEASURES; measure++) {
        long first = rise(samples, measure, 0), second = rise(samples, measure, 2 * FIFTH);
        printf("%s: %+ld and %+ld in the two halves, %ld at the end\n", names[measure], first,
               second, samples[SAMPLES - 1][measure]);
        /* A leak goes on. The stack and arena that glibc keeps of a rare thread are one step. */
        if (first > slack[measure] / 2 && second > slack[measure] / 2)
            fail("%s keep growing", names[measure]);
    }
}
