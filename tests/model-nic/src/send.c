/* The send queue. A frame leaves as it is posted. */
#include <inttypes.h>

#include "checksum.h"
#include "hold.h"
#include "model.h"

/* FNV-1a over the request's buffers. */
static uint64_t digest_of(struct qp *qp, const struct request *request) {
    uint64_t digest = 0xcbf29ce484222325;
    for (int i = 0; i < request->sge_count; i++) {
        const uint8_t *bytes = registered_memory(qp, &request->sges[i], 0);
        for (uint32_t at = 0; at < request->sges[i].length; at++)
            digest = (digest ^ bytes[at]) * 0x100000001b3;
    }
    return digest;
}

/* Hardware may read a buffer at any time until then. */
void check_send_buffers(struct qp *qp, uint64_t end) {
    for (uint64_t sequence = qp->sends.retired; sequence < end && qp->state != IBV_QPS_ERR;
         sequence++) {
        struct request *request = request_at(&qp->sends, sequence);
        REQUIRE(digest_of(qp, request) == request->digest,
                "the buffer of send %#" PRIx64 " changed before its completion", request->id);
    }
}

/* Gives the frame's length, and notes in `request` the buffers that must stay as they are. */
static size_t gather(struct qp *qp, const struct ibv_send_wr *wr, struct request *request,
                     uint8_t *frame) {
    const struct ibv_qp_cap *cap = &qp->created_with.cap;
    bool is_inline = wr->send_flags & IBV_SEND_INLINE;
    size_t length = 0, limit = is_inline ? cap->max_inline_data : MAX_FRAME;
    REQUIRE(wr->num_sge > 0 && (uint32_t)wr->num_sge <= cap->max_send_sge,
            "ibv_post_send: %d gather entries", wr->num_sge);
    for (struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
        REQUIRE(length + sge->length <= limit, "ibv_post_send: more than %zu bytes%s", limit,
                is_inline ? " inline" : "");
        memcpy(frame + length, is_inline ? (uint8_t *)sge->addr : registered_memory(qp, sge, 0),
               sge->length);
        length += sge->length;
        if (!is_inline)
            request->sges[request->sge_count++] = *sge;
    }
    REQUIRE(length >= ETH_HLEN, "ibv_post_send: %zu bytes hold no Ethernet header", length);
    request->digest = digest_of(qp, request);
    return length;
}

static void transmit(struct context *context, struct qp *qp, const struct ibv_send_wr *wr,
                     size_t length) {
    if (is_infiniband()) {
        REQUIRE(length <= FABRIC_MTU_BYTES, "ibv_post_send: %zu bytes exceed the MTU", length);
        const struct station *to = destination_of(qp, wr);
        if (!to) {
            counts.send_drops++;
            return;
        }
        length = packet_to_frame(context->outgoing, length, context->mac, to->mac);
    }
    if (wr->send_flags & IBV_SEND_IP_CSUM) {
        fill_in_checksums(context->outgoing, length);
        counts.checksummed_sends++;
    }
    if (!context->is_port_forced_down &&
        send_unless_held(&context->wire, context->outgoing, length))
        counts.sent++;
    else
        counts.send_drops++;
}

static void execute(struct context *context, struct qp *qp, const struct ibv_send_wr *wr) {
    bool has_checksums = !refuses(REFUSE_CHECKSUMS) && (!is_infiniband() || qp->has_source_qpn);
    unsigned offered = IBV_SEND_SIGNALED | IBV_SEND_INLINE | (has_checksums ? IBV_SEND_IP_CSUM : 0);
    REQUIRE(wr->opcode == IBV_WR_SEND, "ibv_post_send: opcode %d", wr->opcode);
    REQUIRE(!(wr->send_flags & ~offered), "ibv_post_send: the flags %#x are not offered",
            wr->send_flags & ~offered);
    struct request *request = add_request(&qp->sends, wr->wr_id, "ibv_post_send");
    size_t start = is_infiniband() ? ETH_HLEN - IPOIB_HEADER_BYTES : 0;
    size_t length = gather(qp, wr, request, context->outgoing + start);
    request->ah = is_infiniband() ? (struct ah *)wr->wr.ud.ah : NULL;

    bool is_signalled = wr->send_flags & IBV_SEND_SIGNALED || qp->created_with.sq_sig_all;
    qp->unsignalled_run = is_signalled ? 0 : qp->unsignalled_run + 1;
    REQUIRE(qp->unsignalled_run < qp->sends.size,
            "ibv_post_send: unsignalled sends fill the queue");
    counts.signalled_sends += is_signalled;
    counts.inline_sends += !!(wr->send_flags & IBV_SEND_INLINE);

    if (qp->state == IBV_QPS_ERR) {
        complete(context, qp, &qp->sends, (struct completion){.wc.status = IBV_WC_WR_FLUSH_ERR});
    } else if (injects(INJECT_SEND_ERROR, counts.sent)) {
        complete(context, qp, &qp->sends, (struct completion){.wc.status = IBV_WC_LOC_QP_OP_ERR});
        fail_qp(context, qp);
    } else {
        transmit(context, qp, wr, length);
        if (is_signalled)
            complete(context, qp, &qp->sends, (struct completion){0});
        else
            qp->sends.executed++;
    }
}

int post_send(struct ibv_qp *handle, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
    ENTER_OBJECT(qp, handle);
    REQUIRE(list && bad, "ibv_post_send: an argument is NULL");
    REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR,
            "ibv_post_send: the queue pair is not in RTS");
    counts.send_posts++;
    for (; list; list = list->next) {
        if (injects(INJECT_POST_SEND, counts.sent)) {
            *bad = list;
            return ENOMEM;
        }
        execute(context, qp, list);
        inject_device_faults(context);
    }
    return 0;
}
