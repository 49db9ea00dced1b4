/* What only an IPoIB interface has, as the model NIC plays it. */
#include "support.h"

/* A megabyte each way takes more frames than this, and the model drops those on an old path. */
SCENARIO(paths_change_in_mid_stream, MODEL_IPOIB) {
    run_with("MODEL_NIC_INJECT", "reroute=1000");
    struct flow flow = open_stream(IPV4, CONNECTING);
    transfer_on_ring(flow, MB);
}
