/* Hooks that run before the shim's constructor, and machines that lack something. */
#include "../support/scenario.h"

#include <dlfcn.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

/* Runs before any library's constructor, even libc's. */
static void use_sockets_early(int argc, char **argv) {
    if (argc < 2 || strcmp(argv[1], "hooks_run_before_every_constructor") != 0)
        return;
    on_signal(SIGUSR1, count_signal, 0);
    int listener = listen_on(ends.ipv4);
    struct flow flow = {connect_to(ends.ipv4, port_of(listener)), accept_from(listener)};
    int set = set_of(flow.fd, EPOLLIN);
    for (int batch = 0; batch < 10; batch++)
        play_both_ends(flow);
    send_text(flow.peer_fd, (intptr_t) "early");
    note_wait(set, PATIENCE_MS);
    read_once(flow.fd, 0);
}
__attribute__((used, section(".preinit_array"))) static void (*early)(int,
                                                                      char **) = use_sockets_early;

SCENARIO(hooks_run_before_every_constructor, LOCAL) {
    struct flow flow = loaded_flow();
    raise(SIGUSR1);
    SHOW(signals);
    unload(flow);
    expect_on_ring(flow);
}

static const char *early_loader_error;

/* The shim has pidfd_spawn even where libc lacks it, and then falls back on posix_spawn. That one
 * is called first, since finding it would clear the error. */
static void call_a_newer_function_early(int argc, char **argv) {
    if (argc < 2 || strcmp(argv[1], "no_error_of_the_loader_is_left") != 0)
        return;
    __typeof__(posix_spawn) *spawns[] = {posix_spawn, dlsym(RTLD_DEFAULT, "pidfd_spawn")};
    dlerror();
    for (size_t i = 0; i < COUNT(spawns) && spawns[i]; i++)
        spawns[i](&(int){0}, "/", NULL, NULL, argv, NULL);
    early_loader_error = dlerror();
}
__attribute__((used, section(".preinit_array"))) static void (*early_call)(int, char **) =
    call_a_newer_function_early;

SCENARIO(no_error_of_the_loader_is_left, LOCAL) {
    SHOW(early_loader_error == NULL);
    SHOW(dlerror() == NULL);
    unload(loaded_flow());
}

static void use_a_flow(void) {
    struct flow flow = loaded_flow();
    int set = set_of(flow.fd, EPOLLIN | EPOLLONESHOT);
    note_wait(set, PATIENCE_MS);
    force_give_back(flow.fd, 0);
    unload(flow);
    watch(set, EPOLL_CTL_MOD, flow.fd, EPOLLIN, 'm');
    warm_up(flow);
}

/* Covers a folder with an empty one, for this process alone. */
static void cover(const char *path, int flags) {
    MUST(unshare(CLONE_NEWNS));
    MUST(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    MUST(mount("none", path, "tmpfs", flags, NULL));
}

SCENARIO(without_dev_shm_or_huge_pages, LOCAL | NICS) {
    cover("/dev/shm", MS_RDONLY);
    MUST(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    use_a_flow();
}

/* Only the counters that the proof reads are left. */
SCENARIO(without_proc, LOCAL | NICS | ONE_NAMESPACE) {
    cover("/dev/shm", 0);
    MUST(mkdir("/dev/shm/net", 0755));
    MUST(mount("/proc/self/net", "/dev/shm/net", NULL, MS_BIND, NULL));
    MUST(mount("/dev/shm", "/proc", NULL, MS_BIND | MS_REC, NULL));
    use_a_flow();
}
