/* Tells a try that a busy machine spoilt from one that the shim did. A thread that sleeps or spins
 * for too long adds nothing to the delay, so a fault of the shim does not excuse itself. */
#include "scenario.h"

#include <glob.h>

enum { MOST_REPEATS = 5 };

static long number_in(const char *path, const char *format) {
    long number = 0;
    /* A thread may have ended. */
    FILE *file = fopen(path, "re");
    if (file && fscanf(file, format, &number) != 1)
        number = 0;
    if (file)
        fclose(file);
    return number;
}

long run_queue_ms(pid_t process) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/schedstat", process);
    glob_t threads = {0};
    glob(pattern, GLOB_NOSORT, NULL, &threads);
    long nanoseconds = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++)
        nanoseconds += number_in(threads.gl_pathv[i], "%*d %ld");
    globfree(&threads);
    return nanoseconds / 1000000;
}

long machine_delay_ms(void) {
    long stolen = number_in("/proc/stat", "cpu %*d %*d %*d %*d %*d %*d %*d %ld");
    long of_peer = is_peer_a_process() ? run_queue_ms(peer_pid()) : 0;
    return run_queue_ms(getpid()) + of_peer + stolen * 1000 / sysconf(_SC_CLK_TCK);
}

void fail_unless_delayed(long delay_before, int slack_ms, const char *problem, long number) {
    static int repeats;
    long delay = machine_delay_ms() - delay_before;
    char text[256];
    snprintf(text, sizeof text, problem, number);
    if (delay < slack_ms || ++repeats > MOST_REPEATS)
        fail("%s, with %ld ms of delay where %d excuse it (%d repeats)", text, delay, slack_ms,
             repeats);
    fprintf(stderr, "repeated: %s, with %ld ms of delay\n", text, delay);
}
