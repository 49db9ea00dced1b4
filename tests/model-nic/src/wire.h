/* Frames to and from the interface. Failures are negated error numbers. */
#pragma once

#include "classifier.h"

enum { MAX_RULES = 16384, MAX_QUEUE_LENGTH = 32768, MAX_FRAME = 16384, TAG_BITS = 24 };

enum stage { CLASSIFIER, DROPPER, STAGES };

struct wire {
    bool is_open, is_steering;
    int index, tap_index;
    int tap, sender, attachments[STAGES];
    int namespace; /* Locks on it tell other contexts which tag each rule has. */
    struct classifier_maps maps;
    struct shape shapes[MAX_SHAPES];
    uint64_t frames_read;
    uint8_t incoming[VLAN_TAG_BYTES + MAX_FRAME];
};

struct arrival {
    const uint8_t *bytes; /* Valid until the next one. */
    size_t length;
    uint16_t slot;
};

int wire_open(struct wire *wire, int index);
void wire_stop_steering(struct wire *wire);
/* Counts the frames that were steered and never read as drops. */
void wire_close(struct wire *wire);

/* Sets the shape in `value`, which then names the rule. */
int wire_add_rule(struct wire *wire, union fields *value, const union fields *mask,
                  struct verdict verdict);
void wire_remove_rule(struct wire *wire, const union fields *value);

/* Says whether another context has a rule of this name, and then gives its tag. */
bool wire_find_tag(struct wire *wire, uint64_t name, uint32_t *tag);
void wire_publish_tag(struct wire *wire, uint64_t name, uint32_t tag, bool is_in_use);

bool wire_receive(struct wire *wire, struct arrival *arrival);
/* `frame` has room for padding. */
bool wire_send(struct wire *wire, uint8_t *frame, size_t length);
