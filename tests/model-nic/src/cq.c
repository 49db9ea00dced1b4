/* Completion queues. */
#include <time.h>

#include "model.h"

enum { POISON = 0x5a5a5a5a };

static uint64_t offered_fields(void) {
    uint64_t fields = IBV_WC_STANDARD_FLAGS;
    if (!refuses(REFUSE_FLOW_TAGS))
        fields |= IBV_WC_EX_WITH_FLOW_TAG;
    if (!refuses(REFUSE_TIMESTAMPS))
        fields |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    if (!refuses(REFUSE_TIMESTAMPS) && !refuses(REFUSE_WALL_CLOCK))
        fields |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    return fields;
}

static struct cq *create_cq(struct ibv_context *public, const struct ibv_cq_init_attr_ex *attr) {
    ENTER(public);
    struct channel *channel = (struct channel *)attr->channel;
    REQUIRE(!channel || (channel->public.context == public && !channel->is_destroyed),
            "ibv_create_cq: the channel is destroyed, or of another context");
    REQUIRE(attr->comp_vector == 0, "ibv_create_cq: there is no vector %u", attr->comp_vector);
    REQUIRE(!(attr->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS), "ibv_create_cq: comp_mask is %#x",
            attr->comp_mask);
    if (channel)
        doorbell_check(&channel->doorbell, channel->public.fd);
    if (command_fails(context))
        return fail_with(EIO);
    if (attr->cqe < 1 || attr->cqe >= MAX_CQE)
        return fail_with(EINVAL);
    if (attr->wc_flags & ~offered_fields() ||
        (attr->comp_mask && attr->flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED))
        return fail_with(EOPNOTSUPP);

    struct cq *cq = allocate(1, sizeof *cq);
    cq->public = (struct ibv_cq){.context = public,
                                 .channel = attr->channel,
                                 .cq_context = attr->cq_context,
                                 .cqe = round_up_to_power_of_two(attr->cqe)};
    cq->wc_flags = attr->wc_flags;
    cq->is_single_threaded = attr->comp_mask && attr->flags;
    cq->entries = allocate(cq->public.cqe, sizeof *cq->entries);
    cq->next = context->cqs;
    context->cqs = cq;
    context->users++;
    if (channel)
        channel->public.refcnt++;
    return cq;
}

struct ibv_cq_ex *create_cq_ex(struct ibv_context *public, struct ibv_cq_init_attr_ex *attr) {
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)create_cq(public, attr);
    if (cq)
        set_polling_operations(cq);
    return cq;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *public, int size, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    struct ibv_cq_init_attr_ex attr = {
        .cqe = size, .cq_context = cq_context, .channel = channel, .comp_vector = vector};
    return (struct ibv_cq *)create_cq(public, &attr);
}

int ibv_destroy_cq(struct ibv_cq *handle) {
    ENTER_OBJECT(cq, handle);
    check_command(context);
    REQUIRE(!cq->users, "ibv_destroy_cq: a queue pair still uses it");
    REQUIRE(!cq->is_polling, "ibv_destroy_cq: a poll has not ended");
    REQUIRE(!cq->events_unacknowledged, "ibv_destroy_cq: %u events are unacknowledged",
            cq->events_unacknowledged);
    struct channel *channel = (struct channel *)handle->channel;
    if (channel) {
        cq->is_armed = false;
        update_channels(context);
        doorbell_set_pending(&channel->doorbell, channel->doorbell.pending - cq->events_waiting);
        channel->public.refcnt--;
    }
    UNLINK(context->cqs, cq);
    free(cq->entries);
    cq->is_destroyed = true;
    context->users--;
    return 0;
}

static struct completion *entry_at(struct cq *cq, uint64_t sequence) {
    return &cq->entries[sequence % cq->public.cqe];
}

void complete(struct context *context, struct qp *qp, struct work_queue *queue,
              struct completion result) {
    bool is_send = queue == &qp->sends;
    struct cq *cq = (struct cq *)(is_send ? qp->public.send_cq : qp->public.recv_cq);
    REQUIRE(cq->added - cq->taken < (uint64_t)cq->public.cqe, "a CQ of %d entries overflowed",
            cq->public.cqe);

    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    result.wall_clock_ns = now.tv_sec * 1000000000ull + now.tv_nsec;
    result.qp = qp;
    result.queue = queue;
    result.sequence = queue->executed++;
    result.wc.wr_id = request_at(queue, result.sequence)->id;
    result.wc.qp_num = qp->public.qp_num;
    result.wc.opcode = is_send ? IBV_WC_SEND : IBV_WC_RECV;
    if (result.wc.status != IBV_WC_SUCCESS) /* The manual leaves these undefined. */
        result.wc.opcode = result.wc.byte_len = result.wc.wc_flags = result.flow_tag = POISON;
    *entry_at(cq, cq->added++) = result;
    notify_if_armed(context, cq);
}

bool take_completion(struct cq *cq, struct completion *completion) {
    if (cq->taken == cq->added)
        return false;
    *completion = *entry_at(cq, cq->taken++);
    if (completion->queue == &completion->qp->sends)
        check_send_buffers(completion->qp, completion->sequence + 1);
    completion->queue->retired = completion->sequence + 1;
    return true;
}

void purge_completions(struct ibv_cq *handle, struct qp *qp) {
    struct cq *cq = (struct cq *)handle;
    uint64_t kept = cq->taken;
    for (uint64_t sequence = cq->taken; sequence < cq->added; sequence++)
        if (entry_at(cq, sequence)->qp != qp)
            *entry_at(cq, kept++) = *entry_at(cq, sequence);
    cq->added = kept;
}

int poll_cq(struct ibv_cq *handle, int capacity, struct ibv_wc *completions) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(!cq->is_polling, "ibv_poll_cq: an extended poll has not ended");
    catch_up(context);
    struct completion completion;
    int count = 0;
    while (count < capacity && take_completion(cq, &completion))
        completions[count++] = completion.wc;
    return count;
}
