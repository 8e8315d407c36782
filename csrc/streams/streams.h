/* What the files that work on a residual's streams share. */
#ifndef PT_STREAMS_H
#define PT_STREAMS_H

#include "kernels/matrix.h"
#include "os.h"

/* Tokens that go through the matrices together. Their activations are several times as wide as
 * a mixer's, so a whole chunk's would leave the processor's cache, and take much memory. */
#define PT_STREAM_BATCH 32
/* Values in one item of elementwise work. */
#define PT_STREAM_SLICE 512

static inline size_t pt_stream_slices(size_t values) { return (values + PT_STREAM_SLICE - 1) / PT_STREAM_SLICE; }

/* The RMS norm of one stream. */
static inline void pt_stream_norm(const pt_streams *streams, const float *x, const float *weights, float *out) {
    const pt_decoder *d = streams->decoder;
    pt_rms_norm(pt_cpu_kernels(d->cpu), x, weights, d->hidden, d->norm_eps, out);
}

#endif
