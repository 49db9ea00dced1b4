/* SO_TIMESTAMPING for sends. */
#include "support.h"

SCENARIO(sends_are_stamped, NICS) {
    const int ways[] = {NUMBERED_STAMPS | SOF_TIMESTAMPING_TX_SCHED, PLAIN_STAMPS,
                        PLAIN_STAMPS | SOF_TIMESTAMPING_OPT_CMSG};
    for (int way = 0; way < COUNT(ways); way++)
        for (enum family family = IPV4; family <= DUAL_STACK; family++) {
            struct flow flow = open_datagrams(family, CONNECTED);
            ask_for_send_stamps(flow.fd, ways[way]);
            borrow_by(play_stamped, flow);
            check_send_stamps(flow);
            expect_kernel_carried(0);
        }
}

static void publish(struct flow flow) {
    for (int round = 0; round < BATCH; round++)
        take_stamps(flow.fd, send_stamped(flow.fd));
}

static void take_one(int fd, intptr_t send) { take_stamps(fd, *(struct stamped_send *)send); }

/* No ring has anything for it to receive. */
SCENARIO(publisher_is_woken_by_its_stamps, NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    ask_for_send_stamps(flow.fd, NUMBERED_STAMPS);
    borrow_by(publish, flow);
    int set = set_of(flow.fd, 0);
    for (int way = 0; way < 4; way++) {
        struct stamped_send next = send_stamped(flow.fd);
        take_stamps(flow.fd, next);
        next.id++;
        struct job job = {way % 2 ? wait_in_set : take_one, way % 2 ? set : flow.fd,
                          (intptr_t)&next, 0};
        pthread_t waiter = start_blocked(&job);
        send_stamped(flow.fd);
        join_thread(waiter);
        if (way % 2)
            take_stamps(flow.fd, next);
    }
    expect_kernel_carried(0);
}

SCENARIO(stamps_keep_their_order_and_ids_on_both_paths, NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    ask_for_send_stamps(flow.fd, NUMBERED_STAMPS);
    for (int round = 0; round < 3; round++) {
        borrow_by(publish, flow);
        struct stamped_send sends[160];
        for (int i = 0; i < COUNT(sends); i++) {
            if (i == 5)
                force_give_back(flow.fd, 0);
            sends[i] = send_stamped(flow.fd);
        }
        for (int i = 0; i < COUNT(sends); i++)
            take_stamps(flow.fd, sends[i]);
    }
}

SCENARIO(local_sends_are_stamped_by_the_kernel, LOCAL) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    ask_for_send_stamps(flow.fd, NUMBERED_STAMPS);
    for (int round = 0; round < 20; round++)
        play_stamped(flow);
}

SCENARIO(stamps_show_in_epoll_after_a_give_back, NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    ask_for_send_stamps(flow.fd, NUMBERED_STAMPS);
    int set = set_of(flow.fd, 0);
    borrow_by(publish, flow);
    struct stamped_send send = send_stamped(flow.fd);
    force_give_back(flow.fd, 0);
    wait_in_set(set, 0);
    take_stamps(flow.fd, send);
    note_wait(set, 0);
}
