#include "orders.h"

#include <linux/capability.h>
#include <sys/prctl.h>

/* A child with the shim would be another process that holds the socket, and the flow would leave
 * the ring. So the suite runs commands for us, from a FIFO. */
void ask_suite(int fd UNUSED, intptr_t command) {
    int orders = MUST(open(getenv("RDMA_ORDERS"), O_WRONLY));
    send_text(orders, command);
    MUST(close(orders));
    int answers = MUST(open(getenv("RDMA_ANSWERS"), O_RDONLY));
    char status;
    REQUIRE(read(answers, &status, 1) == 1 && status == '0');
    MUST(close(answers));
}

void expect_stats(const char *filter) {
    char command[512];
    snprintf(command, sizeof command, "expect_stats %d '%s'\n", getpid(), filter);
    if (is_under_shim())
        ask_suite(0, (intptr_t)command);
}

struct flow cuttable_flow(void) {
    ask_suite(0, (intptr_t) "separate_rdma\n");
    return borrowed_flow();
}

void drop_every_capability(int fd UNUSED, intptr_t unused UNUSED) {
    for (int capability = 0; capability <= CAP_LAST_CAP; capability++)
        MUST(prctl(PR_CAPBSET_DROP, capability));
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    MUST(syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0}));
}
