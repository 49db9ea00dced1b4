/* Keeps the calls of the current sequence in a file that every process appends to. */
#include "model.h"

#include <stdarg.h>

enum { HANG_SECONDS = 40 };

static int file = -1;

static void print_record(void) {
    char text[4096];
    for (long offset = 0, got; (got = pread(file, text, sizeof text, offset)) > 0; offset += got)
        fwrite(text, 1, got, stderr);
    fputs("\n", stderr);
}

static void report_stop(int number) {
    fail(number == SIGALRM ? "the last step never ended" : "stopped from outside");
}

static void open_record(void) {
    char path[256];
    snprintf(path, sizeof path, "%s/sequence", setting("RING_DIRECTORY"));
    file = MUST(open(path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    explain_failure = print_record;
    signal(SIGPIPE, SIG_IGN);
    on_signal(SIGALRM, report_stop, 0);
    on_signal(SIGTERM, report_stop, 0);
}

void start_record(const char *scenario, long seed) {
    if (file < 0)
        open_record();
    if (!scenario)
        return;
    MUST(ftruncate(file, 0));
    record("replay: SEQUENCE_SEEDS=%ld tests/scenario.sh %ssequences/%s %s", seed,
           is_under_shim() ? "" : "--linux ", scenario, setting("RING"));
}

void record(const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    MUST(write(file, text, strlen(text)));
    if (own == &model->ends[0])
        alarm(HANG_SECONDS);
}

long record_result(long result) {
    int error = errno;
    if (result < 0)
        record(" = %s", strerrorname_np(error));
    else
        record(" = %ld", result);
    errno = error;
    return result;
}
