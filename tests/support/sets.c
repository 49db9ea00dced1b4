/* Fills epoll sets and notes what they report. */
#include "scenario.h"

void watch(int set, int operation, int fd, unsigned events, char tag) {
    /* The high bits show whether all of the program's word comes back. */
    struct epoll_event event = {events, {.u64 = 0xfedcba9876543200 | tag}};
    MUST(epoll_ctl(set, operation, fd, &event));
}

int set_of(int fd, unsigned events) {
    int set = MUST(epoll_create1(0));
    watch(set, EPOLL_CTL_ADD, fd, events, 's');
    return set;
}

static int by_tag(const void *left, const void *right) {
    const struct epoll_event *a = left, *b = right;
    return (char)a->data.u64 - (char)b->data.u64;
}

void note_events(int count, struct epoll_event *events) {
    note("%d ready", count);
    qsort(events, count > 0 ? count : 0, sizeof *events, by_tag);
    for (int i = 0; i < count; i++) {
        REQUIRE(events[i].data.u64 >> 8 == 0xfedcba98765432);
        note("  %c: %s", (char)events[i].data.u64, event_names(events[i].events));
    }
}

void note_wait(int set, int timeout_ms) {
    struct epoll_event events[16];
    errno = UNTOUCHED_ERRNO;
    int count = MUST(epoll_wait(set, events, COUNT(events), timeout_ms));
    REQUIRE(errno == UNTOUCHED_ERRNO);
    note_events(count, events);
}

static void give_back_and_tell(int fd, intptr_t unused UNUSED) {
    force_give_back(fd, 0);
    *(atomic_bool *)peer_shared() = true;
}

void expect_input_across_a_give_back(struct flow flow, int set) {
    atomic_bool *is_over = peer_shared();
    *is_over = false;
    peer_start(flow, give_back_and_tell, 0);
    for (long deadline = now_ms() + PATIENCE_MS; !*is_over && now_ms() < deadline;)
        REQUIRE(set < 0 ? poll(&(struct pollfd){flow.fd, POLLIN, 0}, 1, 0) == 1
                        : epoll_wait(set, &(struct epoll_event){0}, 1, 0) == 1);
    peer_join();
}
