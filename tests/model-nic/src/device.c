/* The device list, and contexts. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "model.h"

static struct ibv_device device = {.node_type = IBV_NODE_CA,
                                   .transport_type = IBV_TRANSPORT_IB,
                                   .name = "model0",
                                   .dev_name = "uverbs0"};

enum { MAX_OTHER_DEVICES = 8 };
static struct ibv_device others[MAX_OTHER_DEVICES];

/* A system call in every verb would drown what a benchmark measures. Any fork empties the page. */
static int *known_pid;

__attribute__((constructor)) static void map_known_pid(void) {
    long page = SYSCALL(mmap, NULL, sizeof(int), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page > 0 && SYSCALL(madvise, page, sizeof(int), MADV_WIPEONFORK) == 0)
        known_pid = (int *)page;
}

static int own_pid(void) {
    if (!known_pid)
        return SYSCALL(getpid);
    if (!*known_pid)
        *known_pid = SYSCALL(getpid);
    return *known_pid;
}

struct context *enter(struct ibv_context *public, const char *verb) {
    REQUIRE(public && public->device == &device, "%s: not an object of this device", verb);
    struct context *context = (struct context *)verbs_get_ctx(public);
    REQUIRE(context->process == own_pid(), "%s: used in a forked child", verb);
    REQUIRE(pthread_mutex_lock(&public->mutex) == 0, "%s: called inside another verb", verb);
    REQUIRE(!context->is_destroyed, "%s: the context was closed", verb);
    apply_imported_rules(context);
    return context;
}

void leave(struct context **context) { pthread_mutex_unlock(&(*context)->verbs.context.mutex); }

static uint64_t inode_of(int fd) {
    struct stat status;
    return SYSCALL(fstat, fd, &status) == 0 ? status.st_ino : 0;
}

void check_command(struct context *context) {
    int fd = context->verbs.context.cmd_fd;
    REQUIRE(inode_of(fd) == context->inode, "descriptor %d was closed or replaced", fd);
}

bool command_fails(struct context *context) {
    static _Atomic uint64_t passed;
    check_command(context);
    return context->is_dead || injects(INJECT_COMMAND, passed++);
}

void *fail_with(int error) {
    if (!refuses(REFUSE_ERRNO) || (error != EINVAL && error != EOPNOTSUPP))
        errno = error;
    return NULL;
}

struct ibv_device **ibv_get_device_list(int *count) {
    read_settings();
    struct ibv_device **list = allocate(MAX_OTHER_DEVICES + 2, sizeof *list);
    unsigned listed = 0;
    for (; listed < MIN(amount_of(TRAIT_OTHER_DEVICES), MAX_OTHER_DEVICES); listed++) {
        struct ibv_device *other = list[listed] = &others[listed];
        sprintf(other->name, "other%u", listed);
        sprintf(other->ibdev_path, "/sys/class/infiniband/other%u", listed);
    }
    if (has_trait(TRAIT_LAG))
        strcpy(device.name, "mlx5_bond_0");
    if (interface_index(interface_name()) > 0)
        list[listed++] = &device;
    if (count)
        *count = listed;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *listed) { return listed->name; }

static void set_operations(struct verbs_context *verbs) {
    verbs->sz = sizeof *verbs;
    verbs->query_port = query_port;
    verbs->query_device_ex = query_device_ex;
    verbs->create_cq_ex = refuses(REFUSE_EXTENDED_CQ) ? NULL : create_cq_ex;
    verbs->create_qp_ex = create_qp_ex;
    verbs->ibv_create_flow = create_flow;
    verbs->ibv_destroy_flow = destroy_flow;
    verbs->context = (struct ibv_context){
        .device = &device,
        .ops = {.poll_cq = poll_cq,
                .req_notify_cq = req_notify_cq,
                .post_send = post_send,
                .post_recv = post_recv},
        .num_comp_vectors = 1,
        .mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
}

static void close_descriptors(struct context *context) {
    close_if_open(&context->verbs.context.cmd_fd);
    doorbell_close(&context->alarm, &context->verbs.context.async_fd);
    close_if_open(&context->link_monitor);
}

struct ibv_context *ibv_open_device(struct ibv_device *listed) {
    start_counting();
    if (listed >= others && listed < others + MAX_OTHER_DEVICES) {
        counts.others_opened++;
        return fail_with(EACCES);
    }
    REQUIRE(listed == &device, "ibv_open_device: not a listed device");
    struct context *context = allocate(1, sizeof *context);
    struct ibv_context *public = &context->verbs.context;
    set_operations(&context->verbs);
    context->process = own_pid();
    context->index = interface_index(interface_name());
    context->link_monitor = open_link_monitor();
    public->cmd_fd = SYSCALL(memfd_create, "model-uverbs", MFD_CLOEXEC);
    public->async_fd = doorbell_open(&context->alarm);

    struct link link;
    int worst =
        MIN(MIN(context->index, context->link_monitor), MIN(public->cmd_fd, public->async_fd));
    if (worst < 0 || (worst = describe_link(context->index, &link)) < 0) {
        close_descriptors(context);
        free(context);
        return fail_with(-worst);
    }
    context->inode = inode_of(public->cmd_fd);
    open_log(context);
    doorbell_watch(&context->alarm, context->link_monitor, true);
    memcpy(context->mac, link.address, ETH_ALEN);
    context->is_port_up = link.is_running;
    inject_device_faults(context);
    counts.contexts_opened++;
    return public;
}

int ibv_close_device(struct ibv_context *public) {
    if (close_if_imported(public))
        return 0;
    ENTER(public);
    REQUIRE(!context->users, "ibv_close_device: %u PDs, CQs or channels remain", context->users);
    bool is_last = counts.contexts_closed + 1 == counts.contexts_opened;
    REQUIRE(!is_last || !has_unacknowledged_async_events(),
            "ibv_close_device: an asynchronous event is unacknowledged");
    catch_up(context);
    check_command(context);
    wire_close(&context->wire);
    close_log(context->log);
    close_descriptors(context);
    context->is_destroyed = true;
    counts.contexts_closed++;
    write_report();
    return 0;
}
