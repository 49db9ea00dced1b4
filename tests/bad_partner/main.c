/* Starts the victim and the bystander under `accel run`, and runs one scenario without it. */
#include "mock.h"

#include <sys/prctl.h>

pid_t victim;

static void start_victim(char *program, char *style) {
    if ((victim = MUST(fork())) == 0) {
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
        MUST(execlp("accel", "accel", "run", program, "--victim", style, NULL));
    }
    int status;
    MUST(waitpid(victim, &status, WUNTRACED));
    REQUIRE(WIFSTOPPED(status));
    MUST(kill(victim, SIGCONT));
}

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[1], "--victim") == 0)
        serve_as_victim(argv[2]);
    const struct scenario *scenario = choose_scenario(argc, argv);
    REQUIRE(!is_under_shim());
    MUST(setenv("ACCEL_BORROW_AFTER", "0", true));
    start_victim(argv[0], argc > 2 ? argv[2] : "epoll");
    peer_create_by((char *[]){"accel", "run", argv[0], "--peer", NULL});
    start_bystander();
    scenario->run();
    expect_unharmed();
    peer_finish();
    MUST(kill(victim, SIGKILL));
    MUST(waitpid(victim, NULL, 0));
    note("end");
    return 0;
}
