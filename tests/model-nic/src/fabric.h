/* The InfiniBand subnet that the port is on under MODEL_NIC_LINK=infiniband. Its other hosts are
 * the interface's Ethernet neighbours, and packets are translated at the port. */
#pragma once

#include <infiniband/verbs.h>
#include <linux/if_ether.h>

#include "system.h"

enum {
    PARTITION_KEY = 0x8001,
    PARTITION_INDEX = 2,
    OWN_LID = 0x7f00,
    QUEUE_KEY = 0x1b1b,
    GROUP_QPN = 0xffffff,
    GRH_BYTES = 40,
    IPOIB_HEADER_BYTES = 4,
    FABRIC_MTU_BYTES = 2048,
};

/* A host's port or a group. */
struct station {
    uint8_t mac[ETH_ALEN];
    union ibv_gid gid;
};

struct station host_station(const uint8_t *mac);
struct station group_station(int family, const void *address);
/* The number of the queue pair that the host's IPoIB driver has. */
uint32_t driver_qpn(const uint8_t *mac);

/* The subnet administrator's answer. */
struct ibv_ah_attr path_to(const struct station *station);
/* Changes every path. The old ones lead nowhere. */
void reroute(void);
/* NULL if no group has had this LID. */
const struct station *group_at(uint16_t lid);
/* NULL unless `path` is, in every field that matters, one that is in force. */
const struct station *follow_path(const struct ibv_ah_attr *path);

/* The packet lies where its IPoIB header ends with the Ethernet header. Gives the length. */
size_t packet_to_frame(uint8_t *frame, size_t packet_length, const uint8_t *from,
                       const uint8_t *to);
/* `packet` gets the GRH area too, which is filled in only for a group. */
size_t frame_to_packet(const uint8_t *frame, size_t length, uint8_t *packet, bool *has_grh);
