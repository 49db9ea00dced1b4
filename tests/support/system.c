/* One-line forms of the system calls that scenarios use as steps. */
#include "scenario.h"

#include <dirent.h>
#include <glob.h>
#include <setjmp.h>

bool is_under_shim(void) {
    const char *preload = getenv("LD_PRELOAD");
    return preload && strstr(preload, "libsockaccel");
}

void sleep_ms(int milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0)
        REQUIRE(errno == EINTR);
}

long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void set_nonblocking(int fd, bool on) {
    int others = MUST(fcntl(fd, F_GETFL)) & ~O_NONBLOCK;
    MUST(fcntl(fd, F_SETFL, on ? others | O_NONBLOCK : others));
}

void set_option(int fd, int level, int name, int value) {
    MUST(setsockopt(fd, level, name, &value, sizeof value));
}

int get_option(int fd, int level, int name) {
    int value;
    MUST(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
    return value;
}

void set_timeout(int fd, int name, int milliseconds) {
    struct timeval timeout = {milliseconds / 1000, milliseconds % 1000 * 1000};
    MUST(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof timeout));
}

int unread_bytes(int fd) {
    int count;
    MUST(ioctl(fd, FIONREAD, &count));
    return count;
}

void on_signal(int number, void (*handler)(int), int flags) {
    MUST(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL));
}

pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

void *join_thread(pthread_t thread) {
    void *result;
    REQUIRE(pthread_join(thread, &result) == 0);
    return result;
}

void await_child(pid_t child) {
    int status;
    MUST(waitpid(child, &status, 0));
    if (status != 0)
        fail("a child ended with wait status %#x", status);
}

void in_child(task *run, int fd, intptr_t argument) {
    pid_t child = MUST(fork());
    if (child == 0) {
        run(fd, argument);
        exit(0);
    }
    await_child(child);
}

int pattern_file(size_t length) {
    int fd = MUST(memfd_create("pattern", 0));
    unsigned char *bytes = malloc(length);
    fill_pattern(bytes, length, 0);
    REQUIRE(pwrite(fd, bytes, length, 0) == (ssize_t)length);
    free(bytes);
    return fd;
}

void pass_descriptor(int channel, int *fd, bool is_sender) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *fd)] = {0};
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {NULL, 0, &byte, 1, control, sizeof control, 0};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){CMSG_LEN(sizeof *fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), fd, sizeof *fd);
    REQUIRE((is_sender ? sendmsg(channel, &message, 0) : recvmsg(channel, &message, 0)) == 1);
    memcpy(fd, CMSG_DATA(header), sizeof *fd);
}

static void await_sleep(int thread_id) {
    char path[64], status[512] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread_id);
    for (int look = 0; !strstr(status, ") S "); look++) {
        REQUIRE(look < PATIENCE_MS / NAP_MS);
        sleep_ms(NAP_MS);
        int file = MUST(open(path, O_RDONLY));
        MUST(read(file, status, sizeof status - 1));
        MUST(close(file));
    }
}

void tick_every(int microseconds) {
    struct timeval period = {0, microseconds};
    MUST(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL));
}

static sigjmp_buf escape;

static void jump_out(int number UNUSED) { siglongjmp(escape, 1); }

void jump_out_of(task *wait, int fd) {
    if (sigsetjmp(escape, true) == 0) {
        on_signal(SIGALRM, jump_out, SA_RESTART);
        MUST(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, NAP_MS * 1000}}, NULL));
        wait(fd, 0);
        fail("the wait returned");
    }
}

static void *run_job(void *argument) {
    struct job *job = argument;
    job->thread_id = gettid();
    job->run(job->fd, job->argument);
    return NULL;
}

pthread_t start_blocked(struct job *job) {
    pthread_t thread = start_thread(run_job, job);
    while (!job->thread_id)
        sched_yield();
    await_sleep(job->thread_id);
    return thread;
}

volatile sig_atomic_t signals;

void count_signal(int number UNUSED) { signals++; }

long raw_call(long number, long first, long second, long third) {
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
    return number;
}

long raw_write(int fd, const char *bytes, long length) {
    return raw_call(SYS_write, fd, (long)bytes, length);
}

void await_input_unseen(int fd) {
    REQUIRE(raw_call(SYS_poll, (long)&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
}

static bool is_stopped(pid_t process) {
    char pattern[64], state = 'T';
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", process);
    glob_t threads = {0};
    REQUIRE(glob(pattern, GLOB_NOSORT, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc && state == 'T'; i++) {
        /* A thread may have ended. */
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (!file || fscanf(file, "%*d (%*[^)]) %c", &state) != 1)
            state = '?';
        if (file)
            fclose(file);
    }
    globfree(&threads);
    return state == 'T';
}

void stop_process(pid_t process) {
    MUST(kill(process, SIGSTOP));
    UNTIL(is_stopped(process));
}

int take_turns_on(int cpu) {
    cpu_set_t one = {0};
    CPU_SET(cpu, &one);
    MUST(sched_setaffinity(0, sizeof one, &one));
    MUST(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}));
    return cpu;
}

int count_open_descriptors(void) {
    int count = 0;
    DIR *all = opendir("/proc/self/fd");
    while (readdir(all))
        count++;
    closedir(all);
    return count;
}

long status_kib(const char *name) {
    char text[4096] = "";
    int file = MUST(open("/proc/self/status", O_RDONLY));
    MUST(read(file, text, sizeof text - 1));
    close(file);
    return atol(strstr(text, name) + strlen(name));
}

void enter_namespace(const char *variable) {
    REQUIRE(getenv(variable));
    int file = MUST(open(getenv(variable), O_RDONLY | O_CLOEXEC));
    MUST(setns(file, CLONE_NEWNET));
    MUST(close(file));
}
