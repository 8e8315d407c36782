/* Where time goes. Any thread may record; while no timeline runs, recording costs one load. */
#ifndef PT_TIMELINE_H
#define PT_TIMELINE_H

#include "pinfer.h"

/* The start of a span: the time, or 0 when no timeline runs. */
uint64_t pt_span_begin(void);
void pt_span_end(uint64_t begin, pt_span_kind kind, size_t thread, size_t amount);

#endif
