/* Finds the scenario named on the command line and runs it. */
#include "../support.h"

static struct {
    const char *name;
    void (*run)(void);
} scenarios[512];
static int scenario_count;

void add_scenario(const char *name, void (*run)(void)) {
    REQUIRE(scenario_count < COUNT(scenarios));
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

int main(int argc, char **argv) {
    const char *layout = argc > 2 ? argv[2] : "processes";
    bool in_thread = strcmp(layout, "threads") == 0;
    bool is_valid = (argc == 2 || argc == 3) && (in_thread || strcmp(layout, "processes") == 0);
    for (int i = 0; is_valid && i < scenario_count; i++) {
        if (strcmp(scenarios[i].name, argv[1]) == 0) {
            /* Descriptor numbers are in the transcript. */
            closefrom(3);
            peer_create(in_thread);
            scenarios[i].run();
            peer_finish();
            note("end");
            return 0;
        }
    }
    fprintf(stderr, "usage: %s NAME [processes|threads], where NAME is one of:\n", argv[0]);
    for (int i = 0; i < scenario_count; i++)
        puts(scenarios[i].name);
    return 2;
}
