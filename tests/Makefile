# Every C program of the tests. Run it through build.sh, which sets OUT and takes a lock.

CFLAGS = -O1 -g -pthread -Wall -Wextra $(if $(CI),-Werror)

# The objects of these folders' sources. A folder is a prerequisite too, for a file that has gone.
in = $(patsubst %.c,$(OUT)/objects/%.o,$(wildcard $(1:=/*.c))) $(1:=/.)
support = $(1:%=$(OUT)/objects/support/%.o)
common = $(call support,peer registry repeats sets system tasks transcript)

scenarios = $(addprefix $(OUT)/,tcp tcp_nic udp sequences bad_partner drivers containers)

$(OUT)/all: $(scenarios:=.list)
	touch $@

$(OUT)/tcp: $(call in,tcp) $(common) $(call support,flow loopback loopback_main)
$(OUT)/tcp_nic: $(call in,tcp tcp_nic tcp_nic/support udp/support) $(common) $(call support,flow)
$(OUT)/drivers: $(call in,drivers tcp_nic/support udp/support) $(common) $(call support,flow)
$(OUT)/containers: $(call in,tcp containers) $(common) $(call support,flow loopback_main) \
	$(OUT)/objects/udp/support/commands.o
$(OUT)/udp: $(call in,udp udp/support) $(common)
$(OUT)/sequences: $(call in,sequences udp/support) $(common) $(call support,flow loopback)
$(OUT)/bad_partner: $(call in,bad_partner) $(common) $(call support,flow loopback)
$(OUT)/rdma: $(call in,tcp rdma) $(common) $(call support,flow loopback_main)
$(OUT)/rdma.list: $(OUT)/model-nic/rdma-quirks.so
$(OUT)/tcp_nic.list: $(OUT)/gateway
$(OUT)/faults: $(call in,faults)
$(OUT)/subject: $(OUT)/objects/suites/operator/subject.o
$(OUT)/confine: $(OUT)/objects/suites/operator/confine.o
$(OUT)/model-nic-test: $(call in,model-nic/self-test) $(OUT)/model-nic/libibverbs.so.1

# Their peer is another run of the program, and is handed the addresses of functions.
$(filter-out $(OUT)/tcp $(OUT)/containers,$(scenarios)): LDLIBS = -no-pie
# The ring's librdmacm has to find the ibv_modify_qp of streams.c.
$(OUT)/rdma: LDLIBS = -Wl,--export-dynamic-symbol=ibv_modify_qp
$(OUT)/faults: LDLIBS = -lm
$(OUT)/objects/faults/%: CFLAGS += -O2
$(OUT)/objects/model-nic/%: CFLAGS += -D_GNU_SOURCE

$(scenarios) $(OUT)/rdma $(OUT)/faults $(OUT)/subject $(OUT)/confine $(OUT)/model-nic-test:
	$(CC) $(CFLAGS) $(filter-out %/.,$^) $(LDLIBS) -o $@

$(OUT)/gateway: ../include/gateway.c ../include/sockaccel.h
	$(CC) $(CFLAGS) -I ../include $< -o $@

$(OUT)/%.list: $(OUT)/%
	$< --list >$@

$(OUT)/objects/%.o: %.c Makefile
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -MMD -MP -c $< -o $@

$(OUT)/%.so: %.c Makefile
	mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC $< -o $@

$(OUT)/neighbour/ping_pong.wrapped: $(OUT)/neighbour/library.so
$(OUT)/neighbour/ping_pong.wrapped: private LDLIBS = "$(abspath $(OUT))/neighbour/library.so"
$(OUT)/neighbour/ping_pong.address: LDLIBS = -fsanitize=address
$(OUT)/neighbour/ping_pong.thread: LDLIBS = -fsanitize=thread

$(OUT)/neighbour/ping_pong.%: neighbour/ping_pong.c Makefile
	mkdir -p $(@D)
	$(CC) $(CFLAGS) $< $(LDLIBS) -o $@

$(OUT)/model-nic/libibverbs.so.1: $(wildcard model-nic/build.sh model-nic/src/* model-nic/ipoib/*)
	model-nic/build.sh $(@D)

.DELETE_ON_ERROR:
-include $(shell find $(OUT) -name '*.d')
