/* Multicast groups, their members and their senders. */
#include "../support.h"

const char *const group_a[] = {"239.9.0.1", "ff15::9:1"};
const char *const group_b[] = {"239.9.0.2", "ff15::9:2"};
const char *const wildcard[] = {"0.0.0.0", "::"};

int level_of(const char *ip) { return strchr(ip, ':') ? SOL_IPV6 : SOL_IP; }

void set_membership(int fd, const char *group, bool is_member) {
    struct address address = address_of(group, 0);
    if (level_of(group) == SOL_IP) {
        struct ip_mreqn request = {address.v4.sin_addr, {0}, interface_index()};
        int option = is_member ? IP_ADD_MEMBERSHIP : IP_DROP_MEMBERSHIP;
        MUST(setsockopt(fd, SOL_IP, option, &request, sizeof request));
    } else {
        struct ipv6_mreq request = {address.v6.sin6_addr, interface_index()};
        int option = is_member ? IPV6_JOIN_GROUP : IPV6_LEAVE_GROUP;
        MUST(setsockopt(fd, SOL_IPV6, option, &request, sizeof request));
    }
}

int receiver(const char *bound) {
    return bound_socket(address_of(bound, GROUP_PORT), SO_REUSEADDR);
}

int member(const char *bound, const char *group) {
    int fd = receiver(bound);
    set_membership(fd, group, true);
    return fd;
}

struct flow feed(int fd, const char *source, const char *group) {
    static int port = 8000;
    return (struct flow){fd,
                         peer_socket(address_of(source, port++), address_of(group, GROUP_PORT))};
}

int sinks[MOST_SINKS], sink_count;

void play_to_sinks(struct flow flow) {
    peer_run(flow, send_numbered, BATCH);
    for (int i = 0; i < sink_count; i++)
        check_numbered(sinks[i], BATCH);
}

long delivered_copies(void) {
    return is_under_shim() ? process_stat("[.rings[].originals_overtaken] | add") : 0;
}

void borrow_copies(struct flow flow) {
    borrow_by(play_inward, flow);
    long before = delivered_copies();
    UNTIL((play_inward(flow), !is_under_shim() || delivered_copies() > before));
}

void expect_originals_alone(struct flow flow) {
    borrow_by(play_inward, flow);
    long before = delivered_copies();
    for (int batch = 0; batch < 20; batch++) {
        play_inward(flow);
        sleep_ms(1);
    }
    expect_kernel_carried(0);
    REQUIRE(delivered_copies() == before);
}
