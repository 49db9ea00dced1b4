#include "checksum.h"

#include <netinet/ip.h>

#include "classifier.h"

enum { IPV4_CHECKSUM = 10, UDP_CHECKSUM = 6, TCP_CHECKSUM = 16, ALL_ONES = 0xffff };

/* Offsets in a frame. One is 0 if that part is absent or cut short. */
struct layout {
    size_t ipv4, transport, transport_checksum, end;
    uint32_t pseudo_header_sum;
    bool is_udp;
};

static uint16_t read_word(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

static void write_word(uint8_t *bytes, uint16_t word) {
    bytes[0] = word >> 8;
    bytes[1] = word;
}

static uint16_t sum_of(const uint8_t *frame, size_t start, size_t end, uint32_t sum) {
    for (size_t i = start; i < end; i += 2)
        sum += i + 1 < end ? read_word(frame + i) : frame[i] << 8;
    while (sum > ALL_ONES)
        sum = (sum & ALL_ONES) + (sum >> 16);
    return sum;
}

static struct layout layout_of(const uint8_t *frame, size_t length) {
    struct layout layout = {0};
    size_t ip = ETH_HLEN + (read_word(frame + ETH_HLEN - 2) == ETH_P_8021Q ? VLAN_TAG_BYTES : 0);
    uint16_t ethertype = ip <= length ? read_word(frame + ip - 2) : 0;
    uint8_t protocol;

    if (ethertype == ETH_P_IP && ip + 20 <= length) {
        layout.transport = ip + (frame[ip] & 0x0f) * 4;
        if (frame[ip] >> 4 != 4 || layout.transport < ip + 20 || layout.transport > length)
            return layout;
        layout.ipv4 = ip;
        if (read_word(frame + ip + 6) & (IP_MF | IP_OFFMASK))
            return layout;
        layout.end = ip + read_word(frame + ip + 2);
        layout.pseudo_header_sum = sum_of(frame, ip + 12, ip + 20, 0);
        protocol = frame[ip + 9];
    } else if (ethertype == ETH_P_IPV6 && ip + 40 <= length) {
        layout.transport = ip + 40;
        layout.end = layout.transport + read_word(frame + ip + 4);
        layout.pseudo_header_sum = sum_of(frame, ip + 8, ip + 40, 0);
        protocol = frame[ip + 6];
    } else {
        return layout;
    }

    layout.is_udp = protocol == IPPROTO_UDP;
    size_t checksum = layout.transport + (layout.is_udp ? UDP_CHECKSUM : TCP_CHECKSUM);
    if ((layout.is_udp || protocol == IPPROTO_TCP) && checksum + 2 <= layout.end &&
        layout.end <= length) {
        layout.transport_checksum = checksum;
        layout.pseudo_header_sum += protocol + (layout.end - layout.transport);
    }
    return layout;
}

bool has_good_checksums(const uint8_t *frame, size_t length) {
    struct layout at = layout_of(frame, length);
    if (!at.ipv4 || !at.transport_checksum || sum_of(frame, at.ipv4, at.transport, 0) != ALL_ONES)
        return false;
    return (at.is_udp && read_word(frame + at.transport_checksum) == 0) ||
           sum_of(frame, at.transport, at.end, at.pseudo_header_sum) == ALL_ONES;
}

void fill_in_checksums(uint8_t *frame, size_t length) {
    struct layout at = layout_of(frame, length);
    if (at.ipv4) {
        write_word(frame + at.ipv4 + IPV4_CHECKSUM, 0);
        write_word(frame + at.ipv4 + IPV4_CHECKSUM, ~sum_of(frame, at.ipv4, at.transport, 0));
    }
    if (at.transport_checksum) {
        write_word(frame + at.transport_checksum, 0);
        uint16_t checksum = ~sum_of(frame, at.transport, at.end, at.pseudo_header_sum);
        write_word(frame + at.transport_checksum, checksum == 0 && at.is_udp ? ALL_ONES : checksum);
    }
}
