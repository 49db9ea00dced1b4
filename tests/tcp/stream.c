/* Long streams: a gigabyte in random sizes that both ends give back at random points, and more. */
#include "../support/scenario.h"

enum {
    TOTAL = 1 << 30,
    /* The stream repeats this many random bytes: a prime, so it lines up with no buffer. */
    PERIOD = 1000003,
    SIZE_BITS = 15,
    /* Each end gives the flow back once in this many calls, on average. */
    CALLS_PER_GIVE_BACK = 25000,
    /* The sender looks at the segment counter once in this many calls. */
    CALLS_PER_SAMPLE = 256,
    FEWEST_BORROWS = 10,
};

static unsigned char *make_source(void) {
    unsigned char *source = malloc(PERIOD + (1 << SIZE_BITS));
    unsigned seed = 1;
    for (int i = 0; i < PERIOD; i++)
        source[i] = rand_r(&seed);
    memcpy(source + PERIOD, source, 1 << SIZE_BITS);
    return source;
}

/* Perhaps gives the flow back, and picks the next call's size. Small sizes are as likely as large.
 */
static long prepare_call(int fd, long offset, unsigned *seed) {
    if (rand_r(seed) % CALLS_PER_GIVE_BACK == 0)
        force_give_back(fd, 0);
    int bits = rand_r(seed) % (SIZE_BITS + 1);
    long size = 1 + rand_r(seed) % (1 << bits);
    return size < TOTAL - offset ? size : TOTAL - offset;
}

static void receive_stream(int fd, intptr_t unused UNUSED) {
    unsigned char *source = make_source(), bytes[1 << SIZE_BITS];
    uint64_t sum = 0, checksum = 0;
    unsigned seed = 2;
    for (long offset = 0, got; offset < TOTAL; offset += got) {
        got = MUST(read(fd, bytes, prepare_call(fd, offset, &seed)));
        if (got == 0 || memcmp(bytes, source + offset % PERIOD, got) != 0)
            fail("the %ld bytes at offset %ld are not the stream's", got, offset);
        for (long i = 0; i < got; i++)
            checksum += sum += bytes[i];
    }
    note("checksum %016llx", (unsigned long long)checksum);
    read_once(fd, 0);
}

/* What the segment counter has shown: a stretch in which it stood still was on the ring. */
static struct {
    long segments, offset, ring_bytes, borrows;
    bool was_on_ring;
} seen;

static void sample(long offset) {
    long segments = kernel_segments();
    bool is_on_ring = segments == seen.segments;
    seen.ring_bytes += is_on_ring ? offset - seen.offset : 0;
    seen.borrows += is_on_ring && !seen.was_on_ring;
    seen.segments = segments;
    seen.offset = offset;
    seen.was_on_ring = is_on_ring;
}

SCENARIO(gigabyte_back_and_forth, LOCAL) {
    struct flow flow = open_flow();
    unsigned char *source = make_source();
    unsigned seed = 3;
    peer_start(flow, receive_stream, 0);
    for (long offset = 0, calls = 1, size; offset < TOTAL; offset += size, calls++) {
        size = prepare_call(flow.fd, offset, &seed);
        REQUIRE(write(flow.fd, source + offset % PERIOD, size) == size);
        if (calls % CALLS_PER_SAMPLE == 0)
            sample(offset + size);
    }
    close_socket(flow.fd, 0);
    peer_join();
    if (is_under_shim() && (seen.borrows < FEWEST_BORROWS || seen.ring_bytes < TOTAL / 2))
        fail("only %ld borrows, and %ld bytes on the ring", seen.borrows, seen.ring_bytes);
}

enum { BLOCK = 60000 };
#define PAST_32_BITS (5L << 30)

/* Each block starts with its own offset. */
static void receive_blocks(int fd, intptr_t unused UNUSED) {
    static long block[BLOCK / sizeof(long)];
    for (long offset = 0; offset < PAST_32_BITS; offset += BLOCK)
        REQUIRE(recv(fd, block, BLOCK, MSG_WAITALL) == BLOCK && block[0] == offset);
    note("every block is in its place");
}

SCENARIO(offsets_past_32_bits, LOCAL) {
    static long block[BLOCK / sizeof(long)];
    struct flow flow = borrowed_flow();
    peer_start(flow, receive_blocks, 0);
    for (block[0] = 0; block[0] < PAST_32_BITS; block[0] += BLOCK)
        REQUIRE(write(flow.fd, block, BLOCK) == BLOCK);
    peer_join();
    for (int i = 0; i < 2; i++) {
        warm_up(flow);
        send_pattern(flow.fd, IN_FLIGHT);
        force_give_back(flow.fd, 0);
        peer_run(flow, receive_pattern, IN_FLIGHT);
    }
}
