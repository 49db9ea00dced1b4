/* Has another process run shell commands, in either namespace and without the shim. */
#include "../support.h"

#include <stdarg.h>

struct order {
    bool is_for_host;
    char command[SHARED_BYTES - 1];
};

/* The pipes to the administrator and from it, if there is one. */
static int orders = -1, answers = -1;

static int carry_out(const struct order *order, bool is_on_host) {
    char line[256];
    MUST(setenv("COMMAND", order->command, true));
    snprintf(line, sizeof line, "LD_PRELOAD= %s sh -ec \"$COMMAND\"",
             order->is_for_host ? "nsenter --net=\"$RING_HOST_NAMESPACE\""
             : is_on_host       ? "nsenter --net=\"$RING_PEER_NAMESPACE\""
                                : "");
    FILE *output = popen(line, "re");
    REQUIRE(output);
    int number = -1;
    while (fgets(line, sizeof line, output))
        sscanf(line, "%d", &number);
    if (pclose(output) != 0)
        fail("this command failed: %s", order->command);
    return number;
}

static void carry_out_shared(int unused_fd UNUSED, intptr_t unused UNUSED) {
    peer_answer(carry_out(peer_shared(), false));
}

void start_administrator(void) {
    int down[2], up[2];
    MUST(pipe2(down, O_CLOEXEC));
    MUST(pipe2(up, O_CLOEXEC));
    if (MUST(fork()) == 0) {
        MUST(close(down[1]));
        for (struct order order; read(down[0], &order, sizeof order) == sizeof order;)
            MUST(write(up[1], &(int){carry_out(&order, true)}, sizeof(int)));
        _exit(0);
    }
    MUST(close(down[0]));
    MUST(close(up[1]));
    orders = down[1];
    answers = up[0];
}

long run_command(bool is_for_host, bool needs_number, const char *format, ...) {
    struct order order = {.is_for_host = is_for_host};
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vsnprintf(order.command, sizeof order.command, format, arguments) <
            COUNT(order.command));
    va_end(arguments);
    int number;
    if (orders < 0) {
        *(struct order *)peer_shared() = order;
        number = peer_run((struct flow){0}, carry_out_shared, 0);
    } else {
        MUST(write(orders, &order, sizeof order));
        REQUIRE(read(answers, &number, sizeof number) == sizeof number);
    }
    if (needs_number && number < 0)
        fail("this command printed no number: %s", order.command);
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

long xdp_program_id(void) {
    return number_from("ip -json link show dev $RING_INTERFACE | jq '.[0].xdp.prog.id // 0'");
}

pid_t guardian_front(void) {
    return number_from("ss -Hxlp | grep -F sockaccel-guardian | grep -oP 'pid=\\K\\d+'");
}

pid_t guardian_steward(void) {
    return number_from("cat /proc/%1$d/task/%1$d/children", guardian_front());
}

void signal_guardian(const char *name) {
    if (is_under_shim())
        on_host("kill -%s %d %d", name, guardian_front(), guardian_steward());
}

/* A front that ran on for a moment could end, or start another steward. */
void kill_guardian(void) {
    if (is_under_shim())
        on_host("front=%d steward=%d; kill -STOP $front; kill -KILL $steward $front;"
                "timeout 10 sh -c"
                " \"while grep -qs '^State:.[^Z]' /proc/$front/status /proc/$steward/task/*/status;"
                " do sleep 0.01; done\"",
                guardian_front(), guardian_steward());
}
