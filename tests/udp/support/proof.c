/* Proves from the kernel's UDP counters which way a flow goes. */
#include "../support.h"

static long datagrams_at_borrow;

/* What follows the `occurrence`th `label` in a file. The text lasts until the next call. */
static const char *text_after(const char *path, const char *label, int occurrence) {
    static char text[16384];
    int fd = MUST(open(path, O_RDONLY | O_CLOEXEC));
    size_t length = 0;
    for (long got; (got = MUST(read(fd, text + length, sizeof text - 1 - length)));)
        length += got;
    text[length] = '\0';
    MUST(close(fd));
    const char *rest = text;
    while (occurrence--) {
        REQUIRE(rest = strstr(rest, label));
        rest += strlen(label);
    }
    return rest;
}

long kernel_datagrams(void) {
    long in, out;
    REQUIRE(sscanf(text_after("/proc/net/snmp", "\nUdp:", 2), "%ld %*d %*d %ld", &in, &out) == 2);
    long in6 = atol(text_after("/proc/net/snmp6", "Udp6InDatagrams", 1));
    return in + out + in6 + atol(text_after("/proc/net/snmp6", "Udp6OutDatagrams", 1));
}

void play_inward(struct flow flow) {
    peer_start(flow, send_numbered, BATCH);
    check_numbered(flow.fd, BATCH);
    peer_join();
}

void play_outward(struct flow flow) {
    peer_start(flow, check_numbered, BATCH);
    send_numbered(flow.fd, BATCH);
    peer_join();
}

void play_both_ways(struct flow flow) {
    play_inward(flow);
    play_outward(flow);
}

static long carried_during(void (*play)(struct flow), struct flow flow) {
    long before = kernel_datagrams();
    play(flow);
    return kernel_datagrams() - before;
}

static _Noreturn void fail_with_stats(const char *problem) {
    on_host("accel stats >&2");
    fail("%s", problem);
}

void borrow_by(void (*play)(struct flow), struct flow flow) {
    /* Counters that could not see this traffic would prove nothing. */
    if (!is_under_shim())
        REQUIRE(carried_during(play, flow) >= BATCH);
    long deadline = now_ms() + PATIENCE_MS;
    while (is_under_shim() && carried_during(play, flow) > 0) {
        if (now_ms() > deadline)
            fail_with_stats("the flow never left the kernel");
        sleep_ms(1);
    }
    datagrams_at_borrow = kernel_datagrams();
}

void borrow(struct flow flow) { borrow_by(play_both_ways, flow); }

struct flow borrowed_datagrams(enum family family, enum mode mode) {
    struct flow flow = open_datagrams(family, mode);
    borrow(flow);
    return flow;
}

void expect_kernel_carried(long most) {
    long carried = kernel_datagrams() - datagrams_at_borrow;
    if (is_under_shim() && carried > most) {
        fprintf(stderr, "%ld datagrams, where %ld may\n", carried, most);
        fail_with_stats("the kernel carried datagrams that belong on the ring");
    }
}

void expect_still_borrowed(struct flow flow) {
    play_both_ways(flow);
    expect_kernel_carried(0);
}

static void give_up_at(long deadline, const char *reason) {
    if (now_ms() > deadline) {
        fprintf(stderr, "expected the reason %s\n", reason);
        fail_with_stats("the socket never showed the reason");
    }
}

bool shows_reason(int fd, const char *reason) {
    char filter[256];
    snprintf(filter, sizeof filter, ".path == \"kernel\" and (.reason_code | test(\"%s\"))",
             reason);
    return socket_stat(fd, filter);
}

void await_reason(int fd, const char *reason) {
    for (long deadline = now_ms() + PATIENCE_MS; is_under_shim() && !shows_reason(fd, reason);)
        give_up_at(deadline, reason);
}

void expect_fallback(void (*play)(struct flow), struct flow flow, const char *reason) {
    long deadline = now_ms() + PATIENCE_MS;
    do {
        give_up_at(deadline, reason);
        for (int batch = 0; batch < 4; batch++)
            play(flow);
    } while (is_under_shim() && !shows_reason(flow.fd, reason));
    REQUIRE(carried_during(play, flow) >= BATCH);
    note("the kernel carries the flow");
}

void expect_new_flow_on_kernel(const char *reason) {
    expect_fallback(play_both_ways, open_datagrams(IPV4, CONNECTED), reason);
}
