/* What the scenarios between two containers use. A third namespace, the node, has their bridge and
 * the guardian's service. */
#pragma once

#include "../udp/support.h"

/* Call `start_administrator` first, before any flow. */
#define on_node(command) on_host("nsenter --net=$RING_NODE_NAMESPACE sh -ec '%s'", command)
