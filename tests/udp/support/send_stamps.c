/* Timestamps of sends, on a socket of either kind. */
#include "../support.h"

#include <linux/errqueue.h>
#include <linux/net_tstamp.h>

/* Of the one socket that is being stamped. */
static struct {
    int flags;
    bool is_stream;
    /* The datagrams or bytes that it has sent. */
    uint32_t sent;
} stamped;

void ask_for_send_stamps(int fd, int flags) {
    set_option(fd, SOL_SOCKET, SO_TIMESTAMPING, flags | SOF_TIMESTAMPING_SOFTWARE);
    stamped = (typeof(stamped)){flags, get_option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM, 0};
}

static long nanoseconds(struct timespec time) { return time.tv_sec * 1000000000 + time.tv_nsec; }

static long time_of_day(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return nanoseconds(now);
}

struct stamped_send send_stamped(int fd) {
    long began = time_of_day();
    REQUIRE(send(fd, "order", 5, 0) == 5);
    stamped.sent += stamped.is_stream ? 5 : 1;
    return (struct stamped_send){stamped.flags & SOF_TIMESTAMPING_OPT_ID ? stamped.sent - 1 : 0,
                                 began};
}

/* Gives a text that describes all but its id and time. */
static const char *take_stamp(int fd, struct stamped_send send, unsigned milestone) {
    static char text[200];
    char frame[200];
    struct control control;
    struct address name;
    struct msghdr message = {&name,
                             sizeof name.storage,
                             &(struct iovec){frame, sizeof frame},
                             1,
                             &control,
                             sizeof control.bytes,
                             0};
    await_events(fd, 0);
    long length = MUST(recvmsg(fd, &message, MSG_ERRQUEUE));
    struct cmsghdr *times = CMSG_FIRSTHDR(&message), *report = CMSG_NXTHDR(&message, times);
    REQUIRE(times->cmsg_type == SCM_TIMESTAMPING && report && !CMSG_NXTHDR(&message, report));
    long time = nanoseconds(*(struct timespec *)CMSG_DATA(times));
    struct sock_extended_err *error = (void *)CMSG_DATA(report);
    if (error->ee_data != send.id || error->ee_info != milestone)
        fail("stamp %u of %u, for %u of %u", error->ee_info, error->ee_data, milestone, send.id);
    /* An acknowledgement's time comes by way of a second clock. */
    long slack = milestone == SCM_TSTAMP_ACK ? 1000000 : 0;
    REQUIRE(time >= send.began - slack && time <= time_of_day());
    REQUIRE(length == 0 || !memcmp(frame + length - 5, "order", 5));
    struct sockaddr *source = SO_EE_OFFENDER(error);
    snprintf(text, sizeof text, "%ld bytes, flags %x, name %d, %d/%d of %zu: error %u/%u from %s",
             length, message.msg_flags, message.msg_namelen, report->cmsg_level, report->cmsg_type,
             report->cmsg_len, error->ee_errno, error->ee_origin,
             source->sa_family ? address_text(source) : "nowhere");
    return text;
}

const char *take_stamps(int fd, struct stamped_send send) {
    const char *text = "";
    if (stamped.flags & SOF_TIMESTAMPING_TX_SCHED)
        text = take_stamp(fd, send, SCM_TSTAMP_SCHED);
    if (stamped.flags & SOF_TIMESTAMPING_TX_SOFTWARE)
        text = take_stamp(fd, send, SCM_TSTAMP_SND);
    if (stamped.flags & SOF_TIMESTAMPING_TX_ACK)
        text = take_stamp(fd, send, SCM_TSTAMP_ACK);
    return text;
}

static void answer_order(int fd, intptr_t unused UNUSED) {
    char order[5];
    REQUIRE(recv(fd, order, sizeof order, MSG_WAITALL) == 5 && send(fd, "y", 1, 0) == 1);
}

/* It blocks while the stamps lie unread. */
static void take_answer(struct flow flow) {
    peer_start(flow, answer_order, 0);
    REQUIRE(recv(flow.fd, &(char){0}, 1, 0) == 1);
    peer_join();
}

void play_stamped(struct flow flow) {
    for (int round = 0; round < BATCH; round++) {
        struct stamped_send send = send_stamped(flow.fd);
        take_answer(flow);
        take_stamps(flow.fd, send);
    }
}

static void wait_for_error(int fd, intptr_t unused UNUSED) { await_events(fd, 0); }

void check_send_stamps(struct flow flow) {
    struct stamped_send send = send_stamped(flow.fd);
    take_answer(flow);
    note_readiness(flow.fd);
    SHOW(get_option(flow.fd, SOL_SOCKET, SO_ERROR));
    note("%s", take_stamps(flow.fd, send));
    note_readiness(flow.fd);
    SHOW(recv(flow.fd, NULL, 0, MSG_ERRQUEUE));

    int set = set_of(flow.fd, EPOLLET);
    for (int way = 0; way < 4; way++) {
        struct job job = {way % 2 ? wait_in_set : wait_for_error, way % 2 ? set : flow.fd, 0, 0};
        pthread_t waiter = start_blocked(&job);
        send = send_stamped(flow.fd);
        join_thread(waiter);
        take_answer(flow);
        take_stamps(flow.fd, send);
        note_wait(set, 0);
    }
    /* A read that leaves a stamp is an edge too. */
    struct stamped_send first = send_stamped(flow.fd);
    take_answer(flow);
    send = send_stamped(flow.fd);
    take_answer(flow);
    note_wait(set, 0);
    take_stamps(flow.fd, first);
    note_wait(set, 0);
    take_stamps(flow.fd, send);
    MUST(close(set));
}
