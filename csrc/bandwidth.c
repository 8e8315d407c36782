/* Reads memory and does nothing else: the limit that the kernels are measured against. */
#include <stdatomic.h>

#include "cpu.h"
#include "os.h"

#define ITEM_BYTES ((size_t)1 << 20)

typedef struct {
    const pt_kernels *kernels;
    const uint8_t *data;
    size_t streams, ahead;
    _Atomic uint32_t sum;
} sweep;

static void sweep_items(void *context, size_t begin, size_t end, size_t worker) {
    (void)worker;
    sweep *s = context;
    s->sum += s->kernels->sum_words(s->data + begin * ITEM_BYTES, (end - begin) * ITEM_BYTES,
                                    s->streams, s->ahead);
}

uint32_t pt_sweep(pt_cpu *cpu, const uint8_t *data, size_t mebibytes, size_t streams, size_t ahead) {
    sweep s = {.kernels = pt_cpu_kernels(cpu), .data = data, .streams = streams, .ahead = ahead};
    pt_parallel(cpu, mebibytes, sweep_items, &s);
    return s.sum;
}
