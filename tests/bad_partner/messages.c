/* Wrong messages, wrong descriptors and wrong senders. */
#include "mock.h"

enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW, WRONG_MESSAGES = 9, WRONG_ATTACHMENTS = 13 };

/* Spoils the first of the two, and returns how many bytes to send. */
static size_t spoil_message(struct message message[2], int way) {
    switch (way) {
    case 0:
        message->version++;
        break;
    case 1:
        message->inode++;
        break;
    case 2:
        message->capacity = 0;
        break;
    case 3:
        message->capacity += 8;
        break;
    case 4:
        message->capacity = PAGE / 2;
        break;
    case 5:
        memset(message, 0xff, sizeof *message);
        break;
    default:
        return (size_t[]){0, sizeof *message - 1, sizeof *message + 1}[way - 6];
    }
    return sizeof *message;
}

static void expect_refusal(struct mock *mock) {
    REQUIRE(is_turned_away(mock));
    REQUIRE(!mock->header || mock->header->tags[1] == 0);
    ping(mock);
    MUST(close(mock->fd));
}

static struct mock calling_mock(int type) {
    struct mock mock = new_mock(type);
    connect_mock(&mock);
    call_victim(&mock);
    return mock;
}

SCENARIO(wrong_hellos_and_offers, LOOPBACK) {
    for (int way = 0; way < 2 * WRONG_MESSAGES; way++) {
        int type = way % 3 ? SOCK_STREAM : SOCK_DGRAM, attached[3];
        bool is_offer = way >= WRONG_MESSAGES;
        struct mock mock = is_offer ? greeted_mock(type) : calling_mock(type);
        if (is_offer)
            prepare_offer(&mock, attached);
        struct message message[2] = {honest_message(&mock)};
        size_t length = spoil_message(message, way % WRONG_MESSAGES);
        REQUIRE(send_attached(mock.connection, NULL, message, length, attached, is_offer * 3));
        expect_refusal(&mock);
    }
}

static int reopened_read_only(int file) {
    char path[32];
    sprintf(path, "/proc/self/fd/%d", file);
    return MUST(open(path, O_RDONLY | O_CLOEXEC));
}

static int wrong_memory(size_t length, int way) {
    switch (way) {
    case 0:
        return memory_file(length, F_SEAL_GROW);
    case 1:
        return memory_file(length - PAGE, SEALS);
    case 2:
        return memory_file(length, SEALS | F_SEAL_WRITE);
    case 3:
        return reopened_read_only(memory_file(length, SEALS));
    default:
        return MUST(open("/dev/zero", O_RDWR | O_CLOEXEC));
    }
}

SCENARIO(unsealed_memory_and_wrong_descriptors, LOOPBACK) {
    for (int way = 0; way < WRONG_ATTACHMENTS; way++) {
        struct mock mock = greeted_mock(way % 3 ? SOCK_STREAM : SOCK_DGRAM);
        struct message offer = honest_message(&mock);
        int attached[3];
        prepare_offer(&mock, attached);
        if (way < 10)
            attached[way % 2] = wrong_memory(way % 2 ? RING_BYTES : flow_bytes(&mock), way / 2);
        int count = way < 10 ? 3 : way - 10;
        REQUIRE(send_attached(mock.connection, NULL, &offer, sizeof offer, attached, count));
        expect_refusal(&mock);
    }
}

SCENARIO(control_sockets_of_other_kinds, LOOPBACK) {
    int pipe_ends[2];
    MUST(pipe2(pipe_ends, O_CLOEXEC));
    int controls[] = {pipe_ends[0],
                      pipe_ends[1],
                      MUST(open("/dev/zero", O_RDWR | O_CLOEXEC)),
                      listen_on("127.0.0.1"),
                      MUST(socket(AF_UNIX, SOCK_DGRAM, 0)),
                      MUST(socket(AF_UNIX, SOCK_DGRAM, 0))};
    /* It polls as readable for ever, and has nothing to read. */
    MUST(shutdown(controls[COUNT(controls) - 1], SHUT_RD));
    for (int i = 0; i < COUNT(controls); i++) {
        struct mock mock = greeted_mock(SOCK_STREAM);
        struct message offer = honest_message(&mock);
        int attached[3];
        prepare_offer(&mock, attached);
        attached[2] = controls[i];
        REQUIRE(send_attached(mock.connection, NULL, &offer, sizeof offer, attached, 3));
        ping_until_readable(&mock, mock.connection);
        ping(&mock);
    }
}

SCENARIO(silence_at_each_step, LOOPBACK) {
    struct mock caller = calling_mock(SOCK_STREAM), greeted = greeted_mock(SOCK_STREAM);
    struct mock offered = calling_mock(SOCK_DGRAM);
    struct message hello = honest_message(&offered);
    REQUIRE(send_attached(offered.connection, NULL, &hello, sizeof hello, NULL, 0));
    REQUIRE(!is_turned_away(&offered));
    expect_unharmed();
    ping(&caller);
    ping(&greeted);
    ping(&offered);
}

SCENARIO(garbage_on_the_control_socket_and_doorbells, LOOPBACK) {
    struct mock mock = paired_host(SOCK_STREAM);
    switch_to_ring(&mock);
    int clapper = MUST(socket(AF_UNIX, SOCK_DGRAM, 0));
    for (uint64_t number = 0; number < 256; number++) {
        /* The service thread's takes the number of a socket to attend to. */
        struct sockaddr_un name = doorbell_of(mock.heard.token, number % 2 ? DOORBELLS : 0);
        uint64_t words[2] = {number % 3 ? number / 2 : -number};
        send_attached(clapper, &name, words, number % 5 ? 8 : number % 16, NULL, 0);
        send_attached(mock.control, NULL, &number, 1 + number % 8, NULL, 0);
        usleep(100);
    }
    ping_on_ring(&mock);
}

/* A socket whose last close waits a minute, for bytes that nobody reads. */
static int lingering_socket(void) {
    static char bytes[1 << 16];
    int listener = listen_on("127.0.0.1");
    set_option(listener, SOL_SOCKET, SO_RCVBUF, 1);
    int fd = connect_to("127.0.0.1", port_of(listener));
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 1);
    while (send(fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ;
    MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 60}, sizeof(struct linger)));
    return fd;
}

/* The victim is stopped meanwhile, so that the last close is the victim's. */
static void pass_trap(int socket, const struct sockaddr_un *to, const void *bytes, size_t length,
                      int *attached, int count, int position) {
    MUST(kill(victim, SIGSTOP));
    MUST(waitpid(victim, NULL, WUNTRACED));
    attached[position] = lingering_socket();
    if (send_attached(socket, to, bytes, length, attached, count))
        MUST(close(attached[position]));
    MUST(kill(victim, SIGCONT));
}

SCENARIO(lingering_sockets_in_an_offer, LOOPBACK) {
    for (int position = 0; position < 12; position += position < 3 ? 1 : 8) {
        struct mock mock = greeted_mock(SOCK_STREAM);
        struct message offer = honest_message(&mock);
        int attached[12];
        prepare_offer(&mock, attached);
        for (int i = 3; i < COUNT(attached); i++)
            attached[i] = attached[0];
        pass_trap(mock.connection, NULL, &offer, sizeof offer, attached,
                  position < 3 ? 3 : position + 1, position);
        ping_until_readable(&mock, mock.connection);
        ping(&mock);
    }
}

SCENARIO(lingering_socket_behind_an_offer, LOOPBACK) {
    struct mock mock = greeted_mock(SOCK_STREAM);
    struct message offer = honest_message(&mock);
    int attached[3];
    prepare_offer(&mock, attached);
    REQUIRE(send_attached(mock.connection, NULL, &offer, sizeof offer, attached, 3));
    pass_trap(mock.connection, NULL, "", 0, (int[1]){0}, 1, 0);
    ping_until_readable(&mock, mock.connection);
    ping(&mock);
}

SCENARIO(lingering_socket_in_a_hello, LOOPBACK) {
    struct mock mock = calling_mock(SOCK_STREAM);
    struct message hello = {0};
    pass_trap(mock.connection, NULL, &hello, sizeof hello, (int[1]){0}, 1, 0);
    MUST(shutdown(mock.connection, SHUT_WR));
    expect_refusal(&mock);
}

SCENARIO(lingering_sockets_on_the_control_socket, LOOPBACK) {
    struct mock mocks[] = {paired_guest(SOCK_STREAM), paired_host(SOCK_STREAM)};
    for (int i = 0; i < COUNT(mocks); i++)
        pass_trap(mocks[i].control, NULL, &(char){ATTENTION}, 1, (int[1]){0}, 1, 0);
}

SCENARIO(lingering_sockets_on_the_doorbells, LOOPBACK) {
    struct mock mock = greeted_mock(SOCK_STREAM);
    int clapper = MUST(socket(AF_UNIX, SOCK_DGRAM, 0)), numbers[] = {0, 1, DOORBELLS};
    int allowed;
    if (getsockopt(clapper, SOL_SOCKET, PASS_RIGHTS, &allowed, &(socklen_t){sizeof allowed}) < 0)
        return note("skipped: before Linux 6.16 a socket cannot refuse descriptors");
    for (int i = 0; i < COUNT(numbers); i++) {
        struct sockaddr_un name = doorbell_of(mock.heard.token, numbers[i]);
        pass_trap(clapper, &name, "", 0, (int[1]){0}, 1, 0);
    }
}

SCENARIO(squatting_as_another_user, LOOPBACK | NEEDS_ROOT) {
    enum { PORT = 7100 };
    MUST(seteuid(NOBODY));
    int listener = listen_for_pairing(SOCK_STREAM, PORT), callers = 0;
    MUST(seteuid(0));
    struct flow flow = bystander_flow(SOCK_STREAM, PORT);
    for (int batch = 0; batch < 8; batch++) {
        peer_run(flow, tell_secrets, 0);
        for (int caller; (caller = accept(listener, NULL, NULL)) >= 0; callers++) {
            await_events(caller, POLLIN);
            REQUIRE(read(caller, &(char){0}, 1) == 0);
        }
    }
    REQUIRE(callers >= 2);
    MUST(close(listener));
    expect_bystander_on_ring(flow);
}

/* It knows all that the flow's owner does. */
SCENARIO(hello_as_another_user, LOOPBACK | NEEDS_ROOT) {
    for (int type = SOCK_STREAM; type <= SOCK_DGRAM; type++) {
        struct mock mock = new_mock(type);
        connect_mock(&mock);
        MUST(seteuid(NOBODY));
        call_victim(&mock);
        MUST(seteuid(0));
        struct message hello = honest_message(&mock);
        REQUIRE(send_attached(mock.connection, NULL, &hello, sizeof hello, NULL, 0));
        expect_refusal(&mock);
    }
}

/* It has a flow of its own, and names the token and the ring of another partner. */
SCENARIO(another_ring_claimed_as_another_user, LOOPBACK | NEEDS_ROOT) {
    struct mock first = paired_guest(SOCK_STREAM);
    switch_to_ring(&first);
    MUST(seteuid(NOBODY));
    struct mock second = greeted_mock(SOCK_STREAM), own = paired_guest(SOCK_STREAM);
    MUST(seteuid(0));
    struct message offer = honest_message(&second);
    offer.token = first.token;
    offer.ring_id = first.heard.ring_id;
    offer.ring_side = 0;
    int attached[3];
    prepare_offer(&second, attached);
    second.header->tags[0] = 0;
    REQUIRE(send_attached(second.connection, NULL, &offer, sizeof offer, attached, 1));
    REQUIRE(is_turned_away(&second) && second.header->tags[0] == 0);
    switch_to_ring(&own);
    ping_on_ring(&first);
}
