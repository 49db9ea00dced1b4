/* What drivers do that a veth does not. */
#include "support.h"

#include <sys/stat.h>

static const char *nic(void) { return setting("RING_INTERFACE"); }

static void set_mtu(int mtu) {
    on_peer("ip link set $RING_PEER_INTERFACE mtu %d", mtu);
    on_host("ip link set $RING_INTERFACE mtu %d", mtu);
    UNTIL(link_number(nic(), "carrier"));
}

/* suite.sh runs it before the bystander starts. */
SCENARIO(first_attach, 0) { attach(); }

/* Intel's devices round a buffer's size down. */
SCENARIO(full_frames, DRIVERS) { check_traffic(); }

static pid_t start_flooder(struct flow flow, int port) {
    int gate[2];
    MUST(pipe(gate));
    pid_t child = MUST(fork());
    if (child == 0) {
        flow.fd = bound_socket(address_of(wildcard[IPV4], port), 0);
        aim(flow.fd, address_of(peer_ip(IPV4), port + 1));
        borrow(flow);
        expect_still_borrowed(flow);
        MUST(write(gate[1], "", 1));
        for (;; sleep_ms(1))
            send_numbered(flow.fd, BATCH);
    }
    MUST(close(gate[1]));
    REQUIRE(read(gate[0], &(char){0}, 1) == 1);
    MUST(close(gate[0]));
    return child;
}

static long guardian_threads(pid_t steward) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/task", steward);
    MUST(stat(path, &status));
    return status.st_nlink;
}

/* Each dies while it sends, and leaves frames unread that the next must not get. */
SCENARIO(queues_pass_from_a_killed_process_to_the_next, DRIVERS) {
    enum { PROCESSES = 3 };
    pid_t steward =
        is_under_shim() ? number_from("grep -lx accel-steward /proc/*/comm | tr -dc 0-9") : 0;
    for (int i = 0; i < PROCESSES; i++) {
        struct flow flow = peer_socket_to(IPV4, 7001, 7000);
        pid_t child = start_flooder(flow, 7000);
        stop_process(child);
        peer_run(flow, send_numbered, 4 * BATCH + 1);
        long threads = steward ? guardian_threads(steward) : 0;
        MUST(kill(child, SIGCONT));
        MUST(kill(child, SIGKILL));
        MUST(waitpid(child, NULL, 0));
        UNTIL(!steward || guardian_threads(steward) < threads);
        peer_run(flow, discard_input, 0);
        peer_run(flow, close_socket, 0);
    }
    REQUIRE(!is_mode("zero-copy") || times_logged("zero-copy mode") == PROCESSES);
}

static long busy_polled_frames(void) {
    return number_from("nstat -asz TcpExtBusyPollRxPackets | grep -oP ' \\K[0-9]+(?= )'");
}

/* A bystander's interrupts would send what the ring has left unsent, so there is none. With the
 * interrupts held back, only busy polling brings a frame at once. */
SCENARIO(latency_profile_polls_the_driver, 0) {
    run_with("ACCEL_PROFILE", "latency");
    expect_on_ring(attach());
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    expect_still_borrowed(flow);
    /* QEMU's igb interrupts all the same. */
    if (!is_mode("zero-copy") || strcmp(setting("RING_NICS"), "virtio") != 0)
        return;
    long before = busy_polled_frames();
    set_link(nic(), "gro_flush_timeout", "100000000");
    set_link(nic(), "napi_defer_hard_irqs", "1000000");
    for (int round = 0; round < 4; round++)
        play_inward(flow);
    set_link(nic(), "napi_defer_hard_irqs", "0");
    set_link(nic(), "gro_flush_timeout", "0");
    REQUIRE(busy_polled_frames() - before >= BATCH);
}

static long interrupts(void) {
    return number_from("awk '/%s-/ { sum += $2 } END { print sum }' /proc/interrupts", nic());
}

/* A driver that is short of buffers asks for them again and again. */
SCENARIO(long_receive_queue_stays_quiet, 0) {
    run_with("ACCEL_PROFILE", "latency");
    on_host("ethtool -G $RING_INTERFACE rx 4096");
    UNTIL(link_number(nic(), "carrier"));
    struct flow flow = attach();
    long before = interrupts();
    REQUIRE(!has_input_within(flow.fd, 500));
    long count = interrupts() - before;
    on_host("ethtool -G $RING_INTERFACE rx 256");
    note("measured: %ld interrupts in half an idle second", count);
    REQUIRE(count < 20);
}

/* It outlasts the time after which an idle ring closes. */
SCENARIO(slow_flow_never_resets_the_link, 0) {
    MUST(close(attach().fd));
    long changes = link_number(nic(), "carrier_changes");
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    start_bystander(1500);
    for (int i = 0; i < 60; i++, sleep_ms(500)) {
        peer_run(flow, send_sized, 100);
        check_sized(flow.fd, 100);
    }
    finish_bystander();
    REQUIRE(link_number(nic(), "carrier_changes") == changes);
}

static void hear_echoes(int fd, intptr_t unused UNUSED) {
    for (int round = 0; round < 32; round++) {
        send_text(fd, (intptr_t) "x");
        REQUIRE(read(fd, &(char){0}, 1) == 1);
    }
}

static void play_with_echo(struct flow flow) { peer_run(flow, hear_echoes, 0); }

static void expect_clean_end(int fd, intptr_t unused UNUSED) {
    REQUIRE(receive_to_end(&(struct stream){.fd = fd}) == 0);
}

/* The next scenario starts it. */
SCENARIO(echo_until_killed, 0) {
    int fd = connect_to(peer_ip(IPV4), atoi(setting("PORT")));
    for (char byte; MUST(read(fd, &byte, 1));)
        MUST(write(fd, &byte, 1));
}

/* Its guardian ends with it, and detaching the program resets the link. */
SCENARIO(peer_hears_of_the_last_programs_death, 0) {
    char *command;
    MUST(asprintf(&command,
                  "exec env -u SOCKACCEL_GUARDIAN -u LD_PRELOAD PORT=%d "
                  "ACCEL_GUARDIAN_DIR=$RING_DIRECTORY/other accel run \"$0\" echo_until_killed",
                  peer_listens(peer_ip(IPV4))));
    pid_t child = MUST(fork());
    if (child == 0)
        MUST(execlp("sh", "sh", "-c", command, program_invocation_name, NULL));
    struct flow flow = {-1, peer_accepts(0)};
    warm_up_by(play_with_echo, flow);
    peer_run(flow, await_acknowledgement, 0);
    MUST(kill(child, SIGKILL));
    MUST(waitpid(child, NULL, 0));
    peer_run(flow, expect_clean_end, 0);
    UNTIL(xdp_program_id() == 0);
}

static void tell_retransmissions(int unused_fd UNUSED, intptr_t unused UNUSED) {
    peer_answer(tcp_counter("RetransSegs"));
}

/* virtio receives such a frame in several buffers. */
SCENARIO(frames_in_parts, 0) {
    set_mtu(3500);
    struct flow flow = attach();
    int before = peer_run(flow, tell_retransmissions, 0);
    for (int round = 0; round < 20; round++) {
        peer_run(flow, send_pattern, 3400);
        check_pattern(flow.fd, 3400);
        expect_on_ring(flow);
    }
    REQUIRE(peer_run(flow, tell_retransmissions, 0) == before);
    check_traffic();
}

static void check_mtu(int mtu) {
    set_mtu(mtu);
    attach();
    start_bystander(mtu);
    check_traffic();
    finish_bystander();
}

SCENARIO(largest_mtu_of_zero_copy, 0) { check_mtu(3000); }

/* igb has a native hook, but refuses it at this MTU. */
SCENARIO(jumbo_frames, 0) { check_mtu(9000); }

/* The queues' buffers hold no such frame. */
SCENARIO(mtu_grows_after_the_attach, 0) {
    attach();
    set_mtu(9000);
    transfer(open_flow(), MB / 8);
    start_bystander(9000);
    check_traffic();
    finish_bystander();
}

/* virtio adds queues for the program. The kernel's hash spreads the senders over all of them. */
SCENARIO(every_queue_reaches_the_ring, 0) {
    attach();
    long queues = number_from("ls -d /sys/class/net/$RING_INTERFACE/queues/rx-* | wc -l");
    REQUIRE(!is_under_shim() || queues > 1);
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    for (int port = 8000; port < 8040; port++) {
        flow.peer_fd = peer_socket_to(IPV4, port, local_port(flow.fd)).peer_fd;
        play_inward(flow);
    }
    expect_kernel_carried(0);
}

/* The generic hook would see the peer's batch of datagrams as one. */
SCENARIO(device_that_always_merges_stays_on_the_kernel, 0) {
    expect_refusal(open_flow(), "interface_unsuitable");
    expect_new_flow_on_kernel("interface_unsuitable");
    REQUIRE(number_from("accel doctor $RING_INTERFACE | grep -c 'merges packets' || true") == 1);
}

SCENARIO(doctor_knows_the_driver, 0) {
    if (!is_under_shim())
        return;
    bool promises = number_from("accel doctor $RING_INTERFACE | grep -c 'zero-copy on' || true");
    REQUIRE(promises == is_mode("zero-copy"));
    check_mtu(1500);
}
