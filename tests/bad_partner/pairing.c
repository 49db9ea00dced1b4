/* The mock's side of pairing. */
#include "mock.h"

#include <stddef.h>

enum { MOST_ATTACHED = 253, SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL };

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MOST_ATTACHED * sizeof(int))];
};

struct mock new_mock(int type) {
    /* With a token of its own, each mock has a ring of its own. */
    static uint64_t tokens;
    struct sockaddr_in any = loopback_port(0);
    struct mock mock = {.type = type, .token = ++tokens, .capacity = PAGE};
    mock.fd = MUST(socket(AF_INET, type | SOCK_CLOEXEC, 0));
    MUST(bind(mock.fd, (struct sockaddr *)&any, sizeof any));
    mock.port = port_of(mock.fd);
    return mock;
}

void connect_mock(struct mock *mock) {
    struct sockaddr_in address = loopback_port(VICTIM_PORT);
    MUST(connect(mock->fd, (struct sockaddr *)&address, sizeof address));
}

void ping(struct mock *mock) {
    char byte = ++mock->sent;
    REQUIRE(write(mock->fd, &byte, 1) == 1);
    await_events(mock->fd, POLLIN);
    REQUIRE(read(mock->fd, &byte, 1) == 1 && byte == (char)mock->sent);
}

void ping_until_readable(struct mock *mock, int fd) {
    long deadline = now_ms() + PATIENCE_MS;
    for (; MUST(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0)) == 0; ping(mock))
        REQUIRE(now_ms() < deadline);
}

socklen_t name_length(const struct sockaddr_un *name) {
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1);
}

struct sockaddr_un doorbell_of(uint64_t token, int number) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    sprintf(name.sun_path + 1, "sockaccel/3/bell/%lx/%d", token, number);
    return name;
}

static struct sockaddr_un pairing_name(int type, int port) {
    char ends[2][24];
    sprintf(ends[0], "127.0.0.1:%d", port);
    sprintf(ends[1], "127.0.0.1:%d", VICTIM_PORT);
    int first = strcmp(ends[0], ends[1]) > 0;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    sprintf(name.sun_path + 1, "sockaccel/3/%s/%s-%s", type == SOCK_STREAM ? "tcp" : "udp",
            ends[first], ends[!first]);
    return name;
}

int listen_for_pairing(int type, int port) {
    struct sockaddr_un name = pairing_name(type, port);
    int listener = MUST(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    MUST(bind(listener, (struct sockaddr *)&name, name_length(&name)));
    MUST(listen(listener, 8));
    return listener;
}

void call_victim(struct mock *mock) {
    struct sockaddr_un name = pairing_name(mock->type, mock->port);
    mock->connection = MUST(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    long deadline = now_ms() + PATIENCE_MS;
    for (; connect(mock->connection, (struct sockaddr *)&name, name_length(&name)); ping(mock))
        REQUIRE(errno == ECONNREFUSED && now_ms() < deadline);
}

struct mock greeted_mock(int type) {
    struct mock mock = new_mock(type);
    int listener = listen_for_pairing(type, mock.port);
    connect_mock(&mock);
    ping_until_readable(&mock, listener);
    mock.connection = MUST(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    MUST(close(listener));
    REQUIRE(read(mock.connection, &mock.heard, sizeof mock.heard) == sizeof mock.heard);
    mock.capacity = mock.heard.capacity;
    return mock;
}

struct message honest_message(struct mock *mock) {
    struct stat status;
    MUST(fstat(mock->fd, &status));
    return (struct message){3, mock->token, status.st_ino, mock->capacity, mock->token, 1};
}

bool send_attached(int socket, const struct sockaddr_un *to, const void *bytes, size_t length,
                   const int *fds, int count) {
    union rights rights = {{CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    for (int i = 0; i < count; i++)
        memcpy(CMSG_DATA(&rights.header) + i * sizeof(int), &fds[i], sizeof(int));
    struct msghdr message = {
        .msg_name = (void *)to,
        .msg_namelen = to ? name_length(to) : 0,
        .msg_iov = &(struct iovec){(void *)bytes, length},
        .msg_iovlen = 1,
        .msg_control = &rights,
        .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0,
    };
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

bool is_turned_away(struct mock *mock) {
    ping_until_readable(mock, mock->connection);
    return recv(mock->connection, &(char){0}, 1, MSG_PEEK) <= 0;
}

static size_t queue_bytes(const struct mock *mock) {
    return mock->capacity + (mock->type == SOCK_DGRAM ? DATAGRAM_SLACK : 0);
}

size_t flow_bytes(const struct mock *mock) { return PAGE + 2 * queue_bytes(mock); }

int memory_file(size_t length, int seals) {
    int file = MUST(memfd_create("mock", MFD_ALLOW_SEALING | MFD_CLOEXEC));
    MUST(ftruncate(file, length));
    MUST(fcntl(file, F_ADD_SEALS, seals));
    return file;
}

void *map_file(int file, size_t length) {
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(memory != MAP_FAILED);
    return memory;
}

static void join(struct mock *mock, int side, const int attached[3]) {
    mock->side = side;
    mock->header = map_file(mock->flow_file = attached[0], flow_bytes(mock));
    mock->ring = map_file(mock->ring_file = attached[1], RING_BYTES);
    mock->header->tags[side] = 1;
}

struct mock paired_guest(int type) {
    struct mock mock = new_mock(type);
    connect_mock(&mock);
    call_victim(&mock);
    struct message hello = honest_message(&mock);
    REQUIRE(send_attached(mock.connection, NULL, &hello, sizeof hello, NULL, 0));
    REQUIRE(!is_turned_away(&mock));

    union rights rights;
    struct msghdr offer = {.msg_iov = &(struct iovec){&mock.heard, sizeof mock.heard},
                           .msg_iovlen = 1,
                           .msg_control = &rights,
                           .msg_controllen = sizeof rights};
    int attached[3];
    REQUIRE(recvmsg(mock.connection, &offer, MSG_CMSG_CLOEXEC) == sizeof mock.heard);
    REQUIRE(rights.header.cmsg_len == CMSG_LEN(sizeof attached));
    memcpy(attached, CMSG_DATA(&rights.header), sizeof attached);
    mock.capacity = mock.heard.capacity;
    join(&mock, 1, attached);
    REQUIRE(write(mock.control = attached[2], &(char){JOINED}, 1) == 1);
    /* The victim hangs up once it has seen the join. */
    ping_until_readable(&mock, mock.connection);
    return mock;
}

void prepare_offer(struct mock *mock, int attached[3]) {
    int control[2];
    MUST(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, control));
    mock->control = control[0];
    attached[0] = memory_file(flow_bytes(mock), SEALS);
    attached[1] = memory_file(RING_BYTES, SEALS);
    attached[2] = control[1];
    join(mock, 0, attached);
}

void make_offer(struct mock *mock) {
    struct message offer = honest_message(mock);
    int attached[3];
    prepare_offer(mock, attached);
    REQUIRE(send_attached(mock->connection, NULL, &offer, sizeof offer, attached, 3));
    MUST(close(attached[2]));
    ping_until_readable(mock, mock->connection);
    REQUIRE(mock->header->tags[1] != 0);
}

struct mock paired_host(int type) {
    struct mock mock = greeted_mock(type);
    make_offer(&mock);
    return mock;
}
