/* The system calls that are answered in the kernel's place: opening and writing the connection
 * manager, and receiving from a routing socket. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/netlink.h>

#include "as_ipoib.h"

#ifndef SYS_open
#define SYS_open SYS_openat
#endif

/* The shim's descriptors are high. The program's own calls, and the model's doorbells, pass. */
enum { LOWEST_PRIVATE_FD = 512, SHORTEST_COMMAND = 16, SMALLEST_REPLY_BUFFER = 4096 };
enum { BUFFER_BYTES = 1 << 16, LEFT_TO_THE_KERNEL = -4096 };

static const char MANAGER_PATH[] = "/dev/infiniband/rdma_cm";
/* What the program holds in its place: a file with the address of our `struct manager`. */
#define TOKEN_NAME "model-rdma_cm"

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, skipped)
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##verdict)
#define TRAP_TRANSFER(number, least)                                                               \
    LOAD(nr), UNLESS(BPF_JEQ, number, 5), LOAD(args[0]), UNLESS(BPF_JGE, LOWEST_PRIVATE_FD, 3),    \
        LOAD(args[2]), UNLESS(BPF_JGE, least, 1), RETURN(USER_NOTIF)
#define TRAP_OPEN(number, flags)                                                                   \
    LOAD(nr), UNLESS(BPF_JEQ, number, 4), LOAD(args[flags]), UNLESS(BPF_JSET, O_RDWR, 2),          \
        UNLESS(BPF_JSET, O_NONBLOCK, 1), RETURN(USER_NOTIF)

/* The model takes its frames with tcx programs, which a real port would not show as the host's. */
#define HIDE_PROGRAMS                                                                              \
    LOAD(nr), UNLESS(BPF_JEQ, SYS_bpf, 3), LOAD(args[0]), UNLESS(BPF_JEQ, BPF_PROG_QUERY, 1),      \
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL)

int trap_calls(void) {
    struct sock_filter code[] = {TRAP_TRANSFER(SYS_write, SHORTEST_COMMAND),
                                 TRAP_TRANSFER(SYS_recvfrom, SMALLEST_REPLY_BUFFER),
                                 TRAP_OPEN(SYS_open, 1),
                                 TRAP_OPEN(SYS_openat, 2),
                                 HIDE_PROGRAMS,
                                 RETURN(ALLOW)};
    struct sock_fprog program = {sizeof code / sizeof *code, code};
    /* Since Linux 5.19, a signal can be kept from ending a call that is half answered. */
    enum { LISTENER = SECCOMP_FILTER_FLAG_NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 5 };
    int fd = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, LISTENER | WAIT_KILLABLE_RECV, &program);
    if (fd < 0 && errno == EINVAL)
        fd = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, LISTENER, &program);
    if (fd < 0)
        err(2, "cannot install a seccomp filter");
    return fd;
}

static bool fetch(pid_t thread, uint64_t address, void *bytes, size_t length) {
    struct iovec to = {bytes, length}, from = {(void *)address, length};
    return process_vm_readv(thread, &to, 1, &from, 1, 0) == (ssize_t)length;
}

/* Gives -1 if the thread has gone meanwhile. */
static int copy_descriptor(pid_t thread, int fd) {
    char line[256];
    pid_t process = 0;
    snprintf(line, sizeof line, "/proc/%d/status", thread);
    FILE *status = fopen(line, "re");
    if (!status)
        return -1;
    while (!process && fgets(line, sizeof line, status))
        sscanf(line, "Tgid: %d", &process);
    fclose(status);
    int handle = syscall(SYS_pidfd_open, process, 0);
    int copy = syscall(SYS_pidfd_getfd, handle, fd, 0);
    close(handle);
    return copy;
}

static long open_manager(int announcements, const struct seccomp_notif *call) {
    char path[sizeof MANAGER_PATH];
    if (!fetch(call->pid, call->data.args[call->data.nr == SYS_openat], path, sizeof path) ||
        memcmp(path, MANAGER_PATH, sizeof path) != 0)
        return LEFT_TO_THE_KERNEL;
    struct manager *file = model_open_manager(call->pid);
    struct seccomp_notif_addfd gift = {
        .id = call->id, .srcfd = memfd_create(TOKEN_NAME, MFD_CLOEXEC), .newfd_flags = O_CLOEXEC};
    if (write(gift.srcfd, &file, sizeof file) < 0)
        err(2, "cannot make a file");
    long fd = ioctl(announcements, SECCOMP_IOCTL_NOTIF_ADDFD, &gift);
    fd = fd < 0 ? -errno : fd;
    close(gift.srcfd);
    return fd;
}

static long write_manager(int fd, const struct seccomp_notif *call) {
    static char command[BUFFER_BYTES];
    char link[32], name[64] = "";
    struct manager *file;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, name, sizeof name - 1) < 0 || !strstr(name, "memfd:" TOKEN_NAME) ||
        pread(fd, &file, sizeof file, 0) != sizeof file)
        return LEFT_TO_THE_KERNEL;
    size_t length = call->data.args[2];
    if (length > sizeof command || !fetch(call->pid, call->data.args[1], command, length))
        return -EFAULT;
    return model_write_manager(file, command, length) ?: (long)length;
}

static int socket_option(int fd, int name) {
    int value = -1;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

static long receive_replies(int fd, const struct seccomp_notif *call, int interface) {
    static _Alignas(struct nlmsghdr) char replies[BUFFER_BYTES], rewritten[2 * BUFFER_BYTES];
    if (socket_option(fd, SO_DOMAIN) != AF_NETLINK ||
        socket_option(fd, SO_PROTOCOL) != NETLINK_ROUTE || call->data.args[3] != MSG_DONTWAIT)
        return LEFT_TO_THE_KERNEL;
    long length = recv(fd, replies, sizeof replies, MSG_DONTWAIT);
    if (length < 0)
        return -errno;
    length = rewrite_replies(interface, replies, length, rewritten);
    struct iovec from = {rewritten, length}, to = {(void *)call->data.args[1], call->data.args[2]};
    length = process_vm_writev(call->pid, &from, 1, &to, 1, 0);
    return length < 0 ? -errno : length;
}

void answer_next_call(int announcements, int interface) {
    struct seccomp_notif call = {0};
    if (ioctl(announcements, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return;
    long result;
    if (call.data.nr == SYS_write || call.data.nr == SYS_recvfrom) {
        int fd = copy_descriptor(call.pid, call.data.args[0]);
        result = call.data.nr == SYS_write ? write_manager(fd, &call)
                                           : receive_replies(fd, &call, interface);
        close(fd);
    } else {
        result = open_manager(announcements, &call);
    }
    struct seccomp_notif_resp answer = {.id = call.id};
    if (result == LEFT_TO_THE_KERNEL)
        answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else if (result < 0)
        answer.error = result;
    else
        answer.val = result;
    /* It fails only if the caller has gone. */
    ioctl(announcements, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}
