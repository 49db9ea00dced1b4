/* Runs every case, or the named one, in two new network namespaces. Writes `report` in the current
 * directory. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "support.h"

struct test_case *cases;

static void run_in_child(const struct test_case *test, int errors) {
    dup2(errors, STDERR_FILENO);
    alarm(2 * PATIENCE_MS / 1000);
    if (test->violation)
        prctl(PR_SET_DUMPABLE, 0);
    setenv("MODEL_NIC_INTERFACE", "near", true);
    setenv("MODEL_NIC_REPORT", "report", true);
    setenv("MODEL_NIC_REFUSE", test->refuse ?: "", true);
    setenv("MODEL_NIC_INJECT", test->inject ?: "", true);
    setenv("MODEL_NIC_TRAITS", test->traits ?: "", true);
    test->run();
    exit(0);
}

static bool passes(const struct test_case *test) {
    int errors = memfd_create("errors", 0), status;
    pid_t child = fork();
    if (child == 0)
        run_in_child(test, errors);
    CHECK(waitpid(child, &status, 0) == child);
    char text[1024] = "";
    CHECK(pread(errors, text, sizeof text - 1, 0) >= 0);
    close(errors);

    bool has_passed = status == 0 && !*text;
    if (test->violation)
        has_passed = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT &&
                     strstr(text, "model-nic: violation: ") == text &&
                     strstr(text, test->violation);
    if (has_passed)
        dprintf(STDOUT_FILENO, "ok %s\n", test->name);
    else
        dprintf(STDOUT_FILENO, "FAILED %s, with wait status %#x\n%s", test->name, status, text);
    return has_passed;
}

int main(int count, char **arguments) {
    create_network();
    int passed = 0, failed = 0;
    for (struct test_case *test = cases; test; test = test->next)
        if (count == 1 || strcmp(arguments[1], test->name) == 0)
            passes(test) ? passed++ : failed++;
    return failed || !passed;
}
