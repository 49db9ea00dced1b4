#include "settings.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A name that ends in `=` takes a number. */
static const char *const REFUSAL_NAMES[REFUSALS] = {
    [REFUSE_EXTENDED_CQ] = "extended-cq",
    [REFUSE_FLOW_TAGS] = "flow-tags",
    [REFUSE_RULE_TAGS] = "rule-tags",
    [REFUSE_TIMESTAMPS] = "timestamps",
    [REFUSE_WALL_CLOCK] = "wall-clock",
    [REFUSE_CHECKSUMS] = "checksums",
    [REFUSE_INLINE] = "inline",
    [REFUSE_RAW_QP] = "raw-qp",
    [REFUSE_RAW_QP_PERMISSION] = "raw-qp-permission",
    [REFUSE_IPV6_RULES] = "ipv6-rules",
    [REFUSE_DONT_TRAP] = "dont-trap",
    [REFUSE_ERRNO] = "errno",
    [REFUSE_MEMORY] = "memory=",
    [REFUSE_RULES] = "rules=",
    [REFUSE_SOURCE_QPN] = "source-qpn",
    [REFUSE_STEERING] = "steering",
    [REFUSE_PATHS] = "paths",
    [REFUSE_PATH_MTU] = "path-mtu",
    [REFUSE_JOINS] = "joins",
    [REFUSE_SEND_ONLY] = "send-only",
    [REFUSE_GROUPS] = "groups=",
    [REFUSE_UNDERLAY] = "underlay",
};

static const char *const INJECTION_NAMES[INJECTIONS] = {
    [INJECT_RECEIVE_ERROR] = "receive-error=",
    [INJECT_SEND_ERROR] = "send-error=",
    [INJECT_POST_SEND] = "post-send=",
    [INJECT_POST_RECEIVE] = "post-receive=",
    [INJECT_PORT_DOWN] = "port-down=",
    [INJECT_DEVICE_FATAL] = "device-fatal=",
    [INJECT_COMMAND] = "command=",
    [INJECT_CLOCK_BUSY] = "clock-busy=",
    [INJECT_CLOCK_RETRY] = "clock-retry=",
    [INJECT_REROUTE] = "reroute=",
    [INJECT_REPARTITION] = "repartition=",
};

static const char *const TRAIT_NAMES[TRAITS] = {
    [TRAIT_REAL_TIME_CLOCK] = "real-time-clock",
    [TRAIT_LAG] = "lag",
    [TRAIT_OTHER_DEVICES] = "other-devices=",
    [TRAIT_RULE_US] = "rule-us=",
    [TRAIT_TABLE_US] = "table-us=",
};

struct item {
    bool is_set;
    uint64_t number;
};

static struct item refusals[REFUSALS], injections[INJECTIONS], traits[TRAITS];
static atomic_bool was_injected[INJECTIONS];
static char interface[IFNAMSIZ];
static bool has_infiniband_port;

static bool parse_item(const char *text, size_t length, const char *name, struct item *item) {
    size_t name_length = strlen(name);
    if (strncmp(text, name, name_length) != 0)
        return false;
    char *end = (char *)text + name_length;
    uint64_t number = 0;
    if (name[name_length - 1] == '=') {
        if (!isdigit((unsigned char)*end))
            return false;
        number = strtoull(end, &end, 10);
    }
    if (end != text + length)
        return false;
    *item = (struct item){true, number};
    return true;
}

static void parse_list(const char *variable, const char *const *names, struct item *items,
                       size_t count) {
    for (const char *text = getenv(variable); text && *text; text += *text == ',') {
        size_t length = strcspn(text, ","), i = 0;
        while (i < count && !parse_item(text, length, names[i], &items[i]))
            i++;
        if (i == count)
            die("bad setting", "%s has \"%.*s\"", variable, (int)length, text);
        text += length;
    }
}

void read_settings(void) {
    const char *name = getenv("MODEL_NIC_INTERFACE") ?: "";
    if (strlen(name) >= sizeof interface)
        die("bad setting", "MODEL_NIC_INTERFACE is too long for an interface's name");
    strcpy(interface, name);
    const char *link = getenv("MODEL_NIC_LINK") ?: "ethernet";
    has_infiniband_port = strcmp(link, "infiniband") == 0;
    if (!has_infiniband_port && strcmp(link, "ethernet") != 0)
        die("bad setting", "MODEL_NIC_LINK is \"%s\"", link);
    parse_list("MODEL_NIC_REFUSE", REFUSAL_NAMES, refusals, REFUSALS);
    parse_list("MODEL_NIC_INJECT", INJECTION_NAMES, injections, INJECTIONS);
    parse_list("MODEL_NIC_TRAITS", TRAIT_NAMES, traits, TRAITS);
}

const char *interface_name(void) { return interface; }

bool is_infiniband(void) { return has_infiniband_port; }

bool has_trait(enum trait trait) { return traits[trait].is_set; }

uint64_t amount_of(enum trait trait) { return traits[trait].number; }

bool refuses(enum refusal refusal) { return refusals[refusal].is_set; }

bool exceeds(enum refusal limit, uint64_t amount) {
    return refuses(limit) && amount > refusals[limit].number;
}

bool is_due(enum injection injection, uint64_t passed) {
    return injections[injection].is_set && passed >= injections[injection].number;
}

bool injects(enum injection injection, uint64_t passed) {
    return is_due(injection, passed) && !atomic_exchange(&was_injected[injection], true);
}
