/* Checks the block that ibv_create_flow gets, and turns it into a value and a mask. */
#include <netinet/in.h>

#include "model.h"

enum layer { START, LINK, NETWORK, TRANSPORT, ACTION };

static bool is_all(const void *field, size_t size, uint8_t byte) {
    const uint8_t *bytes = field;
    return bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static void take_field(void *value, void *mask, const void *spec_value, const void *spec_mask,
                       size_t size, const char *name) {
    if (is_all(spec_mask, size, 0)) {
        REQUIRE(is_all(spec_value, size, 0), "ibv_create_flow: %s has a value and no mask", name);
        return;
    }
    REQUIRE(is_all(spec_mask, size, 0xff), "ibv_create_flow: %s has a partial mask", name);
    memcpy(value, spec_value, size);
    memset(mask, 0xff, size);
}
#define TAKE(field, spec_field)                                                                    \
    take_field(&rule->value.field, &rule->mask.field, &spec->val.spec_field,                       \
               &spec->mask.spec_field, sizeof spec->val.spec_field, #spec_field)

/* A spec fixes a field of the layer below, which may have named it too. */
#define IMPLY(field, implied)                                                                      \
    do {                                                                                           \
        REQUIRE(!rule->mask.field || rule->value.field == (implied),                               \
                "ibv_create_flow: the " #field " contradicts the next spec");                      \
        rule->value.field = (implied);                                                             \
        rule->mask.field = -1;                                                                     \
    } while (0)

static void take_ethernet(const struct ibv_flow_spec_eth *spec, struct rule *rule) {
    TAKE(destination_mac, dst_mac);
    TAKE(source_mac, src_mac);
    TAKE(ethertype, ether_type);
    uint16_t vlan = ntohs(spec->val.vlan_tag), mask = ntohs(spec->mask.vlan_tag);
    REQUIRE((mask == 0 || mask == VLAN_ID_MASK) && !(vlan & ~mask),
            "ibv_create_flow: vlan_tag is %#x under the mask %#x", vlan, mask);
    if (mask) {
        rule->value.vlan = vlan | HAS_VLAN;
        rule->mask.vlan = mask | HAS_VLAN;
    }
}

static void take_ipv4(const struct ibv_flow_spec_ipv4 *spec, struct rule *rule) {
    IMPLY(ethertype, htons(ETH_P_IP));
    TAKE(source, src_ip);
    TAKE(destination, dst_ip);
}

static void take_ipv6(const struct ibv_flow_spec_ipv6 *spec, struct rule *rule) {
    IMPLY(ethertype, htons(ETH_P_IPV6));
    TAKE(source, src_ip);
    TAKE(destination, dst_ip);
    TAKE(protocol, next_hdr);
    REQUIRE(!spec->mask.flow_label && !spec->mask.traffic_class && !spec->mask.hop_limit,
            "ibv_create_flow: only the addresses and next_hdr of IPv6 can be matched");
}

static void take_ports(const struct ibv_flow_spec_tcp_udp *spec, struct rule *rule) {
    IMPLY(protocol, spec->type == IBV_FLOW_SPEC_TCP ? IPPROTO_TCP : IPPROTO_UDP);
    TAKE(source_port, src_port);
    TAKE(destination_port, dst_port);
}

static void enter_layer(enum layer *reached, enum layer layer, const struct ibv_flow_spec *spec,
                        size_t size) {
    bool is_in_order =
        layer == ACTION ? *reached != START && *reached != ACTION : layer == *reached + 1;
    REQUIRE(is_in_order, "ibv_create_flow: spec %#x is out of order", spec->hdr.type);
    REQUIRE(spec->hdr.size == size, "ibv_create_flow: spec %#x has size %d, not %zu",
            spec->hdr.type, spec->hdr.size, size);
    *reached = layer;
}

static void take_spec(const struct ibv_flow_spec *spec, enum layer *reached, struct rule *rule) {
    switch (spec->hdr.type) {
    case IBV_FLOW_SPEC_ETH:
        enter_layer(reached, LINK, spec, sizeof spec->eth);
        take_ethernet(&spec->eth, rule);
        break;
    case IBV_FLOW_SPEC_IPV4:
        enter_layer(reached, NETWORK, spec, sizeof spec->ipv4);
        take_ipv4(&spec->ipv4, rule);
        break;
    case IBV_FLOW_SPEC_IPV6:
        enter_layer(reached, NETWORK, spec, sizeof spec->ipv6);
        take_ipv6(&spec->ipv6, rule);
        break;
    case IBV_FLOW_SPEC_TCP:
    case IBV_FLOW_SPEC_UDP:
        enter_layer(reached, TRANSPORT, spec, sizeof spec->tcp_udp);
        take_ports(&spec->tcp_udp, rule);
        break;
    case IBV_FLOW_SPEC_ACTION_TAG:
        enter_layer(reached, ACTION, spec, sizeof spec->flow_tag);
        rule->has_tag = true;
        rule->tag = spec->flow_tag.tag_id;
        break;
    default:
        die("violation", "ibv_create_flow: spec %#x is not offered", spec->hdr.type);
    }
}

void parse_rule(const struct ibv_flow_attr *attr, struct rule *rule) {
    REQUIRE(attr->type == IBV_FLOW_ATTR_NORMAL && !attr->comp_mask &&
                !(attr->flags & ~IBV_FLOW_ATTR_FLAGS_DONT_TRAP),
            "ibv_create_flow: type %d, comp_mask %#x, flags %#x", attr->type, attr->comp_mask,
            attr->flags);
    REQUIRE(attr->port == PORT, "ibv_create_flow: there is no port %d", attr->port);
    REQUIRE(attr->priority <= MAX_PRIORITY, "ibv_create_flow: priority %d", attr->priority);
    REQUIRE(attr->num_of_specs, "ibv_create_flow: no specs");
    rule->priority = attr->priority;
    rule->dont_trap = attr->flags;

    /* An InfiniBand link has no specification, so a rule starts with IP. */
    enum layer reached = is_infiniband() ? LINK : START;
    size_t offset = sizeof *attr;
    for (int i = 0; i < attr->num_of_specs; i++) {
        struct ibv_flow_spec spec = {0};
        REQUIRE(offset < attr->size, "ibv_create_flow: size %d ends before spec %d", attr->size, i);
        memcpy(&spec, (const char *)attr + offset, MIN(sizeof spec, attr->size - offset));
        take_spec(&spec, &reached, rule);
        offset += spec.hdr.size;
    }
    REQUIRE(offset == attr->size, "ibv_create_flow: size is %d, but the specs end at %zu",
            attr->size, offset);
}
