/* A whole forward pass of a dense decoder over a flat batch, in one call. See kernel.py for the structs. */
#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "vector.h"
#include "pairs.h"
#include "formats.h"
#include "matrix.h"
#include "integer.h"
#include "packing.h"
#include "team.h"

#define BLOCK 16       /* tokens in a KV block */
#define TASK_ROWS 96   /* rows that share one decoding of a panel */
#define QUERY_ROWS 24  /* about this many (token, head) pairs share one pass over the keys */
#define SMALL_ROWS 8   /* rows in a task of row-by-row work */

enum { Q, K, V, O, GATE, UP, DOWN, KINDS };

typedef struct {
    Matrix a, b; /* a.outputs is the rank, and 0 where the adapter leaves this projection alone */
    const float *bias, *gain;
    float scale;
} Lora;

typedef struct {
    Matrix weights[KINDS];
    const float *biases[KINDS];
    const float *attention_norm, *mlp_norm, *q_norm, *k_norm;
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm, *frequencies;
    char *kv; /* [block][layer][kv head]: keys [head_dim][BLOCK], then values [BLOCK][head_dim] */
    int32_t kv_format, layer_count, hidden, inner, heads, kv_heads, head_dim;
    float epsilon, rope_scale;
} Model;

typedef struct { int64_t row, count, position, first_block; } Chunk;
typedef struct { int64_t row, count; const Lora *loras; /* [layer][kind] */ int64_t rank; } Span;

typedef struct {
    const Model *model;
    const int64_t *blocks;
    const Span *spans;
    Chunk *tiles; /* chunks, cut to the size of an attention task */
    long rows, span_count, tile_count, rank, score_stride;
    float *x, *normed, *attended, *outputs[KINDS], *shrunk, *rotation, *rounded;
} Step;

static void rms_norm(float *out, const float *x, const float *weight, long size, float epsilon) {
    vec squares = splat(0);
    for (long i = 0; i < size; i += LANES) squares = fmadd(load(x + i), load(x + i), squares);
    vec scale = splat(1 / sqrtf(sum_lanes(squares) / size + epsilon));
    for (long i = 0; i < size; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
}

static void normalize(Worker *worker, const Step *s, float *out, const float *weight) {
    long hidden = s->model->hidden;
    PHASE(worker, task, ceil_div(s->rows, SMALL_ROWS))
        for (long row = task * SMALL_ROWS; row < least(s->rows, (task + 1) * SMALL_ROWS); row++)
            rms_norm(out + row * hidden, s->x + row * hidden, weight, hidden, s->model->epsilon);
}

INLINE float *shrunk_at(const Step *s, int kind, long row) { return s->shrunk + (kind * s->rows + row) * s->rank; }

/* shrunk = scale * x @ A, for one adapter's rows */
static void shrink(const Step *s, const Span *span, long layer, int kind, const float *x) {
    const Lora *lora = &span->loras[layer * KINDS + kind];
    if (!lora->a.outputs) return;
    float *out = shrunk_at(s, kind, span->row);
    memset(out, 0, span->count * s->rank * sizeof(float));
    for (long panel = 0; panel < panels_in(&lora->a); panel++)
        multiply_panel(&lora->a, panel, x + span->row * lora->a.inputs, lora->a.inputs, span->count,
                       out + panel * lora->a.width, s->rank);
    for (long i = 0; i < span->count * s->rank; i += LANES) store(out + i, load(out + i) * splat(lora->scale));
}

/* One phase for all that projections need of their input: each adapter's shrunk rows, and x as integers. */
static void prepare_input(Worker *worker, const Step *s, long layer, int first, int kinds, const float *x) {
    const Matrix *weights = s->model->layers[layer].weights;
    long inputs = weights[first].inputs, shrinks = s->span_count * kinds, integer = 0, floors = 0;
    for (int kind = first; kind < first + kinds; kind++)
        integer |= weights[kind].integer, floors |= weights[kind].format == Q4_K;
    Rounded rounded = rounded_in(s->rounded, s->rows, inputs);
    PHASE(worker, task, shrinks + integer * ceil_div(s->rows, SMALL_ROWS)) {
        long from = (task - shrinks) * SMALL_ROWS;
        if (task < shrinks) shrink(s, &s->spans[task / kinds], layer, first + task % kinds, x);
        else
            for (long row = from; row < least(s->rows, from + SMALL_ROWS); row++)
                round_row(&rounded, row, x + row * inputs, inputs, floors);
    }
}

/* sums[rows][PANEL] = x[row : row + rows] @ one panel */
static void multiply_base(const Matrix *m, long panel, const float *x, Rounded rounded, long row, long rows,
                          float *sums) {
    memset(sums, 0, rows * PANEL * sizeof(float));
    if (m->integer) multiply_integer_panel(m, panel, &rounded, row, rows, sums);
    else multiply_panel(m, panel, x + row * m->inputs, m->inputs, rows, sums, PANEL);
}

/* sums = gain * (x @ W + shrunk @ B + the adapter's bias) + the base's bias, for one panel and some rows */
static void project_panel(const Step *s, long layer, int kind, const float *x, long panel, long row, long rows,
                          float *sums) {
    const Layer *weights = &s->model->layers[layer];
    const Matrix *m = &weights->weights[kind];
    long column = panel * PANEL, columns = least(PANEL, m->outputs - column);
    multiply_base(m, panel, x, rounded_in(s->rounded, s->rows, m->inputs), row, rows, sums);
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++) {
        const Lora *lora = &span->loras[layer * KINDS + kind];
        long from = span->row > row ? span->row : row, count = least(span->row + span->count, row + rows) - from;
        if (count <= 0 || !lora->a.outputs) continue;
        float *own = sums + (from - row) * PANEL;
        multiply_panel(&lora->b, panel, shrunk_at(s, kind, from), s->rank, count, own, PANEL);
        if (!lora->bias && !lora->gain) continue;
        for (long r = 0; r < count; r++)
            for (long c = 0; c < columns; c += LANES) {
                vec y = load(own + r * PANEL + c);
                if (lora->bias) y += load(lora->bias + column + c);
                if (lora->gain) y *= load(lora->gain + column + c);
                store(own + r * PANEL + c, y);
            }
    }
    if (weights->biases[kind])
        for (long r = 0; r < rows; r++)
            for (long c = 0; c < columns; c += LANES)
                *(vec *)(sums + r * PANEL + c) += load(weights->biases[kind] + column + c);
}

/* One phase for projections that read the same input. O and DOWN add to the residual stream; GATE is
   multiplied by UP on the spot. */
static void project(Worker *worker, const Step *s, long layer, int first, int kinds, const float *x) {
    const Matrix *weights = s->model->layers[layer].weights;
    _Alignas(64) float sums[TASK_ROWS * PANEL], up[TASK_ROWS * PANEL];
    prepare_input(worker, s, layer, first, kinds, x);
    long panels = 0, batches = ceil_div(s->rows, TASK_ROWS), batch = ceil_div(s->rows, batches);
    for (int kind = first; kind < first + kinds; kind++) panels += kind == UP ? 0 : panels_in(&weights[kind]);
    PHASE(worker, task, panels * ceil_div(s->rows, batch)) {
        long panel = task % panels, row = task / panels * batch, rows = least(batch, s->rows - row);
        int kind = first;
        while (panel >= panels_in(&weights[kind])) panel -= panels_in(&weights[kind++]);
        project_panel(s, layer, kind, x, panel, row, rows, sums);
        if (kind == GATE) project_panel(s, layer, UP, x, panel, row, rows, up);
        long outputs = weights[kind].outputs, columns = least(PANEL, outputs - panel * PANEL);
        for (long r = 0; r < rows; r++)
            for (long c = 0; c < columns; c += LANES) {
                float *to = s->outputs[kind] + (row + r) * outputs + panel * PANEL + c;
                vec y = load(sums + r * PANEL + c);
                if (kind == GATE) y = y / (splat(1) + exponential(-y)) * load(up + r * PANEL + c);
                if (kind == O || kind == DOWN) y += load(to);
                store(to, y);
            }
    }
}

#include "attention.h"

static void run_layers(Worker *worker, const Step *s, float *scratch) {
    const Model *m = s->model;
    tabulate_rotation(worker, s);
    for (long layer = 0; layer < m->layer_count; layer++) {
        normalize(worker, s, s->normed, m->layers[layer].attention_norm);
        project(worker, s, layer, Q, 3, s->normed);
        rotate_and_store(worker, s, layer);
        attend(worker, s, layer, scratch);
        project(worker, s, layer, O, 1, s->attended);
        normalize(worker, s, s->normed, m->layers[layer].mlp_norm);
        project(worker, s, layer, GATE, 2, s->normed);
        project(worker, s, layer, DOWN, 1, s->outputs[GATE]);
    }
    normalize(worker, s, s->x, m->final_norm);
}

static long padded_rank(const Span *spans, long span_count) {
    long rank = 0;
    for (long i = 0; i < span_count; i++)
        if (spans[i].rank > rank) rank = ceil_div(spans[i].rank, LANES) * LANES;
    return rank;
}

/* x: [rows][hidden] embeddings in, final hidden states out. Returns 0 when out of memory. */
int hub_forward(const Model *m, float *x, const Chunk *chunks, long chunk_count, const int64_t *blocks,
                const Span *spans, long span_count, int threads) {
    Step s = {.model = m, .blocks = blocks, .spans = spans, .span_count = span_count, .x = x};
    s.rows = chunks[chunk_count - 1].row + chunks[chunk_count - 1].count;
    long group = m->heads / m->kv_heads, tile = ceil_div(QUERY_ROWS, group), longest = 0;
    s.rank = padded_rank(spans, span_count);
    for (long i = 0; i < chunk_count; i++)
        if (chunks[i].position + chunks[i].count > longest) longest = chunks[i].position + chunks[i].count;
    s.score_stride = (ceil_div(longest, BLOCK) | 1) * BLOCK; /* odd, to spread rows over cache sets */

    long q = m->heads * m->head_dim, kv = m->kv_heads * m->head_dim;
    long rounded = ceil_div(rounded_floats(m->hidden + q + m->inner), 16) * 16; /* room for any of the three */
    long per_row = m->hidden + 2 * q + 2 * kv + m->inner + KINDS * s.rank + m->head_dim + rounded;
    long per_thread = tile * group * (s.score_stride + 2 * m->head_dim);
    float *memory = aligned_alloc(64, ceil_div(s.rows * per_row + threads * per_thread, 16) * 64), *next = memory;
    s.tiles = malloc(s.rows * sizeof(Chunk));
    if (memory && s.tiles) {
#define TAKE(width) (next += s.rows * (width), next - s.rows * (width))
        s.normed = TAKE(m->hidden), s.attended = TAKE(q), s.rotation = TAKE(m->head_dim);
        s.outputs[Q] = TAKE(q), s.outputs[K] = TAKE(kv), s.outputs[V] = TAKE(kv), s.outputs[GATE] = TAKE(m->inner);
        s.shrunk = TAKE(KINDS * s.rank), s.rounded = TAKE(rounded);
        s.outputs[O] = s.outputs[DOWN] = x;
        for (const Chunk *c = chunks; c < chunks + chunk_count; c++)
            for (long i = 0; i < c->count; i += tile)
                s.tiles[s.tile_count++] = (Chunk){c->row + i, least(tile, c->count - i), c->position + i, c->first_block};
        Team team = {0};
#pragma omp parallel num_threads(threads)
        run_layers(&(Worker){.team = &team, .threads = threads}, &s, next + omp_get_thread_num() * per_thread);
    }
    int allocated = memory && s.tiles;
    free(memory), free(s.tiles);
    return allocated;
}

static void store_panel(const Matrix *m, long panel, const float *sums, long rows, float *y) {
    long columns = least(PANEL, m->outputs - panel * PANEL);
    for (long r = 0; r < rows; r++) memcpy(y + r * m->outputs + panel * PANEL, sums + r * PANEL, columns * sizeof(float));
}

/* y[rows][outputs] = x[rows][inputs] @ m. Returns 0 when out of memory. */
int hub_multiply(const Matrix *m, const float *x, long rows, float *y, int threads) {
    long panels = panels_in(m);
    float *memory = malloc(rows * rounded_floats(m->inputs) * sizeof(float));
    if (!memory) return 0;
    Rounded rounded = rounded_in(memory, rows, m->inputs);
    for (long row = 0; m->integer && row < rows; row++)
        round_row(&rounded, row, x + row * m->inputs, m->inputs, m->format == Q4_K);
#pragma omp parallel for num_threads(threads) schedule(guided, 8)
    for (long task = 0; task < panels * ceil_div(rows, TASK_ROWS); task++) {
        _Alignas(64) float sums[TASK_ROWS * PANEL];
        long panel = task % panels, row = task / panels * TASK_ROWS, count = least(TASK_ROWS, rows - row);
        multiply_base(m, panel, x, rounded, row, count, sums);
        store_panel(m, panel, sums, count, y + row * m->outputs);
    }
    free(memory);
    return 1;
}

/* y = one projection of x, with each span's adapter. The weight and the bias are the first of `layer`, and
   `module` is the projection's place in the adapters' tables. Returns 0 when out of memory. */
int hub_project(const Layer *layer, long module, const float *x, long rows, float *y, const Span *spans,
                long span_count, int threads) {
    const Matrix *m = layer->weights;
    Span own[span_count + 1];
    for (long i = 0; i < span_count; i++) own[i] = spans[i], own[i].loras += module;
    Step s = {.model = &(Model){.layers = layer}, .spans = own, .span_count = span_count, .rows = rows};
    s.rank = padded_rank(spans, span_count);
    long shrunk = ceil_div(rows * s.rank, 16) * 16, panels = panels_in(m);
    s.shrunk = aligned_alloc(64, ceil_div(shrunk + rows * rounded_floats(m->inputs), 16) * 64);
    if (!s.shrunk) return 0;
    s.rounded = s.shrunk + shrunk;
    Team team = {0};
#pragma omp parallel num_threads(threads)
    {
        Worker *worker = &(Worker){.team = &team, .threads = threads};
        _Alignas(64) float sums[TASK_ROWS * PANEL];
        prepare_input(worker, &s, 0, Q, 1, x);
        PHASE(worker, task, panels * ceil_div(rows, TASK_ROWS)) {
            long panel = task % panels, row = task / panels * TASK_ROWS, count = least(TASK_ROWS, rows - row);
            project_panel(&s, 0, Q, x, panel, row, count, sums);
            store_panel(m, panel, sums, count, y + row * m->outputs);
        }
    }
    free(s.shrunk);
    return 1;
}
