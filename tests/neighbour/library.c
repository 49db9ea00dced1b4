/* Another preloaded library, of the kind that profilers and sanitizers are. It wraps socket calls,
 * puts its own handler in front of the program's, and uses a socket in its constructor. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#define NEXT(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))

static typeof(read) *next_read;
static typeof(write) *next_write;
static struct sigaction actions[NSIG];

__attribute__((constructor)) static void start(void) { close(socket(AF_INET, SOCK_STREAM, 0)); }

ssize_t read(int fd, void *bytes, size_t length) {
    next_read = next_read ?: NEXT(read);
    return next_read(fd, bytes, length);
}

ssize_t write(int fd, const void *bytes, size_t length) {
    next_write = next_write ?: NEXT(write);
    return next_write(fd, bytes, length);
}

static void pass_on(int number) { actions[number].sa_handler(number); }

int sigaction(int number, const struct sigaction *new, struct sigaction *old) {
    if (!new || new->sa_flags & SA_SIGINFO || new->sa_handler == SIG_DFL ||
        new->sa_handler == SIG_IGN || number <= 0 || number >= NSIG)
        return NEXT(sigaction)(number, new, old);
    struct sigaction wrapped = actions[number] = *new;
    wrapped.sa_handler = pass_on;
    return NEXT(sigaction)(number, &wrapped, old);
}
