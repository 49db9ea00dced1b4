/* Has the peer run shell commands, in either namespace and without the shim. */
#include "../support.h"

#include <stdarg.h>

static void run_shared_command(int unused UNUSED, intptr_t is_for_host) {
    const char *command = peer_shared();
    MUST(setenv("COMMAND", command, true));
    FILE *output =
        popen(is_for_host ? "LD_PRELOAD= nsenter --net=\"$RING_HOST_NAMESPACE\" sh -ec \"$COMMAND\""
                          : "LD_PRELOAD= sh -ec \"$COMMAND\"",
              "re");
    REQUIRE(output);
    int number = -1;
    for (char line[256]; fgets(line, sizeof line, output);)
        sscanf(line, "%d", &number);
    if (pclose(output) != 0)
        fail("this command failed: %s", command);
    peer_answer(number);
}

long run_command(bool is_for_host, bool needs_number, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vsnprintf(peer_shared(), SHARED_BYTES, format, arguments) < SHARED_BYTES);
    va_end(arguments);
    int number = peer_run((struct flow){0}, run_shared_command, is_for_host);
    if (needs_number && number < 0)
        fail("this command printed no number: %s", (char *)peer_shared());
    return number;
}

long process_stat(const char *filter) {
    return number_from("accel stats --json --pid %d | jq '.processes[0] | (%s) // 0 | "
                       "if . == true then 1 else . end'",
                       getpid(), filter);
}

long socket_stat(int fd, const char *filter) {
    char of_socket[512];
    snprintf(of_socket, sizeof of_socket, ".sockets[] | select(.fd == %d) | %s", fd, filter);
    return process_stat(of_socket);
}

bool has_xdp_program(void) {
    return number_from("ip -json link show dev $RING_INTERFACE | jq '.[0].xdp | length'");
}
