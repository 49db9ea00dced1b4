/* Loaded with RTLD_DEEPBIND, it looks in libc before it looks in a preloaded library. */
#include <unistd.h>

ssize_t plugin_read(int fd, void *bytes, size_t length) { return read(fd, bytes, length); }
