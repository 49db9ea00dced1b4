/* The ways from one network namespace to another. */
#include "support.h"

static void use(struct flow flow) {
    warm_up(flow);
    send_pattern(flow.fd, IN_FLIGHT);
    peer_sends_pattern(flow, IN_FLIGHT);
    expect_no_segments();
    force_give_back(flow.fd, 0);
    unload(flow);
    warm_up(flow);
    expect_on_ring(flow);
}

static void note_peer_address(int fd, intptr_t unused UNUSED) {
    struct sockaddr_storage address;
    char host[64];
    MUST(getpeername(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    REQUIRE(getnameinfo((struct sockaddr *)&address, sizeof address, host, sizeof host, NULL, 0,
                        NI_NUMERICHOST) == 0);
    note("connected with %s", host);
}

static void route_through_the_node(void) {
    start_administrator();
    on_node(
        "ip address add 10.9.0.254/24 dev bridge0; ip address add fd09::fe/64 dev bridge0 nodad;"
        "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    on_peer("ip route add default via 10.9.0.254; ip route add default via fd09::fe");
}

SCENARIO(through_a_service_address, CONTAINERS) {
    route_through_the_node();
    on_node("nft \"table inet services {"
            " chain in { type nat hook prerouting priority -100;"
            " ip daddr 10.96.0.1 dnat ip to 10.9.0.1; ip6 daddr fd96::1 dnat ip6 to fd09::1; };"
            " chain out { type nat hook postrouting priority 100; masquerade fully-random; }; }\"");
    const char *services[] = {"10.96.0.1", "fd96::1"};
    for (int i = 0; i < COUNT(services); i++) {
        struct flow flow = open_flow_from(listen_on("::"), services[i]);
        use(flow);
        note_peer_address(flow.fd, 0);
        peer_run(flow, note_peer_address, 0);
    }
}

static void move_to_the_node(int unused_fd UNUSED, intptr_t unused UNUSED) {
    enter_namespace("RING_NODE_NAMESPACE");
}

/* The counters are the containers', so only this end's sends show. */
SCENARIO(between_the_node_and_a_container, CONTAINERS) {
    route_through_the_node();
    peer_run((struct flow){0}, move_to_the_node, 0);
    use(open_flow());
}

SCENARIO(busy_flow_outlasts_its_probes, CONTAINERS) {
    struct flow flow = borrowed_flow();
    for (long end = now_ms() + 3000; now_ms() < end; sleep_ms(5))
        play_ping_pong(flow);
    expect_on_ring(flow);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_KEEPALIVE));
    SHOW(get_option(flow.fd, SOL_TCP, TCP_KEEPIDLE));
}

/* Their doorbells come too late for the guardian's stock. */
SCENARIO(threads_that_start_after_the_pairing, CONTAINERS) {
    struct flow flows[12];
    for (int i = 0; i < COUNT(flows); i++)
        flows[i] = borrowed_flow();
    struct job jobs[COUNT(flows)];
    pthread_t threads[COUNT(flows)];
    for (int i = 0; i < COUNT(flows); i++) {
        jobs[i] = (struct job){.run = wait_in_poll, .fd = flows[i].fd};
        threads[i] = start_blocked(&jobs[i]);
    }
    long start = now_ms(), delay = machine_delay_ms();
    for (int i = 0; i < COUNT(flows); i++) {
        peer_sends(flows[i], "wake");
        join_thread(threads[i]);
    }
    /* A lost doorbell is made up for after a second. */
    REQUIRE(now_ms() - start - (machine_delay_ms() - delay) < 500);
    expect_no_segments();
}
