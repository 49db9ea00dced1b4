/* Connections that NAT turns to another port of their own namespace, as a sidecar's are. The ends
 * have no privilege and no guardian. */
#include "support.h"

#include <linux/netfilter_ipv4.h>
#include <sys/stat.h>
#include <sys/un.h>

enum { PROXY_PORT = 15001, SERVICE_PORT = 80, CLIENT_PORT = 20000 };

static int listener;

static void redirect_services(void) {
    prepare_traffic();
    on_host(
        "ip route add 10.96.0.0/24 dev lo src 10.9.0.1; ip route add fd96::/64 dev lo src fd09::1;"
        "nft 'table inet mesh { chain out { type nat hook output priority -100;"
        " tcp dport %d redirect to :%d; }; }'",
        SERVICE_PORT, PROXY_PORT);
    drop_privileges();
    struct address any = address_of("::", PROXY_PORT);
    listener = MUST(socket(AF_INET6, SOCK_STREAM, 0));
    MUST(bind(listener, &any.any, any.length));
    MUST(listen(listener, 16));
}

static int connect_to_service(int port, const char *service) {
    struct address remote = address_of(service, SERVICE_PORT);
    struct address local =
        address_of(remote.any.sa_family == AF_INET ? "10.9.0.1" : "fd09::1", port);
    int fd = MUST(socket(remote.any.sa_family, SOCK_STREAM, 0));
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(fd, SOL_TCP, TCP_NODELAY, 1);
    MUST(bind(fd, &local.any, local.length));
    MUST(connect(fd, &remote.any, remote.length));
    return fd;
}

static void call_service(int port, intptr_t service) {
    peer_answer(connect_to_service(port, (const char *)service));
}

static struct flow open_redirected(const char *service, int port) {
    int peer_fd = peer_run((struct flow){.peer_fd = port}, call_service, (intptr_t)service);
    return (struct flow){accept_from(listener), peer_fd};
}

SCENARIO(redirected_connection, LOCAL | BARE_PRELOAD) {
    redirect_services();
    const char *services[] = {"10.96.0.1", "fd96::1", "10.9.0.1"};
    for (int i = 0; i < COUNT(services); i++) {
        struct flow flow = open_redirected(services[i], 0);
        warm_up(flow);
        send_pattern(flow.fd, IN_FLIGHT);
        peer_sends_pattern(flow, IN_FLIGHT);
        force_give_back(flow.fd, 0);
        unload(flow);
        warm_up(flow);
        struct address original = {0};
        MUST(getsockopt(flow.fd, i == 1 ? SOL_IPV6 : SOL_IP, SO_ORIGINAL_DST, &original,
                        &(socklen_t){sizeof original.v6}));
        note("meant for %s", address_text(&original));
        SHOW(has_input_within(listener, 0));
        close_socket(flow.fd, 0);
        peer_run(flow, close_socket, 0);
    }
}

static void count_input(int fd, intptr_t unused UNUSED) {
    receive_pattern(fd, IN_FLIGHT);
    read_once(fd, 0);
}

static void ping_proxy(struct flow flow) {
    for (char round = 0, byte = 'p'; round < 32; round++)
        REQUIRE(write(flow.fd, &byte, 1) == 1 && read(flow.fd, &byte, 1) == 1);
}

static void check_killed_proxys_bytes(const char *redirected, void (*prepare)(struct flow)) {
    prepare_traffic();
    on_host("ip route add 10.96.0.0/24 dev lo src 10.9.0.1;"
            "nft 'table ip mesh { chain out { type nat hook output priority -100;"
            " %s meta l4proto tcp redirect to :%d; }; }'",
            redirected, PROXY_PORT);
    drop_privileges();
    struct address any = address_of("0.0.0.0", PROXY_PORT);
    listener = MUST(socket(AF_INET, SOCK_STREAM, 0));
    MUST(bind(listener, &any.any, any.length));
    MUST(listen(listener, 16));
    int fd = connect_to_service(0, "10.96.0.1");
    pid_t proxy = MUST(fork());
    if (proxy == 0) {
        MUST(close(fd));
        int served = accept_from(listener);
        for (char byte; MUST(read(served, &byte, 1)) == 1 && byte == 'p';)
            MUST(write(served, &byte, 1));
        send_pattern(served, IN_FLIGHT);
        raise(SIGKILL);
    }
    prepare((struct flow){.fd = fd});
    MUST(write(fd, "e", 1));
    MUST(waitpid(proxy, NULL, 0));
    in_child(count_input, fd, 0);
    SHOW(has_input_within(listener, 0));
}

static void borrow_from_proxy(struct flow flow) { warm_up_by(ping_proxy, flow); }

/* The rule also catches a connection to the client's own address, which the bytes could take. */
SCENARIO(killed_proxys_bytes_reach_another_reader, LOCAL | BARE_PRELOAD) {
    check_killed_proxys_bytes("ip daddr != 127.0.0.1", borrow_from_proxy);
}

static void await_refusal(struct flow flow) {
    UNTIL((ping_proxy(flow),
           !is_under_shim() || socket_stat(flow.fd, ".reason_code == \"no_loopback\"")));
}

SCENARIO(killed_proxys_bytes_where_even_loopback_is_redirected, LOCAL | BARE_PRELOAD) {
    check_killed_proxys_bytes("", await_refusal);
}

static void send_tag(int fd, intptr_t tag) { MUST(write(fd, &(char){tag}, 1)); }

static void expect_tag(int fd, intptr_t tag) {
    char byte;
    REQUIRE(has_input_within(fd, PATIENCE_MS) && MUST(read(fd, &byte, 1)) == 1 && byte == tag);
}

/* The second gets another port from NAT, and the third starts from just that. So by their
 * addresses, the third's client and the second's server are one connection. They keep in step, too.
 */
SCENARIO(redirected_connections_with_a_changed_port, LOCAL | BARE_PRELOAD) {
    redirect_services();
    open_redirected("10.96.0.1", CLIENT_PORT);
    struct flow flows[2] = {open_redirected("10.96.0.2", CLIENT_PORT)};
    struct sockaddr_in6 seen;
    MUST(getpeername(flows[0].fd, (struct sockaddr *)&seen, &(socklen_t){sizeof seen}));
    SHOW(ntohs(seen.sin6_port) != CLIENT_PORT);
    flows[1] = open_redirected("10.96.0.2", ntohs(seen.sin6_port));
    for (int round = 0; round < 400; round++) {
        for (int i = 0; i < COUNT(flows); i++)
            peer_run(flows[i], send_tag, 'a' + i);
        for (int i = 0; i < COUNT(flows); i++) {
            expect_tag(flows[i].fd, 'a' + i);
            send_tag(flows[i].fd, 'A' + i);
        }
        for (int i = 0; i < COUNT(flows); i++)
            peer_run(flows[i], expect_tag, 'A' + i);
    }
    note("each byte has reached its own connection");
}

/* It connects a socket to itself on the client's own address, and says hello in the name of that.
 */
static void pose_as_the_target(int port, intptr_t service_port) {
    struct address same = address_of("10.9.0.1", port);
    int fake = MUST(socket(AF_INET, SOCK_STREAM, 0)),
        line = MUST(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    set_option(fake, SOL_SOCKET, SO_REUSEADDR, 1);
    MUST(bind(fake, &same.any, same.length));
    MUST(connect(fake, &same.any, same.length));
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1,
                          "sockaccel/3/tcp/10.9.0.1:%d-10.96.0.1:%d", port, (int)service_port);
    MUST(connect(line, (struct sockaddr *)&name, sizeof name.sun_family + 1 + length));
    struct stat status;
    MUST(fstat(fake, &status));
    MUST(send(line, (uint64_t[]){3, 1, status.st_ino, 4096, 0, 0}, 6 * sizeof(uint64_t), 0));
    peer_answer(line);
}

static void tell_if_readable(int line, intptr_t unused UNUSED) {
    peer_answer(has_input_within(line, 0));
}

static void expect_no_offer(int line, intptr_t unused UNUSED) {
    REQUIRE(recv(line, &(char){0}, 1, 0) <= 0);
}

/* The real server keeps its end on the kernel, so the client waits for anyone. */
SCENARIO(only_the_target_of_a_redirect_is_believed, LOCAL | BARE_PRELOAD) {
    redirect_services();
    struct flow flow = {.fd = connect_to_service(CLIENT_PORT, "10.96.0.1")};
    flow.peer_fd = accept_from(listener);
    set_option(flow.peer_fd, SOL_SOCKET, SO_PEEK_OFF, 0);
    play_both_ends(flow);
    if (is_under_shim()) {
        struct flow line = {.peer_fd = peer_run((struct flow){.peer_fd = CLIENT_PORT},
                                                pose_as_the_target, SERVICE_PORT)};
        UNTIL((play_both_ends(flow), peer_run(line, tell_if_readable, 0)));
        peer_run(line, expect_no_offer, 0);
    }
    play_both_ends(flow);
    SHOW(has_input_within(listener, 0));
}
