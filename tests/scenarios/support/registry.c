/* The scenarios that this program was built with. */
#include "../support.h"

static struct {
    const char *name;
    scenario *run;
} scenarios[512];
static int scenario_count;

void add_scenario(const char *name, scenario *run) {
    REQUIRE(scenario_count < COUNT(scenarios));
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

scenario *find_scenario(const char *name) {
    for (int i = 0; i < scenario_count; i++)
        if (strcmp(scenarios[i].name, name) == 0)
            return scenarios[i].run;
    return NULL;
}

void list_scenarios(void) {
    for (int i = 0; i < scenario_count; i++)
        puts(scenarios[i].name);
}
