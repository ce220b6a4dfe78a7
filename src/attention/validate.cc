#include "attention/validate.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "attention/extents.h"
#include "base/floating_point_mode.h"
#include "functions/validate.h"

namespace trueattn {
namespace {

constexpr TypeList kWordTypes = {DType::kUInt32, DType::kInt32};
constexpr uint64_t kKnownFlags = TRUEATTN_CAUSAL | TRUEATTN_HAS_SCALE | TRUEATTN_HAS_SOFTCAP |
                                 TRUEATTN_HAS_WINDOW_LEFT | TRUEATTN_HAS_WINDOW_RIGHT |
                                 TRUEATTN_HAS_Q_OFFSET | TRUEATTN_ROW_INVARIANT |
                                 TRUEATTN_NAN_FOR_BAD_INDICES;

// The public structs must have no field that the table lacks, which would be ignored.
#define TRUEATTN_ROW(field, ...) +sizeof(trueattn_attention_inputs::field)
static_assert(sizeof(trueattn_attention_inputs) == 8 TRUEATTN_INPUTS(TRUEATTN_ROW)
                                                       TRUEATTN_SCALARS(TRUEATTN_ROW));
#undef TRUEATTN_ROW
static_assert(sizeof(trueattn_attention_outputs) == 8 + 8 * sizeof(Outputs) / sizeof(Operand));
static_assert(sizeof(trueattn_attention_gradients) == 8 + 8 * sizeof(Gradients) / sizeof(Operand));
static_assert(sizeof(trueattn_attention_tangents) == 8 + 8 * sizeof(Tangents) / sizeof(Operand));

// q sets the batch. Every other input broadcasts to it, and its gradient is summed.
Batch batch_of(const InputSpec& spec) {
  return spec.input == Input::q ? Batch::kWhole : Batch::kBroadcasts;
}

i64 window_bound(bool given, i64 bound, const char* side) {
  if (!given) return kUnbounded;
  if (bound < 0) fail_value("window's ", side, " bound is ", bound, "; expected none, or one >= 0");
  return bound;
}

void expect_present(const char* name, const Operand& operand, const char* reason) {
  if (!operand.present) fail_value(name, " is missing; expected it ", reason);
}

}  // namespace

AttentionValidator::AttentionValidator(const trueattn_attention_inputs* inputs,
                                       TensorReader::Data data)
    : inputs_(read_struct("inputs", inputs)),
      tensors_(data),
      q_(tensors_.required("q", inputs_.q)),
      operands_(tensors_, problem_, q_, "THD", inputs_.q_starts) {
  const FloatingPointMode mode;  // The default scale must not depend on the caller's rounding.
  if (has(~kKnownFlags)) {
    fail_value("flags is ", inputs_.flags, "; expected only bits of ", kKnownFlags);
  }
  problem_.row_invariant = has(TRUEATTN_ROW_INVARIANT);
  problem_.nan_for_bad_indices = has(TRUEATTN_NAN_FOR_BAD_INDICES);
  read_sizes();
  read_functions();
  read_operands();
  read_scale();
  read_visibility();
  read_dropout();
}

void AttentionValidator::read_sizes() {
  Problem& p = problem_;
  const Tensor k = tensors_.required("k", inputs_.k);
  const Tensor v = tensors_.required("v", inputs_.v);
  p.q_len = p.q_tokens = checked_extent(q_, 3, "length", 0, kMaxLength);
  p.heads = checked_extent(q_, 2, "head count", 1, kMaxLength);
  p.dim = checked_extent(q_, 1, "head size", 1, kMaxHeadSize);
  if (inputs_.page_table != nullptr) {
    read_pages(k);
  } else {
    p.kv_tokens = checked_extent(k, 3, "length", 0, kMaxLength);
  }
  p.kv_len = p.kv_tokens;
  if (p.packs_keys() != (inputs_.kv_starts != nullptr)) {
    fail_value(p.packs_keys() ? "kv_starts is missing; expected it, or page_table, with q_starts"
               : p.packed
                   ? "kv_starts and page_table are both given; expected kv_lengths with pages"
                   : "q_starts is missing; expected it with kv_starts");
  }
  if (p.packed) read_longest_lengths();
  p.kv_heads = checked_extent(k, 2, "head count", 1, kMaxLength);
  p.v_dim = checked_extent(v, 1, "head size", 1, kMaxHeadSize);
  if (p.heads % p.kv_heads != 0) {
    fail_value("k has ", p.kv_heads, " heads; expected a divisor of q's ", p.heads);
  }
  // Broadcast tensors can describe more work than any count of tiles or bytes could hold.
  const auto rows = [&](std::string_view axis) {
    const Extents extents = extents_of(p, axis);
    return static_cast<double>(extents.batch.count()) * p.heads *
           static_cast<double>(extents.size[0]);
  };
  const double entries = p.packed ? static_cast<double>(p.batch.packs().count()) * p.heads *
                                        static_cast<double>(p.batch.sequences())
                                  : 0;
  if (rows("T") * p.kv_tokens > 0x1p60 || std::max({rows("T"), rows("S"), entries}) > 0x1p48) {
    fail_value("q has shape ", shape_text(q_.shape()), " and k has ", p.kv_tokens,
               " keys; expected at most 2^60 scores, and 2^48 tokens over all heads");
  }
}

void AttentionValidator::read_pages(const Tensor& k) {
  const Tensor table = tensors_.required("page_table", inputs_.page_table);
  if (k.rank < 4 || table.rank < 1) {
    fail_value("k has shape ", shape_text(k.shape()), " and page_table ", shape_text(table.shape()),
               "; expected (pages, page size, G, D) and (B, P)");
  }
  Pages& pages = problem_.pages;
  const i64 per_entry = table.size[table.rank - 1];
  pages.size = checked_extent(k, 3, "page size", 1, kMaxLength);
  pages.count = checked_extent(k, 4, "page count", per_entry > 0 ? 1 : 0, kMaxLength);
  if (per_entry > kMaxLength / pages.size) {
    fail_value("page_table has ", per_entry, " pages of ", pages.size,
               " keys for each entry; expected at most ", kMaxLength, " keys");
  }
  pages.per_entry = static_cast<int>(per_entry);
  problem_.kv_tokens = pages.per_entry * pages.size;
}

// A bias or a mask has the shape that it would have in the padded batch, and so tells T and S.
void AttentionValidator::read_longest_lengths() {
  for_each_input(
      [&](const InputSpec& spec, const trueattn_tensor* given) {
        if (given == nullptr || !std::string_view(spec.axes).ends_with("ts")) return;
        const Tensor tensor = tensors_.required(spec.keyword, given);
        const auto read = [&](int from_end, int& length) {
          if (tensor.rank < from_end || tensor.size[tensor.rank - from_end] == 1) return;
          length = static_cast<int>(lesser<i64>(tensor.size[tensor.rank - from_end], kMaxLength));
        };
        read(2, problem_.q_len);
        read(1, problem_.kv_len);
      },
      inputs_);
}

void AttentionValidator::read_functions() {
  const auto length_of = [&](const char* name, const trueattn_tensor* given) -> i64 {
    const auto tensor = tensors_.optional(name, given);
    return tensor && tensor->rank > 0 ? tensor->size[tensor->rank - 1] : 0;
  };
  problem_.functions = functions::validate(inputs_.expressions, inputs_.constants,
                                           {length_of("real_tables", inputs_.real_tables),
                                            length_of("integer_tables", inputs_.integer_tables),
                                            length_of("bool_tables", inputs_.bool_tables)});
}

Operand AttentionValidator::read(const char* name, const trueattn_tensor* tensor, Access access,
                                 Types types, const char* axes, Batch batch) const {
  if (tensor == nullptr) return {};
  const auto as = [&](TypeList allowed) {
    return operands_.read(name, tensor, access, allowed, axes, batch);
  };
  switch (types) {
    case Types::kFloat:
      return as(kFloatTypes);
    case Types::kLikeQ:
      return as({q_.type});
    case Types::kLikeQOrFloat32:
      return as({q_.type, DType::kFloat32});
    case Types::kSum:
      return as({sum_type(q_.type)});
    case Types::kBool:
      return as({DType::kBool});
    case Types::kIndex:
      return as(kIndexTypes);
    case Types::kWords:
      return as(kWordTypes);
  }
  __builtin_unreachable();
}

void AttentionValidator::read_operands() {
  const bool drops = inputs_.dropout > 0 && inputs_.dropout < 1;
  for_each_input(
      [&](const InputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        if (spec.presence == Presence::kRequired && tensor == nullptr)
          tensors_.required(spec.keyword, tensor);
        if (spec.presence == Presence::kDropout && !drops) return;
        if (spec.presence == Presence::kFunction && tensor != nullptr && !problem_.has_functions())
          fail_value("expressions is empty; expected a function with ", spec.keyword);
        if (problem_.paged() && spec.types == Types::kLikeQ && spec.axes[0] == 'S') {
          Pages& pages = problem_.pages;
          operand =
              operands_.view_pages(tensors_.required(spec.keyword, tensor), {q_.type}, spec.axes[2],
                                   spec.input == Input::k ? pages.k_stride : pages.v_stride);
          return;
        }
        operand = read(spec.keyword, tensor, Access::kRead, spec.types, spec.axes, batch_of(spec));
      },
      inputs_, problem_);
}

void AttentionValidator::read_scale() {
  Problem& p = problem_;
  const bool wide = q_.type == DType::kFloat64;
  const double largest = wide ? DBL_MAX : FLT_MAX;
  const double smallest = wide ? DBL_MIN : FLT_MIN;
  const char* score_type = type_name(sum_type(q_.type));
  if (has(TRUEATTN_HAS_SCALE) && p.scales.present)
    fail_value("scale is given as ", inputs_.scale, " and as a tensor; expected only one");
  p.scale = has(TRUEATTN_HAS_SCALE) ? inputs_.scale : p.scales.present ? 1 : 1 / std::sqrt(p.dim);
  if (!(std::abs(p.scale) <= largest)) {
    fail_value("scale is ", p.scale, "; expected a number that is finite in ", score_type);
  }
  if (!has(TRUEATTN_HAS_SOFTCAP)) return;
  p.softcap = inputs_.softcap;
  // Beyond this, logits that matter would underflow when divided by it.
  const double largest_softcap = wide ? 1e290 : 1e30;
  if (!(p.softcap >= smallest && p.softcap <= largest_softcap)) {
    fail_value("softcap is ", p.softcap, "; expected none, or a number > 0 and at most ",
               largest_softcap);
  }
  const double ratio = std::abs(p.scale / p.softcap);
  if (ratio > largest || (p.scale != 0 && ratio < smallest)) {
    fail_value("softcap is ", p.softcap, " and scale is ", p.scale, "; expected a ratio that ",
               score_type, " can hold");
  }
}

void AttentionValidator::read_visibility() {
  Problem& p = problem_;
  if (p.q_segment_ids.present)
    expect_present("kv_segment_ids", p.kv_segment_ids, "with q_segment_ids");
  if (p.kv_segment_ids.present)
    expect_present("q_segment_ids", p.q_segment_ids, "with kv_segment_ids");

  p.window_left = window_bound(has(TRUEATTN_HAS_WINDOW_LEFT), inputs_.window_left, "left");
  p.window_right = window_bound(has(TRUEATTN_HAS_WINDOW_RIGHT), inputs_.window_right, "right");
  if (has(TRUEATTN_CAUSAL)) p.window_right = 0;

  const bool has_offset = has(TRUEATTN_HAS_Q_OFFSET) || p.q_offsets.present;
  if (has(TRUEATTN_HAS_Q_OFFSET)) p.q_offset = inputs_.q_offset;
  if (has(TRUEATTN_HAS_Q_OFFSET) && p.q_offsets.present) {
    fail_value("q_offset is given as ", p.q_offset, " and as a tensor; expected only one");
  }
  if (has_offset && p.q_positions.present) {
    fail_value("q_offset and q_positions are both given; expected only one");
  }
  bool needs_positions = p.window_left != kUnbounded || p.window_right != kUnbounded;
  for_each_input(
      [&](const InputSpec& spec, const Operand& x) {
        needs_positions |= x.present && spec.role == Role::kDistance;
      },
      p);
  const bool has_positions = has_offset || p.q_positions.present;
  p.aligns_ends = p.packed && !has_positions;
  if (needs_positions && !has_positions && !p.packed && p.q_len != p.kv_len) {
    fail_value("q_offset is missing, with ", p.q_len, " queries and ", p.kv_len,
               " keys; causal, window and alibi_slopes then need it: 0 aligns the first query with "
               "the first key, ",
               p.kv_len - p.q_len, " the last with the last");
  }
}

void AttentionValidator::read_dropout() {
  Problem& p = problem_;
  const double dropout = inputs_.dropout;
  if (!(dropout >= 0 && dropout < 1)) {
    fail_value("dropout is ", dropout, "; expected a probability in [0, 1)");
  }
  p.keep_scale = 1 / (1 - dropout);
  p.keep_threshold = static_cast<u32>(dropout * 0x1p32);
}

Outputs AttentionValidator::read_outputs(const trueattn_attention_outputs* outputs,
                                         Access access) const {
  for_each_input(
      [&](const InputSpec& spec, const Operand& operand) {
        if (spec.presence != Presence::kDropout || inputs_.dropout == 0) return;
        expect_present(spec.keyword, operand, "when dropout > 0");
      },
      problem_);
  const trueattn_attention_outputs given = read_struct("outputs", outputs);
  const Batch batch = access == Access::kWrite ? Batch::kWhole : Batch::kBroadcasts;
  Outputs result;
  for_each_output(
      [&](const OutputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        operand = read(spec.field, tensor, access, spec.types, spec.axes, batch);
      },
      given, result);
  expect_present("out", result.out, "in every call");
  return result;
}

Outputs AttentionValidator::outputs_to_write(const trueattn_attention_outputs* outputs) const {
  return read_outputs(outputs, Access::kWrite);
}

Outputs AttentionValidator::saved_outputs(const trueattn_attention_outputs* outputs) const {
  const Outputs saved = read_outputs(outputs, Access::kRead);
  expect_present("row_stats", saved.row_stats, "from the forward pass");
  if (size_of(q_.type) == 2) {
    expect_present("out_residue", saved.out_residue, "from the forward pass of a 16-bit type");
  }
  return saved;
}

void AttentionValidator::expect_derivative(const InputSpec& spec, const char* name) const {
  if (!problem_[spec.input].present)
    fail_value(spec.keyword, " is missing; expected it with ", name);
  if (problem_.paged() && spec.axes[0] == 'S')
    fail_value(spec.keyword, " is paged, so it has no gradient; expected it to be detached");
}

Gradients AttentionValidator::gradients(const trueattn_attention_gradients* gradients) const {
  const trueattn_attention_gradients given = read_struct("gradients", gradients);
  Gradients result;
  for_each_cotangent(
      [&](const OutputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        operand =
            read(spec.field, tensor, Access::kRead, spec.types, spec.axes, Batch::kBroadcasts);
      },
      given, result);
  for_each_gradient(
      [&](const InputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        const Operand& input = problem_[spec.input];
        if (tensor != nullptr) expect_derivative(spec, spec.gradient);
        // Packs may have different starts, so no order of turns would suit a gradient that they
        // share.
        operand = operands_.read(spec.gradient, tensor, Access::kWrite, {input.type}, spec.axes,
                                 input.packing == Packing::kNone ? batch_of(spec) : Batch::kWhole);
      },
      given, result);
  expect_present("d_out", result.d_out, "in the backward pass");
  return result;
}

Tangents AttentionValidator::tangents(const trueattn_attention_tangents* tangents,
                                      Moved needed) const {
  const trueattn_attention_tangents given = read_struct("tangents", tangents);
  Tangents result;
  for_each_row_tangent(
      [&](const OutputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        operand =
            read(spec.field, tensor, Access::kRead, spec.types, spec.axes, Batch::kBroadcasts);
      },
      given, result);
  for_each_tangent(
      [&](const InputSpec& spec, const trueattn_tensor* tensor, Operand& operand) {
        if (tensor != nullptr) expect_derivative(spec, spec.tangent);
        operand = operands_.read(spec.tangent, tensor, Access::kRead, {problem_[spec.input].type},
                                 spec.axes, Batch::kBroadcasts);
      },
      given, result);
  const char* const reason = "from the forward pass's tangent";
  if (needed != Moved::kNothing) expect_present("t_lse", result.t_lse, reason);
  if (needed == Moved::kOutputs) expect_present("t_out", result.t_out, reason);
  if (needed == Moved::kOutputs && size_of(q_.type) == 2)
    expect_present("t_out_residue", result.t_out_residue, reason);
  return result;
}

DropoutProblem validate_dropout(const trueattn_dropout_arguments* arguments,
                                TensorReader& tensors) {
  const trueattn_dropout_arguments given = read_struct("arguments", arguments);
  const Tensor q_words = tensors.required("q_words", given.q_words, Access::kWrite);
  const Tensor kv_words = tensors.required("kv_words", given.kv_words, Access::kWrite);
  Problem sizes{};
  const OperandReader operands(tensors, sizes, q_words, "HT2", given.q_starts);
  if (given.kv_starts != nullptr && !sizes.packed)
    fail_value("q_starts is missing; expected it with kv_starts");
  if (given.kv_starts == nullptr) sizes.pages.size = 1;  // Keys that are not packed.
  DropoutProblem p{};
  p.batch = sizes.batch;
  p.heads = sizes.heads = checked_extent(q_words, 3, "head count", 1, kMaxLength);
  sizes.q_tokens = checked_extent(q_words, 2, "length", 0, kMaxLength);
  sizes.kv_tokens = checked_extent(kv_words, 2, "length", 0, kMaxLength);
  const auto side = [&](const Tensor& words, const char* axes, const char* name,
                        const trueattn_tensor* starts, int origin_axis) {
    const Extents extents = extents_of(sizes, axes);
    return TokenWords{
        operands.view(words, kWordTypes, axes, Batch::kWhole),
        operands.read(name, starts, Access::kRead, kIndexTypes, "M", Batch::kBroadcasts),
        extents.batch, static_cast<int>(extents.size[1]), origin_axis};
  };
  p.queries = side(q_words, "HT2", "q_starts", given.q_starts, 2);
  p.keys = side(kv_words, "HS2", "kv_starts", given.kv_starts, 3);

  const TypeList integers = {DType::kInt32, DType::kInt64, DType::kUInt32, DType::kUInt64};
  if (const auto seeds = tensors.optional("seed", given.seeds)) {
    p.seeds =
        operands.view(*seeds, integers, size_of(seeds->type) == 4 ? "2" : "", Batch::kBroadcasts);
  }
  p.origins = operands.read("dropout_origin", given.origins, Access::kRead, integers, "4",
                            Batch::kBroadcasts);
  p.seed = given.seed;
  for (int axis = 0; axis < 4; ++axis) p.origin[axis] = given.origin[axis];

  const int batch_axes = operands.batch_rank() + (sizes.packed ? 1 : 0);
  if (given.mapped_axes < 0 || given.mapped_axes > batch_axes) {
    fail_value("mapped_axes is ", given.mapped_axes, "; expected 0 to ", batch_axes);
  }
  p.entries_per_call = 1;
  for (i64 axis = kMaxBatchAxes - batch_axes + given.mapped_axes; axis < kMaxBatchAxes; ++axis) {
    p.entries_per_call *= p.batch.size[axis];
  }
  return p;
}

}  // namespace trueattn
