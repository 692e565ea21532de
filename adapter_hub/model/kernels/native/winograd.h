/* integer.h's matmul of many rows in fewer multiplications, by Winograd's inner product (1968):

       x1 w1 + x2 w2 = (x1 + w2) (x2 + w1) - x1 x2 - w1 w2

   The last two terms, the correction, depend on one row or one column alone, so they cost next to nothing. Integers wrap,
   so the totals are the very same. Each multiplication that is saved costs two additions, which pays on AMD's cores:
   they add on four ports, and multiply on two. To keep all four busy, every fourth pair is multiplied plainly. */

#define WINOGRAD_ROWS 4 /* whose totals fit in registers beside two rows of weights */
#define HALF (GROUP / 4) /* pairs; x1 and w1 are in a group's first half, and x2 and w2 at the same place in its second */
_Static_assert(HALF == LANES, "half a group of inputs is one vector");

/* The correction for a group of one row. */
INLINE int32_t row_correction(const int16_t *values) {
    const ivec *halves = (const ivec *)values, counted = {-1, -1, -1, 0, -1, -1, -1, 0, -1, -1, -1, 0, -1, -1, -1, 0};
    return sum_integers(-add_pair_products((ivec){0}, halves[0] & counted, halves[1], 8));
}

/* A group's weights. */
typedef struct { ivec pairs[2 * HALF][PANEL_VECS], correction[PANEL_VECS]; } Unpacked;

INLINE void add_plainly(const int rows, ivec totals[][PANEL_VECS], const Pair *x, const ivec *w) {
    UNROLL for (int r = 0; r < rows; r++) {
        ivec input = splat_pair(x[r * 2 * HALF]);
        UNROLL for (int v = 0; v < PANEL_VECS; v++) totals[r][v] = add_pair_products(totals[r][v], input, w[v], 8);
    }
}

INLINE void add_uncorrected(const int rows, ivec totals[][PANEL_VECS], const Pair *x, const ivec *w) {
    UNROLL for (int r = 0; r < rows; r++) {
        ivec x1 = splat_pair(x[r * 2 * HALF]), x2 = splat_pair(x[r * 2 * HALF + HALF]);
        UNROLL for (int v = 0; v < PANEL_VECS; v++)
            totals[r][v] = add_products_of_sums(totals[r][v], x1, w[HALF * PANEL_VECS + v], x2, w[v]);
    }
}

INLINE void winograd_tile(const int rows, const Unpacked *w, const vec *steps, const Rounded *rounded, long at, float *sums) {
    const Pair *x = (const Pair *)(rounded->values + at * GROUP);
    ivec totals[WINOGRAD_ROWS][PANEL_VECS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < PANEL_VECS; v++) totals[r][v] = splat_pair(rounded->correction[at + r]) - w->correction[v];
    ROLLED for (const ivec(*pairs)[PANEL_VECS] = w->pairs; pairs < w->pairs + HALF; pairs += 4, x += 4) {
        add_uncorrected(rows, totals, x, pairs[0]);
        add_plainly(rows, totals, x + 3, pairs[3]);
        add_uncorrected(rows, totals, x + 1, pairs[1]);
        add_plainly(rows, totals, x + HALF + 3, pairs[HALF + 3]);
        add_uncorrected(rows, totals, x + 2, pairs[2]);
    }
    add_run(rows, totals, rounded->steps + at, steps, sums);
}

static __attribute__((noinline)) void winograd_rows(const Unpacked *w, const vec *steps, const Rounded *x, long at,
                                                    long rows, float *sums) {
    for (long count; rows; at += count, sums += count * PANEL, rows -= count) {
#define WINOGRAD_TILE(rows) case rows: winograd_tile(rows, w, steps, x, at, sums); break;
        switch (count = tile_height(rows, WINOGRAD_ROWS)) { WINOGRAD_TILE(2) WINOGRAD_TILE(3) WINOGRAD_TILE(4) }
    }
}

/* sums[rows][PANEL] += two or more rows @ a group that has one step. `at` is the first row's place in x. */
INLINE void multiply_by_winograd(const int format, const Levels *levels, const char *group, const vec *steps,
                                 const Rounded *x, long at, long rows, float *sums) {
    _Alignas(64) Unpacked w;
    ivec correction[PANEL_VECS] = {0};
    ROLLED for (int eighth = 0; eighth < 4; eighth++) {
        fetch_eighth(format, group, 2 * eighth), fetch_eighth(format, group, 2 * eighth + 1);
        UNROLL for (int v = 0; v < PANEL_VECS; v++) {
            ivec w1[4], w2[4];
            unpack_pairs(format, levels, group, eighth, v, w1);
            unpack_pairs(format, levels, group, eighth + 4, v, w2);
            UNROLL for (int k = 0; k < 4; k++) w.pairs[4 * eighth + k][v] = w1[k], w.pairs[HALF + 4 * eighth + k][v] = w2[k];
            UNROLL for (int k = 0; k < 3; k++) correction[v] = add_pair_products(correction[v], w1[k], w2[k], 8);
        }
    }
    UNROLL for (int v = 0; v < PANEL_VECS; v++) w.correction[v] = correction[v];
    winograd_rows(&w, steps, x, at, rows, sums);
}
