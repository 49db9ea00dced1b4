/* Runs the scenario named on the command line. */
#include "../support.h"

int main(int argc, char **argv) {
    const char *layout = argc > 2 ? argv[2] : "processes";
    bool in_thread = strcmp(layout, "threads") == 0;
    bool is_valid = (argc == 2 || argc == 3) && (in_thread || strcmp(layout, "processes") == 0);
    scenario *run = is_valid ? find_scenario(argv[1]) : NULL;
    if (!run) {
        fprintf(stderr, "usage: %s NAME [processes|threads], where NAME is one of:\n", argv[0]);
        list_scenarios();
        return 2;
    }
    /* Descriptor numbers are in the transcript. */
    closefrom(3);
    peer_create(in_thread);
    run();
    peer_finish();
    note("end");
    return 0;
}
