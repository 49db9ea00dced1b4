/* Runs the scenario named on the command line, on the hosts that ring-hosts.sh made. */
#include "../support.h"

static char **arguments;

const char *setting(const char *name) {
    const char *value = getenv(name);
    if (!value)
        fail("%s is not set: use tests/ring.sh, with a ring that suits the scenario", name);
    return value;
}

bool is_ring(const char *name) { return strncmp(setting("RING"), name, strlen(name)) == 0; }

int interface_index(void) {
    int index = if_nametoindex(is_ring("local") ? "lo" : setting("RING_INTERFACE"));
    REQUIRE(index > 0);
    return index;
}

void run_with(const char *variable, const char *value) {
    const char *present = getenv(variable);
    if (strcmp(present ? present : "", value) == 0)
        return;
    MUST(*value ? setenv(variable, value, true) : unsetenv(variable));
    peer_finish();
    MUST(execv(arguments[0], arguments));
}

static void start_peer(void) {
    char *namespace;
    MUST(asprintf(&namespace, "--net=%s", setting("RING_PEER_NAMESPACE")));
    if (is_ring("local"))
        peer_create_by((char *[]){arguments[0], "--peer", NULL});
    else
        peer_create_by((char *[]){"env", "-u", "LD_PRELOAD", "nsenter", namespace, arguments[0],
                                  "--peer", NULL});
    free(namespace);
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--peer") == 0) {
        peer_serve();
        return 0;
    }
    scenario *run = argc == 2 ? find_scenario(argv[1]) : NULL;
    if (!run) {
        fputs("usage: tests/ring.sh [--linux | --gdb | --strace] RING NAME\n"
              "RING is local, xdp, xdp_four_queues, model or model_ipoib, and NAME is one of:\n",
              stderr);
        list_scenarios();
        return 2;
    }
    arguments = argv;
    closefrom(3);
    start_peer();
    run();
    peer_finish();
    note("end");
    return 0;
}
