/* Calls to the guardian's service by hand, for sockets that the shim leaves alone. */
#include "support.h"

#include <glob.h>
#include <net/if.h>
#include <sys/un.h>

struct call {
    struct in6_addr addresses[2];
    uint16_t ports[2];
    uint32_t protocol;
    uint64_t neutral_namespace, doorbells;
};

static struct call call_for(int fd) {
    struct sockaddr_in6 both[2];
    MUST(getsockname(fd, (struct sockaddr *)&both[0], &(socklen_t){sizeof *both}));
    MUST(getpeername(fd, (struct sockaddr *)&both[1], &(socklen_t){sizeof *both}));
    return (struct call){{both[0].sin6_addr, both[1].sin6_addr},
                         {ntohs(both[0].sin6_port), ntohs(both[1].sin6_port)},
                         IPPROTO_TCP,
                         0,
                         0};
}

static int proof_of(int fd) {
    char name[32];
    snprintf(name, sizeof name, "/proc/self/fd/%d", fd);
    return MUST(open(name, O_PATH));
}

/* Gives the line. */
static int make_call(struct call call, size_t length, int proof) {
    char pattern[128], control[CMSG_SPACE(sizeof proof)] = {0};
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/introductions-*", getenv("ACCEL_GUARDIAN_DIR"));
    REQUIRE(glob(pattern, 0, NULL, &found) == 0);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", found.gl_pathv[0]);
    globfree(&found);
    int line = MUST(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    MUST(connect(line, (struct sockaddr *)&address, sizeof address));
    struct msghdr message = {.msg_iov = &(struct iovec){&call, length},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = proof < 0 ? 0 : sizeof control};
    *(struct cmsghdr *)control = (struct cmsghdr){CMSG_LEN(sizeof proof), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA((struct cmsghdr *)control), &proof, sizeof proof);
    MUST(sendmsg(line, &message, 0));
    return line;
}

static uint64_t namespace_of(int fd) {
    uint64_t cookie;
    MUST(getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){sizeof cookie}));
    return cookie;
}

static void hear(int line, intptr_t unused UNUSED) {
    uint64_t answer[8];
    char control[CMSG_SPACE(8 * sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){answer, sizeof answer},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    if (MUST(recvmsg(line, &message, 0)) == 0)
        return note("refused");
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    for (size_t i = 0; i < (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int); i++) {
        int fd = ((int *)CMSG_DATA(rights))[i];
        struct ifconf interfaces = {0};
        MUST(ioctl(fd, SIOCGIFCONF, &interfaces));
        REQUIRE(namespace_of(fd) == answer[0] && interfaces.ifc_len == 0);
    }
    note("introduced, with sockets of an empty namespace");
}

static void call_honestly(int fd, intptr_t unused UNUSED) {
    peer_answer(make_call(call_for(fd), sizeof(struct call), proof_of(fd)));
}

SCENARIO(only_a_holder_is_introduced, CONTAINERS) {
    struct flow flow = open_flow_from(listen_on(ends.ipv6), ends.ipv6);
    struct flow other = open_flow_from(listen_on(ends.ipv6), ends.ipv6);
    struct flow waiting = {.peer_fd = peer_run(flow, call_honestly, 0)};
    struct call call = call_for(flow.fd), mirrored = call;
    for (int end = 0; end < 2; end++) {
        mirrored.addresses[end] = call.addresses[!end];
        mirrored.ports[end] = call.ports[!end];
    }
    int proof = proof_of(flow.fd), wrong[] = {-1, proof_of(other.fd), MUST(open("/", O_PATH))};
    for (int i = 0; i < COUNT(wrong); i++)
        hear(make_call(call, sizeof call, wrong[i]), 0);
    hear(make_call(mirrored, sizeof call, proof), 0);
    hear(make_call(call, sizeof call - 1, proof), 0);
    hear(make_call((struct call){0}, sizeof call, proof), 0);
    hear(make_call(call, sizeof call, proof), 0);
    peer_run(waiting, hear, 0);
    hear(make_call(call, sizeof call, flow.fd), 0);
    exchange(flow);
}
