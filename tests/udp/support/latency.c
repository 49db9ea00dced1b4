/* The latency profile, and times of arrival. */
#include "../support.h"

#include "../../../include/sockaccel.h"

#include <dlfcn.h>

void run_eagerly(void) {
    /* Scenarios run side by side, so none may spin for ever. */
    setenv("ACCEL_SPIN_US", "50", true);
    run_with("ACCEL_PROFILE", "latency");
}

void await_ring(int fd) {
    if (sockaccel_await_ring(fd, PATIENCE_MS) == 0 || (!is_under_shim() && errno == ENOSYS))
        return;
    struct sockaccel_status status = {0};
    int error = errno;
    sockaccel_get_status(fd, &status);
    fail("descriptor %d is on no ring: %s, %s", fd, strerror(error), status.reason);
}

static long microseconds(struct timespec time) {
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void send_and_tell_time(int fd, intptr_t unused UNUSED) {
    MUST(send(fd, "x", 1, 0));
    clock_gettime(CLOCK_REALTIME, peer_shared());
}

long stamped_after(int fd, struct timespec time) {
    char byte;
    struct control control;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control.bytes};
    REQUIRE(recvmsg(fd, &message, 0) == 1);
    struct cmsghdr *item = CMSG_FIRSTHDR(&message);
    REQUIRE(item && item->cmsg_type == SCM_TIMESTAMPNS);
    struct timespec stamp;
    memcpy(&stamp, CMSG_DATA(item), sizeof stamp);
    return microseconds(stamp) - microseconds(time);
}

/* The model has no thread, and would stamp a frame only at the library's next verb. */
static void let_model_notice(void) {
    if (is_ring("model") && is_under_shim()) {
        void (*notice)(void) = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "model_notice");
        REQUIRE(notice);
        notice();
    }
}

/* From the return of the peer's send to the stamp. */
static long lag_of_stamp(struct flow flow, int pause_ms) {
    peer_run(flow, send_and_tell_time, 0);
    let_model_notice();
    sleep_ms(pause_ms);
    return stamped_after(flow.fd, *(struct timespec *)peer_shared());
}

/* On veth a frame has arrived by the time that its send returns, and the time of a poll is later.
 * A NIC's clock is followed by the frame that waits least, so the model gets some slack. */
void expect_time_of_arrival(struct flow flow) {
    long slack = is_ring("model") ? 1000 : 0, timely = 0;
    UNTIL((lag_of_stamp(flow, 0), timely = lag_of_stamp(flow, 3) <= slack ? timely + 1 : 0,
           timely == 5));
}
