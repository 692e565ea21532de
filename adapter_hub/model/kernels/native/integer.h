/* Products in 16-bit integers, for AVX2, where they are faster than float32 and a 4-bit code is far cheaper
   to look up as two bytes than as a float.

   Weights and inputs are rounded in groups of 64, each with a step of its own, to 13 bits or so: finer than
   float16's 11. A group's sum is exact, so a row's result still does not depend on the rest of the batch.
   An I16 panel is a run of groups: [PANEL] steps, then [GROUP / 2][PANEL] pairs of inputs. */

typedef struct {
    int16_t *values; /* [group][row][GROUP] */
    float *steps;    /* [group][row] */
    long rows;
} Rounded;

INLINE long rounded_floats(long inputs) { return ceil_div(inputs, GROUP) * (GROUP / 2 + 1); }

/* memory: rows * rounded_floats(inputs) */
INLINE Rounded rounded_in(float *memory, long rows, long inputs) {
    return (Rounded){(int16_t *)memory, memory + rows * ceil_div(inputs, GROUP) * GROUP / 2, rows};
}

#if LANES == 8
#define LARGEST_WEIGHT 8191
#define LARGEST_TOTAL 262000 /* of a group's inputs: times LARGEST_WEIGHT, it fits in 31 bits */

typedef int32_t Pair __attribute__((may_alias));

INLINE __m256i both_halves(__m128i half) { return _mm256_broadcastsi128_si256(half); }

INLINE __m256i round_pair(const float *x, vec factor) {
    __m256i low = _mm256_cvtps_epi32(load(x) * factor), high = _mm256_cvtps_epi32(load(x + LANES) * factor);
    return _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
}

/* Returns the step, which is not finite if a value is not. Each 8 values come out as 0 2 4 6 1 3 5 7, the order
   in which 4-bit codes unpack. */
static float round_group(const float *x, float largest, int16_t *out) {
    vec total = splat(0), most = splat(0);
    UNROLL for (int i = 0; i < GROUP; i += LANES) {
        vec size = (vec)((ivec)load(x + i) & 0x7fffffff);
        total += size, most = larger(most, size);
    }
    float step = sum_lanes(total) / LARGEST_TOTAL, finest = max_lanes(most) / largest + 1e-30f;
    if (step < finest) step = finest;
    __m256i order = both_halves(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    UNROLL for (int i = 0; i < GROUP; i += 2 * LANES)
        _mm256_storeu_si256((__m256i *)(out + i), _mm256_shuffle_epi8(round_pair(x + i, splat(1 / step)), order));
    return step;
}

static void round_row(const Rounded *to, long row, const float *x, long inputs) {
    for (long group = 0; group < inputs / GROUP; group++) {
        long at = group * to->rows + row;
        to->steps[at] = round_group(x + group * GROUP, INT16_MAX, to->values + at * GROUP);
    }
}

/* sums[rows][PANEL] += x[rows][GROUP] @ w, for one group */
INLINE void multiply_integer_tile(const int rows, const Pair *x, const float *x_steps, const ivec *w,
                                  const vec *w_steps, float *sums) {
    __m256i totals[TILE_ROWS][PANEL_VECS] = {0};
#pragma GCC unroll 8
    for (int pair = 0; pair < GROUP / 2; pair++) {
        ivec left = w[2 * pair], right = w[2 * pair + 1], inputs, product;
        /* Given intrinsics, GCC regroups these sums and runs out of registers. */
        UNROLL for (int r = 0; r < rows; r++)
            __asm__ volatile("vpbroadcastd %6, %2; vpmaddwd %4, %2, %3; vpaddd %3, %0, %0;"
                             "vpmaddwd %5, %2, %2; vpaddd %2, %1, %1"
                             : "+x"(totals[r][0]), "+x"(totals[r][1]), "=&x"(inputs), "=&x"(product)
                             : "x"(left), "x"(right), "m"(x[r * GROUP / 2 + pair]));
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            float *to = sums + r * PANEL + v * LANES;
            store(to, fmadd(_mm256_cvtepi32_ps(totals[r][v]), splat(x_steps[r]) * w_steps[v], load(to)));
        }
}

/* low, high: each code's bytes */
INLINE void decode_integers(const ivec *words, __m256i low, __m256i high, ivec *out) {
    __m256i halves_apart = both_halves(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    UNROLL for (int word = 0; word < 8; word++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            ivec bits = (ivec)_mm256_shuffle_epi8((__m256i)words[word * PANEL_VECS + v], halves_apart);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                __m256i codes = (__m256i)(bits >> 4 * odd & 0x0f0f0f0f);
                __m256i lows = _mm256_shuffle_epi8(low, codes), highs = _mm256_shuffle_epi8(high, codes);
                out[(4 * word + 2 * odd) * PANEL_VECS + v] = (ivec)_mm256_unpacklo_epi8(lows, highs);
                out[(4 * word + 2 * odd + 1) * PANEL_VECS + v] = (ivec)_mm256_unpackhi_epi8(lows, highs);
            }
        }
}

/* sums[rows][PANEL] += x[row : row + rows] @ one panel */
static void multiply_integer_panel(const Matrix *m, long panel, const Rounded *x, long row, long rows, float *sums) {
    _Alignas(64) ivec decoded[GROUP / 2 * PANEL_VECS];
    const long size = bytes_of(m->format, GROUP, PANEL), tiles = ceil_div(rows, TILE_ROWS);
    const long height = rows / tiles, taller = rows % tiles;
    const char *w = panel_of(m, panel);
    __m256i low = {0}, high = {0};
    if (m->format == Q4) {
        __m256i apart = both_halves(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
        __m256i bytes = _mm256_shuffle_epi8(round_pair(m->code, splat(LARGEST_WEIGHT)), apart);
        low = _mm256_permute4x64_epi64(bytes, 0x88), high = _mm256_permute4x64_epi64(bytes, 0xdd);
    }
    for (long group = 0; group < m->inputs / GROUP; group++, w += size) {
        const ivec *weights = (const ivec *)w + PANEL_VECS;
        vec steps[PANEL_VECS] = {((const vec *)w)[0], ((const vec *)w)[1]};
        for (long line = 0; line < size; line += 64) __builtin_prefetch(w + AHEAD + line);
        if (m->format == Q4) {
            decode_integers(weights, low, high, decoded);
            weights = decoded;
            UNROLL for (int v = 0; v < PANEL_VECS; v++) steps[v] *= splat(1.0f / LARGEST_WEIGHT);
        }
        for (long tile = 0, r = 0; tile < tiles; tile++) {
            long at = group * x->rows + row + r, count = height + (tile < taller);
            const Pair *pairs = (const Pair *)(x->values + at * GROUP);
#define TILE(rows) case rows: multiply_integer_tile(rows, pairs, x->steps + at, weights, steps, sums + r * PANEL); break;
            switch (count) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
            r += count;
        }
    }
}

/* source: [outputs][inputs] */
void hub_pack_i16(const Matrix *m, const float *source) {
    for (long column = 0; column < panels_in(m) * PANEL; column++)
        for (long k = 0; k < m->inputs; k += GROUP) {
            char *to = panel_of(m, column / PANEL) + bytes_of(I16, k, PANEL) + column % PANEL * 4;
            int16_t rounded[GROUP];
            *(float *)to = round_group(source + least(column, m->outputs - 1) * m->inputs + k, LARGEST_WEIGHT, rounded);
            for (long pair = 0; pair < GROUP / 2; pair++) memcpy(to + (pair + 1) * PANEL * 4, rounded + 2 * pair, 4);
        }
}
#else
/* With AVX-512 a float is looked up in one instruction, and no matrix is marked `integer`. */
static void round_row(const Rounded *to, long row, const float *x, long inputs) { abort(); }
static void multiply_integer_panel(const Matrix *m, long panel, const Rounded *x, long row, long rows, float *sums) {
    abort();
}
#endif
