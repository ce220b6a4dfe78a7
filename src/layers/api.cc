// The C functions of the layers.
#include "layers/plan.h"

namespace trueattn::layers {
namespace {

template <class Arguments>
trueattn_status query(const Arguments* arguments, trueattn_pass pass,
                      const trueattn_context* context, size_t* bytes) {
  return guarded([&] {
    if (bytes == nullptr) fail_value("bytes is NULL; expected a place for the answer");
    LayerPlan plan(pass, context, TensorReader::Data::kIgnored);
    plan_layer(read_struct("arguments", arguments), plan);
    *bytes = plan.workspace_bytes();
  });
}

template <class Arguments>
trueattn_status call(const Arguments* arguments, trueattn_pass pass,
                     const trueattn_context* context) {
  return guarded([&] {
    LayerPlan plan(pass, context, data_needed_in(context));
    plan_layer(read_struct("arguments", arguments), plan);
    plan.run();
  });
}

}  // namespace
}  // namespace trueattn::layers

#define TRUEATTN_DEFINE_LAYER(layer)                                                             \
  trueattn_status trueattn_##layer##_workspace(const trueattn_##layer##_arguments* arguments,    \
                                               trueattn_pass pass,                               \
                                               const trueattn_context* context, size_t* bytes) { \
    return trueattn::layers::query(arguments, pass, context, bytes);                             \
  }                                                                                              \
  trueattn_status trueattn_##layer(const trueattn_##layer##_arguments* arguments,                \
                                   trueattn_pass pass, const trueattn_context* context) {        \
    return trueattn::layers::call(arguments, pass, context);                                     \
  }

TRUEATTN_DEFINE_LAYER(softmax)
TRUEATTN_DEFINE_LAYER(cross_entropy)
TRUEATTN_DEFINE_LAYER(activation)
TRUEATTN_DEFINE_LAYER(pool)
TRUEATTN_DEFINE_LAYER(norm)
TRUEATTN_DEFINE_LAYER(linear)

trueattn_status trueattn_pool_sizes(const trueattn_pool_arguments* arguments,
                                    const int64_t* x_sizes, int64_t* y_sizes) {
  return trueattn::guarded([&] {
    const auto pool = trueattn::read_struct("arguments", arguments);
    const int rank = trueattn::layers::read_pool_rank(pool);
    if (x_sizes == nullptr || y_sizes == nullptr) {
      trueattn::fail_value("x_sizes or y_sizes is NULL; expected ", rank, " sizes in each");
    }
    for (int axis = 0; axis < rank; ++axis) {
      y_sizes[axis] = trueattn::layers::read_pool_axis(pool, axis, x_sizes[axis]).outputs;
    }
  });
}
