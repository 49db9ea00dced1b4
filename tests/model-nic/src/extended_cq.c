/* The polling interface of an extended CQ. */
#include "model.h"

enum { BUSY_POLLS = 3, NS_PER_SECOND = 1000000000 };

static int advance(struct cq *cq) {
    cq->has_current = take_completion(cq, &cq->current);
    if (!cq->has_current)
        return ENOENT;
    cq->extended.status = cq->current.wc.status;
    cq->extended.wr_id = cq->current.wc.wr_id;
    return 0;
}

static int start_poll(struct ibv_cq_ex *handle, struct ibv_poll_cq_attr *attr) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(attr && !attr->comp_mask, "ibv_start_poll: needs attributes with a comp_mask of 0");
    REQUIRE(!cq->is_polling, "ibv_start_poll: the last poll has not ended");
    catch_up(context);
    bool reads_clock =
        cq->taken < cq->added && cq->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
    if (reads_clock && injects(INJECT_CLOCK_RETRY, cq->taken))
        cq->retries_due = BUSY_POLLS;
    if (cq->retries_due) {
        cq->retries_due--;
        return EBUSY;
    }
    int result = advance(cq);
    cq->is_polling = result == 0;
    if (reads_clock && injects(INJECT_CLOCK_BUSY, cq->taken - 1)) {
        REQUIRE(cq->is_single_threaded, "ibv_start_poll: a busy clock leaves the CQ locked");
        return EBUSY;
    }
    return result;
}

static int next_poll(struct ibv_cq_ex *handle) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(cq->is_polling, "ibv_next_poll: no poll has started");
    return advance(cq);
}

static void end_poll(struct ibv_cq_ex *handle) {
    ENTER_OBJECT(cq, handle);
    REQUIRE(cq->is_polling, "ibv_end_poll: no poll has started");
    cq->is_polling = cq->has_current = false;
}

/* Needs no lock: only the polling thread touches the current completion. */
static struct completion *current(struct ibv_cq_ex *handle, uint64_t field, const char *reader) {
    struct cq *cq = (struct cq *)handle;
    REQUIRE(cq->has_current, "ibv_wc_%s: there is no current completion", reader);
    REQUIRE((cq->wc_flags & field) == field, "ibv_wc_%s: the CQ lacks that field", reader);
    return &cq->current;
}
#define CURRENT(field) current(cq, field, __func__)

static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq) { return CURRENT(0)->wc.opcode; }

static uint32_t read_vendor_err(struct ibv_cq_ex *cq) { return CURRENT(0)->wc.vendor_err; }

static unsigned read_wc_flags(struct ibv_cq_ex *cq) { return CURRENT(0)->wc.wc_flags; }

static uint32_t read_byte_len(struct ibv_cq_ex *cq) {
    return CURRENT(IBV_WC_EX_WITH_BYTE_LEN)->wc.byte_len;
}

static uint32_t read_qp_num(struct ibv_cq_ex *cq) {
    return CURRENT(IBV_WC_EX_WITH_QP_NUM)->wc.qp_num;
}

static uint32_t read_flow_tag(struct ibv_cq_ex *cq) {
    struct completion *completion = CURRENT(IBV_WC_EX_WITH_FLOW_TAG);
    counts.tagged_completions += completion->flow_tag && completion->wc.status == IBV_WC_SUCCESS;
    return completion->flow_tag;
}

/* As on mlx5, only a CQ that asks for the wall clock alone gets such stamps. */
static bool has_real_time_stamps(struct ibv_cq_ex *handle) {
    uint64_t fields = ((struct cq *)handle)->wc_flags;
    return has_trait(TRAIT_REAL_TIME_CLOCK) && !(fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) &&
           fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
}

static uint64_t read_completion_ts(struct ibv_cq_ex *cq) {
    counts.timestamped_completions++;
    if (has_real_time_stamps(cq)) {
        uint64_t time = CURRENT(0)->wall_clock_ns;
        return time / NS_PER_SECOND << 32 | time % NS_PER_SECOND;
    }
    unsigned __int128 nanoseconds = CURRENT(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)->wall_clock_ns;
    return nanoseconds * CLOCK_KHZ / 1000000;
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *cq) {
    counts.timestamped_completions++;
    return CURRENT(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)->wall_clock_ns;
}

void set_polling_operations(struct ibv_cq_ex *cq) {
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_opcode = read_opcode;
    cq->read_vendor_err = read_vendor_err;
    cq->read_wc_flags = read_wc_flags;
    cq->read_byte_len = read_byte_len;
    cq->read_qp_num = read_qp_num;
    cq->read_flow_tag = read_flow_tag;
    cq->read_completion_ts = read_completion_ts;
    cq->read_completion_wallclock_ns =
        has_real_time_stamps(cq) ? read_completion_ts : read_completion_wallclock_ns;
}
