/* The objects behind the header's handles. Each starts with its public part. They are marked when
 * destroyed and never freed, so that later use is caught. */
#pragma once

#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/param.h>

#include "fabric.h"
#include "netlink.h"
#include "settings.h"
#include "wire.h"

enum {
    PORT = 1,
    MAX_SGE = 4,
    MAX_PRIORITY = 6,
    /* A frame meets the tables in order. Before these come two for each priority. */
    GROUP_TABLE = 2 * (MAX_PRIORITY + 1),
    ATTACHMENT_TABLE,
    MAX_INLINE = 512,
    MAX_CQE = 1 << 20,
    CLOCK_KHZ = 156250,
    MAX_ASYNC_EVENTS = 64
};

struct pd {
    struct ibv_pd public;
    bool is_destroyed;
    unsigned users;
    struct mr *regions;
};

struct mr {
    struct ibv_mr public;
    bool is_destroyed;
    unsigned access;
    uint64_t iova;
    struct mr *next;
};

struct ah {
    struct ibv_ah public;
    bool is_destroyed;
    struct ibv_ah_attr path;
};

struct attachment {
    union ibv_gid gid;
    uint16_t lid;
    struct rule *copies;
    struct attachment *next;
};

struct channel {
    struct ibv_comp_channel public;
    bool is_destroyed, watches_tap;
    struct doorbell doorbell;
};

struct completion {
    struct ibv_wc wc;
    struct qp *qp;
    struct work_queue *queue;
    uint64_t sequence, wall_clock_ns;
    uint32_t flow_tag;
};

struct cq {
    union {
        struct ibv_cq public;
        struct ibv_cq_ex extended;
    };
    bool is_destroyed, is_armed, is_polling, has_current, is_single_threaded;
    unsigned retries_due, users, events_waiting, events_unacknowledged;
    uint64_t wc_flags, added, taken;
    struct completion *entries, current;
    struct cq *next;
};

struct request {
    uint64_t id, digest;
    struct ah *ah;
    int sge_count;
    struct ibv_sge sges[MAX_SGE];
};

/* A request keeps its place until its completion, or a later one, is polled. */
struct work_queue {
    struct request *requests;
    uint32_t size;
    uint64_t posted, executed, retired;
};

struct qp {
    struct ibv_qp public;
    bool is_destroyed, has_source_qpn;
    /* `public.state` is only what the program last set or asked for. */
    enum ibv_qp_state state;
    struct ibv_qp_init_attr created_with;
    struct work_queue sends, receives;
    unsigned rules, unsignalled_run;
    struct attachment *attachments;
    struct qp *next;
};

/* A destroyed rule keeps its queue pair and tag, for the frames that it has already steered. */
struct rule {
    struct ibv_flow public;
    bool is_destroyed, dont_trap, has_tag, matches_nothing;
    struct qp *qp;
    union fields value, mask;
    uint32_t priority, table, tag;
    uint16_t slot;
    struct rule *twin; /* The next of those that have been merged with it. */
    struct rule *next;
};

struct context {
    struct verbs_context verbs; /* Ends with the public part. */
    bool is_destroyed, is_port_up, is_port_forced_down, is_dead;
    int process, index, link_monitor;
    unsigned users, rule_count, next_slot, table_sizes[ATTACHMENT_TABLE];
    uint64_t registered_bytes, inode;
    uint8_t mac[ETH_ALEN];
    struct log *log; /* Also stands for the pages that a provider maps. */
    struct cq *cqs;
    struct qp *qps;
    struct rule *live_rules;
    struct doorbell alarm;
    enum ibv_event_type async_events[MAX_ASYNC_EVENTS];
    struct wire wire;
    uint8_t outgoing[ETH_HLEN + MAX_FRAME], packet[GRH_BYTES + MAX_FRAME];
    struct rule *rules[RULE_SLOTS];
};

/* Checks the process, and declares `context`, locked until the end of the block. */
#define ENTER(public_context)                                                                      \
    __attribute__((cleanup(leave))) struct context *context = enter(public_context, __func__)
/* The same for an object's context. Also declares `kind`, the object behind the handle. */
#define ENTER_OBJECT(kind, handle)                                                                 \
    REQUIRE(handle, "%s: the " #kind " is NULL", __func__);                                        \
    ENTER((handle)->context);                                                                      \
    struct kind *kind = (struct kind *)(handle);                                                   \
    REQUIRE(!kind->is_destroyed, "%s: the " #kind " was destroyed", __func__)

/* Takes `object` out of a list that is linked through `next`. */
#define UNLINK(head, object)                                                                       \
    do {                                                                                           \
        __typeof__(object) *link = &(head);                                                        \
        while (*link != (object))                                                                  \
            link = &(*link)->next;                                                                 \
        *link = (object)->next;                                                                    \
    } while (0)

static inline struct request *request_at(struct work_queue *queue, uint64_t sequence) {
    return &queue->requests[sequence % queue->size];
}

/* device.c */
struct context *enter(struct ibv_context *public, const char *verb);
void leave(struct context **context);
/* For a verb that enters the kernel: checks that `cmd_fd` is still the device. */
void check_command(struct context *context);
/* The same for one that makes something, which fails with EIO if this is true. */
bool command_fails(struct context *context);
/* Sets errno and gives NULL, as verbs that create an object do. */
void *fail_with(int error);

/* query.c */
int query_device_ex(struct ibv_context *public, const struct ibv_query_device_ex_input *input,
                    struct ibv_device_attr_ex *attr, size_t size);
int query_port(struct ibv_context *public, uint8_t port, struct ibv_port_attr *attr, size_t size);

/* events.c */
void follow_link(struct context *context);
void inject_device_faults(struct context *context);
/* An event does not name its context, so this is for the whole process. */
bool has_unacknowledged_async_events(void);

/* memory.c */
/* Checks the key, the bounds and the access. */
uint8_t *registered_memory(struct qp *qp, const struct ibv_sge *sge, unsigned access);

/* channel.c */
int req_notify_cq(struct ibv_cq *handle, int solicited_only);
void notify_if_armed(struct context *context, struct cq *cq);
/* Has each channel watch the tap for as long as one of its CQs is armed. */
void update_channels(struct context *context);

/* cq.c */
struct ibv_cq_ex *create_cq_ex(struct ibv_context *public, struct ibv_cq_init_attr_ex *attr);
int poll_cq(struct ibv_cq *handle, int capacity, struct ibv_wc *completions);
/* Finishes the queue's next request with `result`, whose other fields it fills in. */
void complete(struct context *context, struct qp *qp, struct work_queue *queue,
              struct completion result);
bool take_completion(struct cq *cq, struct completion *completion);
void purge_completions(struct ibv_cq *handle, struct qp *qp);

/* extended_cq.c */
void set_polling_operations(struct ibv_cq_ex *cq);

/* datagram.c */
/* NULL if the subnet, or the queue pair at the far end, would drop the packet. */
const struct station *destination_of(struct qp *qp, const struct ibv_send_wr *wr);
struct attachment *find_attachment(struct qp *qp, const void *gid);

/* qp.c */
struct ibv_qp *create_qp_ex(struct ibv_context *public, struct ibv_qp_init_attr_ex *attr);
/* Moves it to ERROR, and flushes. */
void fail_qp(struct context *context, struct qp *qp);
struct request *add_request(struct work_queue *queue, uint64_t id, const char *verb);

/* receive.c */
int post_recv(struct ibv_qp *handle, struct ibv_recv_wr *list, struct ibv_recv_wr **bad);
/* Does what hardware would have done since the last call. It precedes every change that decides a
 * frame's fate. */
void catch_up(struct context *context);

/* send.c */
int post_send(struct ibv_qp *handle, struct ibv_send_wr *list, struct ibv_send_wr **bad);
/* For the requests that a completion is about to retire, up to `end`. */
void check_send_buffers(struct qp *qp, uint64_t end);

/* rules.c */
/* Steers by a copy of `rule`. Gives 0 or an error number. */
int add_rule(struct context *context, const struct rule *rule, struct rule **added);
void remove_rule(struct context *context, struct rule *rule);
/* The same for a rule of the program's. Gives NULL, with errno set, if it is refused. */
struct rule *list_rule(struct context *context, struct qp *qp, struct ibv_flow_attr *attr);
void unlist_rule(struct context *context, struct rule *rule);
bool may_send_raw_frames(void);
struct ibv_flow *create_flow(struct ibv_qp *handle, struct ibv_flow_attr *attr);
int destroy_flow(struct ibv_flow *handle);

/* import.c */
void open_log(struct context *context);
void close_log(struct log *log);
void apply_imported_rules(struct context *context);
bool close_if_imported(struct ibv_context *public);

/* rule_layout.c */
void parse_rule(const struct ibv_flow_attr *attr, struct rule *rule);
