/* Limits that change around a flow, and what many flows leave behind. */
#include "../support/scenario.h"

#include <sys/resource.h>

static void set_limit(int resource, rlim_t value) {
    struct rlimit limit;
    MUST(getrlimit(resource, &limit));
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    MUST(setrlimit(resource, &limit));
}

SCENARIO(most_descriptors_and_little_locked_memory, LOOPBACK | NICS) {
    set_limit(RLIMIT_NOFILE, RLIM_INFINITY);
    set_limit(RLIMIT_MEMLOCK, 64 << 10);
    struct flow flow = open_flow();
    long highest = sysconf(_SC_OPEN_MAX) - 1;
    flow.fd = MUST(dup2(flow.fd, highest < 100000 ? highest : 100000));
    warm_up(flow);
    peer_sends(flow, "high");
    wait_in_set(set_of(flow.fd, EPOLLIN), 0);
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

static void exchange_often(struct flow flow) {
    for (int i = 0; i < 50; i++)
        exchange(flow);
}

SCENARIO(no_descriptor_to_spare, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    set_limit(RLIMIT_NOFILE, 16);
    while (dup(STDIN_FILENO) >= 0)
        continue;
    exchange_often(flow);
}

SCENARIO(descriptors_run_out_after_the_borrow, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    set_limit(RLIMIT_NOFILE, 3);
    unload(flow);
    peer_sends_later(flow, "wake");
    read_once(flow.fd, 0);
    peer_join();
    send_text(flow.fd, (intptr_t) "last");
    close_socket(flow.fd, 0);
    peer_receives(flow, 5);
}

static void use_and_close_a_flow(void) {
    struct flow flow = borrowed_flow();
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
    peer_run(flow, close_socket, 0);
}

SCENARIO(private_descriptors_do_not_grow_with_flows, LOCAL | NICS) {
    enum { FLOWS = 40 };
    use_and_close_a_flow();
    int before = count_open_descriptors();
    for (int i = 0; i < FLOWS; i++)
        use_and_close_a_flow();
    SHOW(count_open_descriptors() - before < FLOWS / 4);

    for (int i = 0; i < FLOWS; i++)
        borrowed_flow();
    SHOW(count_open_descriptors() - before - FLOWS < FLOWS / 4);
}
