#include "wire.h"

#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "netlink.h"
#include "settings.h"

#include <linux/bpf.h>
#include <linux/if_packet.h>
#include <linux/if_tun.h>
#include <linux/sockios.h>

enum { TCX_INGRESS = 46, TCX_FIRST = 1 << 3 }; /* Newer than Debian 12's headers. */
enum { TAP_QUEUE_LENGTH = INT16_MAX /* The most that the kernel allows. */ };

/* Returns a failure from the function that uses it. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int result_ = (call);                                                                      \
        if (result_ < 0)                                                                           \
            return result_;                                                                        \
    } while (0)

static int create_map(int type, uint32_t key_size, uint32_t value_size, uint32_t entries) {
    union bpf_attr request = {
        .map_type = type, .key_size = key_size, .value_size = value_size, .max_entries = entries};
    return moved_high(SYSCALL(bpf, BPF_MAP_CREATE, &request, BPF_ATTR_THROUGH(max_entries)));
}

static int access_map(int command, int map, const void *key, void *value, int flags) {
    union bpf_attr request;
    memset(&request, 0, sizeof request);
    request.map_fd = map;
    request.key = (uintptr_t)key;
    request.value = (uintptr_t)value;
    request.flags = flags;
    return SYSCALL(bpf, command, &request, sizeof request);
}

/* A tap offers no offloads, so the kernel segments and checksums what it sends there. */
static int open_tap(struct wire *wire) {
    struct ifreq tap = {.ifr_name = "model%d", .ifr_flags = IFF_TAP | IFF_NO_PI};
    int flags = O_RDWR | O_NONBLOCK | O_CLOEXEC;
    TRY(wire->tap = moved_high(SYSCALL(openat, AT_FDCWD, "/dev/net/tun", flags)));
    TRY(SYSCALL(ioctl, wire->tap, TUNSETIFF, &tap));
    TRY(wire->tap_index = interface_index(tap.ifr_name));
    /* Too small an MTU for IPv6, so the kernel sends nothing of its own. Redirects ignore it. */
    return bring_link_up(wire->tap_index, ETH_MIN_MTU, TAP_QUEUE_LENGTH);
}

static int attach(struct wire *wire, enum stage stage, int program) {
    TRY(program);
    union bpf_attr request = {.link_create = {.prog_fd = program,
                                              .target_ifindex = wire->index,
                                              .attach_type = TCX_INGRESS,
                                              .flags = stage == CLASSIFIER ? TCX_FIRST : 0}};
    int result = wire->attachments[stage] =
        moved_high(SYSCALL(bpf, BPF_LINK_CREATE, &request, BPF_ATTR_THROUGH(link_create.flags)));
    bool lacks_tcx = result == -EINVAL;
    if (lacks_tcx)
        result = add_ingress_filter(wire->index, 1 + stage, wire->tap_index, program);
    SYSCALL(close, program);
    return result;
}

static int open_parts(struct wire *wire) {
    struct classifier_maps *maps = &wire->maps;
    TRY(wire->sender = moved_high(SYSCALL(socket, AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0)));
    TRY(wire->namespace = moved_high(SYSCALL(ioctl, wire->sender, SIOCGSKNS)));
    TRY(maps->shapes = create_map(BPF_MAP_TYPE_ARRAY, 4, sizeof wire->shapes, 1));
    TRY(maps->verdicts =
            create_map(BPF_MAP_TYPE_HASH, sizeof(union fields), sizeof(struct verdict), MAX_RULES));
    TRY(maps->steered = create_map(BPF_MAP_TYPE_ARRAY, 4, sizeof(uint64_t), 1));
    TRY(open_tap(wire));
    TRY(attach(wire, DROPPER, load_dropper()));
    return attach(wire, CLASSIFIER, load_classifier(maps, wire->tap_index));
}

static void close_parts(struct wire *wire) {
    int *parts[] = {&wire->attachments[CLASSIFIER],
                    &wire->attachments[DROPPER],
                    &wire->namespace,
                    &wire->tap,
                    &wire->sender,
                    &wire->maps.shapes,
                    &wire->maps.verdicts,
                    &wire->maps.steered};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        close_if_open(parts[i]);
}

int wire_open(struct wire *wire, int index) {
    wire->index = index;
    wire->tap = wire->sender = wire->namespace = -1;
    wire->attachments[CLASSIFIER] = wire->attachments[DROPPER] = -1;
    wire->maps = (struct classifier_maps){-1, -1, -1};
    int result = open_parts(wire);
    if (result < 0)
        close_parts(wire);
    wire->is_open = wire->is_steering = result >= 0;
    return result;
}

/* Closing the link would not do: a forked child may hold it too. */
void wire_stop_steering(struct wire *wire) {
    if (!wire->is_steering)
        return;
    wire->is_steering = false;
    for (enum stage stage = CLASSIFIER; stage < STAGES; stage++) {
        union bpf_attr request = {.link_detach.link_fd = wire->attachments[stage]};
        if (wire->attachments[stage] >= 0)
            SYSCALL(bpf, BPF_LINK_DETACH, &request, BPF_ATTR_THROUGH(link_detach));
        else
            remove_ingress_filter(wire->index, 1 + stage, wire->tap_index);
    }
}

void wire_close(struct wire *wire) {
    if (!wire->is_open)
        return;
    wire_stop_steering(wire);
    uint64_t steered = 0;
    access_map(BPF_MAP_LOOKUP_ELEM, wire->maps.steered, &(uint32_t){0}, &steered, 0);
    if (steered > wire->frames_read)
        counts.receive_drops += steered - wire->frames_read;
    close_parts(wire);
    wire->is_open = false;
}

static int shape_of(struct wire *wire, const union fields *mask, uint32_t table) {
    struct shape wanted = {*mask, true, table};
    for (int i = 0; i < MAX_SHAPES; i++) {
        if (!wire->shapes[i].is_used) {
            wire->shapes[i] = wanted;
            must(
                access_map(BPF_MAP_UPDATE_ELEM, wire->maps.shapes, &(uint32_t){0}, wire->shapes, 0),
                "store a mask");
        }
        if (memcmp(&wire->shapes[i], &wanted, sizeof wanted) == 0)
            return i;
    }
    return -ENOMEM;
}

int wire_add_rule(struct wire *wire, union fields *value, const union fields *mask,
                  struct verdict verdict) {
    int shape = shape_of(wire, mask, (verdict.name & ~NAME_FLAG) >> NAME_TABLE_SHIFT);
    TRY(shape);
    value->shape = shape;
    return access_map(BPF_MAP_UPDATE_ELEM, wire->maps.verdicts, value, &verdict, BPF_NOEXIST);
}

void wire_remove_rule(struct wire *wire, const union fields *value) {
    must(access_map(BPF_MAP_DELETE_ELEM, wire->maps.verdicts, value, NULL, 0), "remove a rule");
}

/* A name has a byte for each tag. The kernel drops the locks of a process that dies. */
static off_t place_of(const struct wire *wire, uint64_t name) {
    return (name + wire->index) << (TAG_BITS + 2) >> 2;
}

bool wire_find_tag(struct wire *wire, uint64_t name, uint32_t *tag) {
    off_t start = place_of(wire, name);
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = 1 << TAG_BITS};
    must(SYSCALL(fcntl, wire->namespace, F_OFD_GETLK, &lock), "look for an equal rule");
    *tag = lock.l_start - start;
    return lock.l_type != F_UNLCK;
}

void wire_publish_tag(struct wire *wire, uint64_t name, uint32_t tag, bool is_in_use) {
    struct flock lock = {
        .l_type = is_in_use ? F_RDLCK : F_UNLCK, .l_start = place_of(wire, name) + tag, .l_len = 1};
    must(SYSCALL(fcntl, wire->namespace, F_OFD_SETLK, &lock), "publish a rule");
}

static size_t pad(uint8_t *frame, size_t length) {
    if (length >= ETH_ZLEN)
        return length;
    memset(frame + length, 0, ETH_ZLEN - length);
    return ETH_ZLEN;
}

bool wire_receive(struct wire *wire, struct arrival *arrival) {
    uint8_t *bytes = wire->incoming, *tag = bytes + 2 * ETH_ALEN;
    long length;
    do { /* Only the classifier's frames have a tag. */
        length = SYSCALL(read, wire->tap, bytes, sizeof wire->incoming);
        if (length == -EAGAIN)
            return false;
        must(length, "read the tap");
    } while ((tag[0] << 8 | tag[1]) != ETH_P_8021Q);

    wire->frames_read++;
    arrival->slot = tag[2] << 8 | tag[3];
    arrival->bytes = memmove(bytes + VLAN_TAG_BYTES, bytes, 2 * ETH_ALEN);
    arrival->length = pad(bytes + VLAN_TAG_BYTES, length - VLAN_TAG_BYTES);
    return true;
}

bool wire_send(struct wire *wire, uint8_t *frame, size_t length) {
    struct sockaddr_ll port = {.sll_family = AF_PACKET, .sll_ifindex = wire->index};
    length = pad(frame, length);
    return SYSCALL(sendto, wire->sender, frame, length, 0, &port, sizeof port) >= 0;
}
