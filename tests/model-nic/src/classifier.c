#include "classifier.h"

#include <arpa/inet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <stdlib.h>

#include <linux/bpf.h>
#include <linux/pkt_cls.h>

enum { R0, R1, R2, R3, R4, R5, SKB, COPY, TRAP, SHAPES, STACK };
/* These two are needed only before the verdicts are, and only after the shapes. */
enum { PORTS_OFFSET = COPY, OUTCOME = SHAPES };
enum label { NOT_IPV4, PORTS, CLASSIFY, DECIDE, COPIED, CLAIM, PASS, LABELS };
enum { MAX_INSTRUCTIONS = 2048, NO_VERDICT = -1, MARK = offsetof(struct __sk_buff, mark) };

/* Places on the program's stack. */
enum { FIELDS = -(int)sizeof(union fields), KEY = 2 * FIELDS, SCRATCH = KEY - 8 };
#define FIELD(name) (FIELDS + (int)offsetof(union fields, name))
#define IPV4(name) (ETH_HLEN + offsetof(struct iphdr, name))
#define IPV6(name) (ETH_HLEN + offsetof(struct ip6_hdr, name))

struct program {
    struct bpf_insn code[MAX_INSTRUCTIONS];
    bool jumps_to_label[MAX_INSTRUCTIONS];
    int length, labels[LABELS];
};

static void emit(struct program *p, int code, int target, int source, int offset, int value) {
    p->code[p->length++] = (struct bpf_insn){code, target, source, offset, value};
}

static void compute(struct program *p, int operation, int target, int value) {
    emit(p, BPF_ALU64 | operation | BPF_K, target, 0, 0, value);
}

static void combine(struct program *p, int operation, int target, int source) {
    emit(p, BPF_ALU64 | operation | BPF_X, target, source, 0, 0);
}

static void load(struct program *p, int size, int target, int base, int offset) {
    emit(p, BPF_LDX | BPF_MEM | size, target, base, offset, 0);
}

static void store(struct program *p, int size, int place, int source) {
    emit(p, BPF_STX | BPF_MEM | size, STACK, source, place, 0);
}

static void point_at(struct program *p, int target, int place) {
    combine(p, BPF_MOV, target, STACK);
    compute(p, BPF_ADD, target, place);
}

static void load_map(struct program *p, int target, int kind, int map) {
    emit(p, BPF_LD | BPF_IMM | BPF_DW, target, kind, 0, map);
    emit(p, 0, 0, 0, 0, 0);
}

static void jump_if(struct program *p, int left, int comparison, int value, enum label label) {
    p->jumps_to_label[p->length] = true;
    emit(p, BPF_JMP | comparison | BPF_K, left, 0, label, value);
}

static void mark(struct program *p, enum label label) { p->labels[label] = p->length; }

static void call_on_frame(struct program *p, int helper) {
    combine(p, BPF_MOV, R1, SKB);
    emit(p, BPF_JMP | BPF_CALL, 0, 0, 0, helper);
}

static void finish_with(struct program *p, int action) {
    compute(p, BPF_MOV, R0, action);
    emit(p, BPF_JMP | BPF_EXIT, 0, 0, 0, 0);
}

/* From the offset in R2. What lies beyond the frame reads as zeros. */
static void copy_from_r2(struct program *p, int place, int size) {
    point_at(p, R3, place);
    compute(p, BPF_MOV, R4, size);
    call_on_frame(p, BPF_FUNC_skb_load_bytes);
}

static void copy(struct program *p, int place, int offset, int size) {
    compute(p, BPF_MOV, R2, offset);
    copy_from_r2(p, place, size);
}

/* The kernel has already moved a VLAN tag out of the frame. */
static void extract_ethernet(struct program *p) {
    for (int place = SCRATCH; place < 0; place += 8)
        emit(p, BPF_ST | BPF_MEM | BPF_DW, STACK, 0, place, 0);
    copy(p, FIELD(destination_mac), 0, 2 * ETH_ALEN);
    load(p, BPF_W, R1, SKB, offsetof(struct __sk_buff, vlan_tci));
    compute(p, BPF_AND, R1, VLAN_ID_MASK);
    compute(p, BPF_OR, R1, HAS_VLAN);
    load(p, BPF_W, R2, SKB, offsetof(struct __sk_buff, vlan_present));
    combine(p, BPF_MUL, R1, R2);
    store(p, BPF_H, FIELD(vlan), R1);
    load(p, BPF_W, R1, SKB, offsetof(struct __sk_buff, protocol));
    store(p, BPF_H, FIELD(ethertype), R1);
}

/* R1 holds the ethertype. */
static void extract_ip_and_ports(struct program *p) {
    jump_if(p, R1, BPF_JNE, htons(ETH_P_IP), NOT_IPV4);
    copy(p, FIELD(source), IPV4(saddr), 4);
    copy(p, FIELD(destination), IPV4(daddr), 4);
    copy(p, FIELD(protocol), IPV4(protocol), 1);
    copy(p, SCRATCH, ETH_HLEN, 8);
    load(p, BPF_H, R1, STACK, SCRATCH + (int)offsetof(struct iphdr, frag_off));
    jump_if(p, R1, BPF_JSET, htons(IP_OFFMASK), CLASSIFY);
    load(p, BPF_B, PORTS_OFFSET, STACK, SCRATCH);
    compute(p, BPF_AND, PORTS_OFFSET, 0x0f);
    compute(p, BPF_MUL, PORTS_OFFSET, 4);
    jump_if(p, 0, BPF_JA, 0, PORTS);

    mark(p, NOT_IPV4);
    jump_if(p, R1, BPF_JNE, htons(ETH_P_IPV6), CLASSIFY);
    copy(p, FIELD(source), IPV6(ip6_src), 32);
    copy(p, FIELD(protocol), IPV6(ip6_nxt), 1);
    compute(p, BPF_MOV, PORTS_OFFSET, sizeof(struct ip6_hdr));

    mark(p, PORTS);
    combine(p, BPF_MOV, R2, PORTS_OFFSET);
    compute(p, BPF_ADD, R2, ETH_HLEN);
    copy_from_r2(p, FIELD(source_port), 4);
}

static void try_shape(struct program *p, int shape, int verdicts) {
    int start = shape * sizeof(struct shape);
    load(p, BPF_W, R1, SHAPES, start + offsetof(struct shape, is_used));
    jump_if(p, R1, BPF_JEQ, 0, DECIDE);
    for (int word = 0; word < (int)sizeof(union fields); word += 8) {
        load(p, BPF_DW, R1, STACK, FIELDS + word);
        load(p, BPF_DW, R2, SHAPES, start + word);
        combine(p, BPF_AND, R1, R2);
        store(p, BPF_DW, KEY + word, R1);
    }
    emit(p, BPF_ST | BPF_MEM | BPF_B, STACK, 0, KEY + (int)offsetof(union fields, shape), shape);
    load_map(p, R1, BPF_PSEUDO_MAP_FD, verdicts);
    point_at(p, R2, KEY);
    emit(p, BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_map_lookup_elem);

    /* If one is found, it replaces a higher verdict of its kind. */
    emit(p, BPF_JMP | BPF_JEQ | BPF_K, R0, 0, 7, 0);
    load(p, BPF_DW, R1, R0, 0);
    emit(p, BPF_JMP | BPF_JSET | BPF_K, R1, 0, 3, 1 << 8 * offsetof(struct verdict, dont_trap));
    emit(p, BPF_JMP | BPF_JGE | BPF_X, R1, TRAP, 4, 0);
    combine(p, BPF_MOV, TRAP, R1);
    emit(p, BPF_JMP | BPF_JA, 0, 0, 2, 0);
    emit(p, BPF_JMP | BPF_JGE | BPF_X, R1, COPY, 1, 0);
    combine(p, BPF_MOV, COPY, R1);
}

/* Leaves in OUTCOME -EINVAL if the tap went with a killed process. */
static void send_to_tap(struct program *p, int verdict, int steered, int tap_index) {
    load_map(p, R1, BPF_PSEUDO_MAP_VALUE, steered);
    compute(p, BPF_MOV, R2, 1);
    emit(p, BPF_STX | BPF_ATOMIC | BPF_DW, R1, R2, 0, BPF_ADD);

    compute(p, BPF_MOV, R2, htons(ETH_P_8021Q));
    combine(p, BPF_MOV, R3, verdict);
    compute(p, BPF_AND, R3, RULE_SLOTS - 1);
    call_on_frame(p, BPF_FUNC_skb_vlan_push);
    jump_if(p, R0, BPF_JNE, 0, PASS);
    compute(p, BPF_MOV, R2, tap_index);
    compute(p, BPF_MOV, R3, 0);
    call_on_frame(p, BPF_FUNC_clone_redirect);
    combine(p, BPF_MOV, OUTCOME, R0);
    call_on_frame(p, BPF_FUNC_skb_vlan_pop);
}

static void jump_if_above(struct program *p, int left, int right, enum label label) {
    p->jumps_to_label[p->length] = true;
    emit(p, BPF_JMP | BPF_JGT | BPF_X, left, right, label, 0);
}

static void name_of(struct program *p, int target, int verdict) {
    combine(p, BPF_MOV, target, verdict);
    compute(p, BPF_RSH, target, 8 * offsetof(struct verdict, name));
}

static void steer(struct program *p, int steered, int tap_index) {
    /* No copy is made once an earlier table has trapped the frame, here or in another context. */
    jump_if(p, COPY, BPF_JEQ, NO_VERDICT, COPIED);
    jump_if_above(p, COPY, TRAP, COPIED);
    load(p, BPF_W, R1, SKB, MARK);
    emit(p, BPF_JMP | BPF_JLT | BPF_K, R1, 0, 3, NAME_FLAG);
    name_of(p, R2, COPY);
    jump_if_above(p, R2, R1, COPIED);
    send_to_tap(p, COPY, steered, tap_index);

    mark(p, COPIED);
    jump_if(p, TRAP, BPF_JEQ, NO_VERDICT, PASS);
    load(p, BPF_W, R1, SKB, MARK);
    jump_if(p, R1, BPF_JLT, NAME_FLAG, CLAIM);
    name_of(p, R2, TRAP);
    combine(p, BPF_XOR, R1, R2);
    jump_if(p, R1, BPF_JNE, 0, PASS);
    mark(p, CLAIM);
    send_to_tap(p, TRAP, steered, tap_index);
    jump_if(p, OUTCOME, BPF_JEQ, -EINVAL, PASS);
    name_of(p, R1, TRAP);
    emit(p, BPF_STX | BPF_MEM | BPF_W, SKB, R1, MARK, 0);
    mark(p, PASS);
    finish_with(p, TC_ACT_UNSPEC);
}

/* Frees `p`. */
static int load_program(struct program *p) {
    for (int i = 0; i < p->length; i++)
        if (p->jumps_to_label[i])
            p->code[i].off = p->labels[p->code[i].off] - i - 1;

    union bpf_attr request = {.prog_type = BPF_PROG_TYPE_SCHED_CLS,
                              .insn_cnt = p->length,
                              .insns = (uintptr_t)p->code,
                              .license = (uintptr_t) "MIT",
                              .prog_name = "model_nic"};
    long fd = -EAGAIN; /* What the verifier says when a signal interrupts it. */
    for (int attempt = 0; attempt < 10 && fd == -EAGAIN; attempt++)
        fd = SYSCALL(bpf, BPF_PROG_LOAD, &request, BPF_ATTR_THROUGH(prog_name));
    free(p);
    return moved_high(fd);
}

int load_classifier(const struct classifier_maps *maps, int tap_index) {
    struct program *p = allocate(1, sizeof *p);
    combine(p, BPF_MOV, SKB, R1);
    extract_ethernet(p);
    extract_ip_and_ports(p);
    mark(p, CLASSIFY);
    compute(p, BPF_MOV, COPY, NO_VERDICT);
    compute(p, BPF_MOV, TRAP, NO_VERDICT);
    load_map(p, SHAPES, BPF_PSEUDO_MAP_VALUE, maps->shapes);
    for (int shape = 0; shape < MAX_SHAPES; shape++)
        try_shape(p, shape, maps->verdicts);
    mark(p, DECIDE);
    steer(p, maps->steered, tap_index);
    return load_program(p);
}

int load_dropper(void) {
    struct program *p = allocate(1, sizeof *p);
    load(p, BPF_W, R1, R1, MARK);
    jump_if(p, R1, BPF_JLT, NAME_FLAG, PASS);
    finish_with(p, TC_ACT_SHOT);
    mark(p, PASS);
    finish_with(p, TC_ACT_UNSPEC);
    return load_program(p);
}
