/* vector.h's operations in AVX2. */
#include "x86.h"

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec square_root(vec v) { return _mm256_sqrt_ps(v); }
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec load_bf16(const void *p) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(p)), 16);
}
INLINE vec load_f8(const void *p) {
    __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(p)), 7) & _mm_set1_epi16(~0x4000);
    return load_f16(&halves);
}
INLINE void store_f16(void *p, vec v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, 0)); }
INLINE void transpose(const vec *rows, vec *columns) { /* gathering is slow on AMD's AVX2 */
    vec twos[LANES], fours[LANES];
    UNROLL for (int i = 0; i < LANES; i += 2)
        twos[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), twos[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    UNROLL for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(twos[from], twos[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(twos[from], twos[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        columns[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        columns[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}
INLINE float sum_lanes(vec v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}
INLINE float max_lanes(vec v) {
    v = larger(v, _mm256_permute2f128_ps(v, v, 1));
    v = larger(v, _mm256_permute_ps(v, 0x4e));
    return larger(v, _mm256_permute_ps(v, 0xb1))[0];
}
INLINE vec look_up(const float *code, ivec bits) {
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(code), (__m256i)bits);
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(code + 8), (__m256i)bits);
    return _mm256_blendv_ps(low, high, (__m256)_mm256_slli_epi32((__m256i)bits, 28));
}

typedef struct { __m256i low, high; } Levels; /* each level's two bytes */

INLINE ivec splat_pair(Pair pair) { return (ivec)_mm256_set1_epi32(pair); }
INLINE ivec nearest(vec v) { return (ivec)_mm256_cvtps_epi32(v); }
INLINE ivec narrowed(ivec first, ivec second) {
    return (ivec)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8);
}
INLINE __m256i even_bytes_first(ivec v) {
    __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    return _mm256_shuffle_epi8((__m256i)v, _mm256_broadcastsi128_si256(order));
}
INLINE Levels levels_of(const float *code, vec factor) {
    __m256i bytes = even_bytes_first(narrowed(nearest(load(code) * factor), nearest(load(code + LANES) * factor)));
    return (Levels){_mm256_permute4x64_epi64(bytes, 0x88), _mm256_permute4x64_epi64(bytes, 0xdd)};
}
INLINE void look_up_pairs(const Levels *levels, ivec bits, ivec *pairs) {
    bits = (ivec)even_bytes_first(bits);
    UNROLL for (int k = 0; k < 2; k++) {
        __m256i codes = (__m256i)(bits >> 4 * k & 0x0f0f0f0f);
        __m256i lows = _mm256_shuffle_epi8(levels->low, codes), highs = _mm256_shuffle_epi8(levels->high, codes);
        pairs[k] = (ivec)_mm256_unpacklo_epi8(lows, highs), pairs[k + 2] = (ivec)_mm256_unpackhi_epi8(lows, highs);
    }
}
