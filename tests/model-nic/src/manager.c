/* As much of the kernel's /dev/infiniband/rdma_cm as it takes to ask for paths and groups in the
 * IPoIB port space. A library cannot be a device file, so its caller passes the commands on. */
#include <netinet/in.h>
#include <sys/uio.h>

#include "model.h"
#include "subnet.h"

#include <rdma/rdma_user_cm.h>

enum { ID = 7, NO_EVENT = -1 };
enum { ADDR_RESOLVED, ADDR_ERROR, ROUTE_RESOLVED, ROUTE_ERROR, JOINED = 12, JOIN_ERROR };

/* An open file, with at most one id. */
struct manager {
    bool has_id, is_bound, has_address, has_route;
    int event;
    pid_t thread;
    struct station peer;
};

static const void *ip_in(const void *address) {
    if (((const struct sockaddr *)address)->sa_family == AF_INET)
        return &((const struct sockaddr_in *)address)->sin_addr;
    return &((const struct sockaddr_in6 *)address)->sin6_addr;
}

static size_t size_of(int family) {
    return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

static int respond(struct manager *file, uint64_t address, size_t room, void *response,
                   size_t size) {
    REQUIRE(room == size, "rdma_cm: room for %zu bytes, and a response of %zu", room, size);
    struct iovec from = {response, size}, to = {(void *)address, size};
    return MIN(SYSCALL(process_vm_writev, file->thread, &from, 1, &to, 1), 0);
}

static int create_id(struct manager *file, const struct rdma_ucm_create_id *command, size_t room) {
    REQUIRE(!file->has_id && command->uid && command->ps == RDMA_PS_IPOIB,
            "rdma_cm: a second id, no uid or another port space");
    file->has_id = true;
    return respond(file, command->response, room, &(struct rdma_ucm_create_id_resp){ID},
                   sizeof(uint32_t));
}

/* The address has to be one of this host's. */
static int bind_to(struct manager *file, const struct sockaddr_in6 *address) {
    int probe = must(SYSCALL(socket, address->sin6_family, SOCK_DGRAM), "open a socket");
    int result = SYSCALL(bind, probe, address, size_of(address->sin6_family));
    SYSCALL(close, probe);
    file->is_bound = result == 0;
    return result;
}

static int bind_ip(struct manager *file, const struct rdma_ucm_bind_ip *command, size_t room) {
    REQUIRE(command->id == ID && !room, "rdma_cm: a wrong id, or room for no response");
    return bind_to(file, &command->addr);
}

static int resolve_ip(struct manager *file, const struct rdma_ucm_resolve_ip *command,
                      size_t room) {
    REQUIRE(command->id == ID && !room, "rdma_cm: a wrong id, or room for no response");
    int family = command->dst_addr.sin6_family, index = interface_index(interface_name());
    int result =
        family == command->src_addr.sin6_family ? bind_to(file, &command->src_addr) : -EINVAL;
    if (result < 0)
        return result;
    uint8_t mac[ETH_ALEN] = {0};
    file->has_address = find_neighbour(index, family, ip_in(&command->dst_addr), mac) == 0;
    file->peer = host_station(mac);
    file->event = file->has_address ? ADDR_RESOLVED : ADDR_ERROR;
    return 0;
}

static int resolve_route(struct manager *file, const struct rdma_ucm_resolve_route *command,
                         size_t room) {
    REQUIRE(command->id == ID && !room, "rdma_cm: a wrong id, or room for no response");
    REQUIRE(file->has_address && command->timeout_ms, "rdma_cm: no address, or no timeout");
    counts.path_queries++;
    file->has_route = !refuses(REFUSE_PATHS);
    file->event = file->has_route ? ROUTE_RESOLVED : ROUTE_ERROR;
    return 0;
}

static int query_route(struct manager *file, const struct rdma_ucm_query *command, size_t room) {
    struct ibv_ah_attr path = path_to(&file->peer);
    struct rdma_ucm_query_route_resp response = {
        .ib_route[0] = {.dlid = htobe16(path.dlid),
                        .slid = htobe16(OWN_LID),
                        .flow_label = htobe32(path.grh.flow_label),
                        .hop_limit = path.grh.hop_limit,
                        .traffic_class = path.grh.traffic_class,
                        .pkey = htobe16(PARTITION_KEY),
                        .sl = path.sl,
                        .mtu = refuses(REFUSE_PATH_MTU) ? IBV_MTU_1024 : IBV_MTU_2048,
                        .rate = path.static_rate},
        .num_paths = file->has_route,
        .port_num = PORT,
    };
    memcpy(response.ib_route[0].dgid, &path.grh.dgid, sizeof path.grh.dgid);
    return respond(file, command->response, room, &response, sizeof response);
}

static int join(struct manager *file, const struct rdma_ucm_join_mcast *command, size_t room) {
    int family = command->addr.ss_family;
    if (!file->is_bound || command->addr_size != size_of(family) ||
        command->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
        return -EINVAL;
    bool is_send_only = command->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
    bool is_refused = refuses(REFUSE_JOINS) || (is_send_only && refuses(REFUSE_SEND_ONLY));
    file->peer = group_station(family, ip_in(&command->addr));
    file->event = is_refused ? JOIN_ERROR : JOINED;
    return respond(file, command->response, room, &(struct rdma_ucm_create_id_resp){0},
                   sizeof(uint32_t));
}

static int get_event(struct manager *file, const struct rdma_ucm_get_event *command, size_t room) {
    if (file->event == NO_EVENT)
        return -EAGAIN;
    struct rdma_ucm_event_resp response = {.id = ID, .event = file->event};
    if (file->event == JOINED) {
        struct ibv_ah_attr path = path_to(&file->peer);
        response.param.ud = (struct rdma_ucm_ud_param){
            .qp_num = GROUP_QPN,
            .qkey = QUEUE_KEY,
            .ah_attr = {.grh = {.flow_label = path.grh.flow_label,
                                .hop_limit = path.grh.hop_limit,
                                .traffic_class = path.grh.traffic_class},
                        .dlid = path.dlid,
                        .sl = path.sl,
                        .static_rate = path.static_rate,
                        .is_global = true,
                        .port_num = PORT},
        };
        memcpy(response.param.ud.ah_attr.grh.dgid, &path.grh.dgid, sizeof path.grh.dgid);
    }
    file->event = NO_EVENT;
    return respond(file, command->response, room, &response, sizeof response);
}

struct manager *model_open_manager(pid_t thread) {
    struct manager *file = allocate(1, sizeof *file);
    file->event = NO_EVENT;
    file->thread = thread;
    return file;
}

int model_write_manager(struct manager *file, const void *bytes, size_t length) {
    struct rdma_ucm_cmd_hdr header;
    REQUIRE(length >= sizeof header, "rdma_cm: no header");
    memcpy(&header, bytes, sizeof header);
#define COMMAND(name, type, handler)                                                               \
    case RDMA_USER_CM_CMD_##name: {                                                                \
        struct type command;                                                                       \
        REQUIRE(header.in == sizeof command && length == sizeof header + sizeof command,           \
                "rdma_cm: " #name " has the wrong size");                                          \
        memcpy(&command, (const char *)bytes + sizeof header, sizeof command);                     \
        return handler(file, &command, header.out);                                                \
    }
    switch (header.cmd) {
        COMMAND(CREATE_ID, rdma_ucm_create_id, create_id)
        COMMAND(BIND_IP, rdma_ucm_bind_ip, bind_ip)
        COMMAND(RESOLVE_IP, rdma_ucm_resolve_ip, resolve_ip)
        COMMAND(RESOLVE_ROUTE, rdma_ucm_resolve_route, resolve_route)
        COMMAND(QUERY_ROUTE, rdma_ucm_query, query_route)
        COMMAND(JOIN_MCAST, rdma_ucm_join_mcast, join)
        COMMAND(GET_EVENT, rdma_ucm_get_event, get_event)
    }
    die("violation", "rdma_cm: command %u is not offered", header.cmd);
}
