// Runs a Case through the C ABI on some device.
#pragma once

#include <list>

#include "support/cases.h"

namespace trueattn::testing {

// The CPU. Subclasses stand for a GPU, real or emulated.
class Device {
 public:
  explicit Device(int threads = 0) : threads_(threads) {}
  virtual ~Device() = default;

  virtual trueattn_device id() const { return {TRUEATTN_CPU, 0}; }
  // A copy on the device, alive until `release`.
  virtual void* upload(const void* host, size_t bytes);
  // Waits for the device's work first.
  virtual void download(void* host, const void* device, size_t bytes);
  virtual void release() { copies_.clear(); }
  virtual trueattn_context context() const {
    return {sizeof(trueattn_context), nullptr, 0, nullptr, threads_, 0};
  }

 private:
  int threads_;
  std::list<std::vector<uint8_t>> copies_;
};

// The C structs of a Case, on a device. Tests of bad input spoil a field before they call.
class Call {
 public:
  Call(const Case& problem, Device& device);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { device_.release(); }

  // Each queries the workspace, and supplies exactly that much, poisoned and misaligned.
  trueattn_status forward();
  trueattn_status backward();
  // After `forward`: along one direction, along both, and then for the gradients along the first.
  trueattn_status forward_tangent(size_t direction);
  trueattn_status second_tangent();
  trueattn_status backward_tangent();
  // out, out_residue, lse, row_stats, the gradients, and the tangents of those.
  Arrays results();

  trueattn_tensor& tensor(const std::string& name) { return tensors_.at(name); }

  trueattn_attention_inputs inputs{};
  trueattn_attention_outputs outputs{};
  trueattn_attention_gradients gradients{};
  std::array<trueattn_attention_tangents, 2> directions{};
  // Along each direction, and then along both.
  std::array<trueattn_attention_outputs, 3> output_tangents{};
  trueattn_attention_gradients gradient_tangents{};
  trueattn_context context{};

 private:
  const trueattn_tensor* place(const std::string& name, const Array* array);
  const trueattn_tensor* place_result(const std::string& name, DType type, const Shape& shape,
                                      Layout layout);
  void place_inputs(const Case& problem);
  void place_dropout_words(const Case& problem);
  void place_outputs(const Case& problem, const std::string& prefix,
                     trueattn_attention_outputs& to);
  void place_gradients(const Case& problem, const std::string& prefix,
                       trueattn_attention_gradients& to);
  void place_tangents(const Case& problem);
  template <class Query, class Pass, class... Structs>
  trueattn_status run_pass(Query query, Pass pass, const Structs*... structs);

  Device& device_;
  Arrays tangents_, results_;
  std::vector<trueattn_expression> expressions_;
  std::vector<double> constants_;
  std::map<std::string, trueattn_tensor> tensors_;
};

// Every pass that the Case asks for. Throws the library's message on failure.
Arrays run(const Case& problem, Device& device);
Arrays run(const Case& problem, int threads = 0);

}  // namespace trueattn::testing
