/* What the model does for a program that uses it well. */
#include <fcntl.h>
#include <net/if.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>

#include "support.h"

CASE(gid_table_names_the_interface) {
    open_context();
    struct ibv_gid_entry entries[8], entry;
    CHECK(ibv_query_gid_table(nic.context, entries, 8, 0) == 2);
    CHECK(entries[1].ndev_ifindex == if_nametoindex("near") && entries[1].port_num == 1);
    CHECK(ibv_query_gid_table(nic.context, entries, 1, 0) == -EINVAL);
    CHECK(ibv_query_gid_ex(nic.context, 1, 0, &entry, 0) == 0);
    CHECK(memcmp(&entry, entries, sizeof entry) == 0);
    CHECK(ibv_query_gid_ex(nic.context, 1, 2, &entry, 0) == ENODATA);
}

CASE(steers_only_while_the_rule_exists) {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    open_nic(4);
    send_number(peer, 1);
    CHECK(number_from(kernel) == 1);
    struct ibv_flow *rule = install(three_tuple(77));
    send_number(peer, 2);
    CHECK(ibv_destroy_flow(rule) == 0);
    send_number(peer, 3);
    CHECK(number_from(kernel) == 3);

    struct received frame = receive();
    CHECK(number_in(frame) == 2 && frame.tag == 77 && frame.length == 60);
    CHECK(frame.flags == IBV_WC_IP_CSUM_OK &&
          labs(time(NULL) - (long)(frame.time / 1000000000)) < 60);
    close_nic();
    CHECK(reported("received") == 1 && reported("tagged_completions") == 1);
    CHECK(reported("rules_destroyed") == 1 && reported("receive_drops") == 0);
}

CASE(lower_priority_number_wins) {
    int peer = peer_socket(NEAR);
    open_nic(4);
    struct ipv4_rule tcp = five_tuple(3);
    tcp.ports.type = IBV_FLOW_SPEC_TCP;
    CHECK(install(three_tuple(1)) && install(tcp));
    struct ibv_flow *narrow = install(five_tuple(2));
    CHECK(!install(five_tuple(4)) && errno == EEXIST);
    send_number(peer, 0);
    CHECK(receive().tag == 2 && ibv_destroy_flow(narrow) == 0);
    send_number(peer, 0);
    CHECK(receive().tag == 1);
}

CASE(tcp_and_udp_rules_keep_apart) {
    int kernel = kernel_socket();
    open_nic(4);
    struct ipv4_rule tcp = five_tuple(2);
    tcp.ports.type = IBV_FLOW_SPEC_TCP;
    CHECK(install(tcp));
    send_number(peer_socket(NEAR), 1);
    CHECK(number_from(kernel) == 1);

    CHECK(install(five_tuple(1)));
    uint8_t segment[64] = {0};
    write_frame(segment, false);
    segment[17] = 40;
    segment[23] = IPPROTO_TCP;
    peer_sends_frame(segment, sizeof segment);
    struct received frame = receive();
    CHECK(frame.tag == 2 && frame.flags == 0);
}

CASE(steers_ipv6) {
    open_nic(4);
    struct ipv4_rule like = three_tuple(0);
    struct {
        struct ibv_flow_attr attr;
        struct ibv_flow_spec_eth eth;
        struct ibv_flow_spec_ipv6 ip;
        struct ibv_flow_spec_tcp_udp ports;
    } rule = {
        like.attr, like.eth, {.type = IBV_FLOW_SPEC_IPV6, .size = sizeof rule.ip}, like.ports};
    rule.attr.size = sizeof rule;
    rule.attr.num_of_specs = 3;
    inet_pton(AF_INET6, NEAR6, rule.ip.val.dst_ip);
    memset(rule.ip.mask.dst_ip, 0xff, 16);
    CHECK(ibv_create_flow(nic.qp, &rule.attr));
    send_number(peer_socket(NEAR6), 0);
    struct received frame = receive();
    CHECK(frame.length == 66 && frame.tag == 0 && frame.flags == 0);
}

CASE(keeps_vlan_tags_and_bad_checksums) {
    open_nic(4);
    struct ipv4_rule on_vlan = five_tuple(2);
    on_vlan.eth.val.vlan_tag = htons(5);
    on_vlan.eth.mask.vlan_tag = htons(0x0fff);
    CHECK(install(three_tuple(1)) && install(on_vlan));
    for (uint8_t vlan = 5; vlan <= 6; vlan++) {
        uint8_t sent[64] = {0};
        write_frame(sent + 4, false);
        memmove(sent, sent + 4, 12);
        memcpy(sent + 12, (uint8_t[]){0x81, 0, 0x60, vlan}, 4);
        peer_sends_frame(sent, sizeof sent);
        struct received frame = receive();
        CHECK(frame.tag == (vlan == 5 ? 2 : 1) && frame.flags == 0);
        CHECK(frame.length == sizeof sent && memcmp(frame.bytes, sent, sizeof sent) == 0);
    }
}

CASE(finds_ports_after_options_but_not_in_later_fragments) {
    int peer = peer_socket(NEAR);
    open_nic(4);
    CHECK(install(three_tuple(1)));
    uint8_t fragment[64];
    size_t length = write_frame(fragment, false);
    fragment[21] = 1;
    peer_sends_frame(fragment, length);
    CHECK(setsockopt(peer, IPPROTO_IP, IP_OPTIONS, "\1\1\1\1", 4) == 0);
    send_number(peer, 0);
    struct received frame = receive();
    CHECK(frame.bytes[14] == 0x46 && frame.flags == IBV_WC_IP_CSUM_OK);
}

CASE(segments_what_the_peer_offloaded) {
    int peer = peer_socket(NEAR);
    open_nic(4);
    CHECK(install(three_tuple(1)));
    CHECK(setsockopt(peer, SOL_UDP, UDP_SEGMENT, &(int){1001}, sizeof(int)) == 0);
    CHECK(send(peer, nic.buffers[8], 3003, 0) == 3003);
    for (int i = 0; i < 3; i++) {
        struct received frame = receive();
        CHECK(frame.length == PAYLOAD + 1001 && frame.flags == IBV_WC_IP_CSUM_OK);
    }
}

CASE(dont_trap_leaves_the_kernel_a_copy) {
    int kernel = kernel_socket();
    open_nic(4);
    struct ipv4_rule rule = three_tuple(1);
    rule.attr.flags = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;
    CHECK(install(rule));
    send_number(peer_socket(NEAR), 9);
    CHECK(number_in(receive()) == 9 && number_from(kernel) == 9);
}

CASE(drops_what_came_before_a_receive_was_posted) {
    int peer = peer_socket(NEAR);
    open_nic(0);
    struct ibv_flow *rule = install(three_tuple(1));
    send_number(peer, 1);
    CHECK(post_receive(buffer_at(0, BUFFER)) == 0);
    send_number(peer, 2);
    CHECK(number_in(receive()) == 2 && ibv_destroy_flow(rule) == 0);
    close_nic();
    CHECK(reported("receive_drops") == 1);
}

enum { STREAM = 30000, WINDOW = 128 };
static atomic_uint arrived;

static void *send_stream(void *peer) {
    cpu_set_t one; /* A veth keeps only the frames of one processor in order. */
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    for (uint32_t number = 0; number < STREAM; number++) {
        while (number - arrived >= WINDOW)
            usleep(50);
        send_number(*(int *)peer, number);
    }
    return NULL;
}

static void note_arrival(uint32_t number, uint32_t *least) {
    static bool has_arrived[STREAM];
    CHECK(number >= *least && number < STREAM && !has_arrived[number]);
    has_arrived[number] = true;
    *least = number;
    arrived++;
}

CASE(changing_rules_loses_and_doubles_nothing) {
    int kernel = kernel_socket(), peer = peer_socket(NEAR);
    open_nic(DEPTH);
    pthread_t sender;
    CHECK(pthread_create(&sender, NULL, send_stream, &peer) == 0);
    struct ibv_flow *rule = NULL;
    uint32_t number, last_on_ring = 0, last_on_kernel = 0, next_change = 0;
    while (arrived < STREAM) {
        if (arrived >= next_change) {
            CHECK(rule ? ibv_destroy_flow(rule) == 0 : true);
            rule = rule ? NULL : install(three_tuple(1));
            next_change += 2 * WINDOW;
        }
        struct received frame;
        if (try_receive(&frame)) {
            note_arrival(number_in(frame), &last_on_ring);
            CHECK(post_receive(buffer_at(frame.index, BUFFER)) == 0);
        } else if (recv(kernel, &number, 4, MSG_DONTWAIT) == 4) {
            note_arrival(number, &last_on_kernel);
        } else {
            usleep(50);
        }
    }
    CHECK(last_on_ring > STREAM / 2 && last_on_kernel > STREAM / 2);
}

CASE(channel_wakes_only_when_armed) {
    int peer = peer_socket(NEAR);
    open_nic(4);
    CHECK(install(three_tuple(1)) && fcntl(nic.channel->fd, F_SETFL, O_NONBLOCK) == 0);
    struct ibv_cq *cq;
    void *cq_context;
    send_number(peer, 1);
    CHECK(!is_readable(nic.channel->fd, 0) && ibv_req_notify_cq(nic.cq, 0) == 0);
    CHECK(!is_readable(nic.channel->fd, 0) && number_in(receive()) == 1);
    send_number(peer, 2);
    CHECK(is_readable(nic.channel->fd, PATIENCE_MS));
    CHECK(number_in(receive()) == 2 && is_readable(nic.channel->fd, 0));
    CHECK(ibv_get_cq_event(nic.channel, &cq, &cq_context) == 0 && cq == nic.cq);
    send_number(peer, 3);
    CHECK(!is_readable(nic.channel->fd, 0));
    CHECK(ibv_get_cq_event(nic.channel, &cq, &cq_context) == -1 && errno == EAGAIN);
}

CASE(sends_with_offloaded_checksums) {
    int peer = peer_socket(NEAR);
    open_nic(0);
    struct ibv_sge frame = buffer_at(0, write_frame(nic.buffers[0], true));
    nic.buffers[0][PAYLOAD - 1] =
        1; /* A wrong UDP checksum, so the peer takes only the last two. */
    CHECK(post_send(frame, IBV_SEND_INLINE) == 0);
    CHECK(post_send(frame, IBV_SEND_INLINE | IBV_SEND_IP_CSUM) == 0);
    CHECK(post_send(frame, IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM) == 0);
    CHECK(send_status() == IBV_WC_SUCCESS);
    for (int i = 0; i < 2; i++)
        CHECK(memcmp(&(uint32_t){number_from(peer)}, "data", 4) == 0);
    CHECK(!is_readable(peer, 0));
    close_nic();
    CHECK(reported("sent") == 3 && reported("inline_sends") == 2 &&
          reported("signalled_sends") == 1);
}

CASE(killed_process_steers_nothing) {
    int kernel = kernel_socket(), status;
    pid_t child = fork();
    if (child == 0) {
        open_nic(4);
        CHECK(install(three_tuple(1)));
        raise(SIGKILL);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    send_number(peer_socket(NEAR), 5);
    CHECK(number_from(kernel) == 5 && if_nametoindex("model0") == 0);
}
