/* The thread pool, and the kernels chosen for this processor. */
#ifndef PT_CPU_H
#define PT_CPU_H

#include "kernels/kernels.h"

/* Does items [begin, end) on the thread numbered `worker`. */
typedef void pt_job(void *context, size_t begin, size_t end, size_t worker);

/* Shares `items`, fewer than 2^32, among the threads, the caller's included, and returns when all are done. Which
 * thread does which item depends on timing, so results must not. */
void pt_parallel(pt_cpu *cpu, size_t items, pt_job *job, void *context);
size_t pt_cpu_threads(const pt_cpu *cpu);
const pt_kernels *pt_cpu_kernels(const pt_cpu *cpu);

#endif
