/* Causal attention over the paged KV store. Part of decoder.c. */

/* Some of a task's rows against one KV head. */
typedef struct {
    const char *const *blocks; /* each one's keys, then its values; the last is repeated to fill a panel */
    long length, size, stride; /* tokens; of a head; of a row of scores */
    const float *queries;
    float *scores, *mixed;
} Attention;

/* scores[rows][length] = queries @ keys */
INLINE void score_tile(const int rows, const int format, const Attention *a) {
    const long size = a->size, step = bytes_of(format, 1, BLOCK);
    for (long first = 0; first < a->length; first += PANEL) {
        const char *const *blocks = a->blocks + first / BLOCK;
        const float *query = a->queries;
        vec sums[TILE_ROWS][PANEL_VECS] = {0};
        for (long at = 0; at < size * step; at += step, query++) {
            vec keys[PANEL_VECS];
            /* The next keys and their values lie far away, where no hardware prefetcher looks. */
            UNROLL for (int b = 0; b < PANEL / BLOCK; b++) __builtin_prefetch(blocks[PANEL / BLOCK + b] + 2 * at, 0, 2);
            UNROLL for (int v = 0; v < PANEL_VECS; v++)
                keys[v] = load_dense(format, blocks[v * LANES / BLOCK] + at, v * LANES % BLOCK);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < PANEL_VECS; v++) sums[r][v] = fmadd(splat(query[r * size]), keys[v], sums[r][v]);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < PANEL_VECS; v++) store(a->scores + r * a->stride + first + v * LANES, sums[r][v]);
    }
}

/* mixed[rows][size] = scores @ values, so many vectors of columns at a time */
INLINE void mix_tile(const int rows, const int vecs, const int format, const Attention *a) {
    const long size = a->size, stride = a->stride, step = bytes_of(format, 1, size);
    for (long column = 0; column < size; column += vecs * LANES) {
        const float *weight = a->scores;
        vec sums[TILE_ROWS][4] = {0};
        for (long first = 0; first < a->length; first += BLOCK) {
            const char *values = a->blocks[first / BLOCK] + bytes_of(format, 1, BLOCK * size + column);
            /* Slots past the end hold another sequence's leftovers, which even a zero weight must not touch. */
            ROLLED for (long left = least(BLOCK, a->length - first); left; left--, values += step, weight++)
                UNROLL for (int i = 0; i < rows * vecs; i++) {
                    /* The longer side is the outer loop, so that the shorter one stays in registers. */
                    int r = rows < vecs ? i % rows : i / vecs, v = rows < vecs ? i / rows : i % vecs;
                    sums[r][v] = fmadd(splat(weight[r * stride]), load_dense(format, values, v * LANES), sums[r][v]);
                }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vecs; v++) store(a->mixed + r * size + column + v * LANES, sums[r][v]);
    }
}

/* scores[:visible] become unnormalised weights and scores[visible:padded] zero. Returns their sum. */
static float weigh(float *scores, long visible, long padded, float scale) {
    vec most = splat(-INFINITY), total = splat(0);
    for (long i = visible; i < padded; i++) scores[i] = -INFINITY;
    for (long i = 0; i < padded; i += LANES) most = larger(most, load(scores + i));
    most = splat(max_lanes(most));
    for (long i = 0; i < padded; i += LANES) {
        vec weight = exponential((load(scores + i) - most) * splat(scale));
        store(scores + i, weight);
        total += weight;
    }
    return sum_lanes(total);
}

/* `visible` is how many tokens each row sees. */
INLINE void attend_tile(const int rows, const int format, const Attention *a, const long *visible, float *totals) {
    const int widest = rows <= TILE_ROWS / 2 ? 4 : PANEL_VECS;
    score_tile(rows, format, a);
    ROLLED for (int r = 0; r < rows; r++)
        totals[r] = weigh(a->scores + r * a->stride, visible[r], ceil_div(a->length, LANES) * LANES, 1 / sqrtf(a->size));
    if (a->size % (widest * LANES)) mix_tile(rows, BLOCK / LANES, format, a);
    else mix_tile(rows, widest, format, a);
}

#define DEFINE_ATTENTION(format, unused, rows) \
    static void attend_##format##_##rows(const Attention *a, const long *visible, float *totals) { \
        attend_tile(rows, format, a, visible, totals); \
    }
#define LIST_ATTENTION(format, unused, rows) [format][rows] = attend_##format##_##rows,
EACH_ROW_COUNT(DEFINE_ATTENTION, F32, ) EACH_ROW_COUNT(DEFINE_ATTENTION, F16, )
static void (*const ATTENTION_TILES[2][TILE_ROWS + 1])(const Attention *, const long *, float *) = {
    EACH_ROW_COUNT(LIST_ATTENTION, F32, ) EACH_ROW_COUNT(LIST_ATTENTION, F16, )};

/* The floats that each thread needs: queries, mixed values, scores, and the blocks' addresses. */
INLINE long attention_scratch(const Model *m, long stride) { return TILE_ROWS * (2 * m->head_dim + stride) + stride + PANEL; }

static void attend(Worker *worker, const Step *s, long layer, float *scratch) {
    const Model *m = s->model;
    const long size = m->head_dim, group = m->heads / m->kv_heads, stride = s->score_stride;
    float *queries = scratch, *mixed = queries + TILE_ROWS * size, *scores = mixed + TILE_ROWS * size;
    const char **blocks = (const char **)(scores + TILE_ROWS * stride);
    PHASE(worker, task, s->tile_count * m->kv_heads) {
        const Chunk *tile = &s->tiles[s->tile_count - 1 - task / m->kv_heads]; /* a prompt's longest first */
        long kv_head = task % m->kv_heads, last = (tile->position + tile->count - 1) / BLOCK;
        for (long block = 0; block < last + 2 * PANEL / BLOCK; block++)
            blocks[block] = keys_at(s, tile, least(block, last), layer, kv_head);
        for (long block = 0; block < least(last + 1, PANEL / BLOCK); block++) /* score_tile fetches the others */
            fetch_early(blocks[block], bytes_of(m->kv_format, 2 * BLOCK, size));
        for (long first = 0, rows; first < tile->count * group; first += rows) {
            long visible[TILE_ROWS], places[TILE_ROWS];
            float totals[TILE_ROWS];
            rows = tile_height(tile->count * group - first, TILE_ROWS);
            for (long r = 0; r < rows; r++) {
                long token = (first + r) / group, head = kv_head * group + (first + r) % group;
                visible[r] = tile->position + token + 1, places[r] = ((tile->row + token) * m->heads + head) * size;
                memcpy(queries + r * size, s->outputs[Q] + places[r], size * sizeof(float));
            }
            Attention attention = {blocks, visible[rows - 1], size, stride, queries, scores, mixed};
            ATTENTION_TILES[m->kv_format][rows](&attention, visible, totals);
            for (long r = 0; r < rows; r++)
                for (long i = 0; i < size; i += LANES)
                    store(s->attended + places[r] + i, load(mixed + r * size + i) / splat(totals[r]));
        }
    }
}
