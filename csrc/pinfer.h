/* The whole interface of the native module. cffi reads this file without its preprocessor lines,
 * so it holds declarations only.
 *
 * Arrays are row-major and contiguous. The caller owns every pointer it passes, and keeps it
 * alive as long as the object it was given to. A create function returns NULL when memory or
 * threads run out. */
#ifndef PINFER_H
#define PINFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    PT_F16, PT_Q8_0, PT_Q4_0, PT_Q4_K, PT_Q5_K, PT_Q6_K, PT_Q2, PT_MXFP4,
    PT_BF16, PT_Q4_1, PT_Q5_0, PT_Q5_1, PT_IQ4_NL, PT_IQ4_XS, PT_Q2_K, PT_Q3_K, PT_TQ1_0, PT_TQ2_0, PT_NVFP4,
    PT_IQ1_S, PT_IQ1_M, PT_IQ2_XXS, PT_IQ2_XS, PT_IQ2_S, PT_IQ3_XXS, PT_IQ3_S /* these need a codebook */
} pt_type;
/* The last two change up as well: see ffn/activation.h. */
typedef enum { PT_SILU, PT_RELU, PT_GELU, PT_DRELU, PT_CLAMPED_SWIGLU } pt_activation;
typedef enum { PT_TILE, PT_NEURON } pt_record;
typedef enum { PT_LRU, PT_DECAY, PT_WINDOW } pt_policy;

typedef enum {
    PT_OK = 0,
    PT_SLOTS_FULL = -1,  /* finish with the lent slots, release them, and ask again */
    PT_READ_FAILED = -2, /* pt_stats.read_errno has the cause; EBADMSG is a wrong checksum */
    PT_BAD_CLUSTER = -3  /* a cluster lies outside its buffer or its expert */
} pt_status;

/* ---- Operating system ---- */

/* Opens a file for reading past the page cache; *direct says whether that was granted.
 * Returns a descriptor, or -1 with errno set. */
int pt_os_open(const char *path, bool *direct);
void pt_os_drop_pages(int fd, uint64_t offset, uint64_t bytes);
/* Zeroed, page-aligned, already resident, and in huge pages where the system gives them. */
void *pt_os_map(size_t bytes);
/* The same addresses, which take memory only where they are committed or written. */
void *pt_os_reserve(size_t bytes);
/* Makes a part resident, and keeps its contents. */
void pt_os_commit(uint8_t *part, size_t bytes);
/* Gives the whole pages of a part back to the system. They become zeros. */
void pt_os_release(uint8_t *part, size_t bytes);
void pt_os_unmap(void *memory, size_t bytes);
/* Gives the allocator's free memory back to the system. */
void pt_os_trim(void);

/* ---- Packing ---- */

/* Makes `count` of GGUF's blocks of f16, q8_0 or q4_0, each from 32 values. It gives up, and
 * returns false, at a value beyond f16's range or a scale too small to have an inverse. */
bool pt_encode(pt_type type, const float *values, size_t count, uint8_t *blocks);
/* Reads pieces of a file that start `stride` >= `bytes` apart. data: [rows, bytes]
 * Returns 0, an errno, or -1 if the file ends first. */
int pt_read_rows(int fd, uint64_t offset, size_t stride, size_t rows, size_t bytes, uint8_t *data);

/* ---- Checksums: a CRC32C for each 4096-byte page of a file ---- */

/* With `portable`, it does without the processor's CRC instructions. checksums: [pages] */
void pt_checksum_pages(const uint8_t *data, size_t pages, bool portable, uint32_t *checksums);

/* Where a file's checksums are stored. They are read as they are needed, and never held. */
typedef struct {
    int fd;
    uint64_t offset; /* of the first page's */
} pt_checksums;

/* Checks whole pages that were read from `offset` of the file. Returns 0, EBADMSG where a page
 * does not match, or the errno of a failed read of the checksums. */
int pt_checksums_verify(const pt_checksums *stored, const uint8_t *data, uint64_t offset, size_t bytes);

/* ---- Rows of a table that stays on disk. Every read is checked, unless checksums is NULL. ---- */

typedef struct pt_table pt_table;

/* Its threads, and the most rows that it reads before they are collected. */
enum { PT_TABLE_READERS = 16, PT_TABLE_SLOTS = 64 };

size_t pt_table_bytes(size_t row_bytes);
pt_table *pt_table_create(int fd, bool direct, const pt_checksums *checksums, size_t row_bytes);
void pt_table_destroy(pt_table *table);
/* Starts reading the rows at these offsets of the file, in place of any earlier request. After a failure,
 * the file must have been repaired. */
void pt_table_request(pt_table *table, const int64_t *offsets, size_t count);
/* Waits for them, and fills rows: [count, row_bytes]. Returns 0, or an errno as pt_checksums_verify does. */
int pt_table_collect(pt_table *table, uint8_t *rows);
uint64_t pt_table_read_bytes(const pt_table *table);

/* ---- Timeline: one for the whole process ---- */

typedef enum {
    PT_SPAN_ATTENTION, /* with the norms and residuals */
    PT_SPAN_SELECT,
    PT_SPAN_CLUSTERS,
    PT_SPAN_HEAD,
    PT_SPAN_CACHE, /* any call to residency; waits lie inside these */
    PT_SPAN_WAIT,
    PT_SPAN_READ,
    PT_SPAN_PREFETCH,
    PT_SPAN_KINDS
} pt_span_kind;

typedef struct {
    uint64_t kind;
    uint64_t thread; /* 0 is the caller's; readers count from 1 */
    uint64_t start_ns, duration_ns;
    uint64_t amount; /* bytes for a read, otherwise tokens or clusters */
} pt_span;

/* Both are for moments when no read is in flight. Spans past the capacity count in the totals
 * only. Stopping fills totals_ns[PT_SPAN_KINDS], and returns the number of spans. */
void pt_timeline_start(pt_span *spans, size_t capacity);
size_t pt_timeline_stop(uint64_t *totals_ns);

/* ---- Processor: a thread pool and one instruction set's kernels ---- */

typedef struct pt_cpu pt_cpu;

/* The instruction sets that this processor runs, best first; NULL past the last. */
const char *pt_isa_name(size_t index);
pt_cpu *pt_cpu_create(size_t threads, size_t isa_index);
void pt_cpu_destroy(pt_cpu *cpu);
/* From now on, only so many of the pool's threads take part in a job. */
void pt_cpu_limit(pt_cpu *cpu, size_t threads);
/* Keeps the pool's own threads on these processors, where the system allows it. */
void pt_cpu_prefer(pt_cpu *cpu, const int32_t *processors, size_t count);
/* Reads memory on all threads, each in `streams` places at once (a power of two, up to 64), and
 * returns the sum of its 32-bit words. */
uint32_t pt_sweep(pt_cpu *cpu, const uint8_t *data, size_t mebibytes, size_t streams, size_t ahead);

/* Copies a type's codebook, for the whole process, before that type's first product. values is
 * [entries, weights of an entry]. Returns false if that is not this type's `count`. */
bool pt_set_codebook(pt_type type, const int8_t *values, size_t count);

/* A matrix in panels of 8 rows. rows and cols do not count the padding. */
typedef struct {
    const uint8_t *data;
    pt_type type;
    size_t rows, cols;
} pt_matrix;

/* What follows a normalisation: x * weights + bias. Each is [cols], or NULL. */
typedef struct {
    const float *weights, *bias;
} pt_norm;

/* A pruned f16 matrix in compressed rows, whose entries are single weights (side 1) or row-major
 * blocks of 4 x 4 (side 4). With side 1, each row is padded with zeros to a multiple of 8 entries. */
typedef struct {
    size_t side, rows;       /* rows counts in entries, as columns does */
    const uint32_t *starts;  /* [rows + 1] */
    const uint16_t *columns; /* [entries] */
    const uint16_t *values;  /* [entries, side * side] */
} pt_pruned;

void pt_pruned_multiply(pt_cpu *cpu, const pt_pruned *matrix, const float *x, float *out);

/* ---- Cluster compute ---- */

typedef struct {
    pt_type gate_type, type, down_type; /* type is up's. They differ in tiles only */
    pt_record record;
    pt_activation activation;
    bool gated;
    size_t hidden, experts;
    size_t expert_neurons; /* padded to whole records */
    size_t record_neurons; /* 1; in a tile, 32 or 256 */
} pt_ffn_shape;

typedef struct {
    int64_t buffer; /* an index into pt_task.buffers */
    int64_t offset; /* bytes into that buffer */
    int64_t first_neuron, neurons;
} pt_cluster;

typedef struct {
    const uint8_t *data;
    size_t bytes;
} pt_buffer;

typedef struct {
    const float *inputs; /* [tokens, hidden] */
    const float *scales; /* [tokens, experts]; 0 skips the expert */
    const bool *mask;    /* [tokens, neurons], or NULL for all */
    float threshold;     /* neurons whose |activated gate| is no larger are skipped */
    float *activations;  /* [tokens, neurons], or NULL; skipped neurons may stay unwritten */
    double *outputs;     /* [tokens, hidden], added to */
    const pt_buffer *buffers;
    size_t buffer_count;
    const float *biases; /* [neurons], added before the activation, or NULL */
    const float *floors; /* [2, neurons], or NULL: a neuron is skipped where |scale * a| is no
                          * larger, first for the activated gate and then for its product with up */
    const float *up_biases; /* [neurons], or NULL */
} pt_task;

typedef struct pt_ffn pt_ffn;

size_t pt_ffn_bytes(const pt_ffn_shape *shape, size_t max_tokens, size_t threads);
pt_ffn *pt_ffn_create(pt_cpu *cpu, const pt_ffn_shape *shape, size_t max_tokens);
void pt_ffn_destroy(pt_ffn *ffn);
/* Computes clusters, into private sums or into the outputs. Task and tokens stay the same until pt_ffn_collect. */
pt_status pt_ffn_compute(pt_ffn *ffn, const pt_task *task, size_t tokens,
                         const pt_cluster *clusters, size_t count);
/* Moves any private sums into the task's outputs. */
void pt_ffn_collect(pt_ffn *ffn);

/* ---- The decoder: norms, the residual stream, shared experts and the head ---- */

/* Each array has max_tokens rows, and a call works on the first `tokens` of them. */
typedef struct {
    pt_cpu *cpu;
    size_t hidden;
    float norm_eps, residual_scale;
    bool centred;        /* norms take out the mean first, as LayerNorm does */
    float *residual;     /* [hidden] */
    float *normed;       /* [hidden]: the residual at unit RMS, before any norm's weights */
    float *block_output; /* [hidden, padded to 8]: from a mixer or a shared expert; otherwise 0 */
    float *ffn_inputs;   /* [hidden] */
    double *ffn_outputs; /* [hidden] */
    void *scratch;       /* pt_decoder_bytes long */
} pt_decoder;

/* A layer's norms, apart from the one before its mixer. */
typedef struct {
    pt_norm ffn_input;
    /* [hidden] weights of RMS norms, or NULL for none. The last two come before the FFN's parts
     * are added together. */
    const float *mixer_output, *ffn_output, *shared_output, *routed_output;
    float layer_scale; /* of the whole residual, at the end of the layer */
} pt_layer_norms;

/* A gated FFN that every token uses, beside its routed experts. */
typedef struct {
    pt_norm norm;
    pt_matrix gate, up, down;
    pt_activation activation;
    const float *output_gate; /* [hidden]: scales the result by sigmoid(this . input); or NULL */
} pt_shared_expert;

size_t pt_decoder_bytes(size_t hidden, size_t shared_neurons, size_t max_tokens);
/* Fills normed, for the first layer. */
void pt_decoder_begin(const pt_decoder *decoder, size_t tokens);
/* Moves block_output into the residual, and fills normed and ffn_inputs. */
void pt_decoder_add_mixer(const pt_decoder *decoder, const pt_layer_norms *norms, size_t tokens);
/* Fills block_output from normed. */
void pt_decoder_run_shared(const pt_decoder *decoder, const pt_shared_expert *expert, size_t tokens);
/* Moves ffn_outputs and block_output into the residual, and fills normed. */
void pt_decoder_add_ffn(const pt_decoder *decoder, const pt_layer_norms *norms, size_t tokens);
enum { PT_HEAD_TOKENS = 8 };
/* From up to PT_HEAD_TOKENS rows of normed. A cap other than 0 gives cap * tanh(logit / cap).
 * logits: [tokens, head->rows padded to 8] */
void pt_decoder_logits(const pt_decoder *decoder, const pt_matrix *head, const pt_norm *norm, float cap,
                       size_t row, size_t tokens, float *logits);

/* Tokens that continue one sequence. A mixer takes several segments, whose rows follow each other. */
typedef struct {
    void *state;
    size_t position, tokens;
} pt_segment;

/* ---- A residual of several streams ----
 *
 * These take the place of pt_decoder_begin, pt_decoder_add_mixer and pt_decoder_add_ffn. The hidden
 * size and the rank are multiples of 8. model/streams.py and model/ngrams.py describe the two blocks. */

typedef struct {
    const pt_decoder *decoder;
    size_t count;
    float *values;    /* [max_tokens, count, hidden] */
    float *strengths; /* [max_tokens, count padded to 8]: of the output of the block that read last */
    void *scratch;    /* as long as pt_streams_bytes, and as any pt_ngrams_bytes */
} pt_streams;

typedef struct {
    const float *norm;   /* [count, hidden] */
    const float *common; /* [hidden]: the weights of the norm that the block itself applies */
    pt_matrix down, up;
    pt_matrix strength; /* left out if it has no data */
} pt_stream_weights;

size_t pt_streams_bytes(size_t hidden, size_t count, size_t rank, size_t max_tokens);
/* Copies the decoder's residual into every stream. */
void pt_streams_begin(const pt_streams *streams, size_t tokens);
/* Fills ffn_inputs with a block's input, and normed with that over `common`. */
void pt_streams_read(const pt_streams *streams, const pt_stream_weights *weights, size_t row, size_t tokens);
/* Moves block_output and ffn_outputs into the streams. */
void pt_streams_write(const pt_streams *streams, size_t tokens);

typedef struct {
    pt_matrix key, value;
    const float *key_norm, *query_norm, *convolution_norm; /* [count, hidden] */
    const float *convolution;                              /* [taps, count, hidden] */
    size_t taps, spacing;
} pt_ngram_weights;

size_t pt_ngrams_bytes(size_t hidden, size_t count, size_t width, size_t max_tokens);
/* Takes `tokens` rows from `row` on, of the streams and of embeddings: [max_tokens, width]. */
void pt_ngrams_add(const pt_streams *streams, const pt_ngram_weights *weights, const float *embeddings,
                   void *history, size_t row, size_t position, size_t tokens);

/* ---- Mixers: each reads a decoder's normed, and fills its block_output ----
 *
 * Each kind has an object of working memory, which the layers of one shape share. A run takes its
 * segments' rows from `row` on. A state holds the text before `position`, as the kind's own file lays it out. */

/* The most tokens in a mixer's run, and those that one pass over a resident matrix takes. */
enum { PT_BATCH_TOKENS = 256 };

typedef struct {
    size_t pairs;             /* of dimensions that turn */
    const float *frequencies; /* [pairs], radians per position */
    float scale;              /* of those dimensions */
} pt_rotary;

typedef struct {
    pt_matrix matrix;
    const float *bias; /* or NULL */
} pt_projection;

/* Without a window or sinks. The head size is a multiple of 8, and the budget is whole blocks. */
typedef struct {
    size_t heads, head_dim, block, budget;
} pt_indexer_shape;

typedef struct {
    pt_matrix query, key;
    const float *query_norm, *key_norm;
} pt_indexer_weights;

typedef struct {
    size_t hidden, heads, kv_heads, head_dim, max_tokens;
    size_t window; /* the positions that a token sees, with its own */
    size_t slots;  /* a multiple of 32: the whole context, or at least 16 more than the window */
    pt_type kv_type; /* f16 or q8_0 */
    pt_rotary rotary;
    float scale;
    float query_growth; /* queries grow by this times log(1 + position / original_context) */
    size_t original_context;
    bool head_norms; /* queries and keys are normalised by head, not as a whole */
    bool value_norm, keys_as_values;
    pt_indexer_shape indexer; /* left out if it has no heads */
} pt_attention_shape;

typedef struct {
    pt_norm norm;
    /* Queries, keys and values. Where the last two have no data, the first matrix holds them too,
     * each padded to whole panels. */
    pt_projection qkv[3];
    pt_projection output_gate; /* left out if it has no data */
    pt_projection out;
    const float *query_norm, *key_norm, *sinks; /* or NULL */
    pt_indexer_weights indexer;
} pt_attention_weights;

typedef struct pt_attention pt_attention;

size_t pt_attention_bytes(const pt_attention_shape *shape, size_t threads);
pt_attention *pt_attention_create(const pt_decoder *decoder, const pt_attention_shape *shape);
void pt_attention_destroy(pt_attention *attention);
void pt_attention_run(pt_attention *attention, const pt_attention_weights *weights, size_t row,
                      const pt_segment *segments, size_t count);

typedef struct {
    size_t hidden, heads, context, max_tokens;
    size_t query_rank, rank, value_dim; /* multiples of 8, as the rotary dimensions are */
    size_t plain_dim;                   /* the part of a query that does not turn */
    pt_rotary rotary;
    float scale, norm_eps;
} pt_latent_attention_shape;

typedef struct {
    pt_norm norm;
    pt_matrix query_down; /* left out where query_rank is 0 */
    pt_matrix query, latent, key_up, value_up, out;
    const float *query_down_norm, *latent_norm;
} pt_latent_attention_weights;

typedef struct pt_latent_attention pt_latent_attention;

size_t pt_latent_attention_bytes(const pt_latent_attention_shape *shape, size_t threads);
pt_latent_attention *pt_latent_attention_create(const pt_decoder *decoder, const pt_latent_attention_shape *shape);
void pt_latent_attention_destroy(pt_latent_attention *attention);
void pt_latent_attention_run(pt_latent_attention *attention, const pt_latent_attention_weights *weights,
                             size_t row, const pt_segment *segments, size_t count);

typedef struct {
    size_t hidden, key_heads, value_heads, taps, max_tokens;
    size_t key_dim, value_dim; /* multiples of 8 and of 16 */
    bool tiled_heads;          /* value heads take the key heads in turn, instead of in groups */
    bool sigmoid_gate;         /* instead of a SiLU */
} pt_delta_net_shape;

typedef struct {
    pt_norm norm;
    pt_matrix query, key, value, gate, strength, decay, out;
    const float *convolution;         /* [taps, channels] */
    const float *rates, *step_biases; /* [value_heads] */
    const float *output_norm;         /* [value_dim] */
} pt_delta_net_weights;

typedef struct pt_delta_net pt_delta_net;

size_t pt_delta_net_bytes(const pt_delta_net_shape *shape, size_t threads);
pt_delta_net *pt_delta_net_create(const pt_decoder *decoder, const pt_delta_net_shape *shape);
void pt_delta_net_destroy(pt_delta_net *net);
void pt_delta_net_run(pt_delta_net *net, const pt_delta_net_weights *weights, size_t row,
                      const pt_segment *segments, size_t count);

/* ---- Selectors ---- */

/* Runs of `width` neurons in one layer: whole experts, or single neurons. */
typedef struct {
    int32_t *ids;
    size_t count, width;
} pt_units;

/* Where a selector reads its inputs, and lists the units that any token needs. */
typedef struct {
    size_t hidden, unit_count;
    bool ranked;         /* list the highest score first, instead of the lowest id */
    const float *normed; /* [tokens, hidden] */
    float *scores;       /* out: [tokens, unit_count], 0 where not needed */
    bool *mask;          /* out: [tokens, unit_count], or NULL */
    pt_units *units;     /* out */
    void *scratch;       /* pt_select_bytes long */
} pt_selection;

size_t pt_select_bytes(size_t unit_count, size_t hidden, size_t max_tokens);

/* Scores are the mixing weights of the top_k experts with the highest merit. An expert's weight is the
 * softmax of the logits, and its merit is its logit. With selection biases, its weight is the sigmoid
 * of its logit, and its merit is that plus its bias. */
typedef struct {
    pt_matrix matrix;
    pt_norm norm;
    const float *biases, *selection_biases; /* [experts], or NULL */
    size_t top_k;
    /* Only the experts of the best groups are chosen from. A group counts as its best two together. */
    size_t groups, chosen_groups;
    bool renormalise;           /* the chosen weights add up to 1 */
    float scale;                /* of those weights */
    const float *expert_scales; /* [experts], of the same; or NULL */
    /* A chosen expert after the best `assured` is left out if
     * top_k * (its share of the chosen weight) * (its lead in merit over the best unchosen expert)
     * is below slack * (1 - resident[expert]). The others keep their weights. Under a sigmoid, the
     * lead is divided by the expert's weight, so that it is relative, as a lead in logits is. */
    size_t assured;
    float slack;
    const float *resident; /* [experts] */
} pt_router;

void pt_route(pt_cpu *cpu, const pt_selection *selection, const pt_router *router, size_t tokens);

/* Estimates each neuron's gate as z = second x first x input + bias. Its score is z, or with floors,
 * |scale * activation(z)| - floor. Each matrix is that of expert 0, and the others' follow it. */
typedef struct {
    pt_matrix first; /* [rank, hidden], where rank <= hidden; left out if it has no data */
    pt_matrix second;
    pt_norm norm;
    pt_activation activation;
    const float *scales;          /* [tokens, experts]; 0 skips the expert */
    const float *biases, *floors; /* [neurons]; floors may be NULL */
    const int32_t *order; /* [neurons]: the row, in its expert, of each stored neuron; or NULL */
} pt_predictor;

void pt_predict(pt_cpu *cpu, const pt_selection *selection, const pt_predictor *predictor,
                size_t tokens);

/* ---- Weights as a model's own file has them: rows of blocks ---- */

enum { PT_MAX_BLOCK_BYTES = 256 };

/* A block is single bytes, then 16-bit fields, then 32-bit words; or its 16-bit fields come last. */
typedef struct {
    size_t cols, bytes, single_bytes, half_bytes;
    bool halves_last;
    uint16_t exponent_bits; /* of those fields that are floats */
    size_t float_bytes;     /* of those fields, from the first */
} pt_block_form;

typedef struct {
    const uint8_t *data;
    size_t stride, count, bytes; /* of a row */
} pt_rows;

/* Writes so many panels of so many blocks, with zeros for the rows and the bytes that are missing.
 * Returns false if a block's scale, or a 16-bit weight, is not finite. */
bool pt_interleave(const pt_block_form *form, const pt_rows *rows, size_t panels, size_t blocks, uint8_t *out);

/* The gate, up or down of each of a layer's experts. */
typedef struct {
    int fd;
    bool direct;
    uint64_t offset, expert_stride; /* bytes to the first expert's rows, and from one's to the next one's */
    size_t rows, row_bytes;
    pt_block_form form;
    size_t record_offset; /* bytes to its part of a tile */
} pt_file_matrix;

/* One layer's records. Clusters are numbered through the layers, and none spans two experts. */
typedef struct {
    uint64_t offset; /* bytes into the file of records */
    size_t experts, expert_neurons, record_neurons, record_bytes;
    size_t matrix_count; /* 0, unless the records are tiles that are made from these; down is the last */
    pt_file_matrix matrices[3];
} pt_stored_layer;

enum { PT_PIECE_BYTES = 1048576 };
/* The page-aligned memory that each thread needs to read such a layer. Only its matrices' sizes count. */
size_t pt_in_place_staging_bytes(const pt_stored_layer *layer);
/* Makes whole records of one expert. Returns 0, a read's errno, or EDOM if a weight is not finite. */
int pt_in_place_read(const pt_stored_layer *layer, size_t first_neuron, size_t neurons, uint8_t *staging,
                     uint8_t *out);

/* ---- Residency: the hot set, the cache and the reads that fill it ---- */

/* What can be changed between two tokens. */
typedef struct {
    pt_policy policy;
    size_t window;      /* tokens, 1 to 64: PT_WINDOW's length and PT_DECAY's half-life */
    size_t quota_bytes; /* of prefetches, per layer and token */
    size_t io_depth;    /* never more than it was at first */
    size_t merge_bytes; /* neighbours join one read up to this size */
} pt_residency_settings;

typedef struct {
    size_t layer_count; /* at most 65,536 */
    const pt_stored_layer *layers;
    size_t cluster_neurons;        /* a multiple of record_neurons, or a whole expert */
    const int64_t *pinned_offsets; /* [clusters], bytes into the layer's buffer; -1 when cold */
    const int64_t *pinned_buffers; /* [layers], each layer's handle */
    int64_t slot_buffer;           /* the handle that stands for the slots */
    uint8_t *slots;                /* [slot_count, slot_bytes], page-aligned */
    size_t slot_count, slot_bytes;
    pt_residency_settings settings;
    int fd; /* -1 counts reads without making them */
    bool direct;
    const pt_checksums *checksums; /* or NULL; a cluster is checked the first time that it is read */
    uint8_t *staging; /* [io_depth, staging_bytes], for layers that are read in place */
    size_t staging_bytes;
    pt_cluster *batch; /* out: [clusters in the largest layer] */
} pt_residency_config;

/* These depend on the requests alone, never on timing. */
typedef struct {
    uint64_t pinned_hits, cache_hits, prefetch_hits, misses;
    uint64_t prefetches, reads, read_bytes;
    uint64_t prefetch_reads, prefetch_bytes; /* the part of the reads that began as guesses */
    int read_errno;
} pt_stats;

typedef struct pt_residency pt_residency;

/* Upper bounds on the bookkeeping, with the marks of checked clusters, for the memory plan. */
enum { PT_BYTES_PER_CLUSTER = 64, PT_BYTES_PER_SLOT = 96 };

pt_residency *pt_residency_create(const pt_residency_config *config);
void pt_residency_destroy(pt_residency *residency);
/* The cache keeps its contents. Under another policy or window, they are scored by the last 64 tokens. */
void pt_residency_change(pt_residency *residency, const pt_residency_settings *settings);
/* Between two tokens: from now on it uses the first so many slots, which at first are all of them. The
 * clusters with the highest scores move into those, and no read touches the others any more. */
void pt_residency_resize(pt_residency *residency, size_t slots);
/* Before the request for a chunk: scores the layer's clusters as if its tokens had come one at a time, so
 * that the cache ends up with what decoding will need. uses: [tokens, units of `width` neurons], 0 if unused. */
void pt_residency_score(pt_residency *residency, size_t layer, const float *uses, size_t tokens, size_t width);
/* Starts a layer and the reads it needs. Layer 0 starts a new token. */
void pt_residency_request(pt_residency *residency, size_t layer, const pt_units *needed);
/* Asks for a later layer's likely clusters, in the order given, as far as the quota goes. */
void pt_residency_prefetch(pt_residency *residency, size_t layer, const pt_units *guessed);
/* The same, without a quota. */
void pt_residency_read_ahead(pt_residency *residency, size_t layer, const pt_units *guessed);
/* shares[expert] = how much of it has a place in memory, whether or not its read has finished. */
void pt_residency_shares(const pt_residency *residency, size_t layer, float *shares);
/* Lends the next batch, waiting for its reads. Returns its length, 0 at the end of the layer,
 * or a negative pt_status. */
int64_t pt_residency_next(pt_residency *residency);
/* How many of the layer's clusters have yet to be lent. */
size_t pt_residency_left(const pt_residency *residency);
/* Takes back every slot lent so far. */
void pt_residency_release(pt_residency *residency);
/* Waits for all reads, so that the counts are those the kernel has. */
pt_stats pt_residency_stats(pt_residency *residency);

/* For after a failed read, once the file is repaired: forgets the failure, and reads and checks
 * the cached clusters again. The counts stay as they are. */
void pt_residency_reload(pt_residency *residency);

/* Which units each layer needed for some tokens, and which it guessed for the layers after it. */
typedef struct {
    size_t tokens;
    bool by_neuron;       /* a unit is one neuron, and otherwise one expert */
    size_t guesses;       /* how many layers ahead they go */
    const int64_t *spans; /* [tokens, layers, 1 + guesses, (start, length)] into ids */
    int32_t *ids;
} pt_trace;

/* Makes the engine's calls for a trace, looking `depth` layers ahead, and computes nothing.
 * totals: [tokens, layers], the counts at the end of each layer; batches: the same, for each alone. */
void pt_residency_replay(pt_residency *residency, const pt_trace *trace, size_t depth,
                         pt_stats *totals, int64_t *batches);

/* Computes and collects all the batches of the requested layer, which arrive in `batch`. */
pt_status pt_ffn_drain(pt_ffn *ffn, const pt_task *task, size_t tokens, pt_residency *residency,
                       const pt_cluster *batch);

#endif
