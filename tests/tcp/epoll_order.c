/* The order of a set's events, and the number of its edges. */
#include "../support/scenario.h"

enum { FLOWS = 4 };

static struct flow flows[FLOWS];

static int set_of_flows(unsigned mode) {
    int set = MUST(epoll_create1(0));
    for (int i = 0; i < FLOWS; i++) {
        flows[i] = borrowed_flow();
        watch(set, EPOLL_CTL_ADD, flows[i].fd, EPOLLIN | mode, 'a' + i);
    }
    return set;
}

static void check_order(unsigned mode, int room) {
    static const char *const orders[] = {"abcd", "dcba", "cadb", "bdbbbbbbbadc", "da"};
    int set = set_of_flows(mode);
    for (int round = 0; round < 3 * COUNT(orders); round++) {
        struct epoll_event events[FLOWS];
        char seen[FLOWS + 1] = "", bytes[16];
        /* A wait that sleeps has the members armed, and one that does not leaves them hot. */
        REQUIRE(epoll_wait(set, events, FLOWS, round % 2) == 0);
        for (const char *tag = orders[round % COUNT(orders)]; *tag; tag++)
            peer_sends(flows[*tag - 'a'], "x");
        sleep_ms(5);
        for (int count, total = 0; (count = epoll_wait(set, events, room, 0)) > 0;)
            for (int i = 0; i < count; i++) {
                REQUIRE(total < FLOWS);
                seen[total++] = events[i].data.u64;
                MUST(read(flows[(char)events[i].data.u64 - 'a'].fd, bytes, sizeof bytes));
            }
        note("%s", seen);
    }
    expect_on_ring(flows[FLOWS - 1]);
}

SCENARIO(flows_are_listed_as_they_became_ready, LOOPBACK | NICS) { check_order(0, FLOWS); }

SCENARIO(edges_are_listed_as_they_came, LOCAL | NICS) { check_order(EPOLLET, FLOWS); }

SCENARIO(order_holds_across_small_arrays, LOCAL | NICS) { check_order(0, 1); }

static void read_a_byte_at_each_edge(struct flow flow, int set) {
    for (int i = 0; i < 3; i++) {
        struct epoll_event event;
        int count = epoll_wait(set, &event, 1, NAP_MS);
        note_events(count, &event);
        if (count > 0)
            receive_text(flow.fd, 1);
    }
}

SCENARIO(one_edge_for_bytes_and_a_shutdown, LOOPBACK) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "unread");
    peer_run(flow, shut_down, SHUT_WR);
    int set = set_of(flow.fd, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    read_a_byte_at_each_edge(flow, set);
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN | EPOLLRDHUP | EPOLLET, 's');
    read_a_byte_at_each_edge(flow, set);
}

SCENARIO(edge_after_a_give_back_is_not_taken_for_an_echo, LOOPBACK) {
    struct flow flow = borrowed_flow();
    peer_sends(flow, "one");
    peer_run(flow, force_give_back, 0);
    int set = set_of(flow.fd, EPOLLIN | EPOLLET);
    note_wait(set, PATIENCE_MS);
    receive_text(flow.fd, 3);
    peer_sends(flow, "two");
    note_wait(set, PATIENCE_MS);
}

static atomic_int shots;
static atomic_bool is_counting;

static void *count_shots(void *set) {
    is_counting = true;
    for (long deadline = now_ms() + PATIENCE_MS; is_counting && now_ms() < deadline;)
        shots += MUST(epoll_wait(*(int *)set, &(struct epoll_event){0}, 1, 0));
    return NULL;
}

SCENARIO(new_one_shot_fires_once_while_another_thread_waits, LOCAL | NICS) {
    enum { TRIES = 40 };
    struct flow flow = borrowed_flow();
    for (int try = 1; try <= TRIES; try++) {
        int set = MUST(epoll_create1(0));
        pthread_t thread = start_thread(count_shots, &set);
        UNTIL(is_counting);
        watch(set, EPOLL_CTL_ADD, flow.fd, EPOLLOUT | EPOLLONESHOT, 's');
        UNTIL(shots >= try);
        is_counting = false;
        join_thread(thread);
        shots += MUST(epoll_wait(set, &(struct epoll_event){0}, 1, 0));
        MUST(close(set));
        play_ping_pong(flow);
    }
    SHOW(shots - TRIES);
    warm_up(flow);
}
