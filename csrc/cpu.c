#include "cpu.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "os.h"

/* Longer than the gaps between jobs, and shorter than a read. Spinning through waits for storage
 * spends battery and CPU quota, and a process that has spent its quota is stopped altogether. */
#define SPIN_NS 60000

typedef struct {
    pt_cpu *cpu;
    size_t index;
    pthread_t thread;
} worker;

/* A thread's unclaimed items: the first in the low 32 bits, and their end in the high ones. */
typedef struct {
    _Alignas(64) _Atomic uint64_t items;
} share;

struct pt_cpu {
    const pt_kernels *kernels;
    size_t threads, started;
    atomic_size_t working; /* the threads that take part in jobs; the others rest */
    worker *workers;
    pthread_mutex_t caller; /* one job at a time, whatever threads share this pool */
    pthread_mutex_t lock;
    pthread_cond_t wake, resume;
    atomic_size_t sleepers;
    atomic_bool stopping;

    pt_job *job;
    void *context;
    share *shares; /* [threads] */
    atomic_size_t unclaimed, unfinished;
};

/* Does half of what a share has left: its own from the start, or another thread's from the end. A thread
 * reads the job only after a claim, which keeps that job from ending under it. */
static bool work_on(pt_cpu *cpu, size_t owner, size_t index) {
    _Atomic uint64_t *items = &cpu->shares[owner].items;
    for (uint64_t left = atomic_load(items), first, end; (first = (uint32_t)left) < (end = left >> 32);) {
        const uint64_t claim = (end - first + 1) / 2, begin = owner == index ? first : end - claim;
        if (!atomic_compare_exchange_weak(items, &left, owner == index ? left + claim : left - (claim << 32))) continue;
        atomic_fetch_sub(&cpu->unclaimed, claim);
        cpu->job(cpu->context, (size_t)begin, (size_t)(begin + claim), index);
        atomic_fetch_sub(&cpu->unfinished, claim);
        return true;
    }
    return false;
}

/* Each thread goes through its own share in order, so what its kernels fetch ahead is its own to use. It then
 * helps with the others, so a slow or descheduled core delays the job little. */
static bool work(pt_cpu *cpu, size_t index) {
    bool worked = false;
    for (size_t step = 0; step < cpu->threads && atomic_load(&cpu->unclaimed); step++)
        while (work_on(cpu, (index + step) % cpu->threads, index)) worked = true;
    return worked;
}

static void sleep_until_needed(pt_cpu *cpu) {
    pthread_mutex_lock(&cpu->lock);
    atomic_fetch_add(&cpu->sleepers, 1);
    if (!atomic_load(&cpu->unclaimed) && !atomic_load(&cpu->stopping))
        pthread_cond_wait(&cpu->wake, &cpu->lock);
    atomic_fetch_sub(&cpu->sleepers, 1);
    pthread_mutex_unlock(&cpu->lock);
}

static void wake_all(pt_cpu *cpu) {
    pthread_mutex_lock(&cpu->lock);
    pthread_cond_broadcast(&cpu->wake);
    pthread_mutex_unlock(&cpu->lock);
}

static void rest_while_left_out(pt_cpu *cpu, size_t index) {
    if (index < atomic_load(&cpu->working)) return;
    pthread_mutex_lock(&cpu->lock);
    while (index >= atomic_load(&cpu->working)) pthread_cond_wait(&cpu->resume, &cpu->lock);
    pthread_mutex_unlock(&cpu->lock);
}

void pt_cpu_limit(pt_cpu *cpu, size_t threads) {
    pthread_mutex_lock(&cpu->lock);
    atomic_store(&cpu->working, threads ? pt_min(threads, cpu->threads) : 1);
    pthread_cond_broadcast(&cpu->resume);
    pthread_mutex_unlock(&cpu->lock);
}

static void *worker_main(void *argument) {
    const worker *self = argument;
    pt_cpu *cpu = self->cpu;
    while (!atomic_load(&cpu->stopping)) {
        rest_while_left_out(cpu, self->index);
        const uint64_t idle_since = pt_os_now_ns();
        for (unsigned spins = 0; !work(cpu, self->index); spins++) {
            pt_os_relax(spins);
            if (spins % 64 == 63 && pt_os_now_ns() - idle_since > SPIN_NS) {
                sleep_until_needed(cpu);
                break;
            }
        }
    }
    return NULL;
}

void pt_parallel(pt_cpu *cpu, size_t items, pt_job *job, void *context) {
    if (items <= 1 || atomic_load(&cpu->working) == 1) {
        if (items) job(context, 0, items, 0);
        return;
    }
    pthread_mutex_lock(&cpu->caller);
    cpu->job = job;
    cpu->context = context;
    atomic_store(&cpu->unfinished, items);
    atomic_store(&cpu->unclaimed, items);
    const uint64_t threads = atomic_load(&cpu->working);
    for (uint64_t i = 0; i < threads; i++)
        atomic_store(&cpu->shares[i].items, items * i / threads | items * (i + 1) / threads << 32);
    if (atomic_load(&cpu->sleepers)) wake_all(cpu);
    work(cpu, 0);
    for (unsigned spins = 0; atomic_load(&cpu->unfinished); spins++) pt_os_relax(spins);
    pthread_mutex_unlock(&cpu->caller);
}

pt_cpu *pt_cpu_create(size_t threads, size_t isa_index) {
    if (!threads || !pt_isa(isa_index)) return NULL;
    pt_cpu *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return NULL;
    cpu->kernels = pt_isa(isa_index);
    cpu->threads = threads;
    atomic_store(&cpu->working, threads);
    pthread_mutex_init(&cpu->caller, NULL);
    pthread_mutex_init(&cpu->lock, NULL);
    pthread_cond_init(&cpu->wake, NULL);
    pthread_cond_init(&cpu->resume, NULL);
    cpu->workers = calloc(threads, sizeof *cpu->workers);
    cpu->shares = pt_os_map(threads * sizeof *cpu->shares);
    for (; cpu->workers && cpu->shares && cpu->started + 1 < threads; cpu->started++) {
        worker *next = &cpu->workers[cpu->started];
        *next = (worker){.cpu = cpu, .index = cpu->started + 1};
        if (pthread_create(&next->thread, NULL, worker_main, next)) break;
    }
    if (cpu->shares && cpu->started + 1 == threads) return cpu;
    pt_cpu_destroy(cpu);
    return NULL;
}

void pt_cpu_destroy(pt_cpu *cpu) {
    if (!cpu) return;
    atomic_store(&cpu->stopping, true);
    pt_cpu_limit(cpu, cpu->threads);
    wake_all(cpu);
    for (size_t i = 0; i < cpu->started; i++) pthread_join(cpu->workers[i].thread, NULL);
    pthread_cond_destroy(&cpu->resume);
    pthread_cond_destroy(&cpu->wake);
    pthread_mutex_destroy(&cpu->lock);
    pthread_mutex_destroy(&cpu->caller);
    pt_os_unmap(cpu->shares, cpu->threads * sizeof *cpu->shares);
    free(cpu->workers);
    free(cpu);
}

void pt_cpu_prefer(pt_cpu *cpu, const int32_t *processors, size_t count) {
    for (size_t i = 0; i < cpu->started; i++) pt_os_confine(cpu->workers[i].thread, processors, count);
}

size_t pt_cpu_threads(const pt_cpu *cpu) { return cpu->threads; }

const pt_kernels *pt_cpu_kernels(const pt_cpu *cpu) { return cpu->kernels; }
