/* The table of steering rules. */
#include <netinet/in.h>

#include <linux/capability.h>

#include "model.h"

enum { MAX_FLOW_TAG = (1 << 24) - 1 };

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

int add_rule(struct context *context, const struct rule *rule, struct rule **added) {
    catch_up(context);
    struct rule copy = *rule;
    uint16_t slot = free_slot(context);
    uint32_t verdict =
        copy.priority << VERDICT_PRIORITY_SHIFT | (copy.dont_trap ? VERDICT_DONT_TRAP : 0) | slot;
    int error = -wire_add_rule(&context->wire, &copy.value, &copy.mask, verdict);
    if (!error)
        *added = context->rules[slot] = memcpy(allocate(1, sizeof copy), &copy, sizeof copy);
    return error;
}

void remove_rule(struct context *context, struct rule *rule) {
    wire_remove_rule(&context->wire, &rule->value);
    rule->is_destroyed = true;
}

struct rule *list_rule(struct context *context, struct qp *qp, struct ibv_flow_attr *attr) {
    REQUIRE(qp->state != IBV_QPS_RESET, "ibv_create_flow: the queue pair has no port yet");
    struct rule rule = {.public.context = qp->public.context, .qp = qp};
    parse_rule(attr, &rule);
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
    counts.rules_created++;
    return added;
}

void unlist_rule(struct context *context, struct rule *rule) {
    remove_rule(context, rule);
    UNLINK(context->live_rules, rule);
    context->rule_count--;
    counts.rules_destroyed++;
}

bool may_send_raw_frames(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    SYSCALL(capget, &header, held);
    return held[0].effective & 1 << CAP_NET_RAW;
}

struct ibv_flow *create_flow(struct ibv_qp *handle, struct ibv_flow_attr *attr) {
    ENTER_OBJECT(qp, handle);
    struct rule *rule = may_send_raw_frames() ? list_rule(context, qp, attr) : fail_with(EPERM);
    qp->rules += rule != NULL;
    return (struct ibv_flow *)rule;
}

int destroy_flow(struct ibv_flow *handle) {
    ENTER_OBJECT(rule, handle);
    check_command(context);
    unlist_rule(context, rule);
    /* The real library frees the rule, which is kept here to catch a later use. */
    free(allocate(1, sizeof *rule));
    rule->qp->rules--;
    return 0;
}
