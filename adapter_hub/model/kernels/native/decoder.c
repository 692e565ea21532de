/* A whole forward pass of a dense decoder over a flat batch, in one call. */
#include <math.h>
#include <stdlib.h>

#include "vector.h"
#include "team.h"
#include "formats.h"
#include "matrix.h"
#include "integer.h"
#include "packing.h"
#include "step.h"
#include "projection.h"
#include "rotary.h"
#include "attention.h"
#include "single.h"
#include "shortlist.h"

static void store_keys_and_values(Worker *worker, const Step *s, long layer) {
    normalize(worker, s, s->normed, s->model->layers[layer].attention_norm);
    project(worker, s, layer, Q, 3, s->normed);
    rotate_and_store(worker, s, layer);
}

static void finish_layer(Worker *worker, const Step *s, long layer, float *scratch) {
    attend(worker, s, layer, scratch);
    project(worker, s, layer, O, 1, s->attended);
    normalize(worker, s, s->normed, s->model->layers[layer].mlp_norm);
    project(worker, s, layer, GATE, 2, s->normed);
    project(worker, s, layer, DOWN, 1, s->outputs[GATE]);
}

/* Once the last layer has its keys and values, only the wanted rows go on: `tail`, whose `origins` are rows of `s`. */
typedef struct { const Step *s, *tail; const long *origins; float *scratch; long per_thread; } Forward;

static void run_layers(Worker *worker, const void *context) {
    const Forward *call = context;
    const Step *s = call->s, *tail = call->tail;
    const long *origins = call->origins;
    float *scratch = call->scratch + worker->index * call->per_thread;
    const Model *m = s->model;
    long last = m->layer_count - 1, hidden = m->hidden, q = m->heads * m->head_dim;
    touch_new_blocks(worker, s);
    tabulate_rotation(worker, s);
    for (long layer = 0; layer < last; layer++) {
        store_keys_and_values(worker, s, layer);
        finish_layer(worker, s, layer, scratch);
    }
    store_keys_and_values(worker, s, last);
    PHASE(worker, row, tail->rows) {
        memcpy(tail->x + row * hidden, s->x + origins[row] * hidden, hidden * sizeof(float));
        memcpy(tail->outputs[Q] + row * q, s->outputs[Q] + origins[row] * q, q * sizeof(float));
    }
    finish_layer(worker, tail, last, scratch);
    PHASE(worker, row, tail->rows)
        rms_norm(s->x + origins[row] * hidden, tail->x + row * hidden, m->final_norm, hidden, m->epsilon);
}

static void add_tiles(Step *s, Chunk c) {
    long tile = ceil_div(QUERY_ROWS, s->model->heads / s->model->kv_heads);
    for (long i = 0; i < c.count; i += tile)
        s->tiles[s->tile_count++] = (Chunk){c.row + i, least(tile, c.count - i), c.position + i, c.first_block};
}

/* Narrows a copy of the step to the wanted rows. */
static void keep_wanted(Step *tail, const Chunk *chunks, long chunk_count, Span *spans, long *origins) {
    tail->rows = tail->tile_count = 0;
    for (const Chunk *c = chunks; c < chunks + chunk_count; c++) {
        long skipped = c->count - c->wanted;
        add_tiles(tail, (Chunk){tail->rows, c->wanted, c->position + skipped, c->first_block});
        for (long i = skipped; i < c->count; i++) origins[tail->rows++] = c->row + i;
    }
    for (long i = 0, row = 0; i < tail->span_count; i++) {
        const Span *whole = &tail->spans[i];
        while (row < tail->rows && origins[row] < whole->row) row++;
        spans[i] = (Span){row, 0, whole->loras, whole->rank};
        for (; row < tail->rows && origins[row] < whole->row + whole->count; row++) spans[i].count++;
    }
    tail->spans = spans;
}

/* x: [rows][hidden] embeddings in, and the wanted rows' final hidden states out. Each chunk wants at least one.
   Returns 0 when out of memory. */
int hub_forward(const Model *m, float *x, const Chunk *chunks, long chunk_count, const int64_t *blocks,
                const Span *spans, long span_count, int threads) {
    Step s = {.model = m, .blocks = blocks, .spans = spans, .span_count = span_count, .x = x};
    s.rows = chunks[chunk_count - 1].row + chunks[chunk_count - 1].count;
    s.rank = padded_rank(spans, span_count);
    long longest = 0;
    for (long i = 0; i < chunk_count; i++)
        if (chunks[i].position + chunks[i].count > longest) longest = chunks[i].position + chunks[i].count;
    s.score_stride = (ceil_div(longest, PANEL) * PANEL / BLOCK | 1) * BLOCK; /* odd, to spread rows over cache sets */

    long q = m->heads * m->head_dim, kv = m->kv_heads * m->head_dim;
    long rounded = ceil_div(rounded_floats(m->hidden + q + m->inner), 16) * 16; /* room for any of the three */
    long per_row = 2 * m->hidden + 3 * q + 2 * kv + m->inner + KINDS * s.rank + m->head_dim + rounded;
    long per_thread = attention_scratch(m, s.score_stride);
    float *memory = aligned_alloc(64, ceil_div(s.rows * per_row + threads * per_thread, 16) * 64), *next = memory;
    s.tiles = malloc(2 * s.rows * sizeof(Chunk));
    long *origins = malloc(s.rows * sizeof(long));
    int allocated = memory && s.tiles && origins;
    if (allocated) {
#define TAKE(width) (next += s.rows * (width), next - s.rows * (width))
        s.normed = TAKE(m->hidden), s.attended = TAKE(q), s.rotation = TAKE(m->head_dim);
        s.outputs[Q] = TAKE(q), s.outputs[K] = TAKE(kv), s.outputs[V] = TAKE(kv), s.outputs[GATE] = TAKE(m->inner);
        s.rounded = TAKE(rounded), s.outputs[O] = s.outputs[DOWN] = x;
        float *tail_x = TAKE(m->hidden), *tail_queries = TAKE(q), *scratch = next;
        s.shrunk = scratch + threads * per_thread;
        for (long i = 0; i < chunk_count; i++) add_tiles(&s, chunks[i]);

        Step tail = s;
        Span tail_spans[span_count + 1];
        tail.x = tail.outputs[O] = tail.outputs[DOWN] = tail_x, tail.outputs[Q] = tail_queries, tail.tiles += s.rows;
        keep_wanted(&tail, chunks, chunk_count, tail_spans, origins);
        run_team(threads, run_layers, &(Forward){&s, &tail, origins, scratch, per_thread});
    }
    free(memory), free(s.tiles), free(origins);
    return allocated;
}
