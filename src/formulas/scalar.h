// Element types and their conversions. Like all of formulas/, this compiles for the host and under
// NVRTC, so it includes no outside header.
#pragma once

#ifdef __CUDACC__
#define TRUEATTN_INLINE __host__ __device__ __forceinline__
#else
#define TRUEATTN_INLINE inline __attribute__((always_inline))
#endif

namespace trueattn {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum class DType : int {
  kBFloat16,
  kFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kUInt32,
  kUInt64,
  kBool
};

TRUEATTN_INLINE constexpr int size_of(DType type) {
  switch (type) {
    case DType::kBool:
      return 1;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat64:
    case DType::kInt64:
    case DType::kUInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUInt32:
      break;
  }
  return 4;
}

// The type in which scores, statistics and sums of `type` are kept.
TRUEATTN_INLINE constexpr DType sum_type(DType type) {
  return type == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

template <class T>
TRUEATTN_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TRUEATTN_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TRUEATTN_INLINE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

TRUEATTN_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
TRUEATTN_INLINE constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class To, class From>
TRUEATTN_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

TRUEATTN_INLINE float bfloat16_to_float(u16 bits) { return bits_as<float>(u32{bits} << 16); }

TRUEATTN_INLINE float float16_to_float(u16 bits) {
  const u32 sign = (bits & 0x8000U) << 16;
  const u32 magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00) return bits_as<float>(sign | 0x7f800000U | magnitude << 13);
  if (magnitude >= 0x400) return bits_as<float>(sign | ((magnitude << 13) + (112U << 23)));
  return bits_as<float>(sign | bits_as<u32>(static_cast<float>(magnitude) * 0x1p-24F));
}

// Both round to the nearest, ties to even.
TRUEATTN_INLINE u16 float_to_bfloat16(float x) {
  const u32 bits = bits_as<u32>(x);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return static_cast<u16>(bits >> 16 | 0x40);
  return static_cast<u16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

TRUEATTN_INLINE u16 float_to_float16(float x) {
  const u32 sign = bits_as<u32>(x) >> 16 & 0x8000;
  const u32 magnitude = bits_as<u32>(x) & 0x7fffffffU;
  if (magnitude > 0x7f800000U) return static_cast<u16>(sign | 0x7e00);
  if (magnitude >= 0x477ff000U) return static_cast<u16>(sign | 0x7c00);
  if (magnitude < 0x38800000U) {
    // Beside 0.5 a float's last bit is worth 2^-24, as a subnormal half's is: the addition rounds.
    return static_cast<u16>(sign | (bits_as<u32>(bits_as<float>(magnitude) + 0.5F) - 0x3f000000U));
  }
  return static_cast<u16>(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

static_assert(static_cast<int>(DType::kBool) == 8,
              "load_real and store_real take a new type for float64");

// Element `index` of an array whose float type is known only at run time.
template <class Real>
TRUEATTN_INLINE Real load_real(const void* data, DType type, i64 index) {
  switch (type) {
    case DType::kBFloat16:
      return bfloat16_to_float(static_cast<const u16*>(data)[index]);
    case DType::kFloat16:
      return float16_to_float(static_cast<const u16*>(data)[index]);
    case DType::kFloat32:
      return static_cast<const float*>(data)[index];
    default:
      return static_cast<Real>(static_cast<const double*>(data)[index]);
  }
}

template <class Real>
TRUEATTN_INLINE void store_real(void* data, DType type, i64 index, Real x) {
  switch (type) {
    case DType::kBFloat16:
      static_cast<u16*>(data)[index] = float_to_bfloat16(static_cast<float>(x));
      break;
    case DType::kFloat16:
      static_cast<u16*>(data)[index] = float_to_float16(static_cast<float>(x));
      break;
    case DType::kFloat32:
      static_cast<float*>(data)[index] = static_cast<float>(x);
      break;
    default:
      static_cast<double*>(data)[index] = x;
  }
}

TRUEATTN_INLINE i64 load_integer(const void* data, DType type, i64 index) {
  if (type == DType::kInt32) return static_cast<const int*>(data)[index];
  if (type == DType::kUInt32) return static_cast<const u32*>(data)[index];
  return static_cast<const i64*>(data)[index];
}

}  // namespace trueattn
