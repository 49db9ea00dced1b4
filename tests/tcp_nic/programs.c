/* Debian's servers on the host, each under an `accel run` of its own with the default settings.
 * Their clients are unaccelerated, at the peer. */
#include "support.h"

#include <sys/prctl.h>

static void launch(int unused UNUSED, intptr_t is_accelerated) {
    char *command;
    MUST(asprintf(&command,
                  "cd \"$RING_DIRECTORY\"; exec env -u ACCEL_BORROW_BULK %s %s >server.log",
                  is_accelerated ? "accel run" : "", (char *)peer_shared()));
    pid_t child = MUST(fork());
    if (child == 0) {
        MUST(prctl(PR_SET_PDEATHSIG, SIGTERM));
        enter_host();
        closefrom(3);
        MUST(execlp("sh", "sh", "-c", command, NULL));
    }
    peer_answer(child);
}

static pid_t serve(const char *command) {
    strcpy(peer_shared(), command);
    pid_t server = peer_run((struct flow){0}, launch, is_under_shim());
    on_host("timeout 30 sh -c 'until ss -Htln | grep -q .; do sleep 0.02; done'");
    return server;
}

static void reap(int unused UNUSED, intptr_t server) { MUST(waitpid(server, NULL, 0)); }

static void stop(pid_t server, int signal) {
    MUST(kill(server, signal));
    peer_run((struct flow){0}, reap, server);
}

/* Runs a client, which has to check its results. Returns the number that `count` then prints: of
 * messages, each of which costs the kernel at least a segment. */
static long run_client(const char *client, const char *count) {
    on_peer("cd \"$RING_DIRECTORY\"; { %s; } >client.log 2>&1 ||"
            "{ tail -c 2000 client.log server.log >&2; false; }",
            client);
    return number_from("cd \"$RING_DIRECTORY\"; %s", count);
}

/* Repeats the client until the ring, which takes a while to open, has carried most of a run. */
static void expect_borrowed(const char *client, const char *count) {
    for (long deadline = now_ms() + 3 * PATIENCE_MS;;) {
        long before = kernel_segments(), messages = run_client(client, count);
        long segments = kernel_segments() - before;
        if (is_under_shim() ? segments < messages / 2 : segments >= messages && messages > 0)
            break;
        if (now_ms() > deadline)
            fail("the kernel carried %ld segments for %ld messages", segments, messages);
    }
    note("the results are right");
}

#define REDIS "redis-server --port 7000 --bind 10.9.0.1 --protected-mode no --save ''"
#define AT_REDIS " -h 10.9.0.1 -p 7000 "

static void check_redis(int clients, int requests) {
    char client[512], count[32];
    snprintf(client, sizeof client,
             "redis-cli" AT_REDIS "flushall && redis-benchmark" AT_REDIS
             "-t incr -c %d -n %d --csv &&"
             "test $(redis-cli" AT_REDIS "get counter:__rand_int__) = %d",
             clients, requests, requests);
    snprintf(count, sizeof count, "echo %d", requests);
    pid_t server = serve(REDIS);
    expect_borrowed(client, count);
    expect_borrowed("redis-cli" AT_REDIS "flushall && seq 3000 >expected &&"
                    "sed 's/.*/incr checked/' expected | redis-cli" AT_REDIS "| cmp - expected",
                    "echo 3000");
    stop(server, SIGTERM);
}

SCENARIO(redis_one_client, XDP | MODEL_IPOIB) { check_redis(1, 5000); }
SCENARIO(redis_fifty_clients, XDP) { check_redis(50, 40000); }

static void connect_to_redis(int unused_fd UNUSED, intptr_t unused UNUSED) {
    peer_answer(connect_to("10.9.0.1", 7000));
}

static void ping_redis(int fd, intptr_t unused UNUSED) {
    for (int round = 0; round < 32; round++) {
        char reply[7];
        send_text(fd, (intptr_t) "PING\r\n");
        REQUIRE(recv(fd, reply, 7, MSG_WAITALL) == 7 && memcmp(reply, "+PONG\r\n", 7) == 0);
    }
}

static void play_pings(struct flow flow) { peer_run(flow, ping_redis, 0); }

static void await_any_ending(int fd, intptr_t unused UNUSED) {
    if (MUST(poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, PATIENCE_MS / 2)) == 0)
        fail("the idle client has not heard that the server was killed");
    note("the connection ended");
}

SCENARIO(redis_is_killed, XDP) {
    pid_t server = serve(REDIS);
    struct flow flow = {-1, peer_run((struct flow){0}, connect_to_redis, 0)};
    warm_up_by(play_pings, flow);
    stop(server, SIGKILL);
    peer_run(flow, await_any_ending, 0);
}

static pid_t serve_nginx(int workers) {
    on_host(
        "cd \"$RING_DIRECTORY\"; chmod 1777 stats; umask 022;"
        "seq 600 >page; seq 300000 >large; cat >nginx.conf <<END\n"
        "daemon off; user nobody nogroup; worker_processes %d; pid nginx.pid; events {}\n"
        "env MODEL_NIC_INTERFACE;\n"
        "http { access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;\n"
        "  client_body_temp_path temp; fastcgi_temp_path temp; proxy_temp_path temp;\n"
        "  scgi_temp_path temp; uwsgi_temp_path temp; server { listen 80 reuseport; root .; } }\n"
        "END",
        workers);
    return serve("nginx -p . -c nginx.conf -e stderr");
}

SCENARIO(nginx_with_curl, NICS | TRUSTED) {
    pid_t server = serve_nginx(1);
    expect_borrowed("curl -sSf 'http://10.9.0.1/page?[1-2000]' >bodies &&"
                    "yes page | head -n 2000 | xargs cat | cmp - bodies",
                    "echo 2000");
    note("a large file, on a connection that is borrowed by then");
    run_client("curl -sSf 'http://10.9.0.1/page?[1-500]' http://10.9.0.1/large >bodies &&"
               "{ yes page | head -n 500; echo large; } | xargs cat | cmp - bodies",
               "echo 501");
    on_host("test $(stat -c %%u /proc/$(tr -d ' ' </proc/%d/task/%d/children)/task) = %d", server,
            server, NOBODY);
    stop(server, SIGTERM);
}

SCENARIO(nginx_with_wrk, XDP | TRUSTED) {
    pid_t server = serve_nginx(1);
    expect_borrowed("wrk -t 1 -c 8 -d 1 --timeout 30 http://10.9.0.1/page >report &&"
                    "cat report && ! grep -E 'errors|Non-2xx' report",
                    "awk '/requests in/ { print $1 }' report");
    stop(server, SIGTERM);
}

SCENARIO(nginx_workers_are_reloaded, XDP | TRUSTED) {
    pid_t server = serve_nginx(4);
    for (int generation = 0; generation < 2; generation++) {
        expect_borrowed("yes page | head -n 600 | xargs cat >expected && seq 8 | xargs -P 8 -I {}"
                        " sh -c \"curl -sSf 'http://10.9.0.1/page?[1-600]' | cmp - expected\"",
                        "echo 4800");
        on_host("cd $RING_DIRECTORY; old=$(cat /proc/%1$d/task/%1$d/children); kill -HUP %1$d;"
                "for pid in $old; do timeout 30 tail -s 0.02 --pid $pid -f /dev/null; done",
                server);
    }
    stop(server, SIGTERM);
}

SCENARIO(sockperf, XDP) {
    pid_t server = serve("sockperf sr --tcp -i 10.9.0.1 -p 7000");
    expect_borrowed(
        "sockperf pp --tcp -i 10.9.0.1 -p 7000 -m 64 -t 1 --mps 10000 --data-integrity"
        " >report && cat report && ! grep ERROR report && grep -q 'dropped messages = 0;"
        " # duplicated messages = 0; # out-of-order messages = 0' report",
        "sed -n '/Total Run/s/.*ReceivedMessages=//p' report");
    stop(server, SIGINT);
}

#define IPERF3(options)                                                                            \
    "iperf3 -c 10.9.0.1 -p 7000 -t 1 --json " options " >report && jq -e '.error == null and"      \
    " (.end | .sum_received.bytes > 0 and .sum_received.bytes <= .sum_sent.bytes)' report"

/* It listens anew after each client, so a client has to wait for that. */
#define IPERF3_READY                                                                               \
    "timeout 30 sh -c 'until test $(grep -c listening server.log) -gt $(cat runs 2>/dev/null | "   \
    "wc -l);"                                                                                      \
    " do sleep 0.02; done' && echo >>runs && "

SCENARIO(iperf3_is_left_to_the_kernel, XDP) {
    pid_t server = serve("iperf3 -s -p 7000 --forceflush");
    long before = tcp_counter("OutSegs");
    long packets = run_client(IPERF3_READY IPERF3("--reverse"),
                              "jq '.end.sum_received.bytes / 1448 | floor' report");
    if (tcp_counter("OutSegs") - before < packets / 2)
        fail("the kernel sent only %ld of %ld segments", tcp_counter("OutSegs") - before, packets);
    run_client(IPERF3_READY IPERF3(""), "echo 1");
    stop(server, SIGKILL);
}

SCENARIO(iperf3_on_the_ring, XDP) {
    pid_t server = serve("env ACCEL_BORROW_BULK=1 iperf3 -s -p 7000 --forceflush");
    expect_borrowed(IPERF3_READY IPERF3("--reverse --bitrate 100M --length 16K"),
                    "jq '.end.sum_received.bytes / 1448 | floor' report");
    stop(server, SIGKILL);
}
