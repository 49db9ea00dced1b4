/* The filter that diverts a member's datagrams is out of the program's way. */
#include "support.h"

#include <linux/filter.h>
#include <linux/sock_diag.h>

static void note_filter_and_drops(int fd) {
    unsigned memory[SK_MEMINFO_VARS];
    socklen_t instructions = 0;
    MUST(getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory}));
    SHOW(getsockopt(fd, SOL_SOCKET, SO_GET_FILTER, NULL, &instructions));
    note("%u drops, %u instructions", memory[SK_MEMINFO_DROPS], instructions);
}

SCENARIO(member_shows_no_filter_and_no_drops, NICS) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    borrow_by(play_inward, flow);
    note_filter_and_drops(flow.fd);
    borrow_by(play_inward, flow);
    SHOW(setsockopt(flow.fd, SOL_SOCKET, SO_DETACH_FILTER, &(int){0}, sizeof(int)));
    note_filter_and_drops(flow.fd);
}

SCENARIO(holder_of_a_killed_members_socket_reads_on, NICS) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    pid_t child = MUST(fork());
    if (child == 0) {
        borrow_by(play_inward, flow);
        raise(SIGKILL);
    }
    int status;
    MUST(waitpid(child, &status, 0));
    REQUIRE(WIFSIGNALED(status));
    for (int batch = 0; batch < 8; batch++)
        play_inward(flow);
}

/* Each of the two children evicts the borrower, which then gives back. */
static void filter_behind_stopped_parent(int fd, intptr_t unused UNUSED) {
    stop_process(getppid());
    in_child(attach_own_filter, fd, 0);
    SHOW(recv(fd, NULL, 0, MSG_DONTWAIT));
    note_filter(fd);
    MUST(kill(getppid(), SIGCONT));
}

SCENARIO(childs_filter_outlasts_a_stopped_borrower, XDP) {
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    borrow_by(play_inward, flow);
    in_child(filter_behind_stopped_parent, flow.fd, 0);
    play_inward(flow);
    note_filter(flow.fd);
}

SCENARIO(filter_that_no_hook_saw_is_kept, NICS) {
    static struct sock_filter keep_all = BPF_STMT(BPF_RET | BPF_K, 0xffff);
    struct sock_fprog program = {1, &keep_all};
    struct flow flow = feed(member(group_a[IPV4], group_a[IPV4]), peer_ip(IPV4), group_a[IPV4]);
    register long value asm("r10") = (long)&program, length asm("r8") = sizeof program;
    long result = SYS_setsockopt;
    asm volatile("syscall"
                 : "+a"(result)
                 : "D"((long)flow.fd), "S"((long)SOL_SOCKET), "d"((long)SO_ATTACH_FILTER),
                   "r"(value), "r"(length)
                 : "rcx", "r11", "memory");
    REQUIRE(result == 0);
    expect_fallback(play_inward, flow, "socket_option");
    note_filter_and_drops(flow.fd);
}
