/* Runs the TCP scenario named on the command line, with a peer that shares this host. */
#include "scenario.h"

int main(int argc, char **argv) {
    const struct scenario *scenario = choose_scenario(argc, argv);
    /* Descriptor numbers are in the transcript. */
    closefrom(3);
    peer_create(argc > 2 && strcmp(argv[2], "threads") == 0);
    scenario->run();
    peer_finish();
    note("end");
    return 0;
}
