/* Asynchronous events: the port's state, and the device's death. */
#include <stdatomic.h>

#include "model.h"

static atomic_int unacknowledged[IBV_EVENT_CLIENT_REREGISTER + 1];

static void raise_event(struct context *context, enum ibv_event_type type) {
    unsigned pending = context->alarm.pending;
    if (pending == MAX_ASYNC_EVENTS)
        return;
    context->async_events[pending] = type;
    doorbell_set_pending(&context->alarm, pending + 1);
}

static void set_port(struct context *context, bool is_up) {
    if (is_up != context->is_port_up)
        raise_event(context, is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    context->is_port_up = is_up;
}

void follow_link(struct context *context) {
    struct link link;
    discard_link_changes(context->link_monitor);
    if (describe_link(context->index, &link) == 0)
        set_port(context, link.is_running && !context->is_port_forced_down);
}

void inject_device_faults(struct context *context) {
    uint64_t frames = counts.received + counts.sent;
    if (is_due(INJECT_PORT_DOWN, frames)) {
        context->is_port_forced_down = true;
        set_port(context, false);
    }
    if (injects(INJECT_REROUTE, frames)) {
        reroute();
        raise_event(context, IBV_EVENT_CLIENT_REREGISTER);
    }
    if (injects(INJECT_REPARTITION, frames))
        raise_event(context, IBV_EVENT_PKEY_CHANGE);
    if (is_due(INJECT_DEVICE_FATAL, frames) && !context->is_dead) {
        context->is_dead = true;
        wire_stop_steering(&context->wire);
        for (struct qp *qp = context->qps; qp; qp = qp->next)
            fail_qp(context, qp);
        raise_event(context, IBV_EVENT_DEVICE_FATAL);
    }
}

static bool take_async_event(struct ibv_context *public, struct ibv_async_event *event) {
    ENTER(public);
    doorbell_check(&context->alarm, public->async_fd);
    catch_up(context);
    follow_link(context);
    if (!context->alarm.pending)
        return false;
    enum ibv_event_type *queue = context->async_events;
    *event = (struct ibv_async_event){.element.port_num = PORT, .event_type = queue[0]};
    doorbell_set_pending(&context->alarm, context->alarm.pending - 1);
    memmove(queue, queue + 1, context->alarm.pending * sizeof *queue);
    unacknowledged[event->event_type]++;
    return true;
}

int ibv_get_async_event(struct ibv_context *public, struct ibv_async_event *event) {
    while (!take_async_event(public, event))
        if (!doorbell_wait(public->async_fd))
            return -1;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    REQUIRE(event->event_type < COUNT_OF(unacknowledged) && unacknowledged[event->event_type]-- > 0,
            "ibv_ack_async_event: no event of type %d awaits it", event->event_type);
}

bool has_unacknowledged_async_events(void) {
    for (size_t type = 0; type < COUNT_OF(unacknowledged); type++)
        if (unacknowledged[type])
            return true;
    return false;
}

const char *ibv_event_type_str(enum ibv_event_type type) {
    switch (type) {
    case IBV_EVENT_DEVICE_FATAL:
        return "device fatal";
    case IBV_EVENT_PORT_ACTIVE:
        return "port active";
    case IBV_EVENT_PORT_ERR:
        return "port error";
    default:
        return "unknown";
    }
}
