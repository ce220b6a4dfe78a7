#include "cpu/functions/instructions.h"

#include <cmath>
#include <utility>

#include "cpu/dispatch.h"
#include "formulas/functions/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/functions/instructions.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

using functions::Kind;
using functions::Node;
using functions::Range;
namespace op = operations;

// An instruction from a function of numbers, which the compiler vectorises.
template <auto kFunction>
struct ByLane;

template <class Out, class... In, Out (*kFunction)(In...)>
struct ByLane<kFunction> {
  static HWY_INLINE void block(Out* HWY_RESTRICT out, const In*... in) {
#pragma omp simd
    for (int lane = 0; lane < kBlockLanes; ++lane) out[lane] = kFunction(in[lane]...);
  }

  template <size_t... kOperand>
  static HWY_INLINE void blocks(const Node& node, const Lanes* values, Out* out, int count,
                                std::index_sequence<kOperand...> /*operands*/) {
    const std::array<Lanes, sizeof...(In)> in{values[node.in[kOperand]]...};
    for (int j = 0; j < count; j += kBlockLanes) block(out + j, in[kOperand].template at<In>(j)...);
  }

  static void run(const Node& node, const Lanes* values, const Line* /*tables*/, void* out,
                  int count) {
    blocks(node, values, static_cast<Out*>(out), count, std::index_sequence_for<In...>());
  }
};

// The same from a function of vectors.
template <class Real, Vec<Real> (*kFunction)(Vec<Real>)>
void by_vector(const Node& node, const Lanes* values, const Line* /*tables*/, void* out,
               int count) {
  const Lanes x = values[node.in[0]];
  for (int j = 0; j < round_up(count, kBlockLanes); j += kLanes<Real>)
    store_as<Real>(kFunction(load_as<Real>(x.at<Real>(j))), static_cast<Real*>(out) + j);
}

template <class Real>
struct RealMath {
  using V = Vec<Real>;

  static HWY_INLINE V exp(V x) {
    constexpr Real kMost = sizeof(Real) == 4 ? 88 : 709;
    const auto is_large = x > splat(kMost);
    const V half = hn::Min(x * splat<Real>(0.5), splat(kMost));
    const V root = bounded_exp(hn::IfThenElse(is_large, half, x));
    return hn::IfThenElse(is_large, root * root, root);
  }
  static HWY_INLINE V sigmoid(V x) { return splat<Real>(1) / (splat<Real>(1) + exp(hn::Neg(x))); }
  static HWY_INLINE V tanh(V x) { return vector_tanh(x); }
  static HWY_INLINE V sqrt(V x) { return hn::Sqrt(x); }
  static HWY_INLINE V rsqrt(V x) { return splat<Real>(1) / hn::Sqrt(x); }
  static HWY_INLINE V floor(V x) { return hn::Floor(x); }
  static HWY_INLINE V abs(V x) { return hn::Abs(x); }

  // Both are minimax fits for float, with relative errors below 6e-8 before rounding. log2 is exact
  // at powers of two, where its buckets' edges lie.
  static HWY_INLINE V log2(V x) {
    const Tag<int32_t> ints;
    const auto bits = hn::BitCast(ints, x);
    // x = 2^exponent * (1 + rest), with 1 + rest between the square roots of 1 / 2 and of 2.
    const auto exponent = hn::ShiftRight<23>(bits - hn::Set(ints, 0x3f3504f3));
    const V rest = hn::BitCast(Tag<Real>(), bits - hn::ShiftLeft<23>(exponent)) - splat(1.0F);
    const V slope = polynomial(
        rest, std::array{0.125838235F, -0.207272157F, 0.215716258F, -0.238944545F, 0.287916154F,
                         -0.360703677F, 0.480910659F, -0.721347332F, 1.44269502F});
    const V usual = hn::MulAdd(rest, slope, hn::ConvertTo(Tag<Real>(), exponent));
    const V unusual = hn::IfThenElse(x < splat(0.0F), splat<Real>(NAN), splat(-kInfinity<Real>));
    const V finite = hn::IfThenElse(x < splat(std::numeric_limits<Real>::min()), unusual, usual);
    return hn::IfThenElse(x < splat(kInfinity<Real>), finite, x);
  }
  static HWY_INLINE V erf(V x) {
    const V size = hn::IfThenElse(hn::Abs(x) > splat(4.0F), splat(4.0F), hn::Abs(x));
    const V log_of_erfc =
        size * polynomial(size, std::array{-4.07036605e-05F, 0.000380968559F, -0.00125165342F,
                                           -0.000205849137F, 0.0193218142F, -0.102814443F,
                                           -0.636616468F, -1.12837923F});
    return hn::CopySign(expm1_of_nonpositive(log_of_erfc), x);
  }

  // These are nearly always hoisted, and a bucket's edge may depend on their last bit.
  static Real exp2(Real x) { return std::exp2(x); }
  static Real expm1(Real x) { return std::expm1(x); }
  static Real log(Real x) { return std::log(x); }
  static Real one_log2(Real x) { return std::log2(x); }
  static Real log1p(Real x) { return std::log1p(x); }
  static Real one_erf(Real x) { return std::erf(x); }
  static Real sin(Real x) { return std::sin(x); }
  static Real cos(Real x) { return std::cos(x); }
  static Real power(Real x, Real y) { return std::pow(x, y); }
  static Real trunc_remainder(Real x, Real y) { return std::fmod(x, y); }
  static Real trunc_divide(Real x, Real y) { return std::trunc(x / y); }

  static Real floor_remainder(Real x, Real y) { return op::floored(std::fmod(x, y), y); }
  // The quotient that goes with that remainder, which floor(x / y) is not.
  static Real floor_divide(Real x, Real y) {
    return y == 0 ? x / y : std::round((x - floor_remainder(x, y)) / y);
  }
};

// The elements of a table that a run reads.
struct Places {
  std::array<u32, kMaxRunLanes> of_lane;  // All ones where it is outside.
  bool are_inside, are_even;              // Evenly spaced.
  int step;

  HWY_NOINLINE Places(const functions::Table& table, Lanes rows, Lanes columns, int count) {
    const Tag<uint32_t> d;
    const auto height = hn::Set(d, table.rows), width = hn::Set(d, table.columns);
    const auto place_of = [&](int lane) {
      return *rows.at<u32>(lane) * table.columns + *columns.at<u32>(lane);
    };
    step = count > 1 ? static_cast<int>(place_of(1) - place_of(0)) : 0;
    auto even = hn::Set(d, place_of(0)) + hn::Iota(d, 0) * hn::Set(d, step);
    const auto stride = hn::Set(d, static_cast<u32>(step) * kLanes<uint32_t>);
    auto any_outside = hn::Zero(d), any_uneven = hn::Zero(d);
    for (int j = 0; j < count; j += kLanes<uint32_t>, even = even + stride) {
      const auto row = hn::LoadU(d, rows.at<u32>(j)), column = hn::LoadU(d, columns.at<u32>(j));
      auto outside = hn::Not(hn::VecFromMask(d, hn::And(row < height, column < width)));
      const auto place = hn::Or(row * width + column, outside);
      auto uneven = hn::Xor(place, even);
      if (count < j + kLanes<uint32_t>) {
        outside = hn::IfThenElseZero(hn::FirstN(d, count - j), outside);
        uneven = hn::IfThenElseZero(hn::FirstN(d, count - j), uneven);
      }
      hn::StoreU(place, d, &of_lane[j]);
      any_outside = hn::Or(any_outside, outside);
      any_uneven = hn::Or(any_uneven, uneven);
    }
    are_inside = hn::AllTrue(d, any_outside == hn::Zero(d));
    are_even = hn::AllTrue(d, any_uneven == hn::Zero(d));
  }
};

template <class Out, DType kType>
void load(const Node& node, const Lanes* values, const Line* tables, void* results, int count) {
  const Line table = tables[node.table_number()].from(node.table.start);
  const auto element = [data = table.data](i64 index) HWY_ATTR -> Out {
    if constexpr (kType == DType::kBool) {
      return data[index] != 0 ? 1 : 0;
    } else if constexpr (op::kIsReal<Out>) {
      return load_real<Out>(data, kType, index);
    } else {
      return static_cast<Out>(load_integer(data, kType, index));
    }
  };
  const Places places(node.table, values[node.in[0]], values[node.in[1]], count);
  Out* const out = static_cast<Out*>(results);
  const i64 first = places.of_lane[0] * table.stride;
  if (!places.are_inside) {
    for (int lane = 0; lane < count; ++lane) {
      const u32 place = places.of_lane[lane];
      out[lane] = place == ~0U ? std::numeric_limits<Out>::quiet_NaN()  // Or 0.
                               : element(place * table.stride);
    }
  } else if (places.are_even && places.step == 0) {
    const Out value = element(first);
#pragma omp simd
    for (int lane = 0; lane < count; ++lane) out[lane] = value;
  } else if (places.are_even && places.step * table.stride == 1) {
#pragma omp simd
    for (int lane = 0; lane < count; ++lane) out[lane] = element(first + lane);
  } else {
#pragma GCC unroll 8
    for (int lane = 0; lane < count; ++lane)
      out[lane] = element(places.of_lane[lane] * table.stride);
  }
  std::fill(out + count, out + round_up(count, kBlockLanes), Out{});
}

#define TRUEATTN_BY_LANE(operation, ...) \
  case operation:                        \
    return ByLane<&__VA_ARGS__>::run
#define TRUEATTN_BY_VECTOR(operation, function) \
  case operation:                               \
    return by_vector<Real, &RealMath<Real>::function>

template <class T>
Instruction for_numbers(int operation) {
  switch (operation) {
    TRUEATTN_BY_LANE(TRUEATTN_OP_ADD, op::add<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_SUBTRACT, op::subtract<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_MULTIPLY, op::multiply<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_MINIMUM, op::minimum<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_MAXIMUM, op::maximum<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_LESS, op::less<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_LESS_EQUAL, op::less_equal<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_EQUAL, op::equal<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_NOT_EQUAL, op::not_equal<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_NEGATE, op::negate<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_WHERE, op::where<T>);
    default:
      return nullptr;
  }
}

template <class T, class Real>
Instruction for_integers(int operation) {
  using Other = std::conditional_t<sizeof(T) == 4, i64, int>;
  switch (operation) {
    TRUEATTN_BY_LANE(TRUEATTN_OP_ABS, op::abs<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_FLOOR_DIVIDE, op::floor_divide<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_FLOOR_REMAINDER, op::floor_remainder<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TRUNC_DIVIDE, op::trunc_divide<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TRUNC_REMAINDER, op::trunc_remainder<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_POWER, op::power<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_AND, op::bit_and<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_OR, op::bit_or<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_XOR, op::bit_xor<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_SHIFT_LEFT, op::shift_left<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_SHIFT_RIGHT, op::shift_right<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_WRAP, op::wrap<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_INDEX, op::index<T>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TO_REAL, op::convert<Real, T>);
    TRUEATTN_BY_LANE(functions::kConvert, op::convert<Other, T>);
    default:
      return for_numbers<T>(operation);
  }
}

template <class Real>
Instruction for_reals(int operation) {
  using Math = RealMath<Real>;
  if constexpr (sizeof(Real) == 4) {
    if (operation == TRUEATTN_OP_LOG2) return by_vector<Real, &Math::log2>;
    if (operation == TRUEATTN_OP_ERF) return by_vector<Real, &Math::erf>;
  }
  switch (operation) {
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_ABS, abs);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_FLOOR, floor);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_EXP, exp);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_SQRT, sqrt);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_RSQRT, rsqrt);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_TANH, tanh);
    TRUEATTN_BY_VECTOR(TRUEATTN_OP_SIGMOID, sigmoid);
    TRUEATTN_BY_LANE(TRUEATTN_OP_DIVIDE, op::divide<Real>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_STOP_GRADIENT, op::convert<Real, Real>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TO_INTEGER, op::to_integer<Real>);
    TRUEATTN_BY_LANE(functions::kChain, op::chain<Real>);
    TRUEATTN_BY_LANE(TRUEATTN_OP_FLOOR_DIVIDE, Math::floor_divide);
    TRUEATTN_BY_LANE(TRUEATTN_OP_FLOOR_REMAINDER, Math::floor_remainder);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TRUNC_DIVIDE, Math::trunc_divide);
    TRUEATTN_BY_LANE(TRUEATTN_OP_TRUNC_REMAINDER, Math::trunc_remainder);
    TRUEATTN_BY_LANE(TRUEATTN_OP_POWER, Math::power);
    TRUEATTN_BY_LANE(TRUEATTN_OP_EXP2, Math::exp2);
    TRUEATTN_BY_LANE(TRUEATTN_OP_EXPM1, Math::expm1);
    TRUEATTN_BY_LANE(TRUEATTN_OP_LOG, Math::log);
    TRUEATTN_BY_LANE(TRUEATTN_OP_LOG2, Math::one_log2);
    TRUEATTN_BY_LANE(TRUEATTN_OP_LOG1P, Math::log1p);
    TRUEATTN_BY_LANE(TRUEATTN_OP_ERF, Math::one_erf);
    TRUEATTN_BY_LANE(TRUEATTN_OP_SIN, Math::sin);
    TRUEATTN_BY_LANE(TRUEATTN_OP_COS, Math::cos);
    default:
      return for_numbers<Real>(operation);
  }
}

#undef TRUEATTN_BY_LANE
#undef TRUEATTN_BY_VECTOR

template <class Real>
Instruction for_load(Kind kind, DType table) {
  switch (table) {
    case DType::kBool:
      return load<int, DType::kBool>;
    case DType::kInt32:
      return load<int, DType::kInt32>;
    case DType::kInt64:
      return kind == Kind::kInt32 ? load<int, DType::kInt64> : load<i64, DType::kInt64>;
    case DType::kBFloat16:
      return load<Real, DType::kBFloat16>;
    case DType::kFloat16:
      return load<Real, DType::kFloat16>;
    case DType::kFloat32:
      return load<Real, DType::kFloat32>;
    default:
      return load<Real, DType::kFloat64>;
  }
}

template <class Real>
Instruction instruction_in(const Node& node, Kind operand, DType table) {
  if (node.is_load()) return for_load<Real>(node.kind, table);
  const Kind kind = node.op == TRUEATTN_OP_WHERE ? node.kind : operand;
  if (kind == Kind::kReal) return for_reals<Real>(node.op);
  return kind == Kind::kInt32 ? for_integers<int, Real>(node.op) : for_integers<i64, Real>(node.op);
}

template <class T>
Range range_of_elements(const T* first, i64 stride, i64 count) {
  T low = *first;
  T high = *first;
  const auto scan = [&](auto step) HWY_ATTR {
#pragma omp simd reduction(min : low) reduction(max : high)
    for (i64 n = 0; n < count; ++n) {
      low = lesser(low, first[n * step]);
      high = greater(high, first[n * step]);
    }
  };
  stride == 1 ? scan(std::integral_constant<int, 1>()) : scan(stride);
  return {low, high};
}

}  // namespace

Instruction find_instruction(const Node& node, Kind operand, DType real, DType table) {
  return real == DType::kFloat64 ? instruction_in<double>(node, operand, table)
                                 : instruction_in<float>(node, operand, table);
}

Range find_range(const Line& line, i64 count) {
  const auto of = [&]<class T>(T) HWY_ATTR {
    return range_of_elements(reinterpret_cast<const T*>(line.data), line.stride, count);
  };
  if (line.type == DType::kBool) return of(u8{}).clamped_to(functions::kBools);
  return line.type == DType::kInt32 ? of(int{}) : of(i64{});
}

void store_bytes(Lanes bools, int count, u8* bytes) {
  const Tag<int32_t> ints;
  const hn::Rebind<u8, Tag<int32_t>> narrow;
  for (int j = 0; j < count; j += kLanes<int32_t>)
    hn::StoreU(hn::DemoteTo(narrow, hn::LoadU(ints, bools.at<int32_t>(j))), narrow, bytes + j);
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

Instruction instruction_for(const functions::Node& node, functions::Kind operand, DType real,
                            DType table) {
  return TRUEATTN_DISPATCH(find_instruction)(node, operand, real, table);
}

functions::Range range_in(const Line& line, i64 count) {
  return TRUEATTN_DISPATCH(find_range)(line, count);
}

void narrow_to_bytes(Lanes bools, int count, u8* bytes) {
  TRUEATTN_DISPATCH(store_bytes)(bools, count, bytes);
}

}  // namespace trueattn::cpu
#endif
