/* as-ipoib COMMAND...: runs it on a host where MODEL_NIC_INTERFACE is an IPoIB interface.
 *
 * Only an InfiniBand port can have one, and the shim asks the kernel without going through libc.
 * So a seccomp filter hands those questions to this process. */
#include <infiniband/verbs.h>
#include <net/if.h>
#include <pthread.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "as_ipoib.h"

static int announcements;
static sem_t has_filter;

/* In a thread of its own, so that the one which answers has no filter. */
static void *run_command(void *arguments) {
    char **command = arguments;
    announcements = trap_calls();
    sem_post(&has_filter);
    pid_t child;
    int status;
    if ((errno = posix_spawnp(&child, command[0], NULL, NULL, command, environ)) ||
        waitpid(child, &status, 0) < 0)
        err(127, "%s", command[0]);
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

int main(int argc, char **argv) {
    int interface = if_nametoindex(getenv("MODEL_NIC_INTERFACE") ?: "");
    if (argc < 2 || !interface || !getenv("MODEL_NIC_SUBNET"))
        errx(2, "needs a command, MODEL_NIC_INTERFACE and MODEL_NIC_SUBNET");
    /* This has the model read its settings. */
    ibv_free_device_list(ibv_get_device_list(NULL));
    sem_init(&has_filter, false, 0);
    if ((errno = pthread_create(&(pthread_t){0}, NULL, run_command, argv + 1)))
        err(2, "cannot start a thread");
    sem_wait(&has_filter);
    for (;;)
        answer_next_call(announcements, interface);
}
