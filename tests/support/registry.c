/* The scenarios that this program was built with. */
#include "scenario.h"

static const struct scenario *scenarios[1024];
static int scenario_count;

void add_scenario(const struct scenario *scenario) {
    REQUIRE(scenario_count < COUNT(scenarios));
    scenarios[scenario_count++] = scenario;
}

/* Prints FOLDER/NAME, the file's stem, and the flags. */
static void describe(const struct scenario *scenario) {
    static const char *const flags[] = {
        "local",       "local_threads", "xdp",          "xdp_four_queues", "model",
        "model_ipoib", "rdma",          "rdma_threads", "bare_preload",    "needs_root",
        "heals",       "trusted",       "drivers",      "containers",      "containers_lossy",
    };
    char folder[64], stem[64];
    REQUIRE(sscanf(scenario->file, "%63[^/]/%63[^.]", folder, stem) == 2);
    printf("%s/%s %s", folder, scenario->name, stem);
    bool is_bridged =
        strcmp(folder, "tcp") == 0 && (scenario->flags & (LOCAL | ONE_NAMESPACE)) == LOCAL;
    for (int bit = 0; bit < COUNT(flags); bit++)
        if ((scenario->flags | is_bridged * CONTAINERS) & 1 << bit)
            printf(" %s", flags[bit]);
    puts("");
}

const struct scenario *choose_scenario(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--peer") == 0) {
        peer_serve();
        exit(0);
    }
    bool is_listing = argc == 2 && strcmp(argv[1], "--list") == 0;
    for (int i = 0; argc > 1 && i < scenario_count; i++) {
        if (is_listing)
            describe(scenarios[i]);
        else if (strcmp(scenarios[i]->name, argv[1]) == 0)
            return scenarios[i];
    }
    if (!is_listing)
        fail("no such scenario: tests/scenario.sh lists them");
    exit(0);
}
