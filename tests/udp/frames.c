/* Odd and damaged frames from the peer's packet socket are delivered as Linux delivers them. */
#include "support.h"

#include <netpacket/packet.h>

/* clang-format off */
#define ODDITIES(X)                                                                                \
    X(plain) X(padded) X(cut_in_ip_header) X(cut_in_udp_header) X(cut_in_payload)                  \
    X(wrong_ip_version) X(short_ip_header) X(ip_length_too_long) X(ip_length_too_short)            \
    X(wrong_ip_checksum) X(udp_length_too_long) X(udp_length_shorter) X(udp_length_below_header)   \
    X(wrong_udp_checksum) X(no_udp_checksum) X(ip_options) X(lone_first_fragment)                  \
    X(lone_last_fragment) X(ttl_zero) X(source_port_zero) X(multicast_source) X(loopback_source)   \
    X(foreign_destination) X(not_udp) X(foreign_vlan) X(priority_tag) X(foreign_mac)               \
    X(broadcast_mac)
/* clang-format on */
#define AS_CONSTANT(name) name,
#define AS_TEXT(name) #name,

enum oddity { ODDITIES(AS_CONSTANT) ODDITY_COUNT };
static const char *const oddity_names[] = {ODDITIES(AS_TEXT)};

/* Long enough that no frame needs padding on a real wire. */
enum { PAYLOAD = 40, UDP_LENGTH = 8 + PAYLOAD };

struct frame {
    unsigned char bytes[256];
    size_t length;
};

static unsigned char *put(struct frame *frame, const void *bytes, size_t length) {
    frame->length += length;
    return memcpy(frame->bytes + frame->length - length, bytes, length);
}

static unsigned char *put16(struct frame *frame, uint16_t value) {
    return put(frame, &(uint16_t){htons(value)}, 2);
}

static void store16(unsigned char *place, uint16_t value) {
    memcpy(place, &(uint16_t){htons(value)}, 2);
}

static uint16_t checksum(const unsigned char *bytes, size_t length, uint32_t sum) {
    for (size_t i = 0; i < length; i++)
        sum += i % 2 ? bytes[i] : bytes[i] << 8;
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum;
}

static void put_ethernet(struct frame *frame, int fd, enum family family, enum oddity oddity) {
    struct ifreq request = {0};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", setting("RING_INTERFACE"));
    MUST(ioctl(fd, SIOCGIFHWADDR, &request));
    put(frame,
        oddity == foreign_mac     ? "\2\0\0\0\0\x77"
        : oddity == broadcast_mac ? "\xff\xff\xff\xff\xff\xff"
                                  : request.ifr_hwaddr.sa_data,
        6);
    put(frame, "\2\0\0\0\0\x22", 6);
    if (oddity == foreign_vlan || oddity == priority_tag) {
        put16(frame, 0x8100);
        put16(frame, oddity == foreign_vlan ? 77 : 0xa000);
    }
    put16(frame, family == IPV4 ? 0x0800 : 0x86dd);
}

/* Returns their share of the UDP checksum. */
static uint16_t put_addresses(struct frame *frame, enum family family, enum oddity oddity) {
    const char *loopback = family == IPV4 ? "127.0.0.1" : "::1";
    const char *foreign = family == IPV4 ? "10.9.0.77" : "fd09::77";
    const char *ips[] = {oddity == multicast_source  ? group_a[family]
                         : oddity == loopback_source ? loopback
                                                     : peer_ip(family),
                         oddity == foreign_destination ? foreign : host_ip(family)};
    size_t start = frame->length;
    for (int i = 0; i < COUNT(ips); i++) {
        struct address address = address_of(ips[i], 0);
        if (family == IPV4)
            put(frame, &address.v4.sin_addr, 4);
        else
            put(frame, &address.v6.sin6_addr, 16);
    }
    return ~checksum(frame->bytes + start, frame->length - start, 0);
}

static int claimed_length(enum oddity oddity) {
    return UDP_LENGTH + (oddity == ip_length_too_long) - (oddity == ip_length_too_short);
}

static int protocol(enum oddity oddity) { return oddity == not_udp ? 253 : IPPROTO_UDP; }

static uint16_t put_ipv4(struct frame *frame, enum oddity oddity) {
    int length = oddity == ip_options ? 24 : 20;
    int words = oddity == short_ip_header ? 4 : length / 4;
    unsigned char *header = put16(frame, (oddity == wrong_ip_version ? 5 : 4) << 12 | words << 8);
    put16(frame, length + claimed_length(oddity));
    put16(frame, oddity);
    put16(frame, oddity == lone_first_fragment ? 0x2000 : oddity == lone_last_fragment ? 9 : 0);
    put16(frame, (oddity == ttl_zero ? 0 : 64) << 8 | protocol(oddity));
    unsigned char *sum = put16(frame, 0);
    uint16_t address_sum = put_addresses(frame, IPV4, oddity);
    put(frame, "\1\1\1\0", length - 20);
    store16(sum, checksum(header, length, 0) ^ (oddity == wrong_ip_checksum));
    return address_sum;
}

static uint16_t put_ipv6(struct frame *frame, enum oddity oddity) {
    bool is_fragment = oddity == lone_first_fragment || oddity == lone_last_fragment;
    bool is_extended = is_fragment || oddity == ip_options;
    int next = is_fragment ? IPPROTO_FRAGMENT : is_extended ? IPPROTO_DSTOPTS : protocol(oddity);
    put16(frame, (oddity == wrong_ip_version ? 5 : 6) << 12);
    put16(frame, 0);
    put16(frame, 8 * is_extended + claimed_length(oddity));
    put16(frame, next << 8 | (oddity == ttl_zero ? 0 : 64));
    uint16_t address_sum = put_addresses(frame, IPV6, oddity);
    if (is_extended) {
        put16(frame, IPPROTO_UDP << 8);
        /* An offset and an identifier, or an option that only pads. */
        put16(frame, !is_fragment ? 0x0104 : oddity == lone_first_fragment ? 1 : 9 << 3);
        put16(frame, 0);
        put16(frame, is_fragment ? oddity : 0);
    }
    return address_sum;
}

static void put_udp(struct frame *frame, int port, uint16_t address_sum, enum oddity oddity) {
    int length = oddity == udp_length_too_long       ? UDP_LENGTH + 1
                 : oddity == udp_length_shorter      ? UDP_LENGTH - 5
                 : oddity == udp_length_below_header ? 7
                                                     : UDP_LENGTH;
    unsigned char payload[PAYLOAD];
    unsigned char *header = put16(frame, oddity == source_port_zero ? 0 : port + 1);
    put16(frame, port);
    put16(frame, length);
    unsigned char *sum = put16(frame, 0);
    put(frame, memset(payload, oddity, sizeof payload), sizeof payload);
    uint16_t right = checksum(header, length, address_sum + IPPROTO_UDP + length);
    if (oddity != no_udp_checksum)
        store16(sum, right ^ (oddity == wrong_udp_checksum));
}

static struct frame odd_frame(int fd, enum family family, enum oddity oddity) {
    struct frame frame = {0};
    put_ethernet(&frame, fd, family, oddity);
    uint16_t address_sum = family == IPV4 ? put_ipv4(&frame, oddity) : put_ipv6(&frame, oddity);
    put_udp(&frame, local_port(fd), address_sum, oddity);
    frame.length += oddity == padded              ? 11
                    : oddity == cut_in_payload    ? -1
                    : oddity == cut_in_udp_header ? -PAYLOAD - 3
                    : oddity == cut_in_ip_header  ? -UDP_LENGTH - 3
                                                  : 0;
    return frame;
}

static void send_shared_frame(int unused_fd UNUSED, intptr_t unused UNUSED) {
    static int fd;
    if (!fd)
        fd = MUST(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0));
    struct frame *frame = peer_shared();
    struct sockaddr_ll to = {.sll_family = AF_PACKET,
                             .sll_ifindex = if_nametoindex(setting("RING_PEER_INTERFACE"))};
    MUST(sendto(fd, frame->bytes, frame->length, 0, (struct sockaddr *)&to, sizeof to));
}

/* Those that take the kernel may change places with the others, so the notes come at the end. */
static void note_deliveries_of(struct flow flow, enum family family) {
    int copies[ODDITY_COUNT] = {0}, lengths[ODDITY_COUNT] = {0};
    struct frame frames[ODDITY_COUNT];
    for (enum oddity oddity = plain; oddity < ODDITY_COUNT; oddity++)
        frames[oddity] = odd_frame(flow.fd, family, oddity);
    borrow(flow);
    for (enum oddity oddity = plain; oddity < ODDITY_COUNT; oddity++) {
        *(struct frame *)peer_shared() = frames[oddity];
        peer_run(flow, send_shared_frame, 0);
    }
    while (has_input_within(flow.fd, 2 * NAP_MS)) {
        unsigned char bytes[256];
        int length = MUST(recv(flow.fd, bytes, sizeof bytes, MSG_DONTWAIT));
        REQUIRE(length > 0 && bytes[0] < ODDITY_COUNT && bytes[length - 1] == bytes[0]);
        copies[bytes[0]]++;
        lengths[bytes[0]] = length;
    }
    REQUIRE(copies[plain] == 1);
    for (enum oddity oddity = plain; oddity < ODDITY_COUNT; oddity++)
        note("%s: %d of %d bytes", oddity_names[oddity], copies[oddity], lengths[oddity]);
    play_both_ways(flow);
    expect_kernel_carried(BATCH - 1);
}

static void note_deliveries(enum family family, enum mode mode) {
    note_deliveries_of(open_datagrams(family, mode), family);
}

/* The socket that was bound last gets them, and on XDP its filter moves them. */
SCENARIO(odd_frames_for_a_shared_port, XDP) {
    for (enum family family = IPV4; family <= IPV6; family++) {
        struct address local = address_of(host_ip(family), 7000);
        bound_socket(local, SO_REUSEADDR);
        struct flow flow = peer_socket_to(family, 7001, 7000);
        flow.fd = bound_socket(local, SO_REUSEADDR);
        aim(flow.fd, address_of(peer_ip(family), 7001));
        note_deliveries_of(flow, family);
    }
}

SCENARIO(odd_ipv4_frames, NICS | XDP_FOUR_QUEUES) { note_deliveries(IPV4, UNCONNECTED); }

SCENARIO(odd_ipv6_frames, NICS | XDP_FOUR_QUEUES) { note_deliveries(IPV6, UNCONNECTED); }

SCENARIO(odd_frames_for_connected_sockets, NICS | XDP_FOUR_QUEUES) {
    note_deliveries(IPV4, CONNECTED);
    note_deliveries(IPV6, CONNECTED);
}
