/* Writes the transcript, unbuffered so that it survives a fork, a hang or a crash. */
#include "scenario.h"

#include <ctype.h>
#include <stdarg.h>

enum { LINE_SIZE = 512, SHOWN_BYTES = 64 };

void (*explain_failure)(void);

void note(const char *format, ...) {
    char line[LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line - 1, format, arguments);
    va_end(arguments);
    strcat(line, "\n");
    if (!peer_keeps_note(line))
        MUST(write(STDOUT_FILENO, line, strlen(line)));
}

void fail(const char *format, ...) {
    char line[LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED: %s\n", line);
    if (explain_failure)
        explain_failure();
    _exit(1);
}

long show(const char *call, long result, const char *buffer) {
    int error = errno;
    char text[SHOWN_BYTES + 1] = "";
    for (long i = 0; buffer && i < result && i < SHOWN_BYTES; i++)
        text[i] = isprint((unsigned char)buffer[i]) ? buffer[i] : '.';
    if (error != UNTOUCHED_ERRNO)
        note("%s = %ld, errno %s", call, result, error ? strerrorname_np(error) : "0");
    else if (*text)
        note("%s = %ld \"%s\"", call, result, text);
    else
        note("%s = %ld", call, result);
    return result;
}

long must(const char *file, int line, const char *call, long result) {
    if (result < 0)
        fail("%s:%d: %s: %m", file, line, call);
    return result;
}

const char *event_names(unsigned events) {
    static const char *const names[] = {
        "IN",     "PRI",    "OUT",    "ERR", "HUP",    "NVAL",   "RDNORM",
        "RDBAND", "WRNORM", "WRBAND", "MSG", "BIT_11", "BIT_12", "RDHUP",
    };
    static _Thread_local char text[LINE_SIZE];
    char *end = text + sprintf(text, "%#x", events);
    for (int bit = 0; bit < COUNT(names); bit++)
        if (events & 1u << bit)
            end += sprintf(end, " %s", names[bit]);
    return text;
}

void note_readiness(int fd) {
    struct pollfd entry = {fd, POLLIN | POLLPRI | POLLOUT | POLLRDHUP | POLLRDNORM | POLLWRNORM, 0};
    MUST(poll(&entry, 1, 0));
    note("readiness: %s", event_names(entry.revents));
}

void await_events(int fd, short events) {
    struct pollfd entry = {fd, events, 0};
    if (MUST(poll(&entry, 1, PATIENCE_MS)) == 0)
        fail("descriptor %d never had the events %s", fd, event_names(events));
}
