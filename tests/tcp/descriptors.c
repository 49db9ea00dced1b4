/* Duplicates share one flow, and the shim's own descriptors never show. */
#include "../support/scenario.h"

#include <linux/close_range.h>

SCENARIO(duplicates_share_the_flow, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    int copies[6];
    copies[0] = SHOW(dup(flow.fd));
    copies[1] = SHOW(dup2(flow.fd, 20));
    copies[2] = SHOW(dup3(flow.fd, 21, O_CLOEXEC));
    copies[3] = SHOW(fcntl(flow.fd, F_DUPFD, 20));
    copies[4] = SHOW(fcntl64(flow.fd, F_DUPFD_CLOEXEC, 300));
    copies[5] = SHOW(syscall(SYS_dup, flow.fd));
    SHOW(dup2(flow.fd, flow.fd));
    SHOW(dup3(flow.fd, flow.fd, 0));
    peer_sends(flow, "aabbccddeeff");
    for (int i = 0; i < COUNT(copies); i++) {
        receive_text(copies[i], 2);
        SHOW(write(copies[i], &"012345"[i], 1));
        SHOW(fcntl(copies[i], F_GETFD));
    }
    peer_receives(flow, COUNT(copies));
    expect_on_ring(flow);
}

SCENARIO(duplicates_share_the_blocking_mode, LOOPBACK | NICS) {
    struct flow flow = open_flow();
    int early = MUST(dup(flow.fd));
    warm_up(flow);
    int late = MUST(dup(flow.fd));
    set_nonblocking(early, true);
    read_once(flow.fd, 0);
    read_once(late, 0);
    set_nonblocking(late, false);
    peer_sends_later(flow, "blocking");
    read_once(early, 0);
    peer_join();
    expect_on_ring(flow);
}

SCENARIO(only_the_last_close_ends_the_flow, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    int original = flow.fd;
    flow.fd = MUST(dup(original));
    close_socket(original, 0);
    read_once(original, 0);
    unload(flow);
    expect_on_ring(flow);
    send_text(flow.fd, (intptr_t) "last");
    SHOW(syscall(SYS_close, flow.fd));
    peer_receives(flow, 5);
}

static int by_open(void) {
    char name[32];
    snprintf(name, sizeof name, "/tmp/number-%d", getpid());
    int file = open(name, O_CREAT | O_EXCL | O_RDWR, 0600);
    MUST(unlink(name));
    return file;
}

static int by_stream(void) { return fileno(tmpfile()); }

static int by_memfd(void) { return memfd_create("file", 0); }

static int by_message(void) {
    int channel[2], file = memfd_create("file", 0), number = file;
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    pass_descriptor(channel[0], &file, true);
    MUST(close(file));
    pass_descriptor(channel[1], &file, false);
    REQUIRE(file == number && close(channel[0]) == 0 && close(channel[1]) == 0);
    return file;
}

SCENARIO(file_takes_the_number_after_an_inline_close, LOOPBACK | NICS) {
    static int (*const ways[])(void) = {by_open, by_stream, by_memfd, by_message};
    for (int i = 0; i < COUNT(ways); i++) {
        char text[16];
        struct flow flow = borrowed_flow();
        REQUIRE(raw_call(SYS_close, flow.fd, 0, 0) == 0);
        /* The listener's old number may be lower. */
        int file = MUST(ways[i]());
        while (file < flow.fd)
            file = MUST(ways[i]());
        REQUIRE(file == flow.fd);
        SHOW(write(file, "for the file", 12));
        SHOW_READ(pread(file, text, sizeof text, 0), text);
        SHOW(peer_run(flow, tell_unread, 0));
    }
}

SCENARIO(inline_close_leaves_the_peer_its_unread_bytes, LOCAL | RDMA) {
    for (int is_reused = 0; is_reused < 2; is_reused++) {
        struct flow flow = borrowed_flow();
        int pair[2];
        MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
        send_pattern(flow.fd, IN_FLIGHT);
        REQUIRE(is_reused ? raw_call(SYS_dup2, pair[0], flow.fd, 0) == flow.fd
                          : raw_call(SYS_close, flow.fd, 0, 0) == 0);
        peer_run(flow, force_give_back, 0);
        sleep_ms(NAP_MS);
        peer_run(flow, receive_pattern, IN_FLIGHT);
        peer_run(flow, read_once, 0);
        SHOW(unread_bytes(pair[1]));
    }
}

SCENARIO(lowest_free_number, LOOPBACK | NICS) {
    struct flow flow = borrowed_flow();
    SHOW(flow.fd);
    SHOW(socket(AF_INET, SOCK_STREAM, 0));
    SHOW(set_of(flow.fd, EPOLLIN));
    SHOW(borrowed_flow().fd);
    int last = 0;
    for (int i = 0; i < 60; i++)
        last = MUST(open("/dev/null", O_RDONLY));
    SHOW(last);
    expect_on_ring(flow);
}

/* Closes all from `first` up, as a program does that wants no stray descriptors. */
static void check_sweep(void (*sweep)(int first)) {
    enum { KEPT = 3, LAST = 64 };
    struct flow flow = loaded_flow();
    flow.fd = MUST(dup2(flow.fd, KEPT));
    int null = MUST(open("/dev/null", O_RDONLY));
    for (int fd = KEPT + 1; fd <= LAST; fd++)
        REQUIRE(dup2(null, fd) == fd);
    sweep(KEPT + 1);
    SHOW(fcntl(LAST, F_GETFD));
    SHOW(dup(flow.fd));
    unload(flow);
    peer_sends_later(flow, "wake");
    read_once(flow.fd, 0);
    peer_join();
    expect_on_ring(flow);
}

static void sweep_by_range(int first) { SHOW(close_range(first, ~0u, 0)); }

static void sweep_by_syscall(int first) { SHOW(syscall(SYS_close_range, first, ~0u, 0)); }

static void sweep_one_by_one(int first) {
    int closed = 0;
    for (int fd = first; fd < 70000; fd++)
        closed += close(fd) == 0;
    SHOW(closed);
}

SCENARIO(closefrom_spares_the_flow, LOCAL | XDP | RDMA) { check_sweep(closefrom); }

SCENARIO(close_range_spares_the_flow, LOCAL | XDP) { check_sweep(sweep_by_range); }

SCENARIO(close_range_through_syscall_spares_the_flow, LOCAL | XDP) {
    check_sweep(sweep_by_syscall);
}

SCENARIO(closing_every_number_spares_the_flow, LOCAL | XDP) { check_sweep(sweep_one_by_one); }

SCENARIO(dup2_onto_every_number_spares_the_flow, LOCAL | NICS) {
    struct flow flow = loaded_flow();
    int null = MUST(open("/dev/null", O_RDONLY));
    for (int fd = 8; fd < 1024; fd++) {
        REQUIRE(dup2(null, fd) == fd);
        MUST(close(fd));
    }
    unload(flow);
    expect_on_ring(flow);
}

/* `end` closes the descriptor with bytes that the peer has yet to read. */
static void check_ending(void (*end)(int fd)) {
    struct flow flow = borrowed_flow();
    send_pattern(flow.fd, IN_FLIGHT);
    end(flow.fd);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    peer_run(flow, read_once, 0);

    /* The number no longer reaches the flow. */
    int file = pattern_file(0);
    if (file != flow.fd)
        MUST(dup2(file, flow.fd));
    SHOW(write(flow.fd, "file", 4));
    SHOW(lseek(file, 0, SEEK_END));
}

static void close_as_a_range(int fd) { SHOW(close_range(fd, fd, 0)); }

static void cover_with_another(int fd) { SHOW(dup2(STDIN_FILENO, fd)); }

SCENARIO(close_range_ends_the_flow, LOOPBACK | NICS) { check_ending(close_as_a_range); }

SCENARIO(closefrom_ends_the_flow, LOCAL | XDP) { check_ending(closefrom); }

SCENARIO(dup2_over_the_socket_ends_the_flow, LOOPBACK | NICS) { check_ending(cover_with_another); }

SCENARIO(close_range_that_unshares_leaves_no_copy, LOCAL | XDP) {
    int ends[2];
    MUST(pipe2(ends, O_NONBLOCK));
    struct flow flow = borrowed_flow();
    SHOW(close_range(ends[1], ends[1], CLOSE_RANGE_UNSHARE));
    SHOW(read(ends[0], &(char){0}, 1));
    exchange(flow);
}

SCENARIO(close_range_can_only_mark, LOOPBACK | NICS) {
    struct flow flow = loaded_flow();
    SHOW(close_range(3, ~0u, CLOSE_RANGE_CLOEXEC));
    SHOW(fcntl(flow.fd, F_GETFD));
    unload(flow);
    expect_on_ring(flow);
}

SCENARIO(reused_number_reaches_the_new_flow, LOOPBACK | NICS) {
    struct flow old = borrowed_flow();
    struct flow new = loaded_flow();
    send_text(old.fd, (intptr_t) "old");
    new.fd = SHOW(dup2(new.fd, old.fd));
    unload(new);
    peer_receives(old, 4);
}

SCENARIO(one_flow_after_another, LOOPBACK | NICS) {
    for (int i = 0; i < 20; i++) {
        struct flow flow = borrowed_flow();
        SHOW(flow.fd);
        expect_on_ring(flow);
        close_socket(flow.fd, 0);
        peer_run(flow, read_once, 0);
        peer_run(flow, close_socket, 0);
    }
}
