// The table of attention's operands. The problem, the validator, the bindings and the front ends'
// tables all follow from it: after a change, run scripts/generate-tables. docs/tour.md has a
// recipe.
#pragma once

#include "formulas/scalar.h"

// clang-format off

// field: its name in trueattn_attention_inputs. keyword: its name in the front ends and in errors.
// axes: those after the batch axes. T: queries, S: keys, H: heads, G: key heads, D and E: the head
// sizes of k and v, M: one more than the packed sequences, P: an entry's pages, R, I and F: the
// elements of the functions' tables. A digit is a size, and an axis in lower case may broadcast.
#define TRUEATTN_INPUTS(ROW) \
  /*  field             keyword             axes   types            presence   role         derivative ring */ \
  ROW(q,                "q",                "THD", kFloat,          kRequired, kMatmul,     kTrained,  kStays) \
  ROW(k,                "k",                "SGD", kLikeQ,          kRequired, kMatmul,     kTrained,  kTravels) \
  ROW(v,                "v",                "SGE", kLikeQ,          kRequired, kMatmul,     kTrained,  kTravels) \
  ROW(bias,             "bias",             "hts", kLikeQOrFloat32, kOptional, kScore,      kTrained,  kColumns) \
  ROW(mask,             "mask",             "hts", kBool,           kOptional, kVisibility, kNone,     kColumns) \
  ROW(q_offsets,        "q_offset",         "",    kIndex,          kOptional, kVisibility, kNone,     kPosition) \
  ROW(q_positions,      "q_positions",      "T",   kIndex,          kOptional, kVisibility, kNone,     kPosition) \
  ROW(q_lengths,        "q_lengths",        "",    kIndex,          kOptional, kVisibility, kNone,     kQueryCount) \
  ROW(kv_lengths,       "kv_lengths",       "",    kIndex,          kOptional, kVisibility, kNone,     kKeyCount) \
  ROW(q_segment_ids,    "q_segment_ids",    "T",   kIndex,          kOptional, kVisibility, kNone,     kStays) \
  ROW(kv_segment_ids,   "kv_segment_ids",   "S",   kIndex,          kOptional, kVisibility, kNone,     kTravels) \
  ROW(sinks,            "sinks",            "h",   kFloat,          kOptional, kSoftmax,    kTrained,  kOnce) \
  ROW(q_dropout_words,  "q_dropout_words",  "hT2", kWords,          kDropout,  kSoftmax,    kNone,     kStays) \
  ROW(kv_dropout_words, "kv_dropout_words", "hS2", kWords,          kDropout,  kSoftmax,    kNone,     kTravels) \
  ROW(q_starts,         "q_starts",         "M",   kIndex,          kOptional, kLayout,     kNone,     kNever) \
  ROW(kv_starts,        "kv_starts",        "M",   kIndex,          kOptional, kLayout,     kNone,     kNever) \
  ROW(page_table,       "page_table",       "P",   kIndex,          kOptional, kLayout,     kNone,     kNever) \
  ROW(real_tables,      "real_tables",      "R",   kFloat,          kFunction, kFunction,   kTrained,  kStays) \
  ROW(integer_tables,   "integer_tables",   "I",   kIndex,          kFunction, kFunction,   kNone,     kStays) \
  ROW(bool_tables,      "bool_tables",      "F",   kBool,           kFunction, kFunction,   kNone,     kStays) \
  ROW(entry_numbers,    "entry_numbers",    "",    kIndex,          kFunction, kFunction,   kNone,     kStays) \
  ROW(head_origin,      "head_origin",      "",    kIndex,          kFunction, kFunction,   kNone,     kStays) \
  ROW(key_origin,       "key_origin",       "",    kIndex,          kFunction, kFunction,   kNone,     kKeyOrigin) \
  ROW(alibi_slopes,     "alibi_slopes",     "h",   kFloat,          kOptional, kDistance,   kTrained,  kStays) \
  ROW(scales,           "scale",            "",    kFloat,          kOptional, kScore,      kRefused,  kStays)

// The fields of trueattn_attention_outputs.
#define TRUEATTN_OUTPUTS(ROW) \
  /*  field        axes   types   derivative */ \
  ROW(out,         "THE", kLikeQ, kTrained) \
  ROW(out_residue, "THE", kLikeQ, kNone) \
  ROW(lse,         "HT",  kSum,   kTrained) \
  ROW(row_stats,   "HT2", kSum,   kNone)

// The fields of trueattn_attention_tangents that belong to no input.
#define TRUEATTN_ROW_TANGENTS(ROW) \
  /*  field          axes   types */ \
  ROW(t_out,         "THE", kLikeQ) \
  ROW(t_out_residue, "THE", kLikeQ) \
  ROW(t_lse,         "HT",  kSum) \
  ROW(t_d_out,       "THE", kLikeQ) \
  ROW(t_d_lse,       "HT",  kSum)

// The numbers, and lists of them, in trueattn_attention_inputs.
#define TRUEATTN_SCALARS(ROW) \
  /*  field         type */ \
  ROW(flags,        uint64_t) \
  ROW(q_offset,     int64_t) \
  ROW(window_left,  int64_t) \
  ROW(window_right, int64_t) \
  ROW(scale,        double) \
  ROW(softcap,      double) \
  ROW(dropout,      double) \
  ROW(expressions,  trueattn_expressions) \
  ROW(constants,    trueattn_constants)

// clang-format on

// Keep their code only in the rows that have a gradient.
#define TRUEATTN_IF_kTrained(...) __VA_ARGS__
#define TRUEATTN_IF_kRefused(...)
#define TRUEATTN_IF_kNone(...)

namespace trueattn {

enum class Types { kFloat, kLikeQ, kLikeQOrFloat32, kSum, kBool, kIndex, kWords };

// The front ends make the kDropout ones from the seed. They are read just if dropout > 0. They
// make the kFunction ones when they trace a score or mask function.
enum class Presence { kRequired, kOptional, kDropout, kFunction };

// The stage that reads it. kScore and kDistance are terms of the score policy. A kDistance one
// reads the query's position, so a call must say where its queries stand.
enum class Role { kMatmul, kScore, kDistance, kVisibility, kSoftmax, kLayout, kFunction };

// kTrained has a field d_<field> in trueattn_attention_gradients and t_<field> in
// trueattn_attention_tangents. Asking for the derivative by a kRefused one raises.
enum class Derivative { kTrained, kRefused, kNone };

// What a device of a ring passes when it attends to one chunk of the keys.
enum class RingRule {
  kStays,       // Its own, each time.
  kTravels,     // That of the chunk's owner. The gradient travels home.
  kColumns,     // The chunk's columns of its own rows.
  kOnce,        // Its own, for one chunk only.
  kPosition,    // Its own, less the chunk's first key.
  kKeyOrigin,   // The chunk's first key.
  kQueryCount,  // How many of its own queries come before that index.
  kKeyCount,    // How many of the chunk's keys come before that index.
  kNever,       // A ring does not take it.
};

#define TRUEATTN_ROW(field, ...) field,
enum class Input { TRUEATTN_INPUTS(TRUEATTN_ROW) kCount };
#undef TRUEATTN_ROW

struct InputSpec {
  Input input;
  const char* field;
  const char* keyword;
  const char* gradient;
  const char* tangent;
  const char* axes;
  Types types;
  Presence presence;
  Role role;
  Derivative derivative;
  RingRule ring;
};

struct OutputSpec {
  const char* field;
  const char* axes;
  Types types;
};

TRUEATTN_INLINE constexpr InputSpec spec_of(Input input) {
#define TRUEATTN_ROW(field, keyword, axes, types, presence, role, derivative, ring) \
  {Input::field,  #field,                                                           \
   keyword,       "d_" #field,                                                      \
   "t_" #field,   axes,                                                             \
   Types::types,  Presence::presence,                                               \
   Role::role,    Derivative::derivative,                                           \
   RingRule::ring},
  constexpr InputSpec kSpecs[] = {TRUEATTN_INPUTS(TRUEATTN_ROW)};
#undef TRUEATTN_ROW
  return kSpecs[static_cast<int>(input)];
}

// Where an axis, named in upper case, stands among an input's; -1 if it has none such.
TRUEATTN_INLINE constexpr int axis_index(Input input, char axis) {
  const char* const axes = spec_of(input).axes;
  for (int index = 0; axes[index] != 0; ++index) {
    if (axes[index] == axis || axes[index] == axis - 'A' + 'a') return index;
  }
  return -1;
}

// The host's loops over the table. Each calls visit(spec, fields...) with the row's field in each
// of `structs`, which may be those of the C ABI or of problem.h.
#ifndef __CUDACC__

template <Input Which>
inline constexpr InputSpec kSpec = spec_of(Which);

template <class Visit, class... Structs>
void for_each_input(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, ...) visit(kSpec<Input::field>, structs.field...);
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

template <class Visit, class... Structs>
void for_each_gradient(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, keyword, axes, types, presence, role, derivative, ring) \
  TRUEATTN_IF_##derivative(visit(kSpec<Input::field>, structs.d_##field...);)
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

template <class Visit, class... Structs>
void for_each_tangent(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, keyword, axes, types, presence, role, derivative, ring) \
  TRUEATTN_IF_##derivative(visit(kSpec<Input::field>, structs.t_##field...);)
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

template <class Visit, class... Structs>
void for_each_row_tangent(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, axes, types) \
  visit(OutputSpec{#field, axes, Types::types}, structs.field...);
  TRUEATTN_ROW_TANGENTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

template <class Visit, class... Structs>
void for_each_output(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, axes, types, derivative) \
  visit(OutputSpec{#field, axes, Types::types}, structs.field...);
  TRUEATTN_OUTPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

// The gradients of the outputs, which the backward pass is given.
template <class Visit, class... Structs>
void for_each_cotangent(const Visit& visit, Structs&... structs) {
#define TRUEATTN_ROW(field, axes, types, derivative) \
  TRUEATTN_IF_##derivative(                          \
      visit(OutputSpec{"d_" #field, axes, Types::types}, structs.d_##field...);)
  TRUEATTN_OUTPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

// Here the spec is the field's name.
template <class Visit, class Struct>
void for_each_scalar(const Visit& visit, Struct& inputs) {
#define TRUEATTN_ROW(field, type) visit(#field, inputs.field);
  TRUEATTN_SCALARS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
}

#endif

}  // namespace trueattn
