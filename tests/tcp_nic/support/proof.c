/* Shows from the kernel's TCP counters, and from `accel stats`, which way a flow goes. */
#include "../support.h"

enum {
    /* A play looks a nap after each step. */
    BEHAVIOUR_SLACK_MS = 3 * NAP_MS / 4,
    /* A flow goes back after three timeouts, or 2 s of silence. A play may be silent for 1 s. */
    RING_SLACK_MS = 1000,
    /* The kernel may still owe an acknowledgement from before the borrow. */
    STRAY_SEGMENTS = 1,
};

void attempt_on_ring(bool (*play)(struct flow), struct flow flow) {
    for (;;) {
        warm_up(flow);
        long delay = machine_delay_ms(), before = kernel_segments();
        bool is_as_expected = play(flow);
        long segments = kernel_segments() - before;
        /* A counter that could not see this traffic would prove nothing. An ACK may be delayed. */
        if (!is_under_shim())
            UNTIL(kernel_segments() - before > STRAY_SEGMENTS);
        if (is_under_shim() && segments > STRAY_SEGMENTS)
            fail_unless_delayed(delay, RING_SLACK_MS, "the kernel carried %ld segments", segments);
        else if (!is_as_expected)
            fail_unless_delayed(delay, BEHAVIOUR_SLACK_MS, "descriptor %ld misbehaved", flow.fd);
        else
            return;
    }
}

static long transfer_length;

static bool play_transfer(struct flow flow) {
    transfer(flow, transfer_length);
    return true;
}

void transfer_on_ring(struct flow flow, long length) {
    transfer_length = length;
    attempt_on_ring(play_transfer, flow);
    note("%ld bytes went each way intact", length);
}

void expect_on_kernel(struct flow flow) {
    long before = kernel_segments();
    play_ping_pong(flow);
    if (kernel_segments() - before < 32)
        fail("the flow is on a ring, and belongs on the kernel");
    note("the kernel carries the flow");
}

void expect_refusal(struct flow flow, const char *reason) {
    long deadline = now_ms() + PATIENCE_MS;
    do {
        if (now_ms() > deadline)
            fail("the socket never showed the reason %s", reason);
        for (int batch = 0; batch < 4; batch++)
            play_ping_pong(flow);
    } while (is_under_shim() && !shows_reason(flow.fd, reason));
    expect_on_kernel(flow);
}

void expect_stat(int fd, const char *condition) {
    for (long deadline = now_ms() + PATIENCE_MS; is_under_shim() && !socket_stat(fd, condition);) {
        if (now_ms() > deadline)
            fail("`accel stats` never showed, for descriptor %d: %s", fd, condition);
        sleep_ms(NAP_MS);
    }
}

/* The shim would answer for the ring, even through syscall(). */
bool is_parked(int fd) {
    int value = 0;
    socklen_t length = sizeof value;
    long result = SYS_getsockopt;
    register void *r10 __asm__("r10") = &value, *r8 __asm__("r8") = &length;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(fd), "S"(IPPROTO_TCP), "d"(TCP_REPAIR), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory");
    return value;
}
