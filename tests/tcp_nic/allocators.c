/* libibverbs calls the program's allocator for every steering rule. */
#include "support.h"

#include <dlfcn.h>

enum { GIVE_BACKS = 60 };

static const char jemalloc[] = "libjemalloc.so.2";

static void preload_jemalloc(void) {
    const char *present = getenv("LD_PRELOAD") ?: "";
    if (!strstr(present, jemalloc)) {
        char *both;
        MUST(asprintf(&both, "%s %s", present, jemalloc));
        /* Every call then takes an arena's lock. */
        MUST(setenv("MALLOC_CONF", "tcache:false", true));
        run_with("LD_PRELOAD", both);
    }
    REQUIRE(dlsym(RTLD_DEFAULT, "mallctl"));
}

static atomic_bool is_done;
static atomic_int forks;

static void *fork_until_done(void *unused UNUSED) {
    for (long deadline = now_ms() + 6 * PATIENCE_MS; !is_done && now_ms() < deadline; forks++) {
        pid_t child = MUST(fork());
        if (child == 0)
            _exit(0);
        await_child(child);
        sleep_ms(1);
    }
    return NULL;
}

static void give_back_both(struct flow stream, struct flow datagrams) {
    force_give_back(stream.fd, 0);
    set_option(datagrams.fd, SOL_SOCKET, SO_BROADCAST, 1);
}

SCENARIO(rules_change_while_jemalloc_forks, MODEL) {
    run_with("ACCEL_BORROW_AFTER", "0");
    preload_jemalloc();
    struct flow stream = borrowed_flow(), datagrams = borrowed_datagrams(IPV4, CONNECTED);
    pthread_t forker = start_thread(fork_until_done, NULL);
    for (int round = 0; round < GIVE_BACKS || forks < GIVE_BACKS; round++) {
        give_back_both(stream, datagrams);
        /* It has to arrive, whether its rule is gone or overdue. */
        peer_run(datagrams, send_sized, 100);
        check_sized(datagrams.fd, 100);
        play_ping_pong(stream);
    }
    is_done = true;
    join_thread(forker);
    transfer_on_ring(stream, MB);
    borrow(datagrams);
    trade_words(datagrams);
}

static struct flow handled_stream, handled_datagrams;

static uint64_t bytes_through_jemalloc(void) {
    int (*mallctl)(const char *, void *, size_t *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctl");
    uint64_t taken, freed;
    REQUIRE(mallctl("thread.allocated", &taken, &(size_t){sizeof taken}, NULL, 0) == 0);
    REQUIRE(mallctl("thread.deallocated", &freed, &(size_t){sizeof freed}, NULL, 0) == 0);
    return taken + freed;
}

static void give_back_in_handler(int unused UNUSED) {
    give_back_both(handled_stream, handled_datagrams);
    for (int byte = 0; byte < 200; byte++)
        MUST(write(handled_stream.fd, "x", 1));
}

static void skip_bytes(int fd, intptr_t count) {
    REQUIRE(recv(fd, NULL, count, MSG_TRUNC | MSG_WAITALL) == count);
}

SCENARIO(handler_never_calls_the_allocator, MODEL) {
    run_with("ACCEL_BORROW_AFTER", "0");
    preload_jemalloc();
    handled_datagrams = borrowed_datagrams(IPV4, CONNECTED);
    handled_stream = borrowed_flow();
    on_signal(SIGUSR1, give_back_in_handler, 0);
    uint64_t before = bytes_through_jemalloc();
    raise(SIGUSR1);
    SHOW(bytes_through_jemalloc() - before);
    trade_words(handled_datagrams);
    peer_run(handled_stream, skip_bytes, 200);
    transfer_on_ring(handled_stream, MB);
    borrow(handled_datagrams);
}
