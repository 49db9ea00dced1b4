/* Preloaded before the shim, it gives Soft-RoCE the ways of other drivers that RDMA_QUIRKS names.
 * README.md lists them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_user_cm.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define NEXT(function) ((typeof(&function))dlsym(RTLD_NEXT, #function))

enum { LARGEST_INLINE = 96, DESCRIPTORS = 1 << 16 };

static bool has(const char *quirk) { return strstr(getenv("RDMA_QUIRKS") ?: "", quirk); }

static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int post_first_segments(struct ibv_qp *pair, struct ibv_send_wr *list,
                               struct ibv_send_wr **bad) {
    for (struct ibv_send_wr *request = list; request; request = request->next)
        if (request->send_flags & IBV_SEND_INLINE)
            request->num_sge = 1;
    return real_post_send(pair, list, bad);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    if (has("silent-refusal") && wanted->cap.max_inline_data > LARGEST_INLINE)
        return NULL;
    struct ibv_context_ops *operations = &domain->context->ops;
    if (has("one-segment") && operations->post_send != post_first_segments) {
        real_post_send = operations->post_send;
        operations->post_send = post_first_segments;
    }
    void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return ((typeof(&ibv_create_qp))dlsym(library, "ibv_create_qp"))(domain, wanted);
}

static bool is_manager(int fd) {
    struct stat file, manager;
    return fd < DESCRIPTORS && fstat(fd, &file) == 0 && S_ISCHR(file.st_mode) &&
           stat("/dev/infiniband/rdma_cm", &manager) == 0 && file.st_rdev == manager.st_rdev;
}

/* The ring gives each listener a channel of its own. */
static bool answers_a_lost_call(int channel, const struct rdma_ucm_cmd_hdr *header) {
    static struct {
        enum { NONE, LISTENING, DESTROYED } state;
        uint32_t id;
    } listeners[DESCRIPTORS];
    typeof(*listeners) *listener = &listeners[channel];
    const void *command = header + 1;
    if (header->cmd == RDMA_USER_CM_CMD_CREATE_ID)
        listener->state = NONE;
    if (header->cmd == RDMA_USER_CM_CMD_LISTEN)
        *listener = (typeof(*listener)){LISTENING, ((const struct rdma_ucm_listen *)command)->id};
    if (header->cmd == RDMA_USER_CM_CMD_DESTROY_ID && listener->state == LISTENING &&
        ((const struct rdma_ucm_destroy_id *)command)->id == listener->id)
        listener->state = DESTROYED;
    return listener->state == DESTROYED &&
           (header->cmd == RDMA_USER_CM_CMD_ACCEPT || header->cmd == RDMA_USER_CM_CMD_REJECT);
}

ssize_t write(int fd, const void *bytes, size_t length) {
    if (has("listener-resets") && is_manager(fd) && answers_a_lost_call(fd, bytes)) {
        errno = EINVAL;
        return -1;
    }
    return NEXT(write)(fd, bytes, length);
}

int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length) {
    const struct sockaddr_un *local = address.__sockaddr_un__;
    if (has("no-ibacm") && local->sun_family == AF_UNIX && strstr(local->sun_path, "/ibacm")) {
        fputs("rdma-quirks: librdmacm has opened a socket for ibacm\n", stderr);
        abort();
    }
    return NEXT(connect)(fd, address, length);
}
