/* Opens flows, and proves from the kernel's segment counter that they are on the ring. */
#include "scenario.h"

enum { BATCH_ROUNDS = 32 };

static long segments_at_warm_up;
static int flows_warmed;

static struct addrinfo *resolve(const char *host, int port) {
    char service[8];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *address;
    REQUIRE(getaddrinfo(host, service, &hints, &address) == 0);
    return address;
}

/* Without Nagle's algorithm, loopback has delivered a small send by the time it returns. */
static int undelayed(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return fd;
}

int listen_on(const char *host) {
    struct addrinfo *address = resolve(host, 0);
    int fd = MUST(socket(address->ai_family, SOCK_STREAM, 0));
    MUST(bind(fd, address->ai_addr, address->ai_addrlen));
    MUST(listen(fd, 16));
    freeaddrinfo(address);
    return fd;
}

int port_of(int fd) {
    /* Both families have the port in the same place. */
    struct sockaddr_in6 address;
    MUST(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return ntohs(address.sin6_port);
}

int connect_to(const char *host, int port) {
    struct addrinfo *address = resolve(host, port);
    int fd = MUST(socket(address->ai_family, SOCK_STREAM, 0));
    MUST(connect(fd, address->ai_addr, address->ai_addrlen));
    freeaddrinfo(address);
    return undelayed(fd);
}

int accept_from(int listener) { return undelayed(MUST(accept(listener, NULL, NULL))); }

static void connect_for_peer(int port, intptr_t host) {
    peer_answer(connect_to((const char *)host, port));
}

struct flow open_flow_from(int listener, const char *peer_host) {
    struct flow port = {.peer_fd = port_of(listener)}, flow;
    flow.peer_fd = peer_run(port, connect_for_peer, (intptr_t)peer_host);
    flow.fd = accept_from(listener);
    MUST(close(listener));
    return flow;
}

struct flow open_flow(void) {
    return open_flow_from(listen_on(ends.ipv4), ends.ipv4);
}

static int peer_listener;

static void listen_for_peer(int unused UNUSED, intptr_t host) {
    peer_listener = listen_on((const char *)host);
    peer_answer(port_of(peer_listener));
}

int peer_listens(const char *host) {
    return peer_run((struct flow){0}, listen_for_peer, (intptr_t)host);
}

static void accept_for_peer(int unused UNUSED, intptr_t flags) {
    peer_answer(undelayed(MUST(accept4(peer_listener, NULL, NULL, flags))));
    MUST(close(peer_listener));
}

int peer_accepts(int flags) { return peer_run((struct flow){0}, accept_for_peer, flags); }

long counter_in(const char *table, const char *name) {
    char text[8192];
    int fd = MUST(open(table, O_RDONLY));
    text[MUST(read(fd, text, sizeof text - 1))] = '\0';
    MUST(close(fd));
    const char *tcp = strstr(text, "Tcp"), *wanted = tcp ? strstr(tcp, name) : NULL;
    const char *value = wanted ? strchr(tcp, '\n') : NULL;
    REQUIRE(value && wanted < value);
    for (; tcp < wanted; tcp++)
        if (*tcp == ' ')
            value = strchr(value, ' ') + 1;
    return atol(value);
}

long tcp_counter(const char *name) { return counter_in("/proc/net/snmp", name); }

static void receive_round(int fd, char round) {
    char byte;
    ssize_t result;
    while ((result = read(fd, &byte, 1)) < 0 && errno == EAGAIN)
        await_events(fd, POLLIN);
    REQUIRE(MUST(result) == 1 && byte == round);
}

static void pong(int fd, intptr_t unused UNUSED) {
    for (char round = 0; round < BATCH_ROUNDS; round++) {
        receive_round(fd, round);
        MUST(write(fd, &round, 1));
    }
}

void play_ping_pong(struct flow flow) {
    peer_start(flow, pong, 0);
    for (char round = 0; round < BATCH_ROUNDS; round++) {
        MUST(write(flow.fd, &round, 1));
        receive_round(flow.fd, round);
    }
    peer_join();
}

void keep_busy(struct flow flow) {
    for (int batch = 0; batch < 10; batch++)
        play_ping_pong(flow);
}

void play_both_ends(struct flow flow) {
    for (char round = 0; round < BATCH_ROUNDS; round++) {
        MUST(write(flow.fd, &round, 1));
        receive_round(flow.peer_fd, round);
        MUST(write(flow.peer_fd, &round, 1));
        receive_round(flow.fd, round);
    }
}

void warm_up_by(void (*play)(struct flow), struct flow flow) {
    flows_warmed++;
    for (long deadline = now_ms() + PATIENCE_MS; now_ms() < deadline;) {
        segments_at_warm_up = kernel_segments();
        play(flow);
        long segments = kernel_segments() - segments_at_warm_up;
        /* A counter that could not see this traffic would prove nothing. */
        REQUIRE(is_under_shim() || segments >= BATCH_ROUNDS);
        if (!is_under_shim() || segments == 0)
            return;
    }
    fail("the flow on descriptor %d never left the kernel", flow.fd);
}

void warm_up(struct flow flow) { warm_up_by(play_ping_pong, flow); }

struct flow borrowed_flow(void) {
    struct flow flow = open_flow();
    warm_up(flow);
    return flow;
}

void expect_no_segments(void) {
    long segments = kernel_segments() - segments_at_warm_up;
    /* Each end may still owe a delayed acknowledgement from before the borrow. */
    if (is_under_shim() && segments > 2 * flows_warmed)
        fail("the kernel carried %ld segments that belong on the ring", segments);
}

void expect_on_ring(struct flow flow) {
    play_ping_pong(flow);
    expect_no_segments();
}

struct flow loaded_flow(void) {
    struct flow flow = borrowed_flow();
    send_pattern(flow.fd, IN_FLIGHT);
    peer_sends_pattern(flow, IN_FLIGHT);
    await_arrival(flow, IN_FLIGHT);
    expect_no_segments();
    return flow;
}

void unload(struct flow flow) {
    receive_pattern(flow.fd, IN_FLIGHT);
    peer_run(flow, receive_pattern, IN_FLIGHT);
    exchange(flow);
}

void exchange(struct flow flow) {
    send_text(flow.fd, (intptr_t) "ping");
    peer_receives(flow, 4);
    peer_sends(flow, "pong");
    receive_text(flow.fd, 4);
}
