#include "faults.h"

#include <dirent.h>
#include <stdarg.h>
#include <time.h>

struct ledger *ledger;

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    describe_trial();
    exit(1);
}

long must(long result, const char *call) {
    if (result == -1)
        fail("%s: %m", call);
    return result;
}

uint64_t below(uint64_t *state, uint64_t limit) {
    unsigned short words[3] = {*state, *state >> 16, *state >> 32};
    nrand48(words);
    uint64_t value = nrand48(words);
    *state = words[0] | (uint64_t)words[1] << 16 | (uint64_t)words[2] << 32;
    return (value >> 4) % limit;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

bool is_bridged(void) { return getenv("RING_NODE_NAMESPACE"); }

bool is_local(void) { return strcmp(getenv("RING"), "local") == 0 || is_bridged(); }

enum style last_style(void) { return is_bridged() ? EDGE_TRIGGERED : DATAGRAMS; }

unsigned count_entries(const char *path) {
    DIR *directory = opendir(path);
    unsigned count = 0;
    if (!directory)
        fail("%s: %m", path);
    for (struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}
