/* Misuse that the model has to catch. */
#include <sys/wait.h>

#include "support.h"

#define VIOLATION(name, text)                                                                      \
    static void commit_##name(void);                                                               \
    CASE(name, .violation = text) {                                                                \
        open_nic(1);                                                                               \
        commit_##name();                                                                           \
    }                                                                                              \
    static void commit_##name(void)

#define BAD_RULE(name, text, change)                                                               \
    VIOLATION(name, text) {                                                                        \
        struct ipv4_rule rule = five_tuple(1);                                                     \
        change;                                                                                    \
        install(rule);                                                                             \
    }

static void send_frames(int count, unsigned flags) {
    for (int i = 0; i < count; i++)
        post_send(buffer_at(1, write_frame(nic.buffers[1], true)), flags);
}

VIOLATION(skipped_state, "cannot follow") {
    move_to(IBV_QPS_RESET);
    move_to(IBV_QPS_RTR);
}

VIOLATION(early_send, "not in RTS") {
    move_to(IBV_QPS_RESET);
    send_frames(1, 0);
}

VIOLATION(wrong_key, "names no region") {
    post_receive((struct ibv_sge){(uintptr_t)nic.buffers, BUFFER, nic.mr->rkey});
}

VIOLATION(past_the_region, "outside") { post_receive(buffer_at(DEPTH - 1, BUFFER + 1)); }

VIOLATION(read_only_region, "LOCAL_WRITE") {
    nic.mr = ibv_reg_mr(nic.pd, nic.buffers, BUFFER, 0);
    post_receive(buffer_at(0, BUFFER));
}

VIOLATION(send_buffer_reused, "changed before its completion") {
    send_frames(1, IBV_SEND_SIGNALED);
    nic.buffers[1][PAYLOAD]++;
    send_status();
}

VIOLATION(receive_overflow, "queue of 1024 requests overflowed") {
    for (int i = 0; i < DEPTH; i++)
        post_receive(buffer_at(i, BUFFER));
}

VIOLATION(send_overflow, "queue of 8 requests overflowed") {
    send_frames(2, IBV_SEND_SIGNALED);
    send_frames(SEND_DEPTH - 1, 0);
}

VIOLATION(cq_overflow, "CQ of 4 entries overflowed") { send_frames(5, IBV_SEND_SIGNALED); }

VIOLATION(never_signalled, "unsignalled") { send_frames(SEND_DEPTH, 0); }

VIOLATION(too_much_inline, "inline") { post_send(buffer_at(1, INLINE + 1), IBV_SEND_INLINE); }

VIOLATION(end_without_start, "no poll has started") { ibv_end_poll(nic.extended); }

VIOLATION(field_not_asked_for, "lacks that field") {
    move_to(IBV_QPS_ERR);
    ibv_start_poll(nic.extended, &(struct ibv_poll_cq_attr){0});
    ibv_wc_read_completion_ts(nic.extended);
}

BAD_RULE(uncounted_spec, "the specs end at", rule.attr.num_of_specs--)

BAD_RULE(wrong_spec_size, "has size", rule.ip.size += 4)

BAD_RULE(spec_out_of_order, "out of order", rule.ip.type = IBV_FLOW_SPEC_UDP)

BAD_RULE(tcp_spec_out_of_order, "out of order", rule.tag.type = IBV_FLOW_SPEC_TCP)

BAD_RULE(partial_mask, "partial mask", rule.ip.mask.src_ip = htonl(0xffffff00))

BAD_RULE(value_without_mask, "no mask", rule.ports.mask.src_port = 0)

BAD_RULE(swapped_vlan_mask, "vlan_tag", rule.eth.mask.vlan_tag = htons(0xff0f))

BAD_RULE(shadowed_rule, "does not outrank", install(three_tuple(2)); rule.attr.priority = 1)

VIOLATION(replaced_command_descriptor, "closed or replaced") {
    dup2(STDERR_FILENO, nic.context->cmd_fd);
    install(three_tuple(1));
}

VIOLATION(closed_event_descriptor, "closed or replaced") {
    close(nic.context->async_fd);
    close_nic();
}

VIOLATION(unacknowledged_cq_event, "unacknowledged") {
    struct ibv_cq *cq;
    void *cq_context;
    ibv_req_notify_cq(nic.cq, 0);
    move_to(IBV_QPS_ERR);
    ibv_get_cq_event(nic.channel, &cq, &cq_context);
    close_nic();
}

CASE(unacknowledged_async_event, .inject = "port-down=0", .violation = "unacknowledged") {
    open_nic(0);
    ibv_get_async_event(nic.context, &(struct ibv_async_event){0});
    close_nic();
}

VIOLATION(qp_before_rule, "rules remain") {
    install(three_tuple(1));
    close_nic();
}

VIOLATION(cq_before_qp, "still uses it") { ibv_destroy_cq(nic.cq); }

VIOLATION(region_before_qp, "receives are posted") { ibv_dereg_mr(nic.mr); }

VIOLATION(context_first, "remain") { ibv_close_device(nic.context); }

VIOLATION(use_after_destroy, "was destroyed") {
    ibv_destroy_qp(nic.qp);
    send_frames(1, 0);
}

VIOLATION(use_after_fork, "forked child") {
    if (fork() == 0) {
        ibv_poll_cq(nic.cq, 1, &(struct ibv_wc){0});
        _exit(0);
    }
    int status;
    if (wait(&status) > 0 && WIFSIGNALED(status))
        raise(WTERMSIG(status));
}
