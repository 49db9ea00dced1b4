/* The MODEL_NIC_ variables, and the counts that MODEL_NIC_REPORT gets. */
#pragma once

#include <net/if.h>

#include "system.h"

enum refusal {
    REFUSE_EXTENDED_CQ,
    REFUSE_FLOW_TAGS,
    REFUSE_RULE_TAGS,
    REFUSE_TIMESTAMPS,
    REFUSE_WALL_CLOCK,
    REFUSE_CHECKSUMS,
    REFUSE_INLINE,
    REFUSE_RAW_QP,
    REFUSE_RAW_QP_PERMISSION,
    REFUSE_IPV6_RULES,
    REFUSE_DONT_TRAP,
    REFUSE_ERRNO,
    REFUSE_MEMORY,
    REFUSE_RULES,
    REFUSE_SOURCE_QPN,
    REFUSE_STEERING,
    REFUSE_PATHS,
    REFUSE_PATH_MTU,
    REFUSE_JOINS,
    REFUSE_SEND_ONLY,
    REFUSE_GROUPS,
    REFUSE_UNDERLAY,
    REFUSALS
};

enum injection {
    INJECT_RECEIVE_ERROR,
    INJECT_SEND_ERROR,
    INJECT_POST_SEND,
    INJECT_POST_RECEIVE,
    INJECT_PORT_DOWN,
    INJECT_DEVICE_FATAL,
    INJECT_COMMAND,
    INJECT_CLOCK_BUSY,
    INJECT_CLOCK_RETRY,
    INJECT_REROUTE,
    INJECT_REPARTITION,
    INJECTIONS
};

enum trait {
    TRAIT_REAL_TIME_CLOCK,
    TRAIT_LAG,
    TRAIT_OTHER_DEVICES,
    TRAIT_RULE_US,
    TRAIT_TABLE_US,
    TRAITS
};

void read_settings(void);
/* Empty if none is named. */
const char *interface_name(void);
bool is_infiniband(void);
bool has_trait(enum trait trait);
/* 0 if it is not set. */
uint64_t amount_of(enum trait trait);
bool refuses(enum refusal refusal);
bool exceeds(enum refusal limit, uint64_t amount);
/* True from the time that `passed` reaches the injection's number. */
bool is_due(enum injection injection, uint64_t passed);
/* True only the first time. */
bool injects(enum injection injection, uint64_t passed);

#define EACH_COUNT(X)                                                                              \
    X(received)                                                                                    \
    X(sent)                                                                                        \
    X(receive_drops)                                                                               \
    X(send_drops)                                                                                  \
    X(inline_sends)                                                                                \
    X(signalled_sends)                                                                             \
    X(checksummed_sends)                                                                           \
    X(send_posts)                                                                                  \
    X(receive_posts)                                                                               \
    X(receive_requests)                                                                            \
    X(tagged_completions)                                                                          \
    X(timestamped_completions)                                                                     \
    X(cq_events)                                                                                   \
    X(rules_created)                                                                               \
    X(rules_destroyed)                                                                             \
    X(rules_refused)                                                                               \
    X(contexts_opened)                                                                             \
    X(contexts_closed)                                                                             \
    X(handles_created)                                                                             \
    X(handles_destroyed)                                                                           \
    X(groups_attached) X(groups_detached) X(path_queries) X(tables_created) X(others_opened)

#define DECLARE_COUNT(name) _Atomic uint64_t name;
extern struct counts { EACH_COUNT(DECLARE_COUNT) } counts;

/* Makes the counts this process's own: a forked child starts from zero. */
void start_counting(void);
void write_report(void);
