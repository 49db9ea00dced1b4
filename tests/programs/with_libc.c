#include <sys/socket.h>

#include "transport.h"

ssize_t receive_some(int fd, void *buffer, size_t length) { return recv(fd, buffer, length, 0); }

ssize_t send_some(int fd, const void *buffer, size_t length) { return send(fd, buffer, length, 0); }
