/* Checksum offload, for TCP and UDP in an Ethernet frame with at most one VLAN tag. */
#pragma once

#include "system.h"

/* True only for an unfragmented IPv4 packet whose two checksums are right. */
bool has_good_checksums(const uint8_t *frame, size_t length);
void fill_in_checksums(uint8_t *frame, size_t length);
