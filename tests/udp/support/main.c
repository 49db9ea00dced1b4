/* Runs the scenario named on the command line, on the hosts that ring-hosts.sh made. */
#include "../support.h"

#include <sys/utsname.h>

static char **arguments;

const char *setting(const char *name) {
    const char *value = getenv(name);
    if (!value)
        fail("%s is not set: use tests/scenario.sh, with a ring that suits the scenario", name);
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

void need_linux(int major, int minor, const char *feature) {
    struct utsname system;
    int has_major, has_minor;
    MUST(uname(&system));
    REQUIRE(sscanf(system.release, "%d.%d", &has_major, &has_minor) == 2);
    if (has_major > major || (has_major == major && has_minor >= minor))
        return;
    fprintf(stderr, "skipped: %s needs Linux %d.%d\n", feature, major, minor);
    peer_finish();
    note("end");
    exit(strcmp(getenv("CI") ?: "", "true") == 0);
}

static void start_peer(void) {
    char *namespace;
    MUST(asprintf(&namespace, "--net=%s", setting("RING_PEER_NAMESPACE")));
    if (is_ring("local"))
        peer_create_by((char *[]){arguments[0], "--peer", NULL});
    else if (is_ring("containers"))
        peer_create_by((char *[]){"nsenter", namespace, arguments[0], "--peer", NULL});
    else
        peer_create_by((char *[]){"env", "-u", "LD_PRELOAD", "nsenter", namespace, arguments[0],
                                  "--peer", NULL});
    free(namespace);
}

int main(int argc, char **argv) {
    const struct scenario *scenario = choose_scenario(argc, argv);
    arguments = argv;
    closefrom(3);
    start_peer();
    scenario->run();
    peer_finish();
    note("end");
    return 0;
}
