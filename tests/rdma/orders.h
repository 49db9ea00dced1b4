/* Asking suite.sh to run a function of orders.sh. */
#pragma once

#include "../support/scenario.h"

/* The argument is a line for the shell, which has to succeed. */
task ask_suite;
/* Has the suite check this process's counters with a jq filter. */
void expect_stats(const char *filter);
/* A borrowed flow whose queue pair `cut_rdma` can cut off, and nothing else. */
struct flow cuttable_flow(void);
/* For good, or root would get them back by starting the guardian. */
task drop_every_capability;
