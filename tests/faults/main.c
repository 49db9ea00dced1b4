/* tests/faults.sh explains the arguments. */
#include "faults.h"

#include <sys/mman.h>

int main(int count, char **arguments) {
    if (count < 3)
        fail("too few arguments");
    const char *mode = arguments[1];
    unsigned number = atoi(arguments[2]), last = count > 3 ? atoi(arguments[3]) : 1;
    if (strcmp(mode, "leader") == 0 || strcmp(mode, "follower") == 0) {
        ledger =
            (void *)MUST(mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, number, 0));
        run_end(strcmp(mode, "leader") == 0 ? LEADER : FOLLOWER);
        return 0;
    }
    if (strcmp(mode, "signals") == 0 || strcmp(mode, "exhaust") == 0)
        run_blows(strcmp(mode, "exhaust") == 0, number, last);
    else if (strcmp(mode, "soak") == 0)
        run_soak(number);
    else
        run_sweep(mode, arguments[2], last);
    expect_no_process_left();
    return 0;
}
