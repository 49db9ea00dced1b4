#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "settings.h"

struct counts counts;
static atomic_int counting_process;
/* Kept, because a program may clear its environment before it exits. */
static char path[PATH_MAX];

void start_counting(void) {
    int process = SYSCALL(getpid);
    if (atomic_exchange(&counting_process, process) == process)
        return;
    counts = (struct counts){0};
    const char *name = getenv("MODEL_NIC_REPORT") ?: "", *mark = strstr(name, "%d");
    if (mark)
        snprintf(path, sizeof path, "%.*s%d%s", (int)(mark - name), name, process, mark + 2);
    else
        snprintf(path, sizeof path, "%s", name);
}

__attribute__((destructor)) void write_report(void) {
    if (!*path || counting_process != SYSCALL(getpid))
        return;
    char text[1024], *end = text, draft[PATH_MAX + 32];
#define PRINT_COUNT(name) end += sprintf(end, #name " %" PRIu64 "\n", counts.name);
    EACH_COUNT(PRINT_COUNT)

    /* Renamed into place, so that a reader never sees half of it. */
    snprintf(draft, sizeof draft, "%s.draft%ld", path, SYSCALL(gettid));
    int flags = O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC;
    int fd = must(SYSCALL(openat, AT_FDCWD, draft, flags, 0644), "create MODEL_NIC_REPORT");
    must(SYSCALL(write, fd, text, end - text), "write MODEL_NIC_REPORT");
    SYSCALL(close, fd);
    must(SYSCALL(renameat, AT_FDCWD, draft, AT_FDCWD, path), "replace MODEL_NIC_REPORT");
}
