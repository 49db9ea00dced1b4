/* The eBPF program that matches frames against steering rules, and the layout of its maps.
 *
 * Rules with the same mask and table share a shape. The program masks a frame's fields with each
 * shape, looks the result up, and takes the lowest verdict that traps and the lowest that copies.
 * For each it sends the frame to the tap under an extra VLAN tag that holds the rule's slot, so a
 * frame belongs to the rule that it met on arrival, however late the model reads it.
 *
 * Each context has its own classifier. One that traps a frame only marks it with the rule's name,
 * so that another context with an equal rule gets it too. A second program, which runs after all
 * the classifiers, drops what is marked. */
#pragma once

#include <linux/if_ether.h>

#include "system.h"

enum { MAX_SHAPES = 32, VLAN_ID_MASK = 0x0fff, HAS_VLAN = 0x1000, VLAN_TAG_BYTES = 4 };

enum { RULE_SLOTS = 1 << 16, NAME_TABLE_SHIFT = 26, NAME_FLAG = 1 << 30 };

/* Read as one number, it orders rules by their tables. */
struct verdict {
    uint16_t slot, dont_trap;
    uint32_t name; /* NAME_FLAG, the table, and a hash of what the rule matches. */
};

/* Big-endian, except for `vlan`. IPv4 addresses take the first four bytes. */
union fields {
    struct {
        uint8_t destination_mac[ETH_ALEN], source_mac[ETH_ALEN];
        uint16_t ethertype, vlan;
        uint8_t source[16], destination[16];
        uint16_t source_port, destination_port;
        uint8_t protocol, shape;
    };
    uint64_t words[7];
};

struct shape {
    union fields mask;
    uint32_t is_used, table;
};

struct classifier_maps {
    int shapes;   /* One value: struct shape[MAX_SHAPES]. */
    int verdicts; /* From masked fields to a struct verdict. */
    int steered;  /* One value: a uint64_t count of frames. */
};

/* Gives the program's descriptor, or a negated error number. */
int load_classifier(const struct classifier_maps *maps, int tap_index);
int load_dropper(void);

/* The size to pass to bpf(): an initializer need not zero a union beyond the member it names. */
#define BPF_ATTR_THROUGH(field)                                                                    \
    (offsetof(union bpf_attr, field) + sizeof((union bpf_attr){0}.field))
