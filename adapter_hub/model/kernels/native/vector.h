/* Vectors, and all that differs between instruction sets. The rest of the kernel is written on these alone.

   A vector has LANES lanes of 32 bits, which may be as few as 4. Each instruction set's header defines:

   | On floats                    |                                                                                |
   | splat, fmadd, square_root    |                                                                                |
   | larger, smaller (a, b)       | NaN where b is                                                                 |
   | load_f16, load_bf16, load_f8 | LANES numbers, widened. store_f16 and to_f16 narrow to the nearest             |
   | sum_lanes, max_lanes         |                                                                                |
   | transpose                    | LANES vectors                                                                  |
   | look_up(code, bits)          | code[the low four bits of each lane]                                           |
   | nearest                      | rounded to integers, ties to even                                              |

   | On 16-bit integers           |                                                                                |
   | narrowed(first, second)      | the lanes of both, in order                                                    |
   | add_halves(total, words)     | total + both halves of each lane                                               |
   | pairs_in(words)              | each lane's two halves, moved to where this instruction set multiplies them.   |
   |                              | From there on, only operations that treat all 16-bit elements alike are right  |
   | half_of(pairs, odd)          | one of each pair, back in its lane                                             |
   | levels_of, look_up_pairs     | pairs[k] = levels[the k-th four bits of each half of some words]               |
   | add_pair_products            | total + the dot product of one splat_pair with each of some pairs              |

   | On bytes                     |                                                                                |
   | add_byte_products            | total + codes of 4 bits times the four signed bytes of a splat_pair, at most   |
   |                              | 8 times over. Only add_byte_totals can read such a total                       | */
#include <stdint.h>

#if defined(__aarch64__)
#define INSTRUCTIONS "neon.h"
#define LANES 4
#define PANEL_VECS 4
#elif defined(__AVX512F__)
#define INSTRUCTIONS "avx512.h"
#define LANES 16
#define PANEL_VECS 4
#else
#define INSTRUCTIONS "avx2.h"
#define LANES 8
#define PANEL_VECS 2
#endif

/* load_f8 moves an E4M3 number's bits into a float16, which is then exactly this many times too small. */
#define F8_FACTOR 256

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__ /* which would take a count as an order to unroll before it knows a tile's size */
#define UNROLL_PRAGMA "clang loop unroll(full)"
#define ROLLED _Pragma("clang loop unroll(disable)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL_PRAGMA "GCC unroll 32"
#define ROLLED _Pragma("GCC unroll 1")
#endif
#ifndef UNROLL
#define UNROLL _Pragma(UNROLL_PRAGMA)
#endif

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int16_t hvec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Pair __attribute__((may_alias));

INLINE vec load(const float *p) { return *(const vec *)p; }
INLINE void store(float *p, vec v) { *(vec *)p = v; }

#include INSTRUCTIONS

INLINE vec magnitude(vec v) { return (vec)((ivec)v & 0x7fffffff); }
INLINE vec as_floats(ivec v) { return __builtin_convertvector(v, vec); }
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }

INLINE void fetch_early(const char *from, long bytes) {
    for (long line = 0; line < bytes; line += 64) __builtin_prefetch(from + line);
}

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. Exactly 0 below -80, which keeps
   slow subnormal numbers out of the matmuls that follow. */
INLINE vec exponential(vec x) {
    ivec vanishes = x < splat(-80);
    x = smaller(splat(80), larger(splat(-80), x));
    vec shifted = fmadd(x, splat(1.44269504f), splat(12582912)); /* adding 1.5 * 2^23 rounds to a whole n */
    vec n = shifted - splat(12582912);
    vec r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), x));
    static const float factorials[] = {1, 1, 2, 6, 24, 120, 720, 5040};
    vec series = splat(1 / factorials[7]);
    UNROLL for (int term = 6; term >= 0; term--) series = fmadd(series, r, splat(1 / factorials[term]));
    return (vec)((ivec)(series * (vec)(((ivec)shifted + 127) << 23)) & ~vanishes);
}
