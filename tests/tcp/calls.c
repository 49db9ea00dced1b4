/* Every form of receive and send stays on the ring. */
#include "../support/scenario.h"

#include <sys/sendfile.h>

ssize_t __read_chk(int fd, void *buffer, size_t length, size_t room);
ssize_t __recv_chk(int fd, void *buffer, size_t length, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *buffer, size_t length, size_t room, int flags,
                       struct sockaddr *from, socklen_t *from_length);

static char text[64];
/* Together, the first five bytes of `text`. */
static struct iovec into[] = {{text, 2}, {text + 2, 0}, {text + 2, 3}};
static struct iovec from[] = {{"ab", 2}, {"", 0}, {"cde", 3}};
static const char alphabet[] = "abcdefghijklmnopqrstuvwxyz0123456789";

SCENARIO(receive_forms, LOOPBACK | NICS | RDMA) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, alphabet);
    SHOW_READ(read(flow.fd, text, 3), text);
    SHOW_READ(readv(flow.fd, into, 3), text);
    SHOW_READ(recv(flow.fd, text, 3, 0), text);
    SHOW_READ(recvfrom(flow.fd, text, 3, 0, NULL, NULL), text);
    SHOW_READ(recvmsg(flow.fd, &(struct msghdr){.msg_iov = into, .msg_iovlen = 3}, 0), text);
    SHOW_READ(preadv2(flow.fd, into, 3, -1, 0), text);
    SHOW_READ(preadv64v2(flow.fd, into, 3, -1, 0), text);
    SHOW_READ(read(flow.fd, text, sizeof text), text);
    expect_on_ring(flow);
}

SCENARIO(checked_receive_forms, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "abcdefghi");
    SHOW_READ(__read_chk(flow.fd, text, 3, sizeof text), text);
    SHOW_READ(__recv_chk(flow.fd, text, 3, sizeof text, MSG_PEEK), text);
    SHOW_READ(__recv_chk(flow.fd, text, 3, sizeof text, 0), text);
    SHOW_READ(__recvfrom_chk(flow.fd, text, 3, sizeof text, 0, NULL, NULL), text);
    expect_on_ring(flow);
}

SCENARIO(receives_report_no_address_and_no_control_data, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char control[64];
    struct msghdr message = {&address, sizeof address, into, 3, control, sizeof control, -1};
    peer_sends(flow, "abcdefghi");
    SHOW_READ(recvfrom(flow.fd, text, 2, 0, (struct sockaddr *)&address, &length), text);
    SHOW(length);
    length = 1;
    SHOW_READ(recvfrom(flow.fd, text, 2, 0, (struct sockaddr *)&address, &length), text);
    SHOW(length);
    SHOW_READ(recvmsg(flow.fd, &message, 0), text);
    SHOW(message.msg_namelen);
    SHOW(message.msg_controllen);
    SHOW(message.msg_flags);
    expect_on_ring(flow);
}

SCENARIO(send_forms, LOOPBACK | NICS | RDMA_THREADS) {
    struct flow flow = borrowed_flow();
    struct sockaddr_in ignored = {AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}, {0}};
    SHOW(write(flow.fd, "write", 5));
    SHOW(writev(flow.fd, from, 3));
    SHOW(send(flow.fd, "send ", 5, MSG_NOSIGNAL));
    SHOW(send(flow.fd, "more ", 5, MSG_MORE));
    SHOW(send(flow.fd, "eor  ", 5, MSG_EOR | MSG_DONTWAIT));
    SHOW(sendto(flow.fd, "to   ", 5, 0, NULL, 0));
    SHOW(sendto(flow.fd, "there", 5, 0, (struct sockaddr *)&ignored, sizeof ignored));
    SHOW(sendmsg(flow.fd, &(struct msghdr){.msg_iov = from, .msg_iovlen = 3}, 0));
    SHOW(pwritev2(flow.fd, from, 3, -1, 0));
    SHOW(pwritev64v2(flow.fd, from, 3, -1, 0));
    peer_receives(flow, 50);
    expect_on_ring(flow);
}

static struct mmsghdr *messages_over(struct iovec *pieces) {
    static struct mmsghdr messages[3];
    for (int i = 0; i < COUNT(messages); i++)
        messages[i] = (struct mmsghdr){{.msg_iov = &pieces[i], .msg_iovlen = 1}, 99};
    return messages;
}

static void note_lengths(const struct mmsghdr *messages) {
    note("lengths %u %u %u", messages[0].msg_len, messages[1].msg_len, messages[2].msg_len);
}

SCENARIO(several_messages_in_one_call, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct mmsghdr *messages = messages_over(from);
    SHOW(sendmmsg(flow.fd, messages, 3, 0));
    note_lengths(messages);
    peer_receives(flow, 5);

    struct iovec thirds[] = {{text, 4}, {text + 4, 4}, {text + 8, 4}};
    peer_sends(flow, "0123456789");
    SHOW(recvmmsg(flow.fd, messages_over(thirds), 3, 0, NULL));
    note_lengths(messages);
    peer_sends_later(flow, "abcde");
    SHOW(recvmmsg(flow.fd, messages_over(thirds), 3, MSG_WAITFORONE, NULL));
    peer_join();
    note_lengths(messages);
    note("%s", text);
    SHOW(recvmmsg(flow.fd, messages_over(thirds), 3, MSG_DONTWAIT, NULL));
    expect_on_ring(flow);
}

SCENARIO(receives_through_syscall, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct mmsghdr message = {{.msg_iov = into, .msg_iovlen = 3}, 0};
    peer_sends(flow, alphabet);
    SHOW_READ(syscall(SYS_read, flow.fd, text, 3), text);
    SHOW_READ(syscall(SYS_readv, flow.fd, into, 3), text);
    SHOW_READ(syscall(SYS_recvfrom, flow.fd, text, 3, 0, NULL, NULL), text);
    SHOW_READ(syscall(SYS_recvmsg, flow.fd, &message.msg_hdr, 0), text);
    SHOW_READ(syscall(SYS_preadv2, flow.fd, into, 3, -1L, -1L, 0), text);
    SHOW(syscall(SYS_recvmmsg, flow.fd, &message, 1, 0, NULL));
    SHOW_READ(message.msg_len, text);
    SHOW_READ(syscall(SYS_read, flow.fd, text, sizeof text), text);
    SHOW(syscall(SYS_recvfrom, flow.fd, text, 3, MSG_DONTWAIT, NULL, NULL));
    expect_on_ring(flow);
}

SCENARIO(sends_through_syscall, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    struct mmsghdr message = {{.msg_iov = from, .msg_iovlen = 3}, 0};
    SHOW(syscall(SYS_write, flow.fd, "write", 5));
    SHOW(syscall(SYS_writev, flow.fd, from, 3));
    SHOW(syscall(SYS_sendto, flow.fd, "to   ", 5, 0, NULL, 0));
    SHOW(syscall(SYS_sendmsg, flow.fd, &message.msg_hdr, 0));
    SHOW(syscall(SYS_sendmmsg, flow.fd, &message, 1, 0));
    SHOW(syscall(SYS_pwritev2, flow.fd, from, 3, -1L, -1L, 0));
    peer_receives(flow, 30);
    SHOW(syscall(SYS_sendfile, flow.fd, pattern_file(1000), NULL, 1000));
    peer_run(flow, receive_pattern, 1000);
    expect_on_ring(flow);
}

SCENARIO(sendfile_forms, LOOPBACK | NICS | RDMA) {
    struct flow flow = borrowed_flow();
    int file = pattern_file(IN_FLIGHT);
    SHOW(sendfile(flow.fd, file, NULL, 10000));
    off_t offset = 10000;
    SHOW(sendfile(flow.fd, file, &offset, 10000));
    off64_t long_offset = offset;
    SHOW(sendfile64(flow.fd, file, &long_offset, 1 << 20));
    SHOW(long_offset);
    SHOW(sendfile64(flow.fd, file, &long_offset, 1));
    SHOW(sendfile(flow.fd, file, NULL, 0));
    SHOW(lseek(file, 0, SEEK_CUR));
    peer_run(flow, receive_pattern, IN_FLIGHT);
    expect_on_ring(flow);
}

SCENARIO(sendfile_from_a_disk, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int file = MUST(open(getenv("TMPDIR") ?: "/tmp", O_TMPFILE | O_RDWR, 0600));
    enum { LENGTH = 3 * IN_FLIGHT };
    static unsigned char bytes[LENGTH];
    fill_pattern(bytes, LENGTH, 0);
    REQUIRE(pwrite(file, bytes, LENGTH, 0) == LENGTH);
    MUST(fdatasync(file));
    REQUIRE(posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0);
    peer_start(flow, receive_pattern, LENGTH);
    SHOW(sendfile(flow.fd, file, NULL, 2 * LENGTH));
    SHOW(lseek(file, 0, SEEK_CUR));
    peer_join();
    expect_on_ring(flow);
}

SCENARIO(zero_length_calls, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    SHOW(write(flow.fd, "", 0));
    SHOW(send(flow.fd, NULL, 0, 0));
    SHOW(writev(flow.fd, from, 0));
    SHOW(sendmsg(flow.fd, &(struct msghdr){0}, 0));
    SHOW(read(flow.fd, text, 0));
    SHOW(readv(flow.fd, into, 0));
    SHOW(recv(flow.fd, text, 0, MSG_DONTWAIT));
    peer_sends(flow, "kept");
    SHOW(read(flow.fd, text, 0));
    SHOW(recv(flow.fd, text, 0, 0));
    SHOW(recvmsg(flow.fd, &(struct msghdr){0}, 0));
    read_once(flow.fd, 0);
    expect_on_ring(flow);
}

SCENARIO(most_iovecs, LOOPBACK | NICS) {
    enum { MOST = 1024, EACH = 7 };
    static unsigned char bytes[MOST * EACH];
    static struct iovec pieces[MOST];
    for (int i = 0; i < MOST; i++)
        pieces[i] = (struct iovec){bytes + i * EACH, EACH};
    struct flow flow = borrowed_flow();
    fill_pattern(bytes, sizeof bytes, 0);
    SHOW(writev(flow.fd, pieces, MOST));
    peer_run(flow, receive_pattern, sizeof bytes);
    memset(bytes, 0, sizeof bytes);
    peer_sends_pattern(flow, sizeof bytes);
    SHOW(readv(flow.fd, pieces, MOST));
    SHOW(is_pattern(bytes, sizeof bytes, 0));
    expect_on_ring(flow);
}

enum { LONGEST_MESSAGE = 3000, MESSAGES = 400 };

static int length_of_message(int number) { return 1 + number * 977 % LONGEST_MESSAGE; }

static void echo_messages(int fd, intptr_t unused UNUSED) {
    char bytes[LONGEST_MESSAGE];
    for (int i = 0; i < MESSAGES; i++) {
        int length = length_of_message(i);
        REQUIRE(recv(fd, bytes, length, MSG_WAITALL) == length);
        REQUIRE(write(fd, bytes, length) == length);
    }
}

/* Cuts them in three, of which any may be empty, with an empty buffer at no address between. */
static struct msghdr *in_pieces(unsigned char *bytes, int length, int seed) {
    static struct iovec pieces[4];
    static struct msghdr message;
    int first = length * (seed % 5) / 4, second = (length - first) * (seed % 3) / 2;
    pieces[0] = (struct iovec){bytes, first};
    pieces[2] = (struct iovec){bytes + first, second};
    pieces[3] = (struct iovec){bytes + first + second, length - first - second};
    message = (struct msghdr){.msg_iov = pieces, .msg_iovlen = COUNT(pieces), .msg_flags = -1};
    return &message;
}

/* They pass the end of every queue. */
SCENARIO(uneven_iovecs_keep_the_stream, LOOPBACK | NICS) {
    unsigned char bytes[LONGEST_MESSAGE];
    struct flow flow = borrowed_flow();
    peer_start(flow, echo_messages, 0);
    for (int i = 0; i < MESSAGES; i++) {
        int length = length_of_message(i);
        fill_pattern(bytes, length, i);
        struct msghdr *message = in_pieces(bytes, length, i);
        REQUIRE((i % 2 ? writev(flow.fd, message->msg_iov, message->msg_iovlen)
                       : sendmsg(flow.fd, message, 0)) == length);
        memset(bytes, 0, sizeof bytes);
        for (int done = 0; done < length;) {
            message = in_pieces(bytes + done, sizeof bytes - done, i / 4);
            done += MUST(i % 4 < 2 ? readv(flow.fd, message->msg_iov, message->msg_iovlen)
                                   : recvmsg(flow.fd, message, 0));
            REQUIRE(i % 4 < 2 || message->msg_flags == 0);
        }
        REQUIRE(is_pattern(bytes, length, i));
    }
    peer_join();
    expect_on_ring(flow);
}

/* These may give the flow back. */
SCENARIO(invalid_calls_fail_and_move_nothing, LOOPBACK | NICS) {
    static struct iovec too_many[1025];
    struct msghdr message = {.msg_iov = too_many, .msg_iovlen = COUNT(too_many)};
    struct flow flow = loaded_flow();
    SHOW(readv(flow.fd, too_many, COUNT(too_many)));
    SHOW(writev(flow.fd, too_many, COUNT(too_many)));
    SHOW(recvmsg(flow.fd, &message, 0));
    SHOW(sendmsg(flow.fd, &message, 0));
    SHOW(writev(flow.fd, &(struct iovec){text, -1}, 1));
    SHOW(pread(flow.fd, text, 1, 0));
    SHOW(preadv2(flow.fd, into, 3, 0, 0));
    SHOW(pwritev2(flow.fd, from, 3, 0, 0));
    SHOW(sendfile(flow.fd, -1, NULL, 1));
    SHOW(recv(flow.fd, text, 1, MSG_ERRQUEUE));
    SHOW(shutdown(flow.fd, 7));
    unload(flow);
}
