/* Goes before the kernel's source, so that a CPU with only AVX2 runs its code for AVX-512 and VNNI. */
#include <immintrin.h>
#include <math.h>
#include <simde/x86/avx512.h>

#define UNROLL /* which only slows the build */
#ifdef EMULATE_AVX512
#define __AVX512F__
#define __AVX512VNNI__
#define WIDE(name) simde_mm512_##name
typedef simde__m512i Wide;
#else
#define __AVXVNNI__
#define WIDE(name) simde_mm256_##name
typedef simde__m256i Wide;
#endif

/* The instructions that the kernel names in assembly. */
#define vpaddd WIDE(add_epi32)
#define vpaddw WIDE(add_epi16)
#define vpmaddwd WIDE(madd_epi16)
#define vpmaddubsw WIDE(maddubs_epi16)
#define vpdpwssd WIDE(dpwssd_epi32)
#define ACCUMULATE(multiply, add, total, a, b) total = (ivec)add((Wide)total, multiply((Wide)a, (Wide)b))
#define ADD_PAIRS(sum, a, b) sum = (ivec)vpaddw((Wide)a, (Wide)b)
#define ACCUMULATE_VNNI(fused, total, a, b) total = (ivec)fused((Wide)total, (Wide)a, (Wide)b)

#undef _mm512_setr_epi32
#define _mm512_castsi256_si512 simde_mm512_castsi256_si512
#define _mm512_cvtsepi32_epi16 simde_mm512_cvtsepi32_epi16
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_inserti64x4 simde_mm512_inserti64x4
#define _mm512_loadu_ps simde_mm512_loadu_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_permutexvar_epi16 simde_mm512_permutexvar_epi16
#define _mm512_permutexvar_ps simde_mm512_permutexvar_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32
#define _mm512_set1_ps simde_mm512_set1_ps
#define _mm512_setr_epi32 simde_mm512_setr_epi32
#define _mm512_slli_epi32 simde_mm512_slli_epi32
#define _mm512_sqrt_ps simde_mm512_sqrt_ps

/* Those that SIMDe 0.7 lacks. */
#define EACH_LANE(type, value) ({ type lanes; for (int lane = 0; lane < 16; lane++) lanes[lane] = value; lanes; })
#define FOLD(combine, v) ({ __m512 all = v; float x = all[0]; for (int n = 1; n < 16; n++) x = combine; x; })
#define _mm512_cvtepu16_epi32(v) (__m512i) EACH_LANE(__v16si, ((__v16hu)(v))[lane])
#define _mm512_cvtph_ps(v) EACH_LANE(__m512, _cvtsh_ss(((__v16hu)(v))[lane]))
#define _mm512_cvtps_ph(v, mode) (__m256i) EACH_LANE(__v16hu, _cvtss_sh((v)[lane], mode))
#define _mm512_cvtps_epi32(v) EACH_LANE(__v16si, _mm_cvtss_si32(_mm_set_ss((v)[lane])))
#define _mm512_i32gather_ps(places, base, size) EACH_LANE(__m512, (base)[((__v16si)(places))[lane]])
#define _mm512_reduce_add_epi32(v) ({ __v16si all = (__v16si)(v); unsigned x = 0; for (int n = 0; n < 16; n++) x += all[n]; x; })
#define _mm512_reduce_add_ps(v) FOLD(x + all[n], v)
#define _mm512_reduce_max_ps(v) FOLD(x > all[n] ? x : all[n], v)
