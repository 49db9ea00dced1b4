/* A context that another process has imported, which can only make and destroy steering rules.
 * It writes each into a log in `cmd_fd`, from where the owner carries them out. */
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

#include "model.h"

enum { LOG_ENTRIES = 4096, LONGEST_RULE = 240 };

struct log {
    _Atomic uint64_t written, applied;
    struct entry {
        uint32_t flow, qp; /* No queue pair has the handle 0, which destroys the flow. */
        uint64_t attr[LONGEST_RULE / 8];
    } entries[LOG_ENTRIES];
};

struct import {
    struct log *log;
    struct verbs_context verbs;
};

static struct ibv_device imported_device;

static struct log *map_log(int fd) {
    return (void *)must(
        SYSCALL(mmap, NULL, sizeof(struct log), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0),
        "map the device");
}

void open_log(struct context *context) {
    int fd = context->verbs.context.cmd_fd;
    must(SYSCALL(ftruncate, fd, sizeof(struct log)), "size the device");
    context->log = map_log(fd);
}

void close_log(struct log *log) { SYSCALL(munmap, log, sizeof *log); }

static void carry_out(struct context *context, struct entry *entry) {
    for (struct rule *rule = context->live_rules; rule && !entry->qp; rule = rule->next)
        if (rule->public.handle == entry->flow)
            return unlist_rule(context, rule);
    for (struct qp *qp = context->qps; qp; qp = qp->next)
        if (qp->public.handle == entry->qp) {
            struct rule *rule = list_rule(context, qp, (struct ibv_flow_attr *)entry->attr);
            REQUIRE(rule, "ibv_create_flow: an imported rule was refused with %d", errno);
            rule->public.handle = entry->flow;
        }
}

void apply_imported_rules(struct context *context) {
    struct log *log = context->log;
    for (; log->applied < log->written; log->applied++)
        carry_out(context, &log->entries[log->applied % LOG_ENTRIES]);
}

static struct import *import_of(struct ibv_context *public) {
    return (struct import *)((char *)public - offsetof(struct import, verbs.context));
}

static bool append(struct log *log, const struct entry *entry) {
    if (log->written - log->applied == LOG_ENTRIES)
        return false;
    log->entries[log->written % LOG_ENTRIES] = *entry;
    log->written++;
    return true;
}

/* A NIC steers by a rule once the call has returned. The owner may be stopped, or dead. */
static void await_owner(struct log *log) {
    for (int nap = 0; nap < 10000 && log->applied < log->written; nap++)
        SYSCALL(nanosleep, &(struct timespec){.tv_nsec = 200000}, NULL);
}

static struct ibv_flow *create_imported_flow(struct ibv_qp *qp, struct ibv_flow_attr *attr) {
    struct log *log = import_of(qp->context)->log;
    struct entry entry = {.flow = log->written + 1, .qp = qp->handle};
    REQUIRE(attr->size <= LONGEST_RULE, "ibv_create_flow: a rule of %u bytes", attr->size);
    memcpy(entry.attr, attr, attr->size);
    if (!may_send_raw_frames())
        return fail_with(EPERM);
    if (!entry.qp || !append(log, &entry))
        return fail_with(entry.qp ? ENOMEM : EINVAL);
    await_owner(log);
    struct ibv_flow *flow = allocate(1, sizeof *flow);
    *flow = (struct ibv_flow){.context = qp->context, .handle = entry.flow};
    return flow;
}

static int destroy_imported_flow(struct ibv_flow *flow) {
    bool is_logged = append(import_of(flow->context)->log, &(struct entry){.flow = flow->handle});
    free(flow);
    return is_logged ? 0 : EBUSY;
}

struct ibv_context *ibv_import_device(int fd) {
    struct stat status;
    if (SYSCALL(fstat, fd, &status) < 0 || status.st_size != sizeof(struct log))
        return fail_with(ENODEV);
    struct import *import = allocate(1, sizeof *import);
    import->log = map_log(fd);
    import->verbs =
        (struct verbs_context){.sz = sizeof import->verbs,
                               .ibv_create_flow = create_imported_flow,
                               .ibv_destroy_flow = destroy_imported_flow,
                               .context = {
                                   .device = &imported_device,
                                   .cmd_fd = fd,
                                   .async_fd = must(SYSCALL(eventfd2, 0, 0), "make an eventfd"),
                                   .abi_compat = __VERBS_ABI_IS_EXTENDED
                               }};
    return &import->verbs.context;
}

bool close_if_imported(struct ibv_context *public) {
    if (!public || public->device != &imported_device)
        return false;
    close_log(import_of(public)->log);
    close_if_open(&public->cmd_fd);
    close_if_open(&public->async_fd);
    free(import_of(public));
    return true;
}
