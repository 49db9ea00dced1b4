/* What UD queue pairs have beyond raw ones: address handles and multicast groups. */
#include "model.h"

struct ibv_ah *ibv_create_ah(struct ibv_pd *handle, struct ibv_ah_attr *attr) {
    ENTER_OBJECT(pd, handle);
    REQUIRE(attr->port_num == PORT, "ibv_create_ah: there is no port %d", attr->port_num);
    if (command_fails(context))
        return fail_with(EIO);
    struct ah *ah = allocate(1, sizeof *ah);
    *ah = (struct ah){.public = {.context = handle->context, .pd = handle}, .path = *attr};
    pd->users++;
    counts.handles_created++;
    return &ah->public;
}

int ibv_destroy_ah(struct ibv_ah *handle) {
    ENTER_OBJECT(ah, handle);
    check_command(context);
    for (struct qp *qp = context->qps; qp; qp = qp->next)
        for (uint64_t at = qp->sends.retired; at < qp->sends.posted; at++)
            REQUIRE(request_at(&qp->sends, at)->ah != ah || qp->state == IBV_QPS_ERR,
                    "ibv_destroy_ah: a send that uses it has not completed");
    ((struct pd *)handle->pd)->users--;
    ah->is_destroyed = true;
    counts.handles_destroyed++;
    return 0;
}

const struct station *destination_of(struct qp *qp, const struct ibv_send_wr *wr) {
    struct ah *ah = (struct ah *)wr->wr.ud.ah;
    REQUIRE(ah && !ah->is_destroyed && ah->public.pd == qp->public.pd,
            "ibv_post_send: the address handle is missing, destroyed or of another PD");
    const struct station *to = follow_path(&ah->path);
    bool is_accepted = to && wr->wr.ud.remote_qkey == QUEUE_KEY &&
                       wr->wr.ud.remote_qpn == (to->mac[0] & 1 ? GROUP_QPN : driver_qpn(to->mac));
    return is_accepted ? to : NULL;
}

struct attachment *find_attachment(struct qp *qp, const void *gid) {
    struct attachment *found = qp->attachments;
    while (found && memcmp(&found->gid, gid, sizeof found->gid) != 0)
        found = found->next;
    return found;
}

/* The queue pair gets a copy of whatever no steering rule takes. */
int ibv_attach_mcast(struct ibv_qp *handle, const union ibv_gid *gid, uint16_t lid) {
    ENTER_OBJECT(qp, handle);
    if (handle->qp_type != IBV_QPT_UD || qp->has_source_qpn)
        return EOPNOTSUPP;
    REQUIRE(!find_attachment(qp, gid), "ibv_attach_mcast: attached twice, which is not counted");
    const struct station *group = group_at(lid);
    REQUIRE(group && memcmp(&group->gid, gid, sizeof *gid) == 0,
            "ibv_attach_mcast: LID %#x is not the group's", lid);
    if (exceeds(REFUSE_GROUPS, counts.groups_attached - counts.groups_detached + 1))
        return ENOMEM;
    struct rule copies = {.qp = qp, .dont_trap = true, .table = ATTACHMENT_TABLE};
    memcpy(copies.value.destination_mac, group->mac, ETH_ALEN);
    memset(copies.mask.destination_mac, 0xff, ETH_ALEN);
    struct rule *added;
    int error = command_fails(context) ? EIO : add_rule(context, &copies, &added);
    if (error)
        return error;
    struct attachment *attachment = allocate(1, sizeof *attachment);
    *attachment = (struct attachment){*gid, lid, added, qp->attachments};
    qp->attachments = attachment;
    counts.groups_attached++;
    return 0;
}

int ibv_detach_mcast(struct ibv_qp *handle, const union ibv_gid *gid, uint16_t lid) {
    ENTER_OBJECT(qp, handle);
    check_command(context);
    struct attachment *attachment = find_attachment(qp, gid);
    REQUIRE(attachment && attachment->lid == lid, "ibv_detach_mcast: not attached");
    catch_up(context);
    remove_rule(context, attachment->copies);
    UNLINK(qp->attachments, attachment);
    free(attachment);
    counts.groups_detached++;
    return 0;
}
