/* What the model asks of the kernel's routing socket. Failures are negated error numbers. */
#pragma once

#include <linux/if_ether.h>

#include "system.h"

enum { MAX_VLANS = 63 };

struct link {
    int index;
    bool is_running;
    uint8_t address[ETH_ALEN];
    unsigned vlan_count;
    int vlan_indexes[MAX_VLANS];
};

int interface_index(const char *name);
int describe_link(int index, struct link *link);
int find_neighbour(int index, int family, const void *address, uint8_t *mac);
int bring_link_up(int index, uint32_t mtu, uint32_t queue_length);
/* A socket that turns readable when any link changes. */
int open_link_monitor(void);
void discard_link_changes(int monitor);

int add_ingress_filter(int index, uint32_t handle, int program);
int remove_ingress_filter(int index, uint32_t handle);
