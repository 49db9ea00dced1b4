/* An io_uring beside a borrowed flow, through liburing and through syscall(). */
#include "../support/scenario.h"

#include <dlfcn.h>
#include <liburing.h>

#include "../programs/io_uring_through_libc.h"

static struct io_uring ring;
static bool is_through_libc;
static char text[64];

/* It is loaded late and privately, as by a plugin, so other scenarios run without it. The address
 * is the one that such a plugin would be bound to. */
static void *from_liburing(const char *name) {
    void *library = dlopen("liburing.so.2", RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library);
    return dlsym(RTLD_DEFAULT, name) ?: dlsym(library, name);
}
#define LIBURING(name) ((__typeof__(name) *)from_liburing(#name))

static void set_up(bool through_libc, unsigned flags) {
    is_through_libc = through_libc;
    if (through_libc) {
        struct io_uring_params parameters = {.flags = flags};
        int fd = MUST(syscall(SYS_io_uring_setup, 4, &parameters));
        REQUIRE(LIBURING(io_uring_queue_mmap)(fd, &parameters, &ring) == 0);
        ring.ring_fd = ring.enter_ring_fd = fd;
        for (unsigned slot = 0; slot < parameters.sq_entries; slot++)
            ring.sq.array[slot] = slot;
    } else {
        REQUIRE(LIBURING(io_uring_queue_init)(4, &ring, flags) == 0);
    }
}

static void submit(int operation, int fd, const void *bytes, unsigned length, int flags) {
    *io_uring_get_sqe(&ring) = (struct io_uring_sqe){
        .opcode = operation, .flags = flags, .fd = fd, .addr = (uintptr_t)bytes, .len = length};
    REQUIRE((is_through_libc ? submit_through_libc(&ring, 1) : LIBURING(io_uring_submit)(&ring)) ==
            1);
}

static int complete(int operation, int fd, const void *bytes, unsigned length, int flags) {
    submit(operation, fd, bytes, length, flags);
    UNTIL(io_uring_cq_ready(&ring));
    int result = ring.cq.cqes[*ring.cq.khead & *ring.cq.kring_mask].res;
    io_uring_cq_advance(&ring, 1);
    return result;
}

static void check_files(bool through_libc, unsigned flags) {
    int file = pattern_file(sizeof text);
    struct flow early = borrowed_flow();
    set_up(through_libc, flags);
    REQUIRE(LIBURING(io_uring_register_files)(&ring, &file, 1) == 0);
    struct flow flow = borrowed_flow();
    /* More than the queue holds, and for longer than the shim takes to look for io_urings. */
    for (int round = 0; round < 12; round++) {
        SHOW(complete(IORING_OP_WRITE, file, "file", 4, 0));
        SHOW_READ(complete(IORING_OP_READ, 0, text, 4, IOSQE_FIXED_FILE), text);
        sleep_ms(100);
        play_ping_pong(early);
        play_ping_pong(flow);
    }
    SHOW(complete(IORING_OP_CLOSE, file, NULL, 0, 0));
    warm_up(early);
    warm_up(flow);
    LIBURING(io_uring_queue_exit)(&ring);
    expect_on_ring(flow);
}

SCENARIO(liburing_for_files_leaves_flows_borrowed, LOCAL | NICS) { check_files(false, 0); }
SCENARIO(polled_liburing_for_files_leaves_flows_borrowed, LOCAL) {
    check_files(false, IORING_SETUP_SQPOLL);
}
SCENARIO(system_calls_for_files_leave_flows_borrowed, LOCAL) { check_files(true, 0); }

/* Bytes are unread on the ring, each way, when the io_uring first turns to the socket. */
static struct flow flow_beside_a_ring(bool through_libc) {
    set_up(through_libc, 0);
    SHOW(complete(IORING_OP_NOP, -1, NULL, 0, 0));
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "ring ");
    peer_sends(flow, "unread");
    expect_no_segments();
    return flow;
}

static void check_transfers(bool through_libc) {
    struct flow flow = flow_beside_a_ring(through_libc);
    SHOW(complete(IORING_OP_WRITE, flow.fd, "uring ", 6, 0));
    send_text(flow.fd, (intptr_t) "libc");
    SHOW_READ(complete(IORING_OP_READ, flow.fd, text, 2, 0), text);
    receive_text(flow.fd, 4);
    peer_receives(flow, 15);
    keep_busy(flow);
    send_text(flow.fd, (intptr_t) "libc ");
    SHOW(complete(IORING_OP_SEND, flow.fd, "uring", 5, 0));
    peer_receives(flow, 10);
}

SCENARIO(liburing_write_keeps_its_place, LOCAL | NICS) { check_transfers(false); }
SCENARIO(io_uring_write_keeps_its_place, LOCAL | NICS) { check_transfers(true); }

static void send_after_another_socket(int fd, intptr_t unused UNUSED) {
    int others[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, others));
    set_up(false, 0);
    REQUIRE(complete(IORING_OP_SEND, others[0], "", 1, 0) == 1);
    REQUIRE(complete(IORING_OP_SEND, fd, "child ", 6, 0) == 6);
}

SCENARIO(another_holders_io_uring_keeps_its_place, LOCAL | NICS) {
    struct flow flow = borrowed_flow();
    send_text(flow.fd, (intptr_t) "ring ");
    in_child(send_after_another_socket, flow.fd, 0);
    send_text(flow.fd, (intptr_t) "parent");
    peer_receives(flow, 17);
}

SCENARIO(liburing_close_frees_the_number, LOCAL | NICS) {
    int file = pattern_file(0);
    struct flow flow = flow_beside_a_ring(false);
    receive_text(flow.fd, 6);
    SHOW(complete(IORING_OP_CLOSE, flow.fd, NULL, 0, 0));
    REQUIRE(raw_call(SYS_dup2, file, flow.fd, 0) == flow.fd);
    SHOW(write(flow.fd, "for the file", 12));
    SHOW_READ(pread(file, text, sizeof text, 0), text);
    peer_receives(flow, 6);
}

SCENARIO(registered_socket_outlives_its_descriptor, LOCAL | NICS) {
    struct flow flow = flow_beside_a_ring(false);
    REQUIRE(LIBURING(io_uring_register_files)(&ring, &flow.fd, 1) == 0);
    close_socket(flow.fd, 0);
    SHOW_READ(complete(IORING_OP_READ, 0, text, sizeof text, IOSQE_FIXED_FILE), text);
    SHOW(complete(IORING_OP_WRITE, 0, "uring", 5, IOSQE_FIXED_FILE));
    peer_receives(flow, 10);
}

/* The pending request holds the pipe open for as long as the io_uring lives. */
SCENARIO(closed_io_uring_lets_go_of_a_pipe, LOCAL) {
    struct flow flow = borrowed_flow();
    for (int through_libc = 0; through_libc < 2; through_libc++) {
        int pipe_ends[2];
        MUST(pipe(pipe_ends));
        set_up(through_libc, 0);
        submit(IORING_OP_READ, pipe_ends[0], text, 1, 0);
        if (through_libc) {
            MUST(munmap(ring.sq.sqes, 4 * sizeof *ring.sq.sqes));
            MUST(munmap(ring.sq.ring_ptr, ring.sq.ring_sz));
            MUST(close(ring.ring_fd));
        } else {
            LIBURING(io_uring_queue_exit)(&ring);
        }
        MUST(close(pipe_ends[0]));
        await_events(pipe_ends[1], 0);
        note_readiness(pipe_ends[1]);
    }
    expect_on_ring(flow);
}
