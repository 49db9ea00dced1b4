/* What the library offers beyond verbs, for those who play the kernel's part in IPoIB. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { LINK_ADDRESS_BYTES = 20 };

/* What the IPoIB driver would show in place of a MAC address, the broadcast one included. */
void model_link_address(const uint8_t *mac, uint8_t address[LINK_ADDRESS_BYTES]);

/* An open /dev/infiniband/rdma_cm, which writes its responses to `thread`. free() closes it. */
struct manager *model_open_manager(pid_t thread);
/* Gives 0 or a negated error number. */
int model_write_manager(struct manager *file, const void *bytes, size_t length);
