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
  // out, out_residue, lse, row_stats and the gradients.
  Arrays results();

  trueattn_tensor& tensor(const std::string& name) { return tensors_.at(name); }

  trueattn_attention_inputs inputs{};
  trueattn_attention_outputs outputs{};
  trueattn_attention_gradients gradients{};
  trueattn_context context{};

 private:
  const trueattn_tensor* place(const std::string& name, const Array* array);
  const trueattn_tensor* place_result(const std::string& name, DType type, const Shape& shape,
                                      Layout layout);
  void place_inputs(const Case& problem);
  void place_dropout_words(const Case& problem);
  void place_results(const Case& problem);
  void supply_workspace(size_t bytes);

  Device& device_;
  Arrays results_;
  std::vector<trueattn_expression> expressions_;
  std::vector<double> constants_;
  std::map<std::string, trueattn_tensor> tensors_;
};

// Forward, then backward if the Case asks for a gradient. Throws the library's message on failure.
Arrays run(const Case& problem, Device& device);
Arrays run(const Case& problem, int threads = 0);

}  // namespace trueattn::testing
