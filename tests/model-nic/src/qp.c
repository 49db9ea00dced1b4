/* Raw packet and UD queue pairs, and their states. */
#include <stdatomic.h>

#include "hold.h"
#include "model.h"

static atomic_uint last_number = 0x100;

static int reason_to_refuse(struct context *context, const struct ibv_qp_init_attr *attr) {
    const struct ibv_qp_cap *cap = &attr->cap;
    if (command_fails(context))
        return EIO;
    if (attr->qp_type != (is_infiniband() ? IBV_QPT_UD : IBV_QPT_RAW_PACKET) || attr->srq ||
        refuses(REFUSE_RAW_QP))
        return EOPNOTSUPP;
    if (refuses(REFUSE_RAW_QP_PERMISSION))
        return EPERM;
    if (MAX(cap->max_send_wr, cap->max_recv_wr) > MAX_QUEUE_LENGTH ||
        MAX(cap->max_send_sge, cap->max_recv_sge) > MAX_SGE ||
        cap->max_inline_data > (refuses(REFUSE_INLINE) ? 0 : MAX_INLINE))
        return EINVAL;
    return 0;
}

static bool is_usable(struct ibv_cq *cq, struct ibv_pd *pd) {
    return cq && cq->context == pd->context && !((struct cq *)cq)->is_destroyed;
}

/* Writes back the size that it grants. */
static struct work_queue create_queue(uint32_t *size, struct ibv_cq *cq) {
    *size = round_up_to_power_of_two(*size);
    ((struct cq *)cq)->users++;
    return (struct work_queue){.requests = allocate(*size ?: 1, sizeof(struct request)),
                               .size = *size};
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *handle, struct ibv_qp_init_attr *attr) {
    ENTER_OBJECT(pd, handle);
    REQUIRE(is_usable(attr->send_cq, handle) && is_usable(attr->recv_cq, handle),
            "ibv_create_qp: a CQ is missing, destroyed or of another context");
    int result = -reason_to_refuse(context, attr);
    if (result == 0 && !context->wire.is_open)
        result = wire_open(&context->wire, context->index);
    note_holdable(context);
    if (result < 0)
        return fail_with(-result);
    update_channels(context);

    struct qp *qp = allocate(1, sizeof *qp);
    uint32_t number = ++last_number;
    qp->public = (struct ibv_qp){.context = handle->context,
                                 .qp_context = attr->qp_context,
                                 .pd = handle,
                                 .send_cq = attr->send_cq,
                                 .recv_cq = attr->recv_cq,
                                 .handle = number,
                                 .qp_num = number,
                                 .qp_type = attr->qp_type};
    qp->sends = create_queue(&attr->cap.max_send_wr, attr->send_cq);
    qp->receives = create_queue(&attr->cap.max_recv_wr, attr->recv_cq);
    qp->created_with = *attr;
    qp->next = context->qps;
    context->qps = qp;
    pd->users++;
    return &qp->public;
}

/* As on mlx5, one with a source QPN stands in for the driver's own, whose keys and port it has. */
struct ibv_qp *create_qp_ex(struct ibv_context *public, struct ibv_qp_init_attr_ex *attr) {
    REQUIRE(attr->comp_mask == (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS) &&
                attr->create_flags == IBV_QP_CREATE_SOURCE_QPN && attr->qp_type == IBV_QPT_UD,
            "ibv_create_qp_ex: only a UD queue pair with a source QPN is offered");
    if (refuses(REFUSE_SOURCE_QPN) || refuses(REFUSE_UNDERLAY))
        return fail_with(EOPNOTSUPP);
    REQUIRE(attr->source_qpn == driver_qpn(((struct context *)verbs_get_ctx(public))->mac),
            "ibv_create_qp_ex: %#x is not the driver's QPN", attr->source_qpn);
    struct qp *qp = (struct qp *)ibv_create_qp(attr->pd, (struct ibv_qp_init_attr *)attr);
    if (qp)
        qp->has_source_qpn = true;
    return (struct ibv_qp *)qp;
}

/* Sends are executed as they are posted, so only receives are left to flush. */
void fail_qp(struct context *context, struct qp *qp) {
    qp->state = IBV_QPS_ERR;
    while (qp->receives.executed < qp->receives.posted)
        complete(context, qp, &qp->receives, (struct completion){.wc.status = IBV_WC_WR_FLUSH_ERR});
}

static void reset_queue(struct qp *qp, struct work_queue *queue, struct ibv_cq *cq) {
    purge_completions(cq, qp);
    queue->posted = queue->executed = queue->retired = 0;
}

static void reset_qp(struct qp *qp) {
    reset_queue(qp, &qp->sends, qp->public.send_cq);
    reset_queue(qp, &qp->receives, qp->public.recv_cq);
    qp->unsignalled_run = 0;
    qp->state = IBV_QPS_RESET;
}

static bool may_move(enum ibv_qp_state from, enum ibv_qp_state to) {
    switch (to) {
    case IBV_QPS_RESET:
    case IBV_QPS_ERR:
        return true;
    case IBV_QPS_INIT:
        return from == IBV_QPS_RESET;
    case IBV_QPS_RTR:
        return from == IBV_QPS_INIT;
    case IBV_QPS_RTS:
        return from == IBV_QPS_RTR || from == IBV_QPS_RTS;
    default:
        return false;
    }
}

static int fields_for(const struct qp *qp, enum ibv_qp_state to) {
    bool has_keys = qp->public.qp_type == IBV_QPT_UD;
    if (qp->has_source_qpn)
        return 0;
    if (to == IBV_QPS_INIT)
        return IBV_QP_PORT | (has_keys ? IBV_QP_PKEY_INDEX | IBV_QP_QKEY : 0);
    return to == IBV_QPS_RTS && has_keys ? IBV_QP_SQ_PSN : 0;
}

int ibv_modify_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, int mask) {
    ENTER_OBJECT(qp, handle);
    catch_up(context);
    enum ibv_qp_state to = attr->qp_state;
    int needed = IBV_QP_STATE | fields_for(qp, to);
    REQUIRE(mask == needed, "ibv_modify_qp: state %d takes the mask %#x, not %#x", to, needed,
            mask);
    REQUIRE(!(mask & IBV_QP_QKEY) ||
                (attr->qkey == QUEUE_KEY && attr->pkey_index == PARTITION_INDEX),
            "ibv_modify_qp: the keys are not the interface's");
    REQUIRE(!(mask & IBV_QP_PORT) || attr->port_num == PORT, "ibv_modify_qp: there is no port %d",
            attr->port_num);
    if (command_fails(context))
        return EIO;
    REQUIRE(may_move(qp->state, to), "ibv_modify_qp: state %d cannot follow %d", to, qp->state);
    if (to == IBV_QPS_ERR)
        fail_qp(context, qp);
    else if (to == IBV_QPS_RESET)
        reset_qp(qp);
    handle->state = qp->state = to;
    return 0;
}

int ibv_query_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init_attr) {
    ENTER_OBJECT(qp, handle);
    REQUIRE(attr && init_attr, "ibv_query_qp: needs both structures");
    catch_up(context);
    *attr = (struct ibv_qp_attr){.qp_state = qp->state,
                                 .cur_qp_state = qp->state,
                                 .cap = qp->created_with.cap,
                                 .port_num = PORT};
    *init_attr = qp->created_with;
    if (mask & IBV_QP_STATE)
        handle->state = qp->state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *handle) {
    ENTER_OBJECT(qp, handle);
    check_command(context);
    REQUIRE(!qp->rules, "ibv_destroy_qp: %u steering rules remain", qp->rules);
    REQUIRE(!qp->attachments, "ibv_destroy_qp: it is attached to a group");
    reset_qp(qp);
    free(qp->sends.requests);
    free(qp->receives.requests);
    ((struct cq *)handle->send_cq)->users--;
    ((struct cq *)handle->recv_cq)->users--;
    ((struct pd *)handle->pd)->users--;
    UNLINK(context->qps, qp);
    qp->is_destroyed = true;
    return 0;
}

struct request *add_request(struct work_queue *queue, uint64_t id, const char *verb) {
    REQUIRE(queue->posted - queue->retired < queue->size, "%s: a queue of %u requests overflowed",
            verb, queue->size);
    struct request *request = request_at(queue, queue->posted++);
    *request = (struct request){.id = id};
    return request;
}
