// Included first, this has the kernels take their AVX-512 VNNI form on a processor without it. The compiler splits the
// wide vectors, and the instructions that the kernels name are written out as Intel's manual defines them.
#include <immintrin.h>

#include <cstdint>

#define __AVX512BW__ 1
#define __AVX512VNNI__ 1

namespace emulated {
template <class T, int N>
struct Lanes {
    typedef T type __attribute__((vector_size(N * sizeof(T))));
};

__attribute__((noinline)) inline __m512i dpbusd(__m512i sums, __m512i a, __m512i b) {
    auto out = (Lanes<int32_t, 16>::type)sums;
    for (int i = 0; i < 64; i++) out[i / 4] += ((Lanes<uint8_t, 64>::type)a)[i] * ((Lanes<int8_t, 64>::type)b)[i];
    return (__m512i)out;
}

__attribute__((noinline)) inline __m512i cvtepi8_epi32(__m128i bytes) {
    return (__m512i)__builtin_convertvector((Lanes<int8_t, 16>::type)bytes, Lanes<int32_t, 16>::type);
}

__attribute__((noinline)) inline __m512 cvtph_ps(__m256i halves) {
    __m512 out;
    for (int i = 0; i < 16; i++) out[i] = _cvtsh_ss(((Lanes<uint16_t, 16>::type)halves)[i]);
    return out;
}

__attribute__((noinline)) inline __m512i cvtepu8_epi32(__m128i bytes) {
    return (__m512i)__builtin_convertvector((Lanes<uint8_t, 16>::type)bytes, Lanes<int32_t, 16>::type);
}

__attribute__((noinline)) inline __m512 permutexvar_ps(__m512i index, __m512 table) {
    __m512 out;
    for (int i = 0; i < 16; i++) out[i] = table[((Lanes<int32_t, 16>::type)index)[i] & 15];
    return out;
}
}  // namespace emulated

#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_permutexvar_ps emulated::permutexvar_ps
#define _mm512_cvtph_ps emulated::cvtph_ps
