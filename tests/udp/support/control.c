/* Builds control messages, and notes those that arrive. */
#include "../support.h"

void add_control(struct control *control, int level, int type, const void *value, size_t length) {
    struct cmsghdr *header = (struct cmsghdr *)(control->bytes + control->length);
    control->length += CMSG_SPACE(length);
    REQUIRE(control->length <= sizeof control->bytes);
    *header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(length), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(header), value, length);
}

ssize_t send_with(int fd, const char *text, struct control *control) {
    struct address to = aim_of(fd);
    struct msghdr message = {.msg_name = to.length ? &to : NULL,
                             .msg_namelen = to.length,
                             .msg_iov = &(struct iovec){(char *)text, strlen(text)},
                             .msg_iovlen = 1,
                             .msg_control = control->bytes,
                             .msg_controllen = control->length};
    return sendmsg(fd, &message, 0);
}

void note_control(int fd, intptr_t capacity) {
    char text[64];
    struct control control;
    struct msghdr message = {.msg_iov = &(struct iovec){text, sizeof text},
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = capacity};
    await_events(fd, POLLIN);
    int length = MUST(recvmsg(fd, &message, 0));
    note("\"%.*s\", flags %#x, %zu of %ld control bytes", length, text, message.msg_flags,
         message.msg_controllen, (long)capacity);
    for (struct cmsghdr *item = CMSG_FIRSTHDR(&message); item; item = CMSG_NXTHDR(&message, item)) {
        char hex[2 * sizeof control.bytes + 1] = "";
        for (size_t i = 0; i < item->cmsg_len - CMSG_LEN(0); i++)
            sprintf(hex + 2 * i, "%02x", CMSG_DATA(item)[i]);
        note("  level %d, type %d: %s", item->cmsg_level, item->cmsg_type, hex);
    }
}
