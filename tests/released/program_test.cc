// A program built against the released headers, on today's library.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "trueattn.h"

namespace {

static_assert(sizeof(trueattn_context) == 40, "these must be the released headers");

// A zeroed struct, followed by bytes that the library would refuse or crash on as later fields.
template <class Struct>
struct Guarded : Struct {
  Guarded() : Struct{} {
    this->struct_size = sizeof(Struct);
    std::memset(after.data(), 0xff, after.size());
  }

  std::array<char, 256> after;
};

template <class T = float>
struct Array : trueattn_tensor {
  Array(std::vector<int64_t> sizes, std::vector<T> given)
      : trueattn_tensor{}, sizes(std::move(sizes)), values(std::move(given)) {
    data = values.data();
    device = {TRUEATTN_CPU, 0};
    ndim = static_cast<int32_t>(this->sizes.size());
    dtype = {std::is_integral_v<T> ? TRUEATTN_UINT : TRUEATTN_FLOAT, 32, 1};
    shape = this->sizes.data();
  }

  std::vector<int64_t> sizes;
  std::vector<T> values;
};

template <class Query, class Call, class... Arguments>
void run(Query query, Call call, Arguments... arguments) {
  Guarded<trueattn_context> context;
  ASSERT_EQ(query(arguments..., &context, &context.workspace_bytes), TRUEATTN_OK)
      << trueattn_last_error();
  std::vector<char> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(call(arguments..., &context), TRUEATTN_OK) << trueattn_last_error();
}

using Floats = std::vector<float>;

TEST(Released, AttentionRunsBothPasses) {
  const Array<> q({2, 1, 1}, {0, 0}), v({2, 1, 1}, {2, 6}), d_out({2, 1, 1}, {1, 1});
  const Array<> bias({2, 2}, Floats(4)), d_bias({2, 2}, Floats(4));
  const Array<> out({2, 1, 1}, Floats(2)), d_v({2, 1, 1}, Floats(2)),
      row_stats({1, 2, 2}, Floats(4));
  Guarded<trueattn_attention_inputs> inputs;
  inputs.q = inputs.k = &q;
  inputs.v = &v;
  inputs.bias = &bias;
  inputs.flags = TRUEATTN_CAUSAL;
  Guarded<trueattn_attention_outputs> outputs;
  outputs.out = &out;
  outputs.row_stats = &row_stats;
  Guarded<trueattn_attention_gradients> gradients;
  gradients.d_out = &d_out;
  gradients.d_v = &d_v;
  gradients.d_bias = &d_bias;
  run(trueattn_attention_forward_workspace, trueattn_attention_forward, &inputs, &outputs);
  run(trueattn_attention_backward_workspace, trueattn_attention_backward, &inputs, &outputs,
      &gradients);
  EXPECT_EQ(out.values, (Floats{2, 4}));
  EXPECT_NEAR(d_v.values[0], 1.5, 1e-6);
  EXPECT_NEAR(d_bias.values[3], 1, 1e-6);
}

TEST(Released, DropoutWordsAreThoseOfPhilox) {
  const Array<uint32_t> q_words({1, 1, 2}, {0, 0}), kv_words({1, 1, 2}, {0, 0});
  Guarded<trueattn_dropout_arguments> arguments;
  arguments.q_words = &q_words;
  arguments.kv_words = &kv_words;
  ASSERT_EQ(trueattn_dropout_words(&arguments, nullptr), TRUEATTN_OK) << trueattn_last_error();
  EXPECT_EQ(q_words.values, (std::vector<uint32_t>{0x6627e8d5, 0xe169c58d}));
  EXPECT_EQ(kv_words.values, (std::vector<uint32_t>{0xbc57ac4c, 0x9b00dbd8}));
}

TEST(Released, LayersRun) {
  const Array<> x({2}, {-3, 1}), y({2}, Floats(2)), one({1}, Floats(1)), loss({}, Floats(1));
  Guarded<trueattn_softmax_arguments> softmax;
  softmax.x = &x;
  softmax.y = &y;
  softmax.axes = 1;
  run(trueattn_softmax_workspace, trueattn_softmax, &softmax, TRUEATTN_FORWARD);
  const double share = 1 / (1 + std::exp(4.0));
  EXPECT_NEAR(y.values[0], share, 1e-6);

  Guarded<trueattn_activation_arguments> activation;
  activation.x = &x;
  activation.y = &y;
  activation.kind = TRUEATTN_RELU;
  run(trueattn_activation_workspace, trueattn_activation, &activation, TRUEATTN_FORWARD);
  EXPECT_EQ(y.values, (Floats{0, 1}));

  Guarded<trueattn_cross_entropy_arguments> entropy;
  entropy.logits = &x;
  entropy.targets = &y;
  entropy.loss = &loss;
  entropy.axes = 1;
  run(trueattn_cross_entropy_workspace, trueattn_cross_entropy, &entropy, TRUEATTN_FORWARD);
  EXPECT_NEAR(loss.values[0], -std::log(1 - share), 1e-6);

  Guarded<trueattn_pool_arguments> pool;
  pool.x = &x;
  pool.y = &one;
  pool.kind = TRUEATTN_POOL_MEAN;
  pool.rank = 1;
  pool.window[0] = 2;
  run(trueattn_pool_workspace, trueattn_pool, &pool, TRUEATTN_FORWARD);
  EXPECT_EQ(one.values[0], -1);

  Guarded<trueattn_norm_arguments> norm;
  norm.x = &x;
  norm.y = &y;
  norm.kind = TRUEATTN_NORM_LAYER;
  norm.axes = 1;
  run(trueattn_norm_workspace, trueattn_norm, &norm, TRUEATTN_FORWARD);
  EXPECT_NEAR(y.values[0], -1, 1e-6);
}

}  // namespace
