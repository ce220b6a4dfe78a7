// The size in bytes that each public struct had when it was first released: the least that a caller
// may pass. A number here never changes.
#pragma once

#include "trueattn.h"

namespace trueattn {

constexpr size_t first_size(const trueattn_context* /*unused*/) { return 40; }
constexpr size_t first_size(const trueattn_attention_inputs* /*unused*/) { return 184; }
constexpr size_t first_size(const trueattn_attention_outputs* /*unused*/) { return 40; }
constexpr size_t first_size(const trueattn_attention_gradients* /*unused*/) { return 64; }
constexpr size_t first_size(const trueattn_attention_tangents* /*unused*/) { return 104; }
constexpr size_t first_size(const trueattn_dropout_arguments* /*unused*/) { return 88; }
constexpr size_t first_size(const trueattn_softmax_arguments* /*unused*/) { return 56; }
constexpr size_t first_size(const trueattn_cross_entropy_arguments* /*unused*/) { return 128; }
constexpr size_t first_size(const trueattn_activation_arguments* /*unused*/) { return 56; }
constexpr size_t first_size(const trueattn_pool_arguments* /*unused*/) { return 200; }
constexpr size_t first_size(const trueattn_norm_arguments* /*unused*/) { return 136; }
constexpr size_t first_size(const trueattn_linear_arguments* /*unused*/) { return 72; }

}  // namespace trueattn
