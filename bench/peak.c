/* Loops of nothing but multiply-adds, compiled for the machine that runs the benchmark.
   Each returns the floating-point operations that it did. */
#include <stdint.h>

#if defined(__AVX512F__)
enum { kVectorBytes = 64, kSums = 24 };
#elif defined(__AVX__)
enum { kVectorBytes = 32, kSums = 12 };
#elif defined(__aarch64__)
enum { kVectorBytes = 16, kSums = 24 };
#else
enum { kVectorBytes = 16, kSums = 12 };
#endif
enum { kLanes = kVectorBytes / sizeof(float) };

typedef float Vector __attribute__((vector_size(kVectorBytes)));

/* Volatile, so that the compiler can neither fold nor drop the loops. */
static volatile float zero;
static volatile float sink;

/* The sums are independent, and enough of them to hide an instruction's latency. */
static inline __attribute__((always_inline)) double repeat(Vector (*step)(Vector, Vector),
                                                           int64_t rounds) {
  const Vector factor = (Vector){0} + zero;
  Vector sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = factor + zero;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < kSums; ++i) sums[i] = step(sums[i], factor);
  }
  for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  for (int lane = 0; lane < kLanes; ++lane) sink = sums[0][lane];
  return 2.0 * kLanes * kSums * (double)rounds;
}

static inline Vector multiply_add(Vector sum, Vector factor) { return sum * factor + factor; }

double float32_loop(int64_t rounds) { return repeat(multiply_add, rounds); }

#if defined(__AVX512BF16__)
#include <immintrin.h>
#define HAS_BFLOAT16_DOT
static inline Vector dot(Vector sum, Vector pairs) {
  return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)pairs);
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#define HAS_BFLOAT16_DOT
static inline Vector dot(Vector sum, Vector pairs) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_f32(pairs), vreinterpretq_bf16_f32(pairs));
}
#endif

#ifdef HAS_BFLOAT16_DOT
double bfloat16_loop(int64_t rounds) { return 2 * repeat(dot, rounds); }
#endif
