/* The eBPF program that matches frames against steering rules, and the layout of its maps.
 *
 * Rules with the same mask and priority share a shape. The program masks a frame's fields with
 * each shape, looks the result up, and takes the lowest verdict. It sends the frame to the tap
 * under an extra VLAN tag that holds the rule's slot, so a frame belongs to the rule that it met on
 * arrival, however late the model reads it. */
#pragma once

#include <linux/if_ether.h>

#include "system.h"

enum { MAX_SHAPES = 32, VLAN_ID_MASK = 0x0fff, HAS_VLAN = 0x1000, VLAN_TAG_BYTES = 4 };

/* A verdict is a rule's slot, this flag and its priority. */
enum { RULE_SLOTS = 1 << 16, VERDICT_DONT_TRAP = 1 << 16, VERDICT_PRIORITY_SHIFT = 17 };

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
    uint32_t is_used, priority;
};

struct classifier_maps {
    int shapes;   /* One value: struct shape[MAX_SHAPES]. */
    int verdicts; /* From masked fields to a uint32_t. */
    int steered;  /* One value: a uint64_t count of frames. */
};

/* Gives the program's descriptor, or a negated error number. */
int load_classifier(const struct classifier_maps *maps, int tap_index);

/* The size to pass to bpf(): an initializer need not zero a union beyond the member it names. */
#define BPF_ATTR_THROUGH(field)                                                                    \
    (offsetof(union bpf_attr, field) + sizeof((union bpf_attr){0}.field))
