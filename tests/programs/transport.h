/* How echo.c moves bytes. Each function blocks, and returns what recv or send would. */
#include <sys/types.h>

ssize_t receive_some(int fd, void *buffer, size_t length);
ssize_t send_some(int fd, const void *buffer, size_t length);
