#include "fabric.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "subnet.h"

enum { MAX_STATIONS = 0x1000, FIRST_HOST_LID = 1, FIRST_GROUP_LID = 0xc000 };

/* Only the process that answers for the administrator adds stations, so the lock is not shared. */
static struct subnet {
    atomic_uint count, epoch;
    struct station stations[MAX_STATIONS];
} own_subnet, *subnet = &own_subnet;
static pthread_mutex_t stations_lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void share_subnet(void) {
    const char *path = getenv("MODEL_NIC_SUBNET");
    if (!path)
        return;
    int flags = O_RDWR | O_CREAT | O_CLOEXEC;
    int fd = must(SYSCALL(openat, AT_FDCWD, path, flags, 0600), "open MODEL_NIC_SUBNET");
    must(SYSCALL(ftruncate, fd, sizeof *subnet), "size MODEL_NIC_SUBNET");
    subnet =
        (void *)must(SYSCALL(mmap, NULL, sizeof *subnet, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0),
                     "map MODEL_NIC_SUBNET");
    SYSCALL(close, fd);
}

struct station host_station(const uint8_t *mac) {
    struct station host = {.gid.raw = {0xfe, 0x80, [8] = mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe,
                                       mac[3], mac[4], mac[5]}};
    memcpy(host.mac, mac, ETH_ALEN);
    return host;
}

/* RFC 4391, section 4. */
struct station group_station(int family, const void *address) {
    const uint8_t *ip = address;
    uint8_t high = PARTITION_KEY >> 8, low = PARTITION_KEY & 0xff;
    if (family == AF_INET)
        return (struct station){
            {0x01, 0x00, 0x5e, ip[1] & 0x7f, ip[2], ip[3]},
            {{0xff, 0x12, 0x40, 0x1b, high, low, [12] = ip[0] & 0x0f, ip[1], ip[2], ip[3]}}};
    struct station group = {{0x33, 0x33, ip[12], ip[13], ip[14], ip[15]},
                            {{0xff, 0x12, 0x60, 0x1b, high, low}}};
    memcpy(group.gid.raw + 6, ip + 6, 10);
    return group;
}

uint32_t driver_qpn(const uint8_t *mac) { return 0x20400 + mac[5]; }

void model_link_address(const uint8_t *mac, uint8_t address[LINK_ADDRESS_BYTES]) {
    enum { MAY_CONNECT = 0x80000000 };
    bool is_group = mac[0] & 1;
    union ibv_gid gid = (is_group ? group_station(AF_INET, mac) : host_station(mac)).gid;
    if (is_group)
        memcpy(gid.raw + 12, mac + 2, 4);
    uint32_t flags_and_qpn = htonl(is_group ? GROUP_QPN : MAY_CONNECT | driver_qpn(mac));
    memcpy(mempcpy(address, &flags_and_qpn, 4), &gid, sizeof gid);
}

static unsigned number_of(const struct station *station) {
    pthread_mutex_lock(&stations_lock);
    unsigned number = 0;
    while (number < subnet->count && memcmp(&subnet->stations[number].gid, &station->gid, 16) != 0)
        number++;
    if (number == subnet->count) {
        REQUIRE(number < MAX_STATIONS, "the subnet has no more LIDs");
        subnet->stations[number] = *station;
        subnet->count++;
    }
    pthread_mutex_unlock(&stations_lock);
    return number;
}

/* Hosts are on our own subnet at first, and behind a router afterwards. */
struct ibv_ah_attr path_to(const struct station *station) {
    bool is_group = station->mac[0] & 1;
    unsigned now = subnet->epoch, first = is_group ? FIRST_GROUP_LID : FIRST_HOST_LID;
    return (struct ibv_ah_attr){
        .grh = {.dgid = station->gid,
                .flow_label = 0x12345 + now,
                .hop_limit = 9 * now,
                .traffic_class = 0x20 + now},
        .dlid = first + now * MAX_STATIONS + number_of(station),
        .sl = 3 + now,
        .static_rate = IBV_RATE_40_GBPS,
        .is_global = is_group || now,
        .port_num = 1,
    };
}

void reroute(void) { subnet->epoch = 1; }

const struct station *group_at(uint16_t lid) {
    unsigned number = lid % MAX_STATIONS;
    return lid >= FIRST_GROUP_LID && number < subnet->count ? &subnet->stations[number] : NULL;
}

static bool is_same_route(const struct ibv_global_route *a, const struct ibv_global_route *b) {
    return memcmp(&a->dgid, &b->dgid, sizeof a->dgid) == 0 && a->flow_label == b->flow_label &&
           a->hop_limit == b->hop_limit && a->traffic_class == b->traffic_class &&
           a->sgid_index == b->sgid_index;
}

const struct station *follow_path(const struct ibv_ah_attr *path) {
    unsigned first = path->dlid >= FIRST_GROUP_LID ? FIRST_GROUP_LID : FIRST_HOST_LID;
    unsigned number = (path->dlid - first) % MAX_STATIONS;
    if (number >= subnet->count)
        return NULL;
    struct ibv_ah_attr right = path_to(&subnet->stations[number]);
    bool is_right = path->dlid == right.dlid && path->sl == right.sl &&
                    path->static_rate == right.static_rate && !path->src_path_bits &&
                    (path->is_global ? is_same_route(&path->grh, &right.grh) : !right.is_global);
    return is_right ? &subnet->stations[number] : NULL;
}

size_t packet_to_frame(uint8_t *frame, size_t packet_length, const uint8_t *from,
                       const uint8_t *to) {
    uint8_t *header = frame + ETH_HLEN - IPOIB_HEADER_BYTES;
    REQUIRE(!header[2] && !header[3], "ibv_post_send: the IPoIB header's reserved field is set");
    memcpy(frame + 2 * ETH_ALEN, header, 2);
    memcpy(frame, to, ETH_ALEN);
    memcpy(frame + ETH_ALEN, from, ETH_ALEN);
    return packet_length + ETH_HLEN - IPOIB_HEADER_BYTES;
}

size_t frame_to_packet(const uint8_t *frame, size_t length, uint8_t *packet, bool *has_grh) {
    const uint8_t *ethertype = frame + 2 * ETH_ALEN, *ip = frame + ETH_HLEN;
    struct ibv_grh grh = {.next_hdr = 0x1b};
    *has_grh = frame[0] & 1;
    if (*has_grh) {
        bool is_ipv4 = (ethertype[0] << 8 | ethertype[1]) == ETH_P_IP;
        grh.sgid = host_station(frame + ETH_ALEN).gid;
        grh.dgid =
            (is_ipv4 ? group_station(AF_INET, ip + 16) : group_station(AF_INET6, ip + 24)).gid;
    } else {
        /* The area is undefined, so it may look like our own multicast. */
        grh.sgid = host_station(frame).gid;
        grh.dgid.raw[0] = 0xff;
    }
    memcpy(packet, &grh, GRH_BYTES);
    memcpy(packet + GRH_BYTES, (uint8_t[]){ethertype[0], ethertype[1], 0, 0}, IPOIB_HEADER_BYTES);
    memcpy(packet + GRH_BYTES + IPOIB_HEADER_BYTES, ip, length - ETH_HLEN);
    return length - ETH_HLEN + GRH_BYTES + IPOIB_HEADER_BYTES;
}
