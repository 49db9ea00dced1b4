/* What the routing socket says of an Ethernet interface, turned into what it says of IPoIB. */
#include <net/if_arp.h>
#include <stdbool.h>
#include <string.h>

#include <linux/rtnetlink.h>

#include "as_ipoib.h"

static struct rtattr *end_of(struct nlmsghdr *message) {
    return (void *)((char *)message + message->nlmsg_len);
}

static struct rtattr *append(struct nlmsghdr *message, int type, const void *value, size_t size) {
    struct rtattr *added = memset(end_of(message), 0, RTA_SPACE(size));
    *added = (struct rtattr){.rta_len = RTA_LENGTH(size), .rta_type = type};
    memcpy(RTA_DATA(added), value, size);
    message->nlmsg_len += RTA_SPACE(size);
    return added;
}

static void close_nest(struct nlmsghdr *message, struct rtattr *nest) {
    nest->rta_len = (char *)end_of(message) - (char *)nest;
}

static void append_driver(struct nlmsghdr *message, bool is_connected) {
    uint16_t mode = is_connected ? IPOIB_MODE_CONNECTED : IPOIB_MODE_DATAGRAM;
    struct rtattr *info = append(message, IFLA_LINKINFO, "", 0);
    append(message, IFLA_INFO_KIND, "ipoib", sizeof "ipoib");
    struct rtattr *data = append(message, IFLA_INFO_DATA, "", 0);
    append(message, IFLA_IPOIB_MODE, &mode, sizeof mode);
    close_nest(message, data);
    close_nest(message, info);
}

/* `copy` has the header and the fixed part so far. */
static void rewrite_attributes(struct nlmsghdr *original, struct nlmsghdr *copy) {
    bool is_link = original->nlmsg_type == RTM_NEWLINK, is_connected = false;
    int rest = original->nlmsg_len - copy->nlmsg_len;
    for (struct rtattr *each = (void *)((char *)original + copy->nlmsg_len); RTA_OK(each, rest);
         each = RTA_NEXT(each, rest)) {
        int type = each->rta_type & NLA_TYPE_MASK;
        if (is_link ? type == IFLA_ADDRESS || type == IFLA_BROADCAST : type == NDA_LLADDR) {
            uint8_t address[LINK_ADDRESS_BYTES];
            model_link_address(RTA_DATA(each), address);
            append(copy, type, address, sizeof address);
        } else if (is_link && type == IFLA_IFALIAS) {
            is_connected = strcmp(RTA_DATA(each), "connected") == 0;
        } else if (!is_link || type != IFLA_LINKINFO) {
            append(copy, each->rta_type, RTA_DATA(each), RTA_PAYLOAD(each));
        }
    }
    if (is_link) {
        ((struct ifinfomsg *)NLMSG_DATA(copy))->ifi_type = ARPHRD_INFINIBAND;
        append_driver(copy, is_connected);
    }
}

/* The size of the fixed part of a message about `interface`, and 0 for any other. */
static size_t fixed_part_about(int interface, struct nlmsghdr *message) {
    struct ifinfomsg *link = NLMSG_DATA(message);
    struct ndmsg *neighbour = NLMSG_DATA(message);
    if (message->nlmsg_type == RTM_NEWLINK && link->ifi_index == interface)
        return sizeof *link;
    if (message->nlmsg_type == RTM_NEWNEIGH && neighbour->ndm_ifindex == interface)
        return sizeof *neighbour;
    return 0;
}

size_t rewrite_replies(int interface, void *replies, int length, void *rewritten) {
    char *end = rewritten;
    for (struct nlmsghdr *each = replies; NLMSG_OK(each, length); each = NLMSG_NEXT(each, length)) {
        struct nlmsghdr *copy = memcpy(end, each, each->nlmsg_len);
        size_t fixed_part = fixed_part_about(interface, each);
        if (fixed_part) {
            copy->nlmsg_len = NLMSG_LENGTH(fixed_part);
            rewrite_attributes(each, copy);
        }
        end += NLMSG_ALIGN(copy->nlmsg_len);
    }
    return end - (char *)rewritten;
}
