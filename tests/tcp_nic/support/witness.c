/* A process that shows the state of both ends when a scenario fails or hangs. It exists from the
 * start, because starting a program at the failure would give the flows back. */
#include "../support.h"

#include <semaphore.h>
#include <sys/prctl.h>

static const char report[] =
    "exec >&2; sockets='ss -Htino state connected exclude time-wait';"
    "if command -v accel >/dev/null; then echo '--- accel stats'; accel stats --json | jq -c '"
    "  def brief: walk(if type == \"object\" then"
    "    with_entries(select(.value | IN(0, null, {}) | not)) else . end);"
    "  .processes[] | .pid as $pid | (.sockets[:8][], .rings[]) | {$pid} + brief'; fi;"
    "echo '--- kernel sockets of the host'; $sockets | head -n 8;"
    "echo '--- kernel sockets of the peer'; nsenter --net=\"$RING_PEER_NAMESPACE\" $sockets | head "
    "-n 8";

static struct { sem_t failed, reported; } * calls;

static bool is_posted_within(sem_t *call, int seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += seconds;
    while (sem_clockwait(call, CLOCK_MONOTONIC, &deadline) != 0)
        if (errno != EINTR)
            return false;
    return true;
}

static void call_witness(void) {
    sem_post(&calls->failed);
    is_posted_within(&calls->reported, PATIENCE_MS / 1000);
}

void follow_an_unprivileged_parent(void) {
    /* The parent's death signal needs the right to kill, which the saved user gives. */
    MUST(setresuid(-1, -1, NOBODY));
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

static void follow(int unused_fd UNUSED, intptr_t unused UNUSED) {
    follow_an_unprivileged_parent();
}

void keep_peer_with_nobody(void) { peer_run((struct flow){0}, follow, 0); }

static _Noreturn void watch_scenario(pid_t scenario, int seconds) {
    follow_an_unprivileged_parent();
    /* On a busy machine the scenario can be over already, and no signal will come. */
    if (getppid() != scenario)
        _exit(0);
    MUST(unsetenv("LD_PRELOAD"));
    if (!is_posted_within(&calls->failed, seconds)) {
        fprintf(stderr, "HUNG? process %d is still running after %d s\n", getppid(), seconds);
        REQUIRE(system(report) >= 0);
        while (sem_wait(&calls->failed) != 0)
            continue;
    }
    REQUIRE(system(report) >= 0);
    /* A parent fails after its child, and needs no second report. */
    do
        sem_post(&calls->reported);
    while (sem_wait(&calls->failed) == 0);
    _exit(0);
}

__attribute__((constructor)) static void start_witness(int argc, char **argv) {
    const char *seconds = getenv("RING_HANG_SECONDS");
    if (!seconds || argc != 2 || argv[1][0] == '-')
        return;
    calls = mmap(NULL, sizeof *calls, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(calls != MAP_FAILED);
    MUST(sem_init(&calls->failed, true, 0));
    MUST(sem_init(&calls->reported, true, 0));
    pid_t scenario = getpid();
    if (MUST(fork()) == 0)
        watch_scenario(scenario, atoi(seconds));
    explain_failure = call_witness;
}
