#include "io/reader.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "io/cache.h"
#include "os.h"
#include "timeline.h"

/* The most slots that one read fills. */
#define MERGE_SLOTS 64

/* A read is a chain of slots, known by its first. Only that one is ever in a queue. It stays there
 * until threads have taken all of its pieces, of which only a read in place has more than one. */
typedef struct {
    uint64_t start, end; /* whole pages of the file */
    pt_records records;  /* in their place, if it has a layer */
    uint32_t pieces, taken, unfinished;
    uint16_t spare; /* bytes of the last page, which the file need not have */
    int32_t first, chained;
    int32_t before, after;
    bool queued, urgent, verify;
    atomic_bool unfilled;
} slot_read;

typedef struct {
    int32_t head, tail;
} queue;

struct pt_reader {
    pt_residency_config config;
    pt_stats *stats;
    slot_read *slots;
    pthread_t *threads;
    size_t started;

    int32_t open_last; /* the end of the chain being built, or PT_NONE */
    size_t open_slots;
    uint64_t open_end; /* of its last range, unrounded */

    pthread_mutex_t lock;
    pthread_cond_t wanted, filled;
    queue queues[2]; /* indexed by urgency */
    size_t urgent_reads; /* queued or under way */
    size_t busy;         /* threads that are reading */
    size_t numbered;     /* threads that have taken their number for the timeline */
    bool stopping;
    atomic_int error;
};

static void enqueue(pt_reader *r, int32_t slot) {
    slot_read *read = &r->slots[slot];
    queue *q = &r->queues[read->urgent];
    read->before = q->tail;
    read->after = PT_NONE;
    read->queued = true;
    *(q->tail == PT_NONE ? &q->head : &r->slots[q->tail].after) = slot;
    q->tail = slot;
    r->urgent_reads += read->urgent;
}

static void dequeue(pt_reader *r, int32_t slot) {
    slot_read *read = &r->slots[slot];
    queue *q = &r->queues[read->urgent];
    *(read->before == PT_NONE ? &q->head : &r->slots[read->before].after) = read->after;
    *(read->after == PT_NONE ? &q->tail : &r->slots[read->after].before) = read->before;
    read->queued = false;
}

/* A guess starts only while no certain read wants the disk. */
static int32_t next_read(const pt_reader *r) {
    return r->busy < r->config.settings.io_depth ? r->queues[r->urgent_reads > 0].head : PT_NONE;
}

static uint8_t *memory_of(const pt_reader *r, int32_t slot) {
    return r->config.slots + (size_t)slot * r->config.slot_bytes;
}

/* Neighbours may share a page. It is read into the earlier slot, and copied to the later. */
static int read_chain(const pt_reader *r, int32_t first, size_t *bytes) {
    struct iovec parts[MERGE_SLOTS];
    int count = 0;
    const uint64_t start = r->slots[first].start;
    uint64_t end = start;
    size_t spare = 0;
    for (int32_t s = first; s != PT_NONE; end = r->slots[s].end, spare = r->slots[s].spare, s = r->slots[s].chained)
        if (r->slots[s].end > end)
            parts[count++] = (struct iovec){memory_of(r, s) + (end - r->slots[s].start), r->slots[s].end - end};
    *bytes = end - start;

    int error = pt_os_read(r->config.fd, parts, count, start, *bytes - spare);
    if (!r->config.direct) pt_os_drop_pages(r->config.fd, start, end - start);

    for (int32_t s = first, next; (next = r->slots[s].chained) != PT_NONE; s = next)
        memcpy(memory_of(r, next), memory_of(r, s) + (r->slots[next].start - r->slots[s].start),
               r->slots[s].end - r->slots[next].start);
    for (int32_t s = first; s != PT_NONE && !error && r->config.checksums; s = r->slots[s].chained) {
        const slot_read *read = &r->slots[s];
        if (read->verify)
            error = pt_checksums_verify(r->config.checksums, memory_of(r, s), read->start, read->end - read->start);
    }
    return error;
}

/* Threads count from 1. The caller is 0, and has the first one's staging while that one is idle. */
static int read_piece(const pt_reader *r, int32_t first, size_t piece, bool urgent, size_t thread,
                      pt_read_queue own) {
    const uint64_t begin = pt_span_begin();
    const pt_records *records = &r->slots[first].records;
    size_t bytes;
    int error;
    if (records->layer) {
        uint8_t *staging = r->config.staging + (thread ? thread - 1 : 0) * r->config.staging_bytes;
        bytes = pt_in_place_piece_bytes(records, piece);
        error = pt_in_place_read_piece(records, piece, own, staging, memory_of(r, first));
    } else {
        error = read_chain(r, first, &bytes);
    }
    pt_span_end(begin, urgent ? PT_SPAN_READ : PT_SPAN_PREFETCH, thread, bytes);
    return error;
}

static void *reader_main(void *argument) {
    pt_reader *r = argument;
    const pt_read_queue own = r->config.staging ? pt_read_queue_open() : 0;
    pthread_mutex_lock(&r->lock);
    const size_t thread = ++r->numbered;
    while (!r->stopping) {
        const int32_t first = next_read(r);
        if (first == PT_NONE) {
            pthread_cond_wait(&r->wanted, &r->lock);
            continue;
        }
        slot_read *read = &r->slots[first];
        const size_t piece = read->taken++;
        const bool urgent = read->urgent;
        if (read->taken == read->pieces) dequeue(r, first);
        r->busy++;
        const bool more = next_read(r) != PT_NONE;
        pthread_mutex_unlock(&r->lock);
        if (more) pthread_cond_signal(&r->wanted);
        const int error = read_piece(r, first, piece, urgent, thread, own);
        pthread_mutex_lock(&r->lock);

        r->busy--;
        if (error) atomic_store(&r->error, error);
        if (--read->unfinished) continue;
        r->urgent_reads -= read->urgent;
        for (int32_t s = first, next; s != PT_NONE; s = next) {
            next = r->slots[s].chained; /* a filled slot may be reused at once */
            atomic_store(&r->slots[s].unfilled, false);
        }
        pthread_cond_signal(&r->filled);
    }
    pthread_mutex_unlock(&r->lock);
    pt_read_queue_close(own);
    return NULL;
}

/* Counts a read, and hands it to the threads. */
static void start(pt_reader *r, int32_t first, uint64_t bytes) {
    slot_read *read = &r->slots[first];
    read->taken = 0;
    read->unfinished = read->pieces;
    r->stats->reads += read->pieces;
    r->stats->read_bytes += bytes;
    if (!read->urgent) {
        r->stats->prefetch_reads += read->pieces;
        r->stats->prefetch_bytes += bytes;
    }
    if (r->config.fd < 0) return;
    pthread_mutex_lock(&r->lock);
    for (int32_t s = first; s != PT_NONE; s = r->slots[s].chained) atomic_store(&r->slots[s].unfilled, true);
    enqueue(r, first);
    const bool startable = next_read(r) != PT_NONE;
    pthread_mutex_unlock(&r->lock);
    if (startable) pthread_cond_signal(&r->wanted);
}

void pt_reader_flush(pt_reader *r) {
    if (r->open_last == PT_NONE) return;
    const slot_read *last = &r->slots[r->open_last];
    r->open_last = PT_NONE;
    start(r, last->first, last->end - r->slots[last->first].start);
}

static slot_read *new_read(pt_reader *r, int32_t slot, pt_records records, bool urgent) {
    pt_reader_wait(r, slot); /* an evicted guess may still be arriving */
    slot_read *read = &r->slots[slot];
    read->records = records;
    read->pieces = records.layer ? (uint32_t)pt_in_place_pieces(&records) : 1;
    read->first = slot;
    read->chained = PT_NONE;
    read->urgent = urgent;
    return read;
}

void pt_reader_add_records(pt_reader *r, int32_t slot, pt_records records, bool urgent) {
    const slot_read *read = new_read(r, slot, records, urgent);
    uint64_t bytes = 0;
    for (size_t piece = 0; piece < read->pieces; piece++) bytes += pt_in_place_piece_bytes(&records, piece);
    start(r, slot, bytes);
}

void pt_reader_add(pt_reader *r, int32_t slot, uint64_t offset, size_t bytes, bool urgent, bool verify) {
    slot_read *read = new_read(r, slot, (pt_records){0}, urgent);
    read->start = offset - offset % PT_PAGE;
    read->end = pt_round_up(offset + bytes, PT_PAGE);
    read->spare = (uint16_t)(read->end - offset - bytes);
    read->verify = verify;

    slot_read *last = r->open_last == PT_NONE ? NULL : &r->slots[r->open_last];
    if (last && r->open_end == offset && last->urgent == urgent && r->open_slots < MERGE_SLOTS &&
        read->end - r->slots[last->first].start <= r->config.settings.merge_bytes) {
        last->chained = slot;
        read->first = last->first;
        r->open_slots++;
    } else {
        pt_reader_flush(r);
        r->open_slots = 1;
    }
    r->open_last = slot;
    r->open_end = offset + bytes;
}

void pt_reader_promote(pt_reader *r, int32_t slot) {
    if (!atomic_load(&r->slots[slot].unfilled)) return;
    pthread_mutex_lock(&r->lock);
    const int32_t first = r->slots[slot].first;
    const bool waiting = r->slots[first].queued && !r->slots[first].urgent;
    if (waiting) {
        dequeue(r, first);
        r->slots[first].urgent = true;
        enqueue(r, first);
    }
    pthread_mutex_unlock(&r->lock);
    if (waiting) pthread_cond_signal(&r->wanted);
}

bool pt_reader_wait(pt_reader *r, int32_t slot) {
    atomic_bool *unfilled = &r->slots[slot].unfilled;
    if (atomic_load(unfilled)) {
        const uint64_t begin = pt_span_begin();
        pt_reader_promote(r, slot);
        pthread_mutex_lock(&r->lock);
        while (atomic_load(unfilled)) pthread_cond_wait(&r->filled, &r->lock);
        pthread_mutex_unlock(&r->lock);
        pt_span_end(begin, PT_SPAN_WAIT, 0, 1);
    }
    r->stats->read_errno = atomic_load(&r->error);
    return !r->stats->read_errno;
}

void pt_reader_move(pt_reader *r, int32_t from, int32_t to) {
    pt_reader_wait(r, from);
    pt_reader_wait(r, to);
    if (from != to) {
        const slot_read *old = &r->slots[from];
        slot_read *read = new_read(r, to, old->records, old->urgent);
        read->start = old->start;
        read->end = old->end;
        read->spare = old->spare;
        if (r->config.fd >= 0) memcpy(memory_of(r, to), memory_of(r, from), r->config.slot_bytes);
    }
    r->slots[from].pieces = 0;
}

void pt_reader_change(pt_reader *r, const pt_residency_settings *settings) {
    pthread_mutex_lock(&r->lock);
    r->config.settings = *settings;
    pthread_mutex_unlock(&r->lock);
}

void pt_reader_reload(pt_reader *r) {
    const int32_t slots = (int32_t)r->config.slot_count;
    for (int32_t s = 0; s < slots; s++) pt_reader_wait(r, s);
    int error = 0;
    for (int32_t s = 0; s < slots && !error; s++) {
        r->slots[s].chained = PT_NONE;
        r->slots[s].verify = true;
        for (size_t piece = 0; piece < r->slots[s].pieces && !error; piece++) error = read_piece(r, s, piece, true, 0, 0);
    }
    atomic_store(&r->error, error);
    r->stats->read_errno = error;
}

pt_reader *pt_reader_create(const pt_residency_config *config, pt_stats *stats) {
    pt_reader *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    r->config = *config;
    r->stats = stats;
    r->open_last = PT_NONE;
    r->queues[0] = r->queues[1] = (queue){PT_NONE, PT_NONE};
    pthread_mutex_init(&r->lock, NULL);
    pthread_cond_init(&r->wanted, NULL);
    pthread_cond_init(&r->filled, NULL);
    const size_t threads = config->fd < 0 || !config->slot_count ? 0 : config->settings.io_depth;
    r->slots = calloc(config->slot_count + 1, sizeof *r->slots);
    r->threads = calloc(threads + 1, sizeof *r->threads);
    while (r->threads && r->started < threads && !pthread_create(&r->threads[r->started], NULL, reader_main, r))
        r->started++;
    if (r->slots && r->started == threads) return r;
    pt_reader_destroy(r);
    return NULL;
}

void pt_reader_destroy(pt_reader *r) {
    if (!r) return;
    pthread_mutex_lock(&r->lock);
    r->stopping = true;
    pthread_cond_broadcast(&r->wanted);
    pthread_mutex_unlock(&r->lock);
    for (size_t i = 0; i < r->started; i++) pthread_join(r->threads[i], NULL);
    pthread_cond_destroy(&r->filled);
    pthread_cond_destroy(&r->wanted);
    pthread_mutex_destroy(&r->lock);
    free(r->threads);
    free(r->slots);
    free(r);
}
