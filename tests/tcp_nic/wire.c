/* What others see of a borrowed flow: its segments, and its share of a bottleneck. */
#include "support.h"

SCENARIO(tshark_finds_no_fault, NICS) {
    add_router();
    /* Or the kernel's segments would carry unfinished checksums. */
    on_host("ethtool -K $RING_INTERFACE tx off");
    struct flow flows[] = {open_stream(IPV4, ACCEPTING), open_stream(IPV6, CONNECTING)};
    lose_percent(1);
    on_router(
        "cd \"$RING_DIRECTORY\"; timeout 100 dumpcap -q -B 32 -i $RING_PEER_INTERFACE -w capture"
        " -f 'tcp and (src 10.9.0.1 or src fd09::1) and len != 67 and len != 87'"
        " >dumpcap.log 2>&1 </dev/null & echo $! >dumpcap.pid;"
        "timeout 30 sh -c 'until test -s capture; do sleep 0.02; done'");
    for (int i = 0; i < COUNT(flows); i++) {
        transfer_on_ring(flows[i], MB);
        send_pattern(flows[i].fd, IN_FLIGHT);
        close_socket(flows[i].fd, 0);
        peer_run(flows[i], receive_pattern, IN_FLIGHT);
    }
    /* dumpcap takes packets in batches, and drops an unfinished one when it is stopped. */
    sleep_ms(500);
    on_host("cd \"$RING_DIRECTORY\"; kill $(cat dumpcap.pid);"
            "timeout 30 sh -c 'until grep -q captured dumpcap.log; do sleep 0.02; done'");
    /* Linux itself writes a checksum of 0 as 0xffff. The two numbers are the expert groups
     * "Malformed" and "Protocol". */
    on_host("cd \"$RING_DIRECTORY\"; tshark -r capture -o ip.check_checksum:TRUE"
            " -o tcp.check_checksum:TRUE -o tcp.desegment_tcp_streams:FALSE"
            " -d tcp.port==1-65535,echo -T fields -E separator=';' -e ip.checksum.status"
            " -e tcp.checksum.status -e tcp.checksum -e _ws.malformed -e _ws.expert.group"
            " -e frame.number -e _ws.expert.message 2>tshark.log >fields ||"
            " { cat tshark.log >&2; false; };"
            "awk -F';' '$1 == \"0\" || ($2 != 1 && $3 != \"0xffff\") || $4 != \"\" ||"
            " $5 ~ /117440512|150994944/ { if (++faults <= 10) print \"faulty segment: \" $0 }"
            " END { if (NR < 500) print \"only \" NR \" segments\"; exit faults || NR < 500 }'"
            " fields >&2");
    note("no segment is malformed or has a wrong checksum");
}

/* These live in the peer: what it has received from the host's flow, and from Linux's. */
static atomic_long totals[2];
static int sinks_of_both[2];

static void *sink(void *which) {
    static _Thread_local char bytes[1 << 16];
    for (long got; (got = read(sinks_of_both[(intptr_t)which], bytes, sizeof bytes)) > 0;)
        totals[(intptr_t)which] += got;
    return NULL;
}

static atomic_bool is_flooding = true;

static void *flood(void *fd) {
    static const char bytes[1 << 14];
    while (is_flooding && send((intptr_t)fd, bytes, sizeof bytes, MSG_NOSIGNAL) > 0)
        continue;
    return NULL;
}

static void *flood_from_the_host(void *port) {
    enter_host();
    return flood((void *)(intptr_t)connect_to("10.9.1.2", (intptr_t)port));
}

static void start_rival(int fd, intptr_t unused UNUSED) {
    int listener = listen_on("10.9.1.2");
    start_thread(flood_from_the_host, (void *)(intptr_t)port_of(listener));
    sinks_of_both[0] = fd;
    sinks_of_both[1] = accept_from(listener);
    for (intptr_t which = 0; which < 2; which++)
        start_thread(sink, (void *)which);
}

static void tell_share(int unused UNUSED, intptr_t length) {
    long ours = totals[0], both = ours + totals[1];
    for (long step = MB; step <= length; step += MB)
        UNTIL(totals[0] + totals[1] - both >= step);
    peer_answer(100 * (totals[0] - ours) / (totals[0] + totals[1] - both));
}

SCENARIO(fair_share_of_a_bottleneck, NICS) {
    add_router();
    on_router("tc qdisc add dev router0 root tbf rate 24mbit burst 6000 limit 45000");
    struct flow flow = borrowed_stream(IPV4, CONNECTING);
    peer_run(flow, start_rival, 0);
    pthread_t sender = start_thread(flood, (void *)(intptr_t)flow.fd);
    peer_run(flow, tell_share, MB);
    /* Over a few megabytes, chance alone can take the share past the limits. */
    for (;;) {
        long delay = machine_delay_ms(), percent = peer_run(flow, tell_share, 24 * MB);
        if (percent >= 34 && percent <= 66)
            break;
        /* It takes 8 s, and a sender that is starved for a third of it loses its share. */
        fail_unless_delayed(delay, 2700, "the host's flow got %ld%% of the bottleneck", percent);
    }
    note("the shares are within a factor of two");
    /* The rival moves the kernel's counters, so ask this socket's. */
    expect_stat(flow.fd,
                ".path != \"kernel\" and .ring.bytes_sent > 1e6 and .ring.retransmissions > 0");
    is_flooding = false;
    join_thread(sender);
}
