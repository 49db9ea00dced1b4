/* The table of steering rules. */
#include <netinet/in.h>
#include <time.h>

#include <linux/capability.h>

#include "model.h"

enum { MAX_FLOW_TAG = (1 << TAG_BITS) - 1 };

/* Whether `wide` matches all that `narrow` does, and more. The VLAN alone makes no rule narrower.
 */
static bool contains(const struct rule *wide, const struct rule *narrow) {
    for (size_t i = 0; i < COUNT_OF(wide->mask.words); i++) {
        uint64_t mask = wide->mask.words[i];
        if (mask & (~narrow->mask.words[i] | (wide->value.words[i] ^ narrow->value.words[i])))
            return false;
    }
    union fields mask = narrow->mask;
    mask.vlan = wide->mask.vlan;
    return memcmp(&mask, &wide->mask, sizeof mask) != 0;
}

static void check_rank(const struct rule *wide, const struct rule *narrow) {
    REQUIRE(narrow->priority < wide->priority || !contains(wide, narrow),
            "ibv_create_flow: a rule of priority %u does not outrank a wider one of priority %u",
            narrow->priority, wide->priority);
}

static int reason_to_refuse(struct context *context, const struct rule *rule) {
    if (command_fails(context))
        return EIO;
    if (refuses(REFUSE_STEERING) ||
        (rule->has_tag && (refuses(REFUSE_FLOW_TAGS) || refuses(REFUSE_RULE_TAGS))) ||
        (rule->value.ethertype == htons(ETH_P_IPV6) && refuses(REFUSE_IPV6_RULES)) ||
        (rule->dont_trap && refuses(REFUSE_DONT_TRAP)))
        return EOPNOTSUPP;
    if (rule->tag > MAX_FLOW_TAG)
        return EINVAL;
    if (context->rule_count == MAX_RULES || exceeds(REFUSE_RULES, context->rule_count + 1))
        return ENOMEM;
    return 0;
}

/* Slots go round, so that one is reused long after the last frame of its rule was read. */
static uint16_t free_slot(struct context *context) {
    for (;;) {
        uint16_t slot = context->next_slot++;
        if (!context->rules[slot] || context->rules[slot]->is_destroyed)
            return slot;
    }
}

/* Equal rules have equal names, in any process. It is FNV-1a. */
static uint64_t name_of(const struct rule *rule) {
    union fields match[] = {rule->value, rule->mask};
    match[0].shape = rule->table;
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < sizeof match; i++)
        hash = (hash ^ ((uint8_t *)match)[i]) * 0x100000001b3;
    return hash ^ hash >> 32;
}

static struct rule *find_equal(struct context *context, const struct rule *rule) {
    for (struct rule *other = context->live_rules; other; other = other->next) {
        union fields value = rule->value;
        value.shape = other->value.shape;
        if (other->table == rule->table && !other->matches_nothing &&
            memcmp(&other->value, &value, sizeof value) == 0 &&
            memcmp(&other->mask, &rule->mask, sizeof value) == 0)
            return other;
    }
    return NULL;
}

static int steer_by(struct context *context, struct rule *rule) {
    rule->slot = free_slot(context);
    uint32_t hash = name_of(rule) % (1 << NAME_TABLE_SHIFT);
    struct verdict verdict = {rule->slot, rule->dont_trap,
                              NAME_FLAG | rule->table << NAME_TABLE_SHIFT | hash};
    int error = -wire_add_rule(&context->wire, &rule->value, &rule->mask, verdict);
    if (!error) {
        context->rules[rule->slot] = rule;
        wire_publish_tag(&context->wire, name_of(rule), rule->tag, true);
    }
    return error;
}

/* As on mlx5, an equal rule joins the first unless it asks for another tag. */
int add_rule(struct context *context, const struct rule *rule, struct rule **added) {
    catch_up(context);
    struct rule *equal = find_equal(context, rule);
    uint32_t tag = equal ? equal->tag : 0;
    if (!equal && !wire_find_tag(&context->wire, name_of(rule), &tag))
        tag = rule->tag;
    if (rule->has_tag && tag != rule->tag)
        return EEXIST;
    struct rule *copy = *added = memcpy(allocate(1, sizeof *rule), rule, sizeof *rule);
    copy->tag = tag;
    if (!equal)
        return copy->matches_nothing ? 0 : steer_by(context, copy);
    copy->value = equal->value;
    copy->slot = equal->slot;
    copy->twin = equal->twin;
    equal->twin = copy;
    return 0;
}

void remove_rule(struct context *context, struct rule *rule) {
    rule->is_destroyed = true;
    if (rule->matches_nothing)
        return;
    struct rule **link = &context->rules[rule->slot];
    if (*link == rule && !rule->twin) {
        wire_remove_rule(&context->wire, &rule->value);
        wire_publish_tag(&context->wire, name_of(rule), rule->tag, false);
        return;
    }
    catch_up(context);
    while (*link != rule)
        link = &(*link)->twin;
    *link = rule->twin;
}

/* mlx5 tells a group by a first spec that is ETH or IPV4, and gives all of them one table. */
static void choose_table(struct rule *rule) {
    const union fields *value = &rule->value;
    bool is_ipv6 = value->ethertype == htons(ETH_P_IPV6);
    bool is_for_group = is_infiniband() ? !is_ipv6 && value->destination[0] >> 4 == 0xe
                                        : value->destination_mac[0] & 1;
    rule->table =
        is_for_group && !rule->dont_trap ? GROUP_TABLE : 2 * rule->priority + !rule->dont_trap;
    /* Any other rule is narrowed to the source QPN, which a group's packets do not carry. */
    rule->matches_nothing = rule->qp->has_source_qpn && is_ipv6 && value->destination[0] == 0xff;
}

struct rule *list_rule(struct context *context, struct qp *qp, struct ibv_flow_attr *attr) {
    struct rule rule = {.public.context = qp->public.context, .qp = qp};
    REQUIRE(!refuses(REFUSE_UNDERLAY), "ibv_create_flow: mlx5 cannot steer to a plain UD pair");
    parse_rule(attr, &rule);
    choose_table(&rule);
    for (struct rule *other = context->live_rules; other; other = other->next) {
        check_rank(other, &rule);
        check_rank(&rule, other);
    }

    struct rule *added;
    int error = reason_to_refuse(context, &rule) ?: add_rule(context, &rule, &added);
    if (error) {
        counts.rules_refused++;
        return fail_with(error);
    }
    added->next = context->live_rules;
    context->live_rules = added;
    context->rule_count++;
    counts.tables_created += context->table_sizes[rule.table]++ == 0;
    counts.rules_created++;
    return added;
}

void unlist_rule(struct context *context, struct rule *rule) {
    remove_rule(context, rule);
    UNLINK(context->live_rules, rule);
    context->rule_count--;
    context->table_sizes[rule->table]--;
    counts.rules_destroyed++;
}

bool may_send_raw_frames(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    SYSCALL(capget, &header, held);
    return held[0].effective & 1 << CAP_NET_RAW;
}

/* Frames move meanwhile, so the context is not locked. */
static void await_firmware(uint64_t microseconds) {
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000};
    while (microseconds && SYSCALL(nanosleep, &left, &left) == -EINTR)
        continue;
}

static struct ibv_flow *create_flow_now(struct ibv_qp *handle, struct ibv_flow_attr *attr,
                                        bool *is_first) {
    ENTER_OBJECT(qp, handle);
    struct rule *rule = may_send_raw_frames() ? list_rule(context, qp, attr) : fail_with(EPERM);
    qp->rules += rule != NULL;
    *is_first = rule && context->table_sizes[rule->table] == 1;
    return (struct ibv_flow *)rule;
}

/* Says whether its table is now empty. */
static bool destroy_flow_now(struct ibv_flow *handle) {
    ENTER_OBJECT(rule, handle);
    check_command(context);
    unlist_rule(context, rule);
    /* The real library frees the rule, which is kept here to catch a later use. */
    free(allocate(1, sizeof *rule));
    rule->qp->rules--;
    return context->table_sizes[rule->table] == 0;
}

/* A change is in force for this long before its verb returns. */
static uint64_t tail_us(void) { return MIN(amount_of(TRAIT_RULE_US) / 2, 2000); }

struct ibv_flow *create_flow(struct ibv_qp *handle, struct ibv_flow_attr *attr) {
    bool is_first;
    await_firmware(amount_of(TRAIT_RULE_US) - tail_us());
    struct ibv_flow *flow = create_flow_now(handle, attr, &is_first);
    await_firmware(tail_us() + (is_first ? amount_of(TRAIT_TABLE_US) : 0));
    return flow;
}

int destroy_flow(struct ibv_flow *handle) {
    await_firmware(amount_of(TRAIT_RULE_US) - tail_us());
    bool was_last = destroy_flow_now(handle);
    await_firmware(tail_us() + (was_last ? amount_of(TRAIT_TABLE_US) : 0));
    return 0;
}
