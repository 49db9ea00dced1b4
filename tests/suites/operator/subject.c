// A program to look at with the tools. Each argument is one step.
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (perror(#condition), exit(99)))

static int ends[2];
static long bytes_exchanged;

static void connect_ends(void) {
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (void *)&address, &length) == 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(ends[0], (void *)&address, length) == 0);
    CHECK((ends[1] = accept(listener, NULL, NULL)) >= 0);
    close(listener);
}

// Nothing listens on this port of the test's own namespace.
static void be_refused(int flags) {
    struct sockaddr_in address = {AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}, {0}};
    struct pollfd entry = {socket(AF_INET, SOCK_STREAM | flags, 0), .events = POLLOUT};
    CHECK(connect(entry.fd, (void *)&address, sizeof address) == -1);
    CHECK(poll(&entry, 1, 60000) == 1 && close(entry.fd) == 0);
}

// Each end sends five bytes and receives five, besides a peek and a receive that would block.
static void use_every_form(void) {
    char byte = 0;
    struct iovec one = {&byte, 1};
    struct msghdr message = {.msg_iov = &one, .msg_iovlen = 1};
    for (int i = 0; i < 2; i++) {
        int from = ends[i], to = ends[!i];
        CHECK(write(from, &byte, 1) == 1 && recv(to, &byte, 1, MSG_PEEK) == 1);
        CHECK(read(to, &byte, 1) == 1);
        CHECK(writev(from, &one, 1) == 1 && readv(to, &one, 1) == 1);
        CHECK(send(from, &byte, 1, MSG_NOSIGNAL) == 1 && recv(to, &byte, 1, MSG_WAITALL) == 1);
        CHECK(sendto(from, &byte, 1, 0, NULL, 0) == 1);
        CHECK(recvfrom(to, &byte, 1, 0, NULL, NULL) == 1);
        CHECK(sendmsg(from, &message, 0) == 1 && recvmsg(to, &message, 0) == 1);
        CHECK(recv(to, &byte, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
    }
}

static void exchange(void) {
    char byte = 0;
    bytes_exchanged += 2;
    for (int i = 0; i < 2; i++)
        CHECK(write(ends[i], &byte, 1) == 1 && read(ends[!i], &byte, 1) == 1);
}

static long snmp_counter(const char *format) {
    char line[1024];
    long count = -1;
    FILE *file = fopen("/proc/net/snmp", "r");
    while (fgets(line, sizeof line, file))
        sscanf(line, format, &count);
    fclose(file);
    return count;
}

static long segments_sent(void) {
    return snmp_counter("Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld");
}

static void exchange_until_off_the_kernel(void) {
    for (int round = 0; round < 20000; round++) {
        long before = segments_sent();
        for (int i = 0; i < 50; i++)
            exchange();
        if (segments_sent() == before) {
            // The report calls a flow accelerated if the ring has carried most of it.
            for (int i = 0; i < 50 * round; i++)
                exchange();
            return;
        }
        usleep(1000);
    }
    CHECK(!"it left the kernel");
}

static void leave_unread_and_wait(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    char bytes[123] = {0};
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &event) == 0);
    exchange_until_off_the_kernel();
    CHECK(write(ends[0], bytes, sizeof bytes) == sizeof bytes);
    CHECK(recv(ends[0], bytes, 1, MSG_DONTWAIT) == -1 && errno == EAGAIN);
    CHECK(epoll_wait(set, &event, 1, 200) == 0);
    CHECK(poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, 200) == 0);
}

static void join_three_groups_and_leave_one(void) {
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    struct in_addr here = {htonl(INADDR_LOOPBACK)};
    struct ip_mreq left = {{inet_addr("239.0.0.1")}, here};
    struct ip_mreqn left_by_index = {left.imr_multiaddr, .imr_ifindex = 1};
    struct ip_mreq_source one = {{inet_addr("232.0.0.2")}, here, {inet_addr("10.0.0.9")}};
    struct group_req kept = {.gr_interface = 1};
    *(struct sockaddr_in *)&kept.gr_group =
        (struct sockaddr_in){AF_INET, .sin_addr.s_addr = inet_addr("239.0.0.3")};
    CHECK(setsockopt(udp, IPPROTO_IP, IP_ADD_MEMBERSHIP, &left, sizeof left) == 0);
    CHECK(setsockopt(udp, IPPROTO_IP, IP_ADD_SOURCE_MEMBERSHIP, &one, sizeof one) == 0);
    CHECK(setsockopt(udp, IPPROTO_IP, MCAST_JOIN_GROUP, &kept, sizeof kept) == 0);
    CHECK(!setsockopt(udp, IPPROTO_IP, IP_DROP_MEMBERSHIP, &left_by_index, sizeof left_by_index));
}

static void send_datagrams_for_two_minutes(void) {
    struct sockaddr_in peer = {AF_INET, htons(9), {inet_addr("10.9.0.2")}, {0}};
    int udp = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(connect(udp, (void *)&peer, sizeof peer) == 0);
    for (int i = 0; i < 120000; i++, usleep(1000))
        CHECK(send(udp, "", 1, 0) == 1);
}

static void await_file(const char *name) {
    printf("%s\n", name);
    fflush(stdout);
    for (int i = 0; i < 12000 && access(name, F_OK) != 0; i++)
        usleep(10000);
}

// The child has a short connection, as nobody if it can, and is killed.
static void have_a_child(void) {
    CHECK(wait(NULL) == -1 && errno == ECHILD);
    if (fork() == 0) {
        CHECK(getuid() != 0 || setuid(65534) == 0);
        connect_ends();
        exchange();
        raise(SIGKILL);
    }
    CHECK(wait(NULL) > 0);
}

// A worker sends 1,000 bytes and more on a ring, and says how many bytes it has sent in all.
static void have_a_worker(int signal) {
    if (fork() == 0) {
        connect_ends();
        exchange_until_off_the_kernel();
        for (int i = 0; i < 500; i++)
            exchange();
        printf("sent %ld\n", bytes_exchanged);
        fflush(stdout);
        raise(signal);
        exit(0);
    }
    CHECK(wait(NULL) > 0);
}

// Four processes each fork 300 workers in turn, of which every third is killed. Each sends 2 bytes.
static void churn(void) {
    for (int line = 0; line < 4; line++) {
        if (fork() != 0)
            continue;
        for (int i = 0; i < 300; i++) {
            if (fork() == 0) {
                connect_ends();
                exchange();
                raise(i % 3 ? 0 : SIGKILL);
                exit(0);
            }
            CHECK(wait(NULL) > 0);
        }
        exit(0);
    }
    for (int line = 0; line < 4; line++)
        CHECK(wait(NULL) > 0);
}

static struct sockaddr_in receiver = {.sin_family = AF_INET};

static long datagrams_delivered(void) { return snmp_counter("Udp: %ld"); }

static void borrow_one_sender(void) {
    char byte = 0;
    receiver.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    receiver.sin_port = htons(7000);
    for (int i = 0; i < 2; i++)
        ends[i] = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(bind(ends[0], (void *)&receiver, sizeof receiver) == 0);
    CHECK(connect(ends[1], (void *)&receiver, sizeof receiver) == 0);
    for (int round = 0, quiet = 0; quiet < 10; round++, usleep(1000)) {
        long before = datagrams_delivered();
        CHECK(round < 20000);
        for (int i = 0; i < 50; i++)
            CHECK(write(ends[1], &byte, 1) == 1 && read(ends[0], &byte, 1) == 1);
        quiet += datagrams_delivered() == before;
    }
}

// A sender that makes a socket for each datagram is never borrowed.
static void hear_many_senders(void) {
    char bytes[1000] = {0};
    for (int i = 0; i < 100; i++) {
        int udp = socket(AF_INET, SOCK_DGRAM, 0);
        CHECK(sendto(udp, bytes, sizeof bytes, 0, (void *)&receiver, sizeof receiver) > 0);
        CHECK(read(ends[0], bytes, sizeof bytes) == sizeof bytes && close(udp) == 0);
        CHECK(write(ends[1], bytes, 1) == 1 && read(ends[0], bytes, 1) == 1);
    }
}

int main(int count, char **steps) {
    for (int i = 1; i < count; i++) {
        const char *step = steps[i];
        if (!strcmp(step, "connect"))
            connect_ends();
        else if (!strcmp(step, "refused"))
            be_refused(0), be_refused(SOCK_NONBLOCK);
        else if (!strcmp(step, "forms"))
            use_every_form();
        else if (!strcmp(step, "borrow"))
            exchange_until_off_the_kernel();
        else if (!strcmp(step, "close"))
            CHECK(close(ends[0]) == 0 && close(ends[1]) == 0);
        else if (!strcmp(step, "stall"))
            leave_unread_and_wait();
        else if (!strcmp(step, "join"))
            join_three_groups_and_leave_one();
        else if (!strcmp(step, "datagrams"))
            send_datagrams_for_two_minutes();
        else if (!strcmp(step, "child"))
            have_a_child();
        else if (!strcmp(step, "listen"))
            CHECK(listen(socket(AF_INET, SOCK_STREAM, 0), 1) == 0);
        else if (!strcmp(step, "worker"))
            have_a_worker(0);
        else if (!strcmp(step, "killed-worker"))
            have_a_worker(SIGKILL);
        else if (!strcmp(step, "churn"))
            churn();
        else if (!strcmp(step, "detach"))
            fork() ? exit(0) : (void)0;
        else if (!strcmp(step, "drop"))
            CHECK(getuid() != 0 || setuid(65534) == 0);
        else if (!strcmp(step, "one-sender"))
            borrow_one_sender();
        else if (!strcmp(step, "many-senders"))
            hear_many_senders();
        else if (!strcmp(step, "die"))
            raise(SIGKILL);
        else
            await_file(step);
    }
    return 0;
}
