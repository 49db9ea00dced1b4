/* What the kernel and the log show of a NIC, and the traffic that every device has to carry. */
#include "support.h"

bool is_mode(const char *name) {
    return is_under_shim() && strcmp(setting("RING_MODE"), name) == 0;
}

static int open_link_file(const char *interface, const char *file, int flags) {
    char path[128];
    snprintf(path, sizeof path, "/sys/class/net/%s/%s", interface, file);
    return MUST(open(path, flags | O_CLOEXEC));
}

const char *link_text(const char *interface, const char *file) {
    static char text[128];
    int fd = open_link_file(interface, file, O_RDONLY);
    text[MUST(read(fd, text, sizeof text - 1))] = '\0';
    text[strcspn(text, "\n")] = '\0';
    MUST(close(fd));
    return text;
}

long link_number(const char *interface, const char *file) {
    return strtol(link_text(interface, file), NULL, 0);
}

void set_link(const char *interface, const char *file, const char *text) {
    int fd = open_link_file(interface, file, O_WRONLY);
    MUST(write(fd, text, strlen(text)));
    MUST(close(fd));
}

int times_logged(const char *text) {
    FILE *log = fopen(setting("ACCEL_LOG_FILE"), "re");
    REQUIRE(log);
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, log);)
        count += strstr(line, text) != NULL;
    fclose(log);
    return count;
}

/* Nothing has to arrive, since the link may be down. */
static void cause_attach(void) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    UNTIL(times_logged("XDP in") > 0) {
        try_send(flow.fd, "", 0);
        try_send(flow.fd, "", 0);
    }
    MUST(close(flow.fd));
}

struct flow attach(void) {
    if (is_under_shim())
        cause_attach();
    char nics[2][IFNAMSIZ];
    for (int i = sscanf(setting("RING_CABLED"), "%15s %*s %15s", nics[0], nics[1]); i-- > 0;)
        UNTIL(link_number(nics[i], "carrier"));
    if (if_nametoindex("bond0"))
        await_ports();
    return borrowed_stream(IPV4, ACCEPTING);
}

static void check_full_datagrams(enum family family) {
    struct flow flow = borrowed_datagrams(family, family == IPV4 ? UNCONNECTED : CONNECTED);
    int length = link_number(setting("RING_INTERFACE"), "mtu") - (family == IPV4 ? 28 : 48);
    peer_run(flow, send_sized, length);
    check_sized(flow.fd, length);
    send_sized(flow.fd, length);
    peer_run(flow, check_sized, length);
    expect_still_borrowed(flow);
}

void check_traffic(void) {
    transfer_on_ring(open_stream(IPV4, CONNECTING), MB / 8);
    transfer_on_ring(open_stream(IPV6, ACCEPTING), MB / 8);
    int listener = member(group_a[IPV4], group_a[IPV4]);
    borrow_by(play_inward, feed(listener, peer_ip(IPV4), group_a[IPV4]));
    MUST(close(listener));
    check_full_datagrams(IPV4);
    check_full_datagrams(IPV6);
}
