/* Protection domains, memory regions and their protection from fork. */
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "model.h"

static atomic_bool protects_from_fork, has_registered;
static atomic_uint last_key = 0x1000;

/* As on a kernel that does not copy pinned pages at fork, which asks more of the program. */
enum ibv_fork_status ibv_is_fork_initialized(void) {
    return protects_from_fork ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void) {
    if (has_registered && !protects_from_fork)
        return EINVAL;
    protects_from_fork = true;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *public) {
    ENTER(public);
    if (command_fails(context))
        return fail_with(EIO);
    struct pd *pd = allocate(1, sizeof *pd);
    pd->public.context = public;
    context->users++;
    return &pd->public;
}

int ibv_dealloc_pd(struct ibv_pd *handle) {
    ENTER_OBJECT(pd, handle);
    check_command(context);
    REQUIRE(!pd->users && !pd->regions, "ibv_dealloc_pd: queue pairs or regions remain");
    pd->is_destroyed = true;
    context->users--;
    return 0;
}

static int advise_pages(void *address, size_t length, int advice) {
    size_t into_page = (uintptr_t)address % getauxval(AT_PAGESZ);
    return SYSCALL(madvise, (char *)address - into_page, length + into_page, advice);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *handle, void *address, size_t length, uint64_t iova,
                                unsigned access) {
    ENTER_OBJECT(pd, handle);
    REQUIRE(length, "ibv_reg_mr: the region is empty");
    if (command_fails(context))
        return fail_with(EIO);
    if (exceeds(REFUSE_MEMORY, context->registered_bytes + length))
        return fail_with(ENOMEM);
    int pin = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (advise_pages(address, length, pin) < 0 ||
        (protects_from_fork && advise_pages(address, length, MADV_DONTFORK) < 0))
        return fail_with(EFAULT);

    uint32_t key = last_key += 0x101;
    struct mr *mr = allocate(1, sizeof *mr);
    *mr = (struct mr){
        .public = {.context = handle->context,
                   .pd = handle,
                   .addr = address,
                   .length = length,
                   .lkey = key,
                   .rkey = ~key},
        .access = access,
        .iova = iova,
        .next = pd->regions,
    };
    pd->regions = mr;
    context->registered_bytes += length;
    has_registered = true;
    return &mr->public;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *handle, void *address, size_t length, int access) {
    return ibv_reg_mr_iova2(handle, address, length, (uintptr_t)address, access);
}

static bool awaits_frames_in(struct qp *qp, uint32_t key) {
    for (uint64_t sequence = qp->receives.executed; sequence < qp->receives.posted; sequence++) {
        struct request *request = request_at(&qp->receives, sequence);
        for (int i = 0; i < request->sge_count; i++)
            if (request->sges[i].lkey == key)
                return true;
    }
    return false;
}

int ibv_dereg_mr(struct ibv_mr *handle) {
    ENTER_OBJECT(mr, handle);
    check_command(context);
    for (struct qp *qp = context->qps; qp; qp = qp->next)
        REQUIRE(!awaits_frames_in(qp, handle->lkey), "ibv_dereg_mr: receives are posted in it");
    int advice = protects_from_fork ? MADV_DOFORK : MADV_NORMAL;
    REQUIRE(advise_pages(handle->addr, handle->length, advice) != -ENOMEM,
            "ibv_dereg_mr: the memory was unmapped first");
    UNLINK(((struct pd *)handle->pd)->regions, mr);
    context->registered_bytes -= handle->length;
    mr->is_destroyed = true;
    return 0;
}

uint8_t *registered_memory(struct qp *qp, const struct ibv_sge *sge, unsigned access) {
    struct mr *mr = ((struct pd *)qp->public.pd)->regions;
    while (mr && mr->public.lkey != sge->lkey)
        mr = mr->next;
    REQUIRE(mr, "key %#x names no region of the queue pair's PD", sge->lkey);
    uint64_t offset = sge->addr - mr->iova;
    REQUIRE(sge->length && offset < mr->public.length && sge->length <= mr->public.length - offset,
            "%u bytes at %#" PRIx64 " are outside their region", sge->length, sge->addr);
    REQUIRE((mr->access & access) == access, "the region lacks IBV_ACCESS_LOCAL_WRITE");
    return (uint8_t *)mr->public.addr + offset;
}
