/* vector.h's operations in AVX-512. */
#include "x86.h"

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec square_root(vec v) { return _mm512_sqrt_ps(v); }
INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec load_bf16(const void *p) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)), 16);
}
INLINE vec load_f8(const void *p) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7) & _mm256_set1_epi16(~0x4000);
    return load_f16(&halves);
}
INLINE void store_f16(void *p, vec v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, 0)); }
INLINE void transpose(const vec *rows, vec *columns) {
    __m512i down = _mm512_setr_epi32(0, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240);
    for (int i = 0; i < LANES; i++) columns[i] = _mm512_i32gather_ps(down, (const float *)rows + i, 4);
}
INLINE float sum_lanes(vec v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vec v) { return _mm512_reduce_max_ps(v); }
INLINE vec look_up(const float *code, ivec bits) {
    return _mm512_permutexvar_ps((__m512i)bits, _mm512_loadu_ps(code));
}

typedef struct { ivec twice; } Levels; /* twice over, so that a look-up may ignore an index's fifth bit */

INLINE ivec splat_pair(Pair pair) { return (ivec)_mm512_set1_epi32(pair); }
INLINE ivec nearest(vec v) { return (ivec)_mm512_cvtps_epi32(v); }
INLINE ivec narrowed(ivec first, ivec second) {
    __m512i low = _mm512_castsi256_si512(_mm512_cvtsepi32_epi16((__m512i)first));
    return (ivec)_mm512_inserti64x4(low, _mm512_cvtsepi32_epi16((__m512i)second), 1);
}
INLINE Levels levels_of(const float *code, vec factor) {
    ivec levels = nearest(load(code) * factor);
    return (Levels){narrowed(levels, levels)};
}
INLINE void look_up_pairs(const Levels *levels, ivec bits, ivec *pairs) {
    UNROLL for (int k = 0; k < 4; k++)
        pairs[k] = (ivec)_mm512_permutexvar_epi16((__m512i)((hvec)bits >> 4 * k), (__m512i)levels->twice);
}

#ifdef WINOGRAD
INLINE int32_t sum_integers(ivec v) { return _mm512_reduce_add_epi32((__m512i)v); }

/* total += the dot product of the pairs a + b and c + d */
INLINE ivec add_products_of_sums(ivec total, ivec a, ivec b, ivec c, ivec d) {
    ivec left, right;
    ADD_PAIRS(left, a, b);
    ADD_PAIRS(right, c, d);
    ACCUMULATE_VNNI(vpdpwssd, total, left, right);
    return total;
}
#endif
