/* Round trips on a NIC ring, each with one receive that comes too early. callgrind counts what
 * happens inside the `counted_` functions.
 * usage: ping-pong tcp|udp TRIPS */
#include "../bench-verbs/flow.h"

__attribute__((noipa)) void counted_send(void) { must(send(host, message, MESSAGE, 0)); }

__attribute__((noipa)) void counted_recv(void) { must(recv(host, message, MESSAGE, 0)); }

__attribute__((noipa)) void counted_empty_recv(void) {
    if (recv(host, message, MESSAGE, MSG_DONTWAIT) >= 0)
        errx(1, "a message came out of turn");
}

int main(int count, char **arguments) {
    if (count != 3)
        errx(2, "usage: ping-pong tcp|udp TRIPS");
    borrow_flow(arguments[1]);
    for (int left = atoi(arguments[2]); left > 0; left--) {
        counted_send();
        must(unhooked(SYS_read, peer, message, MESSAGE));
        counted_empty_recv();
        must(unhooked(SYS_write, peer, message, MESSAGE));
        counted_recv();
    }
}
