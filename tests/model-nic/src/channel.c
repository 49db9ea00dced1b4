/* Completion channels. Without a thread, a sleeper has to wake for the tap itself. */
#include "model.h"

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *public) {
    ENTER(public);
    struct doorbell doorbell = {0};
    int fd = command_fails(context) ? -EIO : doorbell_open(&doorbell);
    if (fd < 0)
        return fail_with(-fd);
    struct channel *channel = allocate(1, sizeof *channel);
    *channel = (struct channel){.public = {.context = public, .fd = fd}, .doorbell = doorbell};
    context->users++;
    return &channel->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *handle) {
    ENTER_OBJECT(channel, handle);
    REQUIRE(!handle->refcnt, "ibv_destroy_comp_channel: a CQ still uses it");
    doorbell_close(&channel->doorbell, &handle->fd);
    channel->is_destroyed = true;
    context->users--;
    return 0;
}

static bool has_armed_cq(struct context *context, struct channel *channel) {
    for (struct cq *cq = context->cqs; cq; cq = cq->next)
        if (cq->is_armed && cq->public.channel == &channel->public)
            return true;
    return false;
}

void update_channels(struct context *context) {
    for (struct cq *cq = context->cqs; cq && context->wire.is_open; cq = cq->next) {
        struct channel *channel = (struct channel *)cq->public.channel;
        if (channel && channel->watches_tap != has_armed_cq(context, channel)) {
            channel->watches_tap = !channel->watches_tap;
            doorbell_watch(&channel->doorbell, context->wire.tap, channel->watches_tap);
        }
    }
}

int req_notify_cq(struct ibv_cq *handle, int solicited_only) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(handle->channel, "ibv_req_notify_cq: the CQ has no channel");
    REQUIRE(!solicited_only, "ibv_req_notify_cq: Ethernet frames are never solicited");
    catch_up(context); /* What came before raises no event. */
    cq->is_armed = true;
    update_channels(context);
    return 0;
}

void notify_if_armed(struct context *context, struct cq *cq) {
    if (!cq->is_armed)
        return;
    struct doorbell *doorbell = &((struct channel *)cq->public.channel)->doorbell;
    cq->is_armed = false;
    cq->events_waiting++;
    doorbell_set_pending(doorbell, doorbell->pending + 1);
    update_channels(context);
}

static struct ibv_cq *take_cq_event(struct ibv_comp_channel *handle) {
    ENTER_OBJECT(channel, handle);
    doorbell_check(&channel->doorbell, handle->fd);
    catch_up(context);
    for (struct cq *cq = context->cqs; cq; cq = cq->next) {
        if (cq->public.channel == handle && cq->events_waiting) {
            cq->events_waiting--;
            cq->events_unacknowledged++;
            doorbell_set_pending(&channel->doorbell, channel->doorbell.pending - 1);
            counts.cq_events++;
            return &cq->public;
        }
    }
    return NULL;
}

int ibv_get_cq_event(struct ibv_comp_channel *handle, struct ibv_cq **cq, void **cq_context) {
    struct ibv_cq *notified;
    while (!(notified = take_cq_event(handle)))
        if (!doorbell_wait(handle->fd))
            return -1;
    *cq = notified;
    *cq_context = notified->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *handle, unsigned count) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(count <= cq->events_unacknowledged,
            "ibv_ack_cq_events: %u events, but only %u await it", count, cq->events_unacknowledged);
    cq->events_unacknowledged -= count;
}
