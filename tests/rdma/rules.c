/* A firewall rule that is added while a flow is on the ring. */
#include "orders.h"

static void expect_nothing(int fd, intptr_t unused UNUSED) {
    SHOW(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 500));
}

/* The rule spares the queue pair and the control connection. */
static void check_later_rule(void) {
    char order[32];
    struct flow flow = borrowed_flow();
    snprintf(order, sizeof order, "bar_port %d\n", port_of(flow.fd));
    ask_suite(0, (intptr_t)order);
    /* Such a rule has effect within 2 s. The rest is for an emulated processor. */
    sleep_ms(3000);
    send_text(flow.fd, (intptr_t) "barred");
    peer_run(flow, expect_nothing, 0);
    ask_suite(0, (intptr_t) "mend\n");
    peer_receives(flow, strlen("barred"));
    warm_up(flow);
}

SCENARIO(later_rule_stops_the_flow, RDMA) { check_later_rule(); }

SCENARIO(later_rule_stops_a_flow_without_privilege, RDMA) {
    drop_every_capability(0, 0);
    peer_run((struct flow){0}, drop_every_capability, 0);
    check_later_rule();
}
