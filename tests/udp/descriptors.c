/* Giving a flow back, and what dup, close, fork and exec do to a borrowed one. */
#include "support.h"

static void give_back(int fd) {
    set_option(fd, SOL_SOCKET, SO_RCVBUF, 1 << 20);
    force_give_back(fd, 0);
}

SCENARIO(give_back_with_unread_datagrams, LOCAL | NICS | XDP_FOUR_QUEUES | MODEL_IPOIB | DRIVERS) {
    struct flow flow = borrowed_datagrams(IPV4, UNCONNECTED);
    int set = set_of(flow.fd, EPOLLIN);
    deliver(flow, "one");
    peer_sends(flow, "two");
    give_back(flow.fd);
    peer_sends(flow, "three");
    for (int i = 0; i < 3; i++) {
        note_wait(set, PATIENCE_MS);
        SHOW(unread_bytes(flow.fd));
        note_datagram(flow.fd, 0);
    }
    note_wait(set, 0);
    borrow(flow);
}

enum { BURST = 100, GIVE_BACKS = 12 };

SCENARIO(give_back_while_receiving, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, UNCONNECTED);
    for (int round = 0; round < GIVE_BACKS; round++) {
        borrow(flow);
        peer_start(flow, send_numbered, BURST);
        for (int expected = 0, number; expected < BURST; expected++) {
            if (expected == round * round / 2)
                give_back(flow.fd);
            receive_bytes(flow.fd, &number, sizeof number);
            if (number != expected)
                fail("round %d: got datagram %d in place of %d", round, number, expected);
        }
        peer_join();
    }
    trade_words(flow);
}

SCENARIO(give_back_while_sending, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV6, CONNECTED);
    for (int round = 0; round < GIVE_BACKS; round++) {
        borrow(flow);
        peer_start(flow, check_numbered, BURST);
        for (int number = 0; number < BURST; number++) {
            if (number == round * round / 2)
                give_back(flow.fd);
            send_bytes(flow.fd, &number, sizeof number);
        }
        peer_join();
    }
    trade_words(flow);
}

static void *read_in_thread(void *fd) {
    read_once((intptr_t)fd, 0);
    return NULL;
}

SCENARIO(give_back_under_a_blocked_reader, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    pthread_t reader = start_thread(read_in_thread, (void *)(intptr_t)flow.fd);
    sleep_ms(NAP_MS);
    give_back(flow.fd);
    peer_sends(flow, "through the kernel");
    join_thread(reader);
    borrow(flow);
}

SCENARIO(shutdown_of_a_datagram_socket, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "before");
    SHOW(shutdown(flow.fd, SHUT_RDWR));
    await_reason(flow.fd, "^closing$");
    note_readiness(flow.fd);
    read_once(flow.fd, 0);
    read_once(flow.fd, 0);
    SHOW(send(flow.fd, "x", 1, MSG_NOSIGNAL));
}

/* The reader wakes only after the close. */
SCENARIO(shutdown_and_close_end_a_blocked_receive, LOCAL | NICS) {
    take_turns_on(sched_getcpu());
    for (int round = 0; round < 4; round++) {
        struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
        struct address local = local_address(flow.fd);
        struct job reading = {read_once, flow.fd, 0, 0};
        pthread_t reader = start_blocked(&reading);
        MUST(shutdown(flow.fd, SHUT_RDWR));
        MUST(close(flow.fd));
        join_thread(reader);
        MUST(close(bound_socket(local, 0)));
    }
}

static void receive_a_batch(int fd, intptr_t count) {
    static char texts[8][16];
    struct iovec buffers[COUNT(texts)];
    struct mmsghdr batch[COUNT(texts)];
    for (int i = 0; i < count; i++) {
        buffers[i] = (struct iovec){texts[i], sizeof texts[i]};
        batch[i] = (struct mmsghdr){{.msg_iov = &buffers[i], .msg_iovlen = 1}, 99};
    }
    int got = SHOW(recvmmsg(fd, batch, count, 0, NULL));
    for (int i = 0; i < got; i++)
        SHOW(batch[i].msg_len);
}

SCENARIO(shutdown_ends_a_batch_that_has_begun, LOCAL | NICS) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "one");
    struct job reading = {receive_a_batch, flow.fd, 3, 0};
    pthread_t reader = start_blocked(&reading);
    MUST(shutdown(flow.fd, SHUT_RD));
    join_thread(reader);
}

static void trickle(int fd, intptr_t count) {
    for (int i = 0; i < count; i++, sleep_ms(200))
        send_word(fd, (intptr_t) "drop");
}

SCENARIO(each_datagram_of_a_batch_has_the_whole_timeout, LOCAL | XDP) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    set_timeout(flow.fd, SO_RCVTIMEO, 1000);
    borrow(flow);
    peer_start(flow, trickle, 8);
    receive_a_batch(flow.fd, 8);
    peer_join();
}

static void connect_to_port(int fd, intptr_t port) {
    struct address peer = address_of(peer_ip(IPV4), port);
    MUST(connect(fd, &peer.any, peer.length));
}

/* A socket that only sends has no source, and still its holders have to agree on its peer. */
SCENARIO(sender_follows_a_childs_connect, NICS) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    for (int port = 8000; port < 8003; port++) {
        struct flow next = {flow.fd, peer_socket_to(IPV4, port, local_port(flow.fd)).peer_fd};
        borrow_by(play_outward, flow);
        in_child(connect_to_port, flow.fd, port);
        send_word(flow.fd, (intptr_t) "moved");
        peer_hears(next);
        flow = next;
    }
    borrow_by(play_outward, flow);
}

SCENARIO(duplicates_share_the_flow, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    struct flow copy = {SHOW(dup(flow.fd)), flow.peer_fd};
    deliver(flow, "one");
    peer_sends(flow, "two");
    note_datagram(copy.fd, 0);
    MUST(close(flow.fd));
    note_datagram(copy.fd, 0);
    expect_still_borrowed(copy);
}

SCENARIO(reused_number_is_another_socket, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow old = borrowed_datagrams(IPV4, CONNECTED);
    struct flow new = open_datagrams(IPV4, CONNECTED);
    deliver(old, "for the old socket");
    SHOW(dup2(new.fd, old.fd));
    MUST(close(new.fd));
    new.fd = old.fd;
    trade_words(new);
    borrow(new);
}

SCENARIO(sent_just_before_close, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    send_numbered(flow.fd, BURST);
    expect_kernel_carried(0);
    MUST(close(flow.fd));
    peer_run(flow, check_numbered, BURST);
}

SCENARIO(child_leaves_the_socket_alone, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    deliver(flow, "before the fork");
    in_child(close_socket, flow.fd, 0);
    note_datagram(flow.fd, 0);
    expect_still_borrowed(flow);
}

SCENARIO(parent_and_child_take_turns, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    in_child(send_word, flow.fd, (intptr_t) "from the child");
    peer_hears(flow);
    borrow(flow);
    peer_sends_later(flow, "for the child");
    in_child(note_datagram, flow.fd, 0);
    peer_join();
    trade_words(flow);
    borrow(flow);
}

SCENARIO(child_takes_over, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    int ends[2];
    MUST(pipe(ends));
    pid_t child = MUST(fork());
    if (child == 0) {
        REQUIRE(read(ends[0], &(char){0}, 1) == 1);
        note_datagram(flow.fd, 0);
        send_word(flow.fd, (intptr_t) "answer");
        exit(0);
    }
    MUST(close(flow.fd));
    peer_sends(flow, "for the heir");
    MUST(write(ends[1], "x", 1));
    await_child(child);
    peer_hears(flow);
}

static void read_in_plain_program(int fd) {
    MUST(dup2(fd, STDIN_FILENO));
    MUST(unsetenv("LD_PRELOAD"));
    MUST(execlp("timeout", "timeout", "10", "head", "-n1", NULL));
}

SCENARIO(exec_without_the_shim, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = borrowed_datagrams(IPV4, CONNECTED);
    pid_t child = MUST(fork());
    if (child == 0)
        read_in_plain_program(flow.fd);
    int status;
    /* What the ring has taken before the exec cannot reach a program without the shim. */
    UNTIL(waitpid(child, &status, WNOHANG) == child)
    peer_sends(flow, "for head\n");
    SHOW(status);
}

static void exit_with_a_datagram_unread(int fd, intptr_t flow) {
    borrow(*(struct flow *)flow);
    deliver(*(struct flow *)flow, "left behind");
    REQUIRE(has_input_within(fd, 0));
    exit(0);
}

SCENARIO(exit_leaves_unread_datagrams_to_the_parent, LOCAL | NICS | XDP_FOUR_QUEUES) {
    struct flow flow = open_datagrams(IPV4, CONNECTED);
    in_child(exit_with_a_datagram_unread, flow.fd, (intptr_t)&flow);
    note_datagram(flow.fd, 0);
}
