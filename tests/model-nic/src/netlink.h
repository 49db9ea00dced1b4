/* What the model asks of the kernel's routing socket. Failures are negated error numbers. */
#pragma once

#include <linux/if_ether.h>

#include "system.h"

enum { MAX_UPPERS = 63 };

struct link {
    int index;
    bool is_running;
    uint8_t address[ETH_ALEN];
    unsigned upper_count;
    int upper_indexes[MAX_UPPERS];
};

int interface_index(const char *name);
int describe_link(int index, struct link *link);
int find_neighbour(int index, int family, const void *address, uint8_t *mac);
int bring_link_up(int index, uint32_t mtu, uint32_t queue_length);
/* A socket that turns readable when any link changes. */
int open_link_monitor(void);
void discard_link_changes(int monitor);

/* Filters run in the order of their ranks, which start at 1. */
int add_ingress_filter(int index, uint32_t rank, uint32_t handle, int program);
int remove_ingress_filter(int index, uint32_t rank, uint32_t handle);
