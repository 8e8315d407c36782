#include "timeline.h"

#include <stdatomic.h>

#include "os.h"

static atomic_bool running;
static atomic_size_t count;
static _Atomic uint64_t totals_ns[PT_SPAN_KINDS];
static pt_span *spans;
static size_t capacity;

void pt_timeline_start(pt_span *to, size_t room) {
    spans = to;
    capacity = room;
    count = 0;
    for (size_t kind = 0; kind < PT_SPAN_KINDS; kind++) totals_ns[kind] = 0;
    running = true;
}

size_t pt_timeline_stop(uint64_t *totals) {
    running = false;
    for (size_t kind = 0; kind < PT_SPAN_KINDS; kind++) totals[kind] = totals_ns[kind];
    return count;
}

uint64_t pt_span_begin(void) { return running ? pt_os_now_ns() : 0; }

void pt_span_end(uint64_t begin, pt_span_kind kind, size_t thread, size_t amount) {
    if (!begin || !running) return;
    const uint64_t duration = pt_os_now_ns() - begin;
    totals_ns[kind] += duration;
    const size_t index = count++;
    if (index < capacity) spans[index] = (pt_span){kind, thread, begin, duration, amount};
}
