/* Each case runs in a process of its own, on `near`. The peer's sockets are on `far`. */
#pragma once

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct test_case {
    const char *name, *refuse, *inject, *traits;
    /* Part of the violation that has to end it. */
    const char *violation;
    void (*run)(void);
    struct test_case *next;
};
extern struct test_case *cases;

#define CASE(function, ...)                                                                        \
    static void function(void);                                                                    \
    __attribute__((constructor)) static void add_##function(void) {                                \
        static struct test_case added = {.name = #function, .run = function, __VA_ARGS__};         \
        added.next = cases;                                                                        \
        cases = &added;                                                                            \
    }                                                                                              \
    static void function(void)

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), exit(1)))

#define NEAR "10.0.0.1"
#define FAR "10.0.0.2"
#define NEAR6 "fd00::1"
#define NEAR_MAC 2, 0, 0, 0, 0, 1
#define FAR_MAC 2, 0, 0, 0, 0, 2
enum { PORT = 7000, PEER_PORT = 7001, PATIENCE_MS = 20000 };

/* network.c */
void create_network(void);
/* A UDP socket on the peer, from PEER_PORT to PORT at `address`. */
int peer_socket(const char *address);
/* A UDP socket on PORT, here. */
int kernel_socket(void);
void peer_sends_frame(const void *frame, size_t length);
bool is_readable(int fd, int milliseconds);
/* Writes a UDP frame with 4 bytes of payload, no UDP checksum and an empty IP checksum. */
size_t write_frame(uint8_t *frame, bool is_to_peer);
long reported(const char *count);

void send_number(int peer, uint32_t number);
uint32_t number_from(int fd);

/* nic.c */
enum { DEPTH = 1024, SEND_DEPTH = 8, BUFFER = 2048, INLINE = 64, PAYLOAD = 42 };
extern struct nic {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *extended;
    struct ibv_cq *cq, *send_cq;
    struct ibv_qp *qp;
    uint8_t (*buffers)[BUFFER];
} nic;

struct ipv4_rule {
    struct ibv_flow_attr attr;
    struct ibv_flow_spec_eth eth;
    struct ibv_flow_spec_ipv4 ip;
    struct ibv_flow_spec_tcp_udp ports;
    struct ibv_flow_spec_action_tag tag;
};

struct received {
    enum ibv_wc_status status;
    uint8_t *bytes;
    uint32_t index, length, tag, flags;
    uint64_t time;
};

void open_context(void);
struct ibv_qp *create_qp(uint32_t inline_size);
void move_to(enum ibv_qp_state state);
/* Up to RTS, with that many receives posted. */
void open_nic(int receives);
void close_nic(void);
struct ibv_sge buffer_at(int index, uint32_t length);
int post_receive(struct ibv_sge sge);
int post_send(struct ibv_sge sge, unsigned flags);
struct ipv4_rule three_tuple(uint32_t tag);
struct ipv4_rule five_tuple(uint32_t tag);
struct ibv_flow *install(struct ipv4_rule rule);
bool try_receive(struct received *received);
struct received receive(void);
uint32_t number_in(struct received frame);
enum ibv_wc_status send_status(void);
enum ibv_event_type next_event(void);
