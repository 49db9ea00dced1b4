#include "netlink.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>

enum { REPLY_BYTES = 32768, IFF_CARRIER = 1 << 16 /* IFF_LOWER_UP, which glibc lacks */ };

struct request {
    struct nlmsghdr header;
    char payload[128];
};

static struct request request_of(int type, int flags, const void *body, size_t size) {
    struct request request = {.header = {.nlmsg_len = NLMSG_LENGTH(size),
                                         .nlmsg_type = type,
                                         .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | flags}};
    memcpy(request.payload, body, size);
    return request;
}

static void append(struct request *request, int type, const void *value, size_t size) {
    struct rtattr attribute = {.rta_len = RTA_LENGTH(size), .rta_type = type};
    char *end = (char *)request + request->header.nlmsg_len;
    memcpy(end, &attribute, sizeof attribute);
    memcpy(end + sizeof attribute, value, size);
    request->header.nlmsg_len += RTA_SPACE(size);
}

static int open_route_socket(void) {
    return moved_high(SYSCALL(socket, AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
}

static struct rtattr *find(struct rtattr *attribute, int length, int type) {
    for (; RTA_OK(attribute, length); attribute = RTA_NEXT(attribute, length))
        if ((attribute->rta_type & NLA_TYPE_MASK) == type)
            return attribute;
    return NULL;
}

static void note_upper(struct link *link, int index) {
    if (link->upper_count < MAX_UPPERS)
        link->upper_indexes[link->upper_count++] = index;
}

/* Takes from one link's description what concerns `link`: itself, or a device on top of it. */
static void note_link(struct nlmsghdr *message, void *subject) {
    struct link *link = subject;
    struct ifinfomsg *info = NLMSG_DATA(message);
    struct rtattr *address = find(IFLA_RTA(info), IFLA_PAYLOAD(message), IFLA_ADDRESS);
    struct rtattr *parent = find(IFLA_RTA(info), IFLA_PAYLOAD(message), IFLA_LINK);
    struct rtattr *master = find(IFLA_RTA(info), IFLA_PAYLOAD(message), IFLA_MASTER);
    struct rtattr *details = find(IFLA_RTA(info), IFLA_PAYLOAD(message), IFLA_LINKINFO);
    struct rtattr *kind =
        details ? find(RTA_DATA(details), RTA_PAYLOAD(details), IFLA_INFO_KIND) : NULL;

    if (info->ifi_index == link->index && address) {
        /* Not IFF_RUNNING, which follows the carrier by up to a second. */
        link->is_running = info->ifi_flags & IFF_CARRIER;
        memcpy(link->address, RTA_DATA(address), ETH_ALEN);
        if (master)
            note_upper(link, *(int *)RTA_DATA(master));
    } else if (kind && strcmp(RTA_DATA(kind), "veth") != 0 && parent &&
               *(int *)RTA_DATA(parent) == link->index) {
        note_upper(link, info->ifi_index);
    }
}

static void note_neighbour(struct nlmsghdr *message, void *mac) {
    struct rtattr *first = (void *)((char *)NLMSG_DATA(message) + sizeof(struct ndmsg));
    struct rtattr *address = find(first, NLMSG_PAYLOAD(message, sizeof(struct ndmsg)), NDA_LLADDR);
    if (address)
        memcpy(mac, RTA_DATA(address), ETH_ALEN);
}

typedef void note_reply(struct nlmsghdr *message, void *subject);

static int read_replies(int fd, struct nlmsghdr *buffer, note_reply *note, void *subject) {
    for (;;) {
        long length = SYSCALL(read, fd, buffer, REPLY_BYTES);
        if (length < 0)
            return length;
        for (struct nlmsghdr *reply = buffer; NLMSG_OK(reply, length);
             reply = NLMSG_NEXT(reply, length)) {
            if (reply->nlmsg_type == NLMSG_ERROR || reply->nlmsg_type == NLMSG_DONE)
                return *(int *)NLMSG_DATA(reply);
            if (note)
                note(reply, subject);
        }
    }
}

static int ask(const struct request *request, note_reply *note, void *subject) {
    int fd = open_route_socket();
    if (fd < 0)
        return fd;
    /* The real ibv_get_async_event does not allocate. */
    struct nlmsghdr buffer[REPLY_BYTES / sizeof(struct nlmsghdr)];
    int result = SYSCALL(write, fd, request, request->header.nlmsg_len);
    if (result >= 0)
        result = read_replies(fd, buffer, note, subject);
    SYSCALL(close, fd);
    return result;
}

int interface_index(const char *name) {
    struct ifreq query = {0};
    strncpy(query.ifr_name, name, IFNAMSIZ - 1);
    int fd = open_route_socket();
    if (fd < 0)
        return fd;
    int result = SYSCALL(ioctl, fd, SIOCGIFINDEX, &query);
    SYSCALL(close, fd);
    return result < 0 ? result : query.ifr_ifindex;
}

int describe_link(int index, struct link *link) {
    *link = (struct link){.index = index};
    struct ifinfomsg every = {0};
    struct request request = request_of(RTM_GETLINK, NLM_F_DUMP, &every, sizeof every);
    return ask(&request, note_link, link);
}

int find_neighbour(int index, int family, const void *address, uint8_t *mac) {
    struct ndmsg wanted = {.ndm_family = family, .ndm_ifindex = index};
    struct request request = request_of(RTM_GETNEIGH, 0, &wanted, sizeof wanted);
    append(&request, NDA_DST, address, family == AF_INET ? 4 : 16);
    return ask(&request, note_neighbour, mac);
}

int bring_link_up(int index, uint32_t mtu, uint32_t queue_length) {
    struct ifinfomsg up = {.ifi_index = index, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
    struct request request = request_of(RTM_SETLINK, 0, &up, sizeof up);
    append(&request, IFLA_MTU, &mtu, sizeof mtu);
    append(&request, IFLA_TXQLEN, &queue_length, sizeof queue_length);
    return ask(&request, NULL, NULL);
}

int open_link_monitor(void) {
    struct sockaddr_nl links = {.nl_family = AF_NETLINK, .nl_groups = RTMGRP_LINK};
    int fd = open_route_socket();
    if (fd >= 0)
        must(SYSCALL(bind, fd, &links, sizeof links), "listen for link changes");
    return fd;
}

void discard_link_changes(int monitor) {
    long result;
    do
        result = SYSCALL(recvfrom, monitor, NULL, 0, MSG_DONTWAIT);
    while (result >= 0 || result == -ENOBUFS);
}

static struct request filter_request(int type, int flags, int index, uint32_t rank,
                                     uint32_t handle) {
    struct tcmsg filter = {.tcm_ifindex = index,
                           .tcm_handle = handle,
                           .tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS),
                           .tcm_info = TC_H_MAKE(rank << 16, htons(ETH_P_ALL))};
    struct request request = request_of(type, flags, &filter, sizeof filter);
    append(&request, TCA_KIND, "bpf", sizeof "bpf");
    return request;
}

int add_ingress_filter(int index, uint32_t rank, uint32_t handle, int program) {
    struct tcmsg qdisc = {
        .tcm_ifindex = index, .tcm_handle = TC_H_MAJ(TC_H_CLSACT), .tcm_parent = TC_H_CLSACT};
    struct request request =
        request_of(RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &qdisc, sizeof qdisc);
    append(&request, TCA_KIND, "clsact", sizeof "clsact");
    int result = ask(&request, NULL, NULL);
    if (result < 0 && result != -EEXIST)
        return result;

    struct {
        struct rtattr attribute;
        uint32_t value;
    } options[] = {{{sizeof *options, TCA_BPF_FD}, program},
                   {{sizeof *options, TCA_BPF_FLAGS}, TCA_BPF_FLAG_ACT_DIRECT}};
    request = filter_request(RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_EXCL, index, rank, handle);
    append(&request, TCA_OPTIONS, options, sizeof options);
    return ask(&request, NULL, NULL);
}

int remove_ingress_filter(int index, uint32_t rank, uint32_t handle) {
    struct request request = filter_request(RTM_DELTFILTER, 0, index, rank, handle);
    return ask(&request, NULL, NULL);
}
