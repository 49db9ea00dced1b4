/* Runs the TCP scenario named on the command line, with a peer that shares this host. */
#include "scenario.h"

static void move_peer(int unused_fd UNUSED, intptr_t unused UNUSED) {
    enter_namespace("RING_PEER_NAMESPACE");
}

int main(int argc, char **argv) {
    const struct scenario *scenario = choose_scenario(argc, argv);
    /* Descriptor numbers are in the transcript. */
    closefrom(3);
    peer_create(argc > 2 && strcmp(argv[2], "threads") == 0);
    if (getenv("RING_NODE_NAMESPACE"))
        peer_run((struct flow){0}, move_peer, 0);
    scenario->run();
    peer_finish();
    note("end");
    return 0;
}
