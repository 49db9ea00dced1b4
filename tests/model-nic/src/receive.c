/* The receive queue, and the delivery of steered frames into it. */
#include "checksum.h"
#include "hold.h"
#include "model.h"

/* Says whether the frame fitted. */
static bool scatter(struct qp *qp, const struct arrival *arrival) {
    struct request *request = request_at(&qp->receives, qp->receives.executed);
    size_t copied = 0;
    for (int i = 0; i < request->sge_count; i++) {
        size_t part = MIN(request->sges[i].length, arrival->length - copied);
        memcpy(registered_memory(qp, &request->sges[i], IBV_ACCESS_LOCAL_WRITE),
               arrival->bytes + copied, part);
        copied += part;
    }
    return copied == arrival->length;
}

/* Says whether it is the queue pair's. One of its own gets only the groups it is attached to. */
static bool translate(struct context *context, struct qp *qp, struct arrival *arrival,
                      bool *has_grh) {
    /* A switch would have sent it to another port. */
    if (!(arrival->bytes[0] & 1) && memcmp(arrival->bytes, context->mac, ETH_ALEN) != 0)
        return false;
    arrival->length = frame_to_packet(arrival->bytes, arrival->length, context->packet, has_grh);
    arrival->bytes = context->packet;
    return !*has_grh || qp->has_source_qpn ||
           find_attachment(qp, context->packet + offsetof(struct ibv_grh, dgid));
}

static void deliver(struct context *context, struct rule *rule, const struct arrival *arrival) {
    struct qp *qp = rule ? rule->qp : NULL;
    struct arrival packet = *arrival;
    bool has_grh = false;
    if (!qp || (is_infiniband() && !translate(context, qp, &packet, &has_grh)) ||
        (qp->state != IBV_QPS_RTR && qp->state != IBV_QPS_RTS) ||
        qp->receives.executed == qp->receives.posted) {
        counts.receive_drops++;
        return;
    }
    if (injects(INJECT_RECEIVE_ERROR, counts.received) || !scatter(qp, &packet)) {
        counts.receive_drops++;
        complete(context, qp, &qp->receives, (struct completion){.wc.status = IBV_WC_LOC_LEN_ERR});
        fail_qp(context, qp);
        return;
    }
    struct completion result = {.wc.byte_len = packet.length,
                                .wc.wc_flags = has_grh ? IBV_WC_GRH : 0,
                                .flow_tag = rule->tag};
    if (!refuses(REFUSE_CHECKSUMS) && has_good_checksums(arrival->bytes, arrival->length))
        result.wc.wc_flags |= IBV_WC_IP_CSUM_OK;
    complete(context, qp, &qp->receives, result);
    counts.received++;
}

/* Each queue pair among merged rules gets one copy. */
static void deliver_to_twins(struct context *context, const struct arrival *arrival) {
    struct rule *first = context->rules[arrival->slot];
    deliver(context, first, arrival);
    for (struct rule *rule = first ? first->twin : NULL; rule; rule = rule->twin) {
        struct rule *earlier = first;
        while (earlier->qp != rule->qp)
            earlier = earlier->twin;
        if (earlier == rule)
            deliver(context, rule, arrival);
    }
}

void catch_up(struct context *context) {
    struct arrival arrival;
    /* Bounded, so that a flood cannot hold the caller. */
    for (int i = 0; i < MAX_QUEUE_LENGTH; i++) {
        inject_device_faults(context);
        if (!context->wire.is_open || !receive_unless_held(&context->wire, &arrival))
            break;
        deliver_to_twins(context, &arrival);
    }
}

static void add_receive(struct qp *qp, const struct ibv_recv_wr *wr) {
    REQUIRE(wr->num_sge > 0 && (uint32_t)wr->num_sge <= qp->created_with.cap.max_recv_sge,
            "ibv_post_recv: %d scatter entries", wr->num_sge);
    struct request *request = add_request(&qp->receives, wr->wr_id, "ibv_post_recv");
    request->sge_count = wr->num_sge;
    for (int i = 0; i < wr->num_sge; i++) {
        request->sges[i] = wr->sg_list[i];
        /* The buffer is the device's now: whoever still reads it sees rubbish. */
        memset(registered_memory(qp, &wr->sg_list[i], IBV_ACCESS_LOCAL_WRITE), 0xdb,
               MIN(wr->sg_list[i].length, 128));
    }
    counts.receive_requests++;
}

int post_recv(struct ibv_qp *handle, struct ibv_recv_wr *list, struct ibv_recv_wr **bad) {
    ENTER_OBJECT(qp, handle);
    REQUIRE(list && bad, "ibv_post_recv: an argument is NULL");
    REQUIRE(qp->state != IBV_QPS_RESET, "ibv_post_recv: the queue pair is in RESET");
    catch_up(context);
    counts.receive_posts++;
    for (; list && !injects(INJECT_POST_RECEIVE, counts.receive_requests); list = list->next)
        add_receive(qp, list);
    if (qp->state == IBV_QPS_ERR)
        fail_qp(context, qp);
    if (list)
        *bad = list;
    return list ? ENOMEM : 0;
}
