/* A gateway that refuses to open on the slow path. It sends one order, and
 * prints the answer. usage: accel run --xdp eth0 ./gateway ADDRESS PORT */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <sockaccel.h>

int main(int argc, char **argv) {
  struct sockaddr_in exchange = {.sin_family = AF_INET};
  if (argc != 3 || inet_pton(AF_INET, argv[1], &exchange.sin_addr) != 1)
    return fputs("usage: gateway ADDRESS PORT\n", stderr), 2;
  exchange.sin_port = htons(atoi(argv[2]));
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(fd, (struct sockaddr *)&exchange, sizeof exchange) < 0)
    return perror("connect"), 1;

  int is_late = sockaccel_await_ring(fd, 5000) < 0;
  struct sockaccel_status status;
  if (sockaccel_get_status(fd, &status) < 0)
    return perror("sockaccel"), 1;
  if (is_late)
    return fprintf(stderr, "not opening: %s %s\n", status.reason, status.cause),
           1;

  char answer[64];
  ssize_t length =
      write(fd, "order", 5) == 5 ? read(fd, answer, sizeof answer) : -1;
  if (length < 0)
    return perror("order"), 1;
  printf("%.*s on %s\n", (int)length, answer, status.path);
  return 0;
}
