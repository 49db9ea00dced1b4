/* Starts the two ends, and judges what they did. */
#include "faults.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const char *const role_names[] = {"leader", "follower"};
static pid_t ends[2], supervisor;
static int ledger_file, output;
static unsigned sites_before;

static void start_end(enum role role) {
    const struct plan *plan = &ledger->plan;
    char *program = program_invocation_name, *name = (char *)role_names[role], number[16];
    if ((ends[role] = MUST(fork())))
        return;
    MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
    MUST(dup2(output, STDOUT_FILENO));
    MUST(dup2(output, STDERR_FILENO));
    snprintf(number, sizeof number, "%d", ledger_file);
    if (role == plan->victim && *plan->fault)
        setenv("SOCKACCEL_FAULT", plan->fault, true);
    if (role == FOLLOWER && (is_bridged() || !is_local()))
        MUST(setns(MUST(open(getenv("RING_PEER_NAMESPACE"), O_RDONLY | O_CLOEXEC)), CLONE_NEWNET));
    if (role == LEADER || is_local())
        MUST(execlp("accel", "accel", "run", program, name, number, NULL));
    MUST(execl(program, program, name, number, NULL));
}

void start_trial(const struct plan *plan) {
    if (!supervisor) {
        supervisor = getpid();
        /* So that guardians become our children. */
        MUST(prctl(PR_SET_CHILD_SUBREAPER, 1));
        output = MUST(memfd_create("output", MFD_CLOEXEC));
        ledger_file = MUST(memfd_create("ledger", 0));
        MUST(ftruncate(ledger_file, sizeof *ledger));
        ledger = (void *)MUST(
            mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, ledger_file, 0));
    }
    *ledger = (struct ledger){.plan = *plan};
    sites_before = *plan->fault ? count_entries(plan->sites) : 0;
    start_end(FOLLOWER);
    start_end(LEADER);
}

static void describe_site(void) {
    setenv("SITES", ledger->plan.sites, true);
    system("addr2line -Cfips -e \"$RING_BUILD/libsockaccel.so\" $(ls -t \"$SITES\" | head -1) >&2");
}

void describe_trial(void) {
    char text[4096];
    if (getpid() != supervisor)
        return;
    const struct plan *plan = &ledger->plan;
    fprintf(stderr, "seed %lu, style %d, phase %d, %u borrows, the %s %s\n", plan->seed,
            plan->style, ledger->phase, ledger->borrows, role_names[plan->victim],
            ledger->is_struck ? "struck" : "not struck");
    for (enum role role = LEADER; role <= FOLLOWER; role++) {
        const struct account *own = &ledger->accounts[role];
        fprintf(stderr, "%s %d: sent %lu, received %lu, %s\n", role_names[role], ends[role],
                own->sent, own->received,
                own->saw_end_of_file ? "end of file" : strerror(own->error));
    }
    fprintf(stderr, "%.*s", (int)pread(output, text, sizeof text, 0), text);
    if (*plan->fault)
        describe_site();
    system("accel stats >&2; ss -tnie >&2");
}

/* A stopped victim goes on or is killed, mostly soon, and sometimes after our time limits. */
static void release_victim(void) {
    static const unsigned longest_us[] = {300, 3000, 3000, 30000, 30000};
    uint64_t random = ~ledger->plan.seed;
    unsigned longest = below(&random, 60) ? longest_us[below(&random, COUNT(longest_us))] : 1500000;
    usleep(below(&random, longest));
    MUST(kill(ends[ledger->plan.victim], below(&random, 4) ? SIGCONT : SIGKILL));
}

static void note_blow(struct outcome *outcome) {
    if (!ledger->is_struck) {
        outcome->phase = ledger->phase;
        outcome->was_in_call = ledger->accounts[ledger->plan.victim].is_in_call;
        ledger->is_struck = true;
    }
}

/* Returns whether both ends have ended. */
static bool supervise(struct outcome *outcome) {
    const struct plan *plan = &ledger->plan;
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        enum role role = pid == ends[FOLLOWER];
        bool is_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
        if (pid == ends[plan->victim] && (is_killed || WIFSTOPPED(status))) {
            note_blow(outcome);
            outcome->was_killed = is_killed;
            if (!is_killed) {
                release_victim();
                continue;
            }
        } else if (status != 0) {
            fail("process %d ended with status %#x", pid, status);
        }
        if (pid == ends[role])
            ends[role] = 0;
    }
    if (*plan->fault && count_entries(plan->sites) > sites_before)
        note_blow(outcome);
    /* Nothing tells an end of a victim that it has no connection with. */
    bool is_unconnected = plan->style == DATAGRAMS || !ledger->port ||
                          (plan->victim == LEADER && ledger->accounts[FOLLOWER].sent == 0 &&
                           ledger->accounts[LEADER].sent == 0);
    pid_t *survivor = &ends[!plan->victim];
    if (outcome->was_killed && is_unconnected && *survivor) {
        MUST(kill(*survivor, SIGKILL));
        MUST(waitpid(*survivor, NULL, 0));
        *survivor = 0;
    }
    return !ends[LEADER] && !ends[FOLLOWER];
}

static bool prints(const char *command, const char *text) {
    static char printed[1 << 16];
    FILE *pipe = popen(command, "r");
    printed[fread(printed, 1, sizeof printed - 1, pipe)] = 0;
    if (pclose(pipe) != 0)
        fail("%s failed", command);
    return strstr(printed, text);
}

static bool has_abstract_socket(void) {
    char line[512];
    bool has_any = false;
    FILE *table = fopen("/proc/net/unix", "r");
    while (fgets(line, sizeof line, table))
        has_any |= strchr(line, '@') != NULL;
    fclose(table);
    return has_any;
}

static void expect_nothing_left(bool was_cut_short) {
    const char *stats = getenv("ACCEL_STATS_DIR");
    if (was_cut_short && prints("exec accel stats --json", "\"pid\""))
        fail("accel stats lists a dead process");
    if (count_entries(stats) > 0)
        fail("a stats file is left");
    AWAIT(!has_abstract_socket(), "abstract sockets to go");
    AWAIT(is_local() || !prints("exec ip link", "xdp"), "the XDP program to go");
}

struct outcome finish_trial(void) {
    struct outcome outcome = {0};
    AWAIT(supervise(&outcome), "the ends: a hang");
    if (lseek(output, 0, SEEK_END) > 0)
        fail("something was printed");
    for (enum role role = LEADER; role <= FOLLOWER && ledger->plan.style != DATAGRAMS; role++) {
        const struct account *own = &ledger->accounts[role];
        if (own->saw_end_of_file && own->received < ledger->accounts[!role].sent)
            fail("the %s saw a clean end after missing bytes", role_names[role]);
        if (own->error && own->error != ECONNRESET && own->error != ECONNABORTED &&
            !(own->error == ECONNREFUSED && outcome.was_killed))
            fail("the %s got an error that no reset explains", role_names[role]);
        outcome.was_reset |= own->error;
    }
    if (!outcome.was_killed && !outcome.was_reset && ledger->phase != CLOSING)
        fail("the stream ended early");
    if (!ledger->is_struck && ledger->borrows != 2 * ledger->connections)
        fail("a flow stayed on the kernel");
    expect_nothing_left(outcome.was_killed || ledger->plan.is_panic);
    return outcome;
}

size_t list_children(pid_t *pids, size_t most) {
    FILE *list = fopen("/proc/thread-self/children", "r");
    size_t count = 0;
    while (count < most && fscanf(list, "%d", &pids[count]) == 1)
        count++;
    fclose(list);
    return count;
}

void expect_no_process_left(void) { AWAIT(waitpid(-1, NULL, WNOHANG) == -1, "guardians to end"); }
