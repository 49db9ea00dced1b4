/* Seeded rule sets, one before the traffic and one during it. Linux's transcript says what each
 * lane has to deliver. RULE_SEEDS=FIRST-LAST chooses the seeds. */
#include "support.h"

#include <stdarg.h>

enum { MOST_RULES = 5 };

static uint64_t random_state;
/* Tracking starts before any flow does. Otherwise the moment would decide who opened one. */
static bool is_tracking;
/* The groups that a rule translates or has a policy for, which may stay on the kernel. */
static int may_stay;
/* A rule depends on a UDP flow's first answer, which takes effect as a change of rules does. */
static bool heeds_answers;

static int below(int limit) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 33) % limit;
}

#define ONE_OF(...) ((const char *[]){__VA_ARGS__}[below(COUNT(((const char *[]){__VA_ARGS__})))])

/* nft takes its part in one step. The commands only add to what is barred, so no flow that passes
 * in the end is stopped on the way. */
struct rules {
    char nftables[1500], commands[2000];
};

#define APPEND(text, ...) append(text, sizeof text, __VA_ARGS__)

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t size,
                                                         const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(used + vsnprintf(text + used, size - used, format, arguments) < size);
    va_end(arguments);
}

/* Some of one group's packets. */
struct target {
    int group, version;
    bool is_inbound;
    const char *protocol, *ip;
    char address[8];
};

static struct target draw_target(void) {
    struct target target = {.group = below(2) ? GROUP_A : GROUP_B};
    target.version = below(2) ? 4 : 6;
    target.is_inbound = below(2);
    target.protocol = ONE_OF("tcp", "udp");
    target.ip = target.version == 4 ? "ip" : "ip6";
    sprintf(target.address, "$%c%d", target.group == GROUP_A ? 'A' : 'B', target.version);
    return target;
}

static void add_rule(struct rules *rules, struct target target, const char *chain,
                     const char *rest) {
    const char *ports = ONE_OF("", "", "th dport & 1 == 0", "th sport & 1 == 1");
    APPEND(rules->nftables, "add rule inet test %s %s %caddr %s meta l4proto %s %s %s;", chain,
           target.ip, target.is_inbound ? 's' : 'd', target.address, target.protocol, ports, rest);
}

static const char *draw_chain(struct target target) {
    return target.is_inbound ? ONE_OF("prerouting", "input") : ONE_OF("output", "postrouting");
}

static void draw_filter(struct rules *rules, struct target target) {
    const char *chain = draw_chain(target);
    add_rule(rules, target, chain, ONE_OF("drop", "drop", "drop", "accept"));
}

static void draw_legacy_filter(struct rules *rules, struct target target) {
    APPEND(rules->commands, "%stables-legacy -A %s %s -p %s -j DROP;", target.ip,
           target.is_inbound ? "INPUT -s" : "OUTPUT -d", target.address, target.protocol);
}

static void draw_policy(struct rules *rules, struct target target) {
    may_stay |= target.group;
    APPEND(rules->commands, "ip xfrm policy update %s %s proto %s dir %s %s;",
           target.is_inbound ? "src" : "dst", target.address, target.protocol,
           target.is_inbound ? "in" : "out",
           ONE_OF("action block", "tmpl proto esp mode transport"));
}

static void draw_state(struct rules *rules, struct target target) {
    const char *chain = draw_chain(target);
    const char *rest = ONE_OF("ct state new drop", "ct state established drop",
                              "ct direction reply drop", "ct state established accept");
    heeds_answers |= strcmp(rest, "ct state established drop") == 0;
    add_rule(rules, target, chain, rest);
}

static void draw_translation(struct rules *rules, struct target target) {
    char rest[64];
    const char *chain = target.is_inbound ? "arriving" : ONE_OF("sending", "leaving", "leaving");
    may_stay |= target.group;
    if (*chain == 'l' && below(2))
        sprintf(rest, "masquerade to :%d", MASQUERADE_PORT);
    else
        sprintf(rest, "%cnat %s to $%s%d", *chain == 'l' ? 's' : 'd', target.ip,
                *chain == 'a'   ? "HOST"
                : *chain == 's' ? "SPARE"
                                : "ALIAS",
                target.version);
    add_rule(rules, target, chain, rest);
}

/* Gives the command, which lasts until the next call. */
static const char *draw_rules(int count) {
    static void (*const kinds[])(struct rules *, struct target) = {
        draw_filter, draw_filter, draw_legacy_filter, draw_policy,
        draw_state,  draw_state,  draw_translation,   draw_translation};
    static char command[sizeof(struct rules) + 400];
    struct rules rules = {0};
    if (is_tracking)
        APPEND(rules.nftables, "add rule inet test input meta l4proto tcp ct state invalid drop;"
                               "add rule inet test output meta l4proto tcp ct state invalid drop;");
    while (count--) {
        struct target target = draw_target();
        kinds[below(is_tracking ? COUNT(kinds) : 4)](&rules, target);
    }
    *command = '\0';
    if (*rules.nftables) {
        APPEND(command, "nft \"table inet test {");
        static const char *const hooks[] = {"prerouting", "input", "output", "postrouting"};
        for (int i = 0; i < COUNT(hooks); i++)
            APPEND(command, " chain %1$s { type filter hook %1$s priority 0; };", hooks[i]);
        APPEND(command, " }; flush table inet test; %s\";", rules.nftables);
    }
    APPEND(command, "%s true", rules.commands);
    for (char lines[sizeof rules], *rest = strcat(strcpy(lines, rules.nftables), rules.commands);
         *rest;)
        note("   %s", strsep(&rest, ";"));
    return command;
}

static void try_seed(int seed) {
    random_state = seed * 0x9e3779b97f4a7c15;
    is_tracking = below(3);
    may_stay = 0;
    heeds_answers = false;
    if (is_tracking)
        on_host("nft 'table inet test {"
                " chain arriving { type nat hook prerouting priority -100; };"
                " chain sending { type nat hook output priority -100; };"
                " chain leaving { type nat hook postrouting priority 100; }; }'");
    note("-- seed %d, from the start", seed);
    on_host("%s", draw_rules(below(MOST_RULES + 1)));
    /* Unless a rule translates them, their UDP answers come from another address. */
    int to_alias = is_tracking && below(3) == 0 ? GROUP_A : 0;
    may_stay |= to_alias;
    open_lanes(EVERY_GROUP, to_alias);
    if (heeds_answers)
        await_first_answers();
    note_lanes(EVERY_GROUP);
    close_blocked_lanes();
    borrow_lanes(EVERY_GROUP & ~may_stay);

    note("-- seed %d, during traffic", seed);
    change_rules(draw_rules(1 + below(MOST_RULES)));
    note_lanes(EVERY_GROUP);
    borrow_lanes(EVERY_GROUP & ~may_stay);

    close_lanes(EVERY_GROUP);
    on_host("nft flush ruleset; ip xfrm policy flush; iptables-legacy -F; ip6tables-legacy -F");
}

SCENARIO(random_rules, NICS) {
    int first, last;
    const char *seeds = getenv("RULE_SEEDS") ?: "1-4";
    int count = sscanf(seeds, "%d-%d", &first, &last);
    REQUIRE(count >= 1);
    prepare_traffic();
    for (int seed = first; seed <= (count == 2 ? last : first); seed++)
        try_seed(seed);
}
