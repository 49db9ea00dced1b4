/* A library that opens a socket as it is loaded. */
#include <sys/socket.h>

__attribute__((constructor)) static void open_socket(void) { socket(AF_INET, SOCK_DGRAM, 0); }
