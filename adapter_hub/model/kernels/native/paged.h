/* One layer's attention over its own paged store, with a window, sinks and a soft cap. Part of layer_kinds.c. */

#define BLOCK 16      /* tokens in a KV block */
#define QUERY_ROWS 24 /* about this many (token, head) pairs share one pass over the keys */
#define BLOCK_VECS (BLOCK / LANES)

typedef struct {
    const float *sinks;
    int64_t half, heads, kv_heads, dim, window; /* half: the store is in float16. window: 0 for none */
    float scale, cap;
} Attention;

typedef struct {
    const Chunks *chunks;
    const int64_t *blocks, *last_visible; /* the latter for each row */
} Tables;

/* store: [block][kv head]: keys [dim][BLOCK], then values [BLOCK][dim] */
INLINE char *keys_in(const Attention *a, char *store, long block, long kv_head) {
    return store + (block * a->kv_heads + kv_head) * 2 * BLOCK * a->dim * (a->half ? 2 : 4);
}

/* y[rows][16] += x[rows][depth] @ w[depth][16] */
INLINE void add_some(const int rows, const int half, const float *x, long x_stride, const char *w, long w_stride,
                     long depth, float *y, long y_stride) {
    vec sums[4][BLOCK_VECS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < BLOCK_VECS; c++) sums[r][c] = load(y + r * y_stride + c * LANES);
    for (long d = 0; d < depth; d++)
        UNROLL for (int c = 0; c < BLOCK_VECS; c++) {
            long at = d * w_stride + c * LANES;
            vec weights = half ? load_f16((const uint16_t *)w + at) : load((const float *)w + at);
            UNROLL for (int r = 0; r < rows; r++) sums[r][c] = fmadd(splat(x[r * x_stride + d]), weights, sums[r][c]);
        }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < BLOCK_VECS; c++) store(y + r * y_stride + c * LANES, sums[r][c]);
}

static void add_matmul(long rows, int half, const float *x, long x_stride, const char *w, long w_stride, long depth,
                       float *y, long y_stride) {
#define ROWS(n) case n: half ? add_some(n, 1, x, x_stride, w, w_stride, depth, y, y_stride) \
                             : add_some(n, 0, x, x_stride, w, w_stride, depth, y, y_stride); break
    for (; rows > 0; rows -= 4, x += 4 * x_stride, y += 4 * y_stride)
        switch (least(rows, 4)) { ROWS(1); ROWS(2); ROWS(3); ROWS(4); }
#undef ROWS
}

static void store_tile(const Attention *a, char *kv, const Tables *t, const Chunk *tile, long kv_head, Heads k, Heads v) {
    for (long token = 0; token < tile->count; token++) {
        long row = tile->row + token, position = tile->position + token, slot = position % BLOCK, dim = a->dim;
        const float *key = k.data + row * k.row_stride + kv_head * k.head_stride;
        const float *value = v.data + row * v.row_stride + kv_head * v.head_stride;
        char *to = keys_in(a, kv, t->blocks[tile->place + position / BLOCK], kv_head);
        if (a->half) {
            for (long i = 0; i < dim; i++) ((uint16_t *)to)[i * BLOCK + slot] = to_f16(key[i]);
            for (long i = 0; i < dim; i += LANES) store_f16((uint16_t *)to + (BLOCK + slot) * dim + i, load(value + i));
        } else {
            for (long i = 0; i < dim; i++) ((float *)to)[i * BLOCK + slot] = key[i];
            memcpy((float *)to + (BLOCK + slot) * dim, value, dim * sizeof(float));
        }
    }
}

/* scores[from:to] become unnormalised weights, and the rest of scores[:padded] zero. Returns the softmax's sum. */
static float weigh(const Attention *a, float *scores, long from, long to, long padded, float sink) {
    for (long i = 0; i < padded; i += LANES) {
        vec score = load(scores + i) * splat(a->scale), cap = splat(a->cap);
        if (a->cap) score = cap - (cap + cap) / (exponential((score + score) / cap) + splat(1));
        store(scores + i, score);
    }
    for (long i = 0; i < from; i++) scores[i] = -INFINITY;
    for (long i = to; i < padded; i++) scores[i] = -INFINITY;
    vec most = splat(sink), total = splat(0);
    for (long i = 0; i < padded; i += LANES) most = larger(most, load(scores + i));
    most = splat(max_lanes(most));
    for (long i = 0; i < padded; i += LANES) {
        vec weight = exponential(load(scores + i) - most);
        store(scores + i, weight);
        total += weight;
    }
    return sum_lanes(total) + expf(sink - most[0]);
}

INLINE long first_visible(const Attention *a, long position) {
    return a->window && position >= a->window ? position - a->window + 1 : 0;
}

static void attend_tile(const Attention *a, char *kv, const Tables *t, const Chunk *tile, long kv_head, Heads q,
                        float *out, float *scratch) {
    long dim = a->dim, group = a->heads / a->kv_heads, rows = tile->count * group, size = a->half ? 2 : 4;
    long first = first_visible(a, tile->position) / BLOCK, origin = first * BLOCK;
    long length = t->last_visible[tile->row + tile->count - 1] + 1 - origin, blocks = ceil_div(length, BLOCK);
    long stride = (blocks | 1) * BLOCK, bytes = BLOCK * dim * size; /* odd, to spread rows over cache sets */
    const int64_t *table = t->blocks + tile->place + first;
    float *queries = scratch, *mixed = queries + rows * dim, *scores = mixed + rows * dim, totals[rows];
    for (long r = 0; r < rows; r++)
        memcpy(queries + r * dim,
               q.data + (tile->row + r / group) * q.row_stride + (kv_head * group + r % group) * q.head_stride,
               dim * sizeof(float));
    memset(mixed, 0, rows * (dim + stride) * sizeof(float));

    /* A sequence's blocks lie far apart, where no hardware prefetcher looks. */
    for (long block = 0; block < blocks; block++) {
        fetch_early(keys_in(a, kv, table[least(block + 1, blocks - 1)], kv_head), bytes);
        add_matmul(rows, a->half, queries, dim, keys_in(a, kv, table[block], kv_head), BLOCK, dim,
                   scores + block * BLOCK, stride);
    }
    for (long r = 0; r < rows; r++) {
        long token = r / group, from = first_visible(a, tile->position + token), to = t->last_visible[tile->row + token] + 1;
        float sink = a->sinks ? a->sinks[kv_head * group + r % group] : -INFINITY;
        totals[r] = weigh(a, scores + r * stride, from - origin, to - origin, blocks * BLOCK, sink);
    }
    for (long block = 0; block < blocks; block++) {
        const char *values = keys_in(a, kv, table[block], kv_head) + bytes;
        fetch_early(keys_in(a, kv, table[least(block + 1, blocks - 1)], kv_head) + bytes, bytes);
        /* Slots past the end hold another sequence's leftovers, which even a zero weight must not touch. */
        for (long c = 0; c < dim; c += BLOCK)
            add_matmul(rows, a->half, scores + block * BLOCK, stride, values + c * size, dim,
                       least(BLOCK, length - block * BLOCK), mixed + c, dim);
    }
    for (long r = 0; r < rows; r++) {
        float *to = out + ((tile->row + r / group) * a->heads + kv_head * group + r % group) * dim;
        for (long i = 0; i < dim; i += LANES) store(to + i, load(mixed + r * dim + i) / splat(totals[r]));
    }
}

typedef struct { const Attention *a; char *kv; const Tables *t; float *out; Heads q, k, v; } Attend;

/* Stores k and v unless they are null, and attends. out: [rows][heads][dim] */
long hub_attend(Worker *worker, const void *arguments, float *scratch) {
    const Attend *call = arguments;
    const Attention *a = call->a;
    const Chunk *first = call->t->chunks->each, *end = first + call->t->chunks->count;
    long group = a->heads / a->kv_heads, tokens = ceil_div(QUERY_ROWS, group), longest = 0, count = 0;
    for (const Chunk *c = first; c < end; c++) {
        if (c->position + c->count > longest) longest = c->position + c->count;
        count += ceil_div(c->count, tokens);
    }
    long per_thread = tokens * group * ((ceil_div(longest, BLOCK) + 1) * BLOCK + 2 * a->dim);
    if (!scratch) return worker->threads * per_thread + count * sizeof(Chunk) / sizeof(float);
    Chunk *tiles = (Chunk *)(scratch + worker->threads * per_thread), *next = tiles;
    PHASE(worker, task, 1)
        for (const Chunk *c = first; c < end; c++)
            for (long i = 0; i < c->count; i += tokens)
                *next++ = (Chunk){c->row + i, least(tokens, c->count - i), c->position + i, c->place};
    PHASE(worker, task, call->k.data ? count * a->kv_heads : 0)
        store_tile(a, call->kv, call->t, &tiles[task / a->kv_heads], task % a->kv_heads, call->k, call->v);
    PHASE(worker, task, count * a->kv_heads)
        attend_tile(a, call->kv, call->t, &tiles[task / a->kv_heads], task % a->kv_heads, call->q, call->out,
                    scratch + worker->index * per_thread);
    return 0;
}
