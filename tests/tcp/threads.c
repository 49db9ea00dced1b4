/* Several threads on one socket. */
#include "../support/scenario.h"

#include <sys/sendfile.h>

enum { THREADS = 4, RECORDS = 200, RECORD_SIZE = 40 };

static struct flow flow;

static void *send_records(void *thread) {
    unsigned char record[RECORD_SIZE];
    for (int number = 0; number < RECORDS; number++) {
        memset(record, (intptr_t)thread, sizeof record);
        record[1] = number;
        REQUIRE(write(flow.fd, record, sizeof record) == sizeof record);
    }
    return NULL;
}

static void receive_records(int fd, intptr_t unused UNUSED) {
    int next[THREADS] = {0};
    for (int i = 0; i < THREADS * RECORDS; i++) {
        unsigned char record[RECORD_SIZE];
        REQUIRE(recv(fd, record, sizeof record, MSG_WAITALL) == sizeof record);
        REQUIRE(record[0] < THREADS && record[1] == next[record[0]]++);
        for (int at = 2; at < RECORD_SIZE; at++)
            REQUIRE(record[at] == record[0]);
    }
    note("every record is whole and in order");
}

static long sum_of_threads(void *(*run)(void *)) {
    pthread_t threads[THREADS];
    long sum = 0;
    for (intptr_t i = 0; i < THREADS; i++)
        threads[i] = start_thread(run, (void *)i);
    for (int i = 0; i < THREADS; i++)
        sum += (intptr_t)join_thread(threads[i]);
    return sum;
}

SCENARIO(small_writes_never_interleave, LOOPBACK | NICS) {
    flow = borrowed_flow();
    peer_start(flow, receive_records, 0);
    sum_of_threads(send_records);
    peer_join();
    expect_on_ring(flow);
}

static void *add_bytes(void *unused UNUSED) {
    intptr_t sum = 0;
    for (int i = 0; i < RECORDS; i++) {
        unsigned char byte;
        REQUIRE(read(flow.fd, &byte, 1) == 1);
        sum += byte;
    }
    return (void *)sum;
}

static void send_bytes_later(int fd, intptr_t count) {
    sleep_ms(NAP_MS);
    for (int i = 0; i < count; i++)
        MUST(write(fd, &(char){i}, 1));
}

SCENARIO(readers_get_each_byte_once, LOOPBACK | NICS) {
    flow = borrowed_flow();
    peer_start(flow, send_bytes_later, THREADS * RECORDS);
    SHOW(sum_of_threads(add_bytes));
    peer_join();
    expect_on_ring(flow);
}

static void *read_a_byte(void *fd) {
    char byte = 0;
    MUST(read((intptr_t)fd, &byte, 1));
    return (void *)(intptr_t)byte;
}

static pthread_t blocked_reader(int fd) {
    pthread_t reader = start_thread(read_a_byte, (void *)(intptr_t)fd);
    sleep_ms(NAP_MS);
    return reader;
}

SCENARIO(write_while_another_thread_reads, LOOPBACK | NICS) {
    flow = borrowed_flow();
    pthread_t reader = blocked_reader(flow.fd);
    send_text(flow.fd, (intptr_t) "ask");
    peer_receives(flow, 3);
    peer_sends(flow, "A");
    SHOW(join_thread(reader));
    expect_on_ring(flow);
}

SCENARIO(sleepers_on_separate_flows_wake_separately, LOOPBACK | NICS) {
    struct flow flows[THREADS];
    pthread_t readers[THREADS];
    for (int i = 0; i < THREADS; i++)
        flows[i] = borrowed_flow();
    for (int i = 0; i < THREADS; i++)
        readers[i] = blocked_reader(flows[i].fd);
    for (int i = THREADS - 1; i >= 0; i--) {
        peer_sends(flows[i], &"ABCD"[i]);
        SHOW(join_thread(readers[i]));
    }
    expect_no_segments();
}

SCENARIO(shutdown_wakes_a_blocked_reader, LOOPBACK | NICS) {
    flow = borrowed_flow();
    pthread_t reader = blocked_reader(flow.fd);
    shut_down(flow.fd, SHUT_RD);
    SHOW(join_thread(reader));
}

SCENARIO(give_back_under_a_blocked_reader, LOOPBACK | NICS) {
    flow = borrowed_flow();
    pthread_t reader = blocked_reader(flow.fd);
    force_give_back(flow.fd, 0);
    peer_sends(flow, "A");
    SHOW(join_thread(reader));
    exchange(flow);
}

static void note_cleanup(void *unused UNUSED) { note("the cleanup handler ran"); }

static void *wait_for_ever(void *wait) {
    pthread_cleanup_push(note_cleanup, NULL);
    ((task *)wait)(flow.fd, 0);
    pthread_cleanup_pop(false);
    return NULL;
}

static void check_cancel(task *wait) {
    flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "unread");
    pthread_t waiter = start_thread(wait_for_ever, wait);
    sleep_ms(NAP_MS);
    REQUIRE(pthread_cancel(waiter) == 0);
    SHOW(join_thread(waiter) == PTHREAD_CANCELED);
    peer_receives(flow, 6);
    peer_sends_later(flow, "still usable");
    wait(flow.fd, 0);
    peer_join();
    close_socket(flow.fd, 0);
    peer_run(flow, read_once, 0);
}

static void wait_in_epoll(int fd, intptr_t unused UNUSED) { note_wait(set_of(fd, EPOLLIN), -1); }

SCENARIO(cancel_in_read, LOOPBACK | NICS | RDMA) { check_cancel(read_once); }

SCENARIO(cancel_in_poll, LOOPBACK | NICS) { check_cancel(wait_in_poll); }

SCENARIO(cancel_in_epoll_wait, LOOPBACK | NICS) { check_cancel(wait_in_epoll); }

static void read_through_syscall(int fd, intptr_t unused UNUSED) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    syscall(SYS_read, fd, &(char){0}, 1);
}

SCENARIO(cancel_in_a_call_that_is_no_cancellation_point, LOCAL) {
    int silent[2];
    MUST(pipe(silent));
    int fds[] = {silent[0], open_flow().fd, borrowed_flow().fd};
    for (int i = 0; i < COUNT(fds); i++) {
        pthread_t reader = start_blocked(&(struct job){read_through_syscall, fds[i], 0, 0});
        REQUIRE(pthread_cancel(reader) == 0);
        SHOW(join_thread(reader) == PTHREAD_CANCELED);
    }
}

enum { LONG_FILE = 16 << 20 };
static long sent_from_file;

static void send_long_file(int fd, intptr_t file) {
    sent_from_file = MUST(sendfile(fd, file, &(off_t){0}, LONG_FILE));
    shut_down(fd, SHUT_WR);
}

static void check_pattern_to_the_end(int fd, intptr_t unused UNUSED) {
    static unsigned char bytes[1 << 16];
    long total = 0;
    for (long got; (got = MUST(read(fd, bytes, sizeof bytes))) > 0; total += got)
        REQUIRE(is_pattern(bytes, got, total));
    peer_answer(total);
}

SCENARIO(sendfile_refuses_a_negative_offset, LOCAL | XDP) {
    SHOW(sendfile(borrowed_flow().fd, pattern_file(16), &(off_t){-1}, 8));
}

SCENARIO(blocked_sendfile_sends_nothing_of_another_file, LOCAL) {
    struct flow flow = borrowed_flow();
    int file = pattern_file(LONG_FILE), other = MUST(memfd_create("other", 0));
    MUST(ftruncate(other, LONG_FILE));
    pthread_t sender = start_blocked(&(struct job){send_long_file, flow.fd, file, 0});
    /* By then Linux's buffers are full too. */
    sleep_ms(4 * NAP_MS);
    MUST(dup2(other, file));
    int received = peer_run(flow, check_pattern_to_the_end, 0);
    join_thread(sender);
    SHOW(received == sent_from_file);
}
