/* Processes that share an interface, a port or a group. */
#include "support.h"

#include <sched.h>

enum { LARGE_BUFFER = 32 << 20 };

static int gate[2];

static void await_gate(void) { REQUIRE(read(gate[0], &(char){0}, 1) == 1); }
static void open_gate(void) { REQUIRE(write(gate[1], "", 1) == 1); }

static void borrow_a_flow(int fd UNUSED, intptr_t unused UNUSED) {
    expect_still_borrowed(borrowed_datagrams(IPV6, CONNECTED));
}

SCENARIO(second_process_on_the_interface, NICS | XDP_FOUR_QUEUES | DRIVERS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    in_child(borrow_a_flow, -1, 0);
    /* The child's warm-up has taken the kernel. */
    long before = kernel_datagrams();
    play_both_ways(flow);
    REQUIRE(!is_under_shim() || kernel_datagrams() == before);
}

static void kill_child(pid_t child) {
    MUST(kill(child, SIGKILL));
    MUST(waitpid(child, NULL, 0));
}

static pid_t start_borrower(struct flow flow) {
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        flow.fd = bound_socket(address_of(wildcard[IPV4], 7000), 0);
        borrow_by(play_inward, flow);
        open_gate();
        pause();
    }
    await_gate();
    return child;
}

/* No guardian could be quick enough, so it is kept from trying. */
SCENARIO(port_of_a_killed_process_works_at_once, XDP) {
    struct flow flow = peer_socket_to(IPV4, 7001, 7000);
    pid_t child = start_borrower(flow);
    long id = xdp_program_id();
    REQUIRE((id != 0) == is_under_shim());
    signal_guardian("STOP");
    kill_child(child);
    flow.fd = bound_socket(address_of(wildcard[IPV4], 7000), 0);
    play_inward(flow);
    signal_guardian("CONT");
    borrow_by(play_inward, flow);
    REQUIRE(xdp_program_id() == id);
}

SCENARIO(stopped_process_holds_no_other_up, XDP | XDP_FOUR_QUEUES | DRIVERS) {
    struct flow theirs = peer_socket_to(IPV4, 7001, 7000);
    pid_t child = start_borrower(theirs);
    struct flow own = peer_socket_to(IPV4, 7003, 7002);
    own.fd = bound_socket(address_of(wildcard[IPV4], 7002), 0);
    borrow_by(play_inward, own);
    stop_process(child);
    /* Twice what its ring holds. */
    for (int round = 0; round < 200; round++) {
        for (int i = 0; i < BATCH; i++)
            peer_run(theirs, send_sized, 1400);
        play_inward(own);
    }
    expect_kernel_carried(0);
    kill_child(child);
}

static void send_long_numbered(int fd, intptr_t count) {
    for (int datagram[300] = {0}; datagram[0] < count; datagram[0]++) {
        send_bytes(fd, datagram, sizeof datagram);
        /* A veth's own queue is short. */
        if (datagram[0] % 100 == 0)
            sleep_ms(1);
    }
}

static void stop_and_flood(int fd, intptr_t count) {
    stop_process(getppid());
    send_long_numbered(fd, count);
    MUST(kill(getppid(), SIGCONT));
}

static void check_burst_while_stopped(struct flow flow) {
    enum { BURST = 5000 };
    set_option(flow.fd, SOL_SOCKET, SO_RCVBUFFORCE, LARGE_BUFFER);
    borrow_by(play_inward, flow);
    peer_run(flow, stop_and_flood, BURST);
    for (int expected = 0, datagram[300]; expected < BURST; expected++) {
        receive_bytes(flow.fd, datagram, sizeof datagram);
        if (datagram[0] != expected)
            fail("datagram %d came in place of %d", datagram[0], expected);
    }
    borrow_by(play_inward, flow);
    MUST(close(flow.fd));
}

SCENARIO(burst_beyond_the_ring_waits_in_the_kernel, XDP) {
    check_burst_while_stopped(open_datagrams(IPV6, UNCONNECTED));
}

SCENARIO(burst_of_a_group_beyond_the_ring_waits_in_the_kernel, NICS) {
    int fd = member(group_a[IPV4], group_a[IPV4]);
    check_burst_while_stopped(feed(fd, peer_ip(IPV4), group_a[IPV4]));
}

static void expect_socket_on_ring(struct flow flow) {
    long before = is_under_shim() ? socket_stat(flow.fd, ".kernel.receives") : 0;
    play_inward(flow);
    REQUIRE(!is_under_shim() || socket_stat(flow.fd, ".kernel.receives") == before);
}

/* Not one batch is missed, though the listener is in no process of ours that could tell. */
static void check_listener_is_not_robbed(enum family family) {
    struct flow flow =
        feed(member(group_a[family], group_a[family]), peer_ip(family), group_a[family]);
    borrow_by(play_inward, flow);
    struct flow listener = {.peer_fd =
                                peer_socket_on_host(address_of(wildcard[family], GROUP_PORT))};
    for (int batch = 0; batch < 8; batch++) {
        expect_socket_on_ring(flow);
        peer_run(listener, check_numbered, BATCH);
    }
    peer_run(listener, close_socket, 0);
    MUST(close(flow.fd));
}

SCENARIO(ordinary_listener_joins_later, NICS | XDP_FOUR_QUEUES) {
    check_listener_is_not_robbed(IPV4);
    check_listener_is_not_robbed(IPV6);
}

static void join_in_container(int fd UNUSED, intptr_t unused UNUSED) {
    char path[256];
    snprintf(path, sizeof path, "%s/container", setting("RING_DIRECTORY"));
    int usual = MUST(open("/proc/thread-self/ns/net", O_RDONLY));
    MUST(setns(MUST(open(path, O_RDONLY)), CLONE_NEWNET));
    int listener = receiver(group_a[IPV4]);
    struct ip_mreqn request = {
        address_of(group_a[IPV4], 0).v4.sin_addr, {0}, if_nametoindex("inner")};
    MUST(setsockopt(listener, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
    MUST(setns(usual, CLONE_NEWNET));
    peer_answer(listener);
}

enum { MARK_LENGTH = 10, LAST_MARK_LENGTH = 20 };

static void has_heard_a_mark(int fd, intptr_t unused UNUSED) {
    peer_answer(recv(fd, NULL, 0, MSG_DONTWAIT | MSG_TRUNC) == MARK_LENGTH);
}

static void skip_to_the_last_mark(int fd, intptr_t unused UNUSED) {
    for (char bytes[LAST_MARK_LENGTH]; receive_bytes(fd, bytes, sizeof bytes) != sizeof bytes;)
        continue;
}

SCENARIO(container_on_a_macvlan_hears_the_group, NICS) {
    on_host("cd $RING_DIRECTORY && touch container && unshare --net=container true &&"
            "ip link add inner link $RING_INTERFACE netns $PWD/container type macvlan &&"
            "nsenter --net=container sh -c 'ip address add 10.9.0.9/24 dev inner;"
            "ip link set inner up'");
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    borrow_by(play_inward, flow);
    struct flow listener = {.peer_fd = peer_run(flow, join_in_container, 0)};
    /* A macvlan's filter and its copies are deferred work, so Linux can lose what follows a join
     * and deliver what preceded it. */
    UNTIL((peer_run(flow, send_sized, MARK_LENGTH), check_sized(flow.fd, MARK_LENGTH),
           peer_run(listener, has_heard_a_mark, 0)));
    peer_run(flow, send_sized, LAST_MARK_LENGTH);
    check_sized(flow.fd, LAST_MARK_LENGTH);
    peer_run(listener, skip_to_the_last_mark, 0);
    play_inward(flow);
    peer_run(listener, check_numbered, BATCH);
    expect_kernel_carried(0);
}

static pid_t start_handler(const char *group) {
    pid_t child = MUST(fork());
    if (child != 0) {
        await_gate();
        return child;
    }
    int fd = member(wildcard[IPV4], group);
    set_option(fd, SOL_IP, IP_MULTICAST_ALL, 0);
    open_gate();
    for (;; open_gate())
        check_numbered(fd, BATCH);
}

static struct flow feeds[2];

static void play_to_handlers(struct flow unused UNUSED) {
    for (int i = 0; i < COUNT(feeds); i++)
        peer_run(feeds[i], send_numbered, BATCH);
    for (int handlers = 3; handlers > 0; handlers--)
        await_gate();
}

#define PROCESSES_WITH_COPIES                                                                      \
    "accel stats --json | jq '[.processes[] | select(any(.rings[]; .originals_overtaken > 0))] | " \
    "length'"

/* Two have one group, and the third has another on the same port. */
SCENARIO(handlers_share_groups_and_are_replaced, NICS | XDP_FOUR_QUEUES | DRIVERS) {
    MUST(pipe(gate));
    feeds[0] = feed(-1, peer_ip(IPV4), group_a[IPV4]);
    feeds[1] = feed(-1, peer_ip(IPV4), group_b[IPV4]);
    pid_t lasting[] = {start_handler(group_a[IPV4]), start_handler(group_b[IPV4])};
    for (int round = 0; round < 3; round++) {
        pid_t passing = start_handler(group_a[IPV4]);
        borrow_by(play_to_handlers, feeds[0]);
        play_to_handlers(feeds[0]);
        expect_kernel_carried(0);
        if (is_under_shim() && is_ring("model"))
            UNTIL((play_to_handlers(feeds[0]), number_from(PROCESSES_WITH_COPIES) == 3));
        kill_child(passing);
    }
    for (int i = 0; i < COUNT(lasting); i++)
        kill_child(lasting[i]);
}

SCENARIO(silent_socket_beside_a_busy_one, NICS) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    int silent = member(group_a[IPV4], group_a[IPV4]);
    borrow_by(play_inward, flow);
    check_numbered(silent, BATCH);
}

/* As socat does. What its parent had borrowed could not be handed to one member alone. */
SCENARIO(member_that_peeks_and_forks_misses_nothing, NICS) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    member(group_a[IPV4], group_a[IPV4]);
    for (int round = 0; round < 8; round++) {
        peer_run(flow, send_numbered, 1);
        for (int peeks = 0; peeks < 50; peeks++, sleep_ms(1))
            MUST(recv(flow.fd, NULL, 0, MSG_PEEK));
        peer_run(flow, send_numbered, BATCH);
        in_child(check_numbered, flow.fd, 1);
        in_child(check_numbered, flow.fd, BATCH);
    }
}

SCENARIO(one_group_on_two_interfaces, XDP) {
    run_with("ACCEL_XDP", "host0,host1");
    on_host("ip link add host1 index 21 type veth peer name peer1 index 22 netns "
            "$RING_PEER_NAMESPACE &&"
            "ip address add 10.9.1.1/24 dev host1 && ip link set host1 up");
    on_peer("ip address add 10.9.1.2/24 dev peer1 && ip link set peer1 up");
    int fd = member(wildcard[IPV4], group_a[IPV4]);
    struct ip_mreqn request = {address_of(group_a[IPV4], 0).v4.sin_addr, {0}, 21};
    MUST(setsockopt(fd, SOL_IP, IP_ADD_MEMBERSHIP, &request, sizeof request));
    set_option(fd, SOL_IP, IP_PKTINFO, 1);
    struct flow lines[] = {feed(fd, peer_ip(IPV4), group_a[IPV4]),
                           feed(fd, "10.9.1.2", group_a[IPV4])};
    for (int i = 0; i < COUNT(lines); i++)
        borrow_by(play_inward, lines[i]);
    for (int i = 0; i < COUNT(lines); i++) {
        peer_sends(lines[i], "word");
        note_control(fd, 64);
    }
    expect_kernel_carried(0);
}

static int servers[2];

/* The kernel's hash picks each sender's server, and has to go on picking the same. */
static void play_to_one_server(struct flow flow) {
    static int chosen[1024];
    peer_run(flow, send_numbered, BATCH);
    struct pollfd entries[] = {{servers[0], POLLIN, 0}, {servers[1], POLLIN, 0}};
    REQUIRE(poll(entries, 2, PATIENCE_MS) == 1);
    int fd = servers[entries[1].revents != 0];
    REQUIRE(chosen[flow.peer_fd] == 0 || chosen[flow.peer_fd] == fd);
    check_numbered(chosen[flow.peer_fd] = fd, BATCH);
}

SCENARIO(servers_that_reuse_a_port, NICS | XDP_FOUR_QUEUES) {
    for (int i = 0; i < COUNT(servers); i++)
        servers[i] = bound_socket(address_of(wildcard[IPV4], 7000), SO_REUSEPORT);
    for (int port = 8000; port < 8012; port++)
        borrow_by(play_to_one_server, peer_socket_to(IPV4, port, 7000));
}
