/* The program's stack, descriptors, tasks and memory are its own. */
#include "../support/scenario.h"

#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <ucontext.h>

enum { STACK = 64 << 10, PAINT = 0xa5, ALLOWANCE = 2048 };

static struct flow played;
static int played_set;

static void play_with_every_wait(void) {
    for (int i = 0; i < 40; i++) {
        char byte = 'p';
        struct pollfd entry = {played.fd, POLLIN, 0};
        fd_set readable = {0};
        FD_SET(played.fd, &readable);
        struct iovec parts[] = {{NULL, 0}, {&byte, 1}};
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
        i % 3 == 0   ? send(played.fd, &byte, 1, 0)
        : i % 3 == 1 ? writev(played.fd, parts, COUNT(parts))
                     : sendmsg(played.fd, &message, 0);
        i % 4 == 0   ? poll(&entry, 1, PATIENCE_MS)
        : i % 4 == 1 ? epoll_wait(played_set, &(struct epoll_event){0}, 1, PATIENCE_MS)
        : i % 4 == 2 ? select(played.fd + 1, &readable, NULL, NULL, NULL)
                     : 0;
        i % 5 == 0   ? readv(played.fd, parts, COUNT(parts))
        : i % 5 == 1 ? recvmmsg(played.fd, &(struct mmsghdr){message, 0}, 1, 0, NULL)
                     : recvmsg(played.fd, &message, 0);
    }
}

static void close_played(void) { close(played.fd); }

static long deepest;

static void run_on_painted_stack(void (*work)(void)) {
    static unsigned char stack[STACK];
    ucontext_t here, there;
    memset(stack, PAINT, STACK);
    MUST(getcontext(&there));
    there.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK};
    there.uc_link = &here;
    makecontext(&there, work, 0);
    MUST(swapcontext(&here, &there));
    long unused = 0;
    while (stack[unused] == PAINT)
        unused++;
    deepest = STACK - unused > deepest ? STACK - unused : deepest;
}

static void echo_bytes(int fd, intptr_t count) {
    for (char byte; count--; MUST(write(fd, &byte, 1)))
        REQUIRE(read(fd, &byte, 1) == 1);
}

static void play_on_painted_stack(struct flow flow) {
    peer_start(flow, echo_bytes, 40);
    run_on_painted_stack(play_with_every_wait);
    peer_join();
}

/* Its own frames and libc's take under 512 bytes, once the loader has bound the names. */
SCENARIO(hooks_take_little_stack_while_they_borrow, LOCAL | NICS) {
    struct flow first = open_flow();
    played = first;
    played_set = set_of(first.fd, EPOLLIN);
    play_on_painted_stack(first);
    close_played();
    deepest = 0;
    played = open_flow();
    played_set = set_of(played.fd, EPOLLIN);
    warm_up_by(play_on_painted_stack, played);
    force_give_back(played.fd, 0);
    warm_up_by(play_on_painted_stack, played);
    run_on_painted_stack(close_played);
    if (deepest > 512 + (is_under_shim() ? ALLOWANCE : 0))
        fail("%ld bytes of stack", deepest);
    note("within the allowance");
}

static void limit(int resource, rlim_t most) {
    MUST(setrlimit(resource, &(struct rlimit){most, most}));
}

static int by_open(void) { return open("/dev/null", O_RDONLY); }

static int by_socket(void) { return socket(AF_INET, SOCK_STREAM, 0); }

static int by_fopen(void) {
    FILE *file = fopen("/dev/null", "r");
    return file ? fileno(file) : -1;
}

static void take_every_descriptor(int (*take)(void)) {
    limit(RLIMIT_NOFILE, 200);
    struct flow flow = loaded_flow();
    int last = 0;
    while (last < flow.fd)
        last = MUST(take());
    for (int fd; (fd = take()) >= 0; last = fd)
        REQUIRE(fd == last + 1);
    note("%s after number %d", strerror(errno), last);
    unload(flow);
}

SCENARIO(every_descriptor_can_be_a_file, LOCAL) { take_every_descriptor(by_open); }

SCENARIO(every_descriptor_can_be_a_socket, LOCAL) { take_every_descriptor(by_socket); }

SCENARIO(every_descriptor_can_be_a_stream, LOCAL) { take_every_descriptor(by_fopen); }

SCENARIO(temporary_file_gets_a_descriptor_of_ours, LOCAL) {
    limit(RLIMIT_NOFILE, 200);
    struct flow flow = loaded_flow();
    for (int fd = 0; fd < 198;)
        if ((fd = raw_call(SYS_dup, STDIN_FILENO, 0, 0)) < 0)
            break;
    char name[] = "/tmp/XXXXXX.log";
    SHOW(mkstemps(name, 4) >= 0 && unlink(name) == 0);
    unload(flow);
}

SCENARIO(lowest_descriptor_is_never_taken, LOCAL | XDP) {
    struct flow flow = borrowed_flow();
    int lowest = MUST(by_open());
    for (long end = now_ms() + 1500; now_ms() < end; play_ping_pong(flow))
        for (int i = 0; i < 2000; i++) {
            MUST(close(lowest));
            REQUIRE(by_open() == lowest);
        }
    expect_on_ring(flow);
}

SCENARIO(our_thread_makes_room_for_a_child, LOCAL | NEEDS_ROOT) {
    int user = 100000 + getpid();
    struct flow flow = loaded_flow();
    MUST(setresuid(user, user, user));
    limit(RLIMIT_NPROC, 2);
    in_child(do_nothing, 0, 0);
    unload(flow);
}

static void *confine_as_haproxy(void *unused UNUSED) {
    static atomic_int arrived;
    for (long end = now_ms() + 1000, mine = ++arrived; mine < 2 && arrived < 2 && now_ms() < end;)
        ;
    MUST(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    limit(RLIMIT_NPROC, 0);
    return NULL;
}

SCENARIO(borrowed_after_the_program_forbids_new_threads, LOCAL | NEEDS_ROOT) {
    int user = 100000 + getpid();
    MUST(setresuid(user, user, user));
    struct flow flow = open_flow();
    pthread_t other;
    REQUIRE(pthread_create(&other, NULL, confine_as_haproxy, NULL) == 0);
    confine_as_haproxy(NULL);
    REQUIRE(pthread_join(other, NULL) == 0);
    confine_as_haproxy(NULL);
    sleep_ms(2000);
    warm_up(flow);
}

SCENARIO(queues_are_neither_locked_nor_dumped, LOCAL | NEEDS_ROOT) {
    struct flow flow = borrowed_flow();
    SHOW(mlockall(MCL_CURRENT | MCL_FUTURE));
    warm_up(flow);
    long before = status_kib("RssShmem:");
    for (int i = 0; i < 8; i++)
        borrowed_flow();
    REQUIRE(status_kib("RssShmem:") <= before + 8 * 16);
    FILE *maps = fopen("/proc/self/smaps", "r");
    int unlocked = 0;
    bool is_ours = false;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        is_ours |= strstr(line, "/memfd:") && !strstr(line, "mailbox");
        if (is_ours && strstr(line, "VmFlags:")) {
            REQUIRE(strstr(line, " dd"));
            is_ours = false, unlocked += !strstr(line, " lo");
        }
    }
    REQUIRE((unlocked > 8) == is_under_shim());
}

SCENARIO(all_memory_fits_the_usual_lock_limit, LOCAL | NEEDS_ROOT) {
    limit(RLIMIT_MEMLOCK, 8 << 20);
    MUST(setresuid(1234, 1234, 1234));
    SHOW(mlockall(MCL_CURRENT));
}

SCENARIO(address_space_stays_the_programs, LOCAL) {
    borrowed_flow();
    limit(RLIMIT_AS, (status_kib("VmSize:") << 10) + (32 << 20));
    for (int i = 0; i < ends.many * 3; i++)
        play_ping_pong(open_flow());
    SHOW(mmap(NULL, 16 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

/* Linux counts descriptors in flight against their sender's user. */
static int unread_offers(void) {
    int count = 0;
    for (int fd = 0, end = getdtablesize(); fd < end && fd < 1 << 15; fd++) {
        char path[40], info[256] = "";
        sprintf(path, "/proc/self/fdinfo/%d", fd);
        int file = open(path, O_RDONLY);
        if (file >= 0) {
            MUST(read(file, info, sizeof info - 1));
            close(file);
        }
        const char *field = strstr(info, "scm_fds:");
        count += field && atoi(field + 8) > 0;
    }
    return count;
}

/* Each falls silent one call later than the last, so that one does just after its offer. */
SCENARIO(silent_pairings_leave_no_descriptor_in_flight, LOCAL_THREADS) {
    for (int calls = 124; calls < 144; calls++) {
        struct flow flow = open_flow();
        int order[] = {flow.fd, flow.peer_fd, flow.peer_fd, flow.fd};
        for (int call = 0; call < calls; call++)
            MUST(call % 2 ? read(order[call % 4], &(char){0}, 1) : write(order[call % 4], "", 1));
        sleep_ms(2);
    }
    REQUIRE(!is_under_shim() || unread_offers() > 0);
    for (int second = 0; unread_offers() > 0; second++) {
        REQUIRE(second < 30);
        sleep_ms(1000);
    }
    note("none is in flight");
}
