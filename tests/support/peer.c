/* The other end of every flow. It is driven through shared memory, so that it needs no
 * descriptor and its orders never pass through the shim. */
#include "scenario.h"

#include <semaphore.h>
#include <stddef.h>
#include <sys/prctl.h>

static struct {
    sem_t started, done;
    /* NULL ends the peer. */
    task *run;
    int fd;
    intptr_t argument;
    int answer;
    char notes[1 << 16];
    _Alignas(max_align_t) char shared[SHARED_BYTES];
} * mailbox;

static _Thread_local bool is_peer;
static bool is_thread;
static pthread_t thread;
/* 0 for a thread, and once the process has ended. */
static pid_t process;

static void *serve(void *unused UNUSED) {
    is_peer = true;
    for (;;) {
        while (sem_wait(&mailbox->started) != 0)
            REQUIRE(errno == EINTR);
        if (!mailbox->run)
            return NULL;
        mailbox->run(mailbox->fd, mailbox->argument);
        sem_post(&mailbox->done);
    }
}

static void map_mailbox(int file) {
    mailbox = mmap(NULL, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(mailbox != MAP_FAILED);
}

static int create_mailbox(void) {
    int file = MUST(memfd_create("mailbox", MFD_CLOEXEC));
    MUST(ftruncate(file, sizeof *mailbox));
    map_mailbox(file);
    MUST(sem_init(&mailbox->started, true, 0));
    MUST(sem_init(&mailbox->done, true, 0));
    return file;
}

void peer_create_by(char *const command[]) {
    int file = create_mailbox();
    if ((process = MUST(fork())) == 0) {
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
        MUST(dup2(file, STDIN_FILENO));
        MUST(execvp(command[0], command));
    }
    MUST(close(file));
}

void peer_serve(void) {
    map_mailbox(STDIN_FILENO);
    serve(NULL);
}

void *peer_shared(void) { return mailbox->shared; }

void peer_create(bool in_thread) {
    MUST(close(create_mailbox()));

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    is_thread = in_thread;
    if (in_thread) {
        thread = start_thread(serve, NULL);
    } else if ((process = MUST(fork())) == 0) {
        MUST(prctl(PR_SET_PDEATHSIG, SIGKILL));
        serve(NULL);
        exit(0);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void peer_finish(void) {
    peer_start((struct flow){0}, NULL, 0);
    if (is_thread)
        join_thread(thread);
    else if (process)
        await_child(process);
}

void peer_start(struct flow flow, task *run, intptr_t argument) {
    mailbox->run = run;
    mailbox->fd = flow.peer_fd;
    mailbox->argument = argument;
    sem_post(&mailbox->started);
}

static void print_notes(void) {
    for (char *rest = mailbox->notes, *line; *(line = strsep(&rest, "\n"));)
        note("  peer: %s", line);
    mailbox->notes[0] = '\0';
}

static bool has_ended(void) {
    siginfo_t info = {0};
    return process && waitid(P_PID, process, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           info.si_pid;
}

int peer_join(void) {
    for (;;) {
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        deadline.tv_sec++;
        if (sem_clockwait(&mailbox->done, CLOCK_MONOTONIC, &deadline) == 0)
            break;
        if (has_ended()) {
            peer_await_end();
            fail("the peer ended in the middle of a task");
        }
    }
    print_notes();
    return mailbox->answer;
}

int peer_run(struct flow flow, task *run, intptr_t argument) {
    peer_start(flow, run, argument);
    return peer_join();
}

void peer_answer(int value) { mailbox->answer = value; }

bool is_peer_a_process(void) { return process; }

pid_t peer_pid(void) {
    if (!process)
        fail("this scenario needs the peer in another process");
    return process;
}

void peer_await_end(void) {
    int status;
    MUST(waitpid(peer_pid(), &status, 0));
    process = 0;
    print_notes();
    if (WIFSIGNALED(status))
        note("the peer died of SIG%s", sigabbrev_np(WTERMSIG(status)));
    else
        note("the peer exited with status %d", WEXITSTATUS(status));
}

void peer_kill(void) {
    MUST(kill(peer_pid(), SIGKILL));
    peer_await_end();
}

bool peer_keeps_note(const char *line) {
    if (is_peer) {
        REQUIRE(strlen(mailbox->notes) + strlen(line) < sizeof mailbox->notes);
        strcat(mailbox->notes, line);
    }
    return is_peer;
}
