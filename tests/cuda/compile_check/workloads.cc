#include "compile_check/workloads.h"

#include <map>
#include <sstream>

#include "base/error.h"
#include "support/layer_case.h"
#include "support/sequences.h"

namespace trueattn::testing {

const char* const kProblemLineHelp =
    "A problem is a list with commas, such as dim=128,causal,bias=1hts, of:\n"
    "  batch=2 heads=2 kv_heads q_len=256 kv_len dim=64 v_dim window\n"
    "  type=bfloat16|float16|float32|float64\n"
    "  bias=bhts mask=bhts (1 in place of an axis that broadcasts)\n"
    "  causal dropout softcap alibi sinks segments lengths positions\n"
    "  packed page_size=16 row_invariant tangents (the tangent passes too)\n"
    "  float32_bias frozen_bias unaligned forward (no backward pass)\n";

namespace {

// The items of a problem line. Each is read once.
class Line {
 public:
  explicit Line(const std::string& line) {
    std::istringstream items(line);
    for (std::string item; std::getline(items, item, ',');) {
      const size_t equals = item.find('=');
      items_[item.substr(0, equals)] = equals == std::string::npos ? "" : item.substr(equals + 1);
    }
  }

  std::optional<std::string> text(const std::string& name) {
    const auto node = items_.extract(name);
    return node.empty() ? std::nullopt : std::optional(node.mapped());
  }
  bool flag(const std::string& name) { return text(name).has_value(); }
  int64_t number(const std::string& name, int64_t otherwise) {
    const std::optional<std::string> value = text(name);
    return value ? std::stoll(*value) : otherwise;
  }
  void check_all_read() const {
    if (!items_.empty()) fail_value("unknown item ", items_.begin()->first, "\n", kProblemLineHelp);
  }

 private:
  std::map<std::string, std::string> items_;
};

DType read_type(Line& line) {
  const std::map<std::string, DType> types = {{"bfloat16", DType::kBFloat16},
                                              {"float16", DType::kFloat16},
                                              {"float32", DType::kFloat32},
                                              {"float64", DType::kFloat64}};
  const std::string name = line.text("type").value_or("bfloat16");
  if (!types.contains(name)) fail_value("unknown type ", name, "\n", kProblemLineHelp);
  return types.at(name);
}

Sizes read_sizes(Line& line) {
  Sizes sizes;
  sizes.batch = {line.number("batch", 2)};
  sizes.q_len = line.number("q_len", 256);
  sizes.kv_len = line.number("kv_len", sizes.q_len);
  sizes.heads = line.number("heads", 2);
  sizes.kv_heads = line.number("kv_heads", sizes.heads);
  sizes.dim = line.number("dim", 64);
  sizes.v_dim = line.number("v_dim", sizes.dim);
  return sizes;
}

Shape score_shape(const Sizes& sizes, const std::string& axes) {
  Shape shape = {sizes.batch[0], sizes.heads, sizes.q_len, sizes.kv_len};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis] == '1') shape.at(axis) = 1;
  }
  return shape;
}

void add_operands(Line& line, const Sizes& sizes, Case& problem) {
  const DType bias_type = line.flag("float32_bias") ? DType::kFloat32 : problem.type();
  if (const auto axes = line.text("bias"))
    problem.with("bias", {bias_type, score_shape(sizes, *axes)});
  if (const auto axes = line.text("mask"))
    problem.with("mask", {DType::kBool, score_shape(sizes, *axes)});
  if (line.flag("alibi")) problem.with("alibi_slopes", {DType::kFloat32, {sizes.heads}});
  if (line.flag("sinks")) problem.with("sinks", {DType::kFloat32, {sizes.heads}});
  if (line.flag("lengths")) problem.with("kv_lengths", {DType::kInt32, sizes.batch});
  if (line.flag("segments")) {
    problem.with("q_segment_ids", {DType::kInt32, {sizes.q_len}});
    problem.with("kv_segment_ids", {DType::kInt32, {sizes.kv_len}});
  }
  if (line.flag("positions")) {
    problem.with("q_positions", {DType::kInt32, {sizes.q_len}});
  } else {
    problem.q_offset = sizes.kv_len - sizes.q_len;
  }
}

Case case_from(const std::string& text) {
  Line line(text);
  const Sizes sizes = read_sizes(line);
  Case problem = plain_case(read_type(line), sizes, 0,
                            line.flag("unaligned") ? Layout::kUnaligned : Layout::kDense);
  problem.arrays.erase("d_lse");
  add_operands(line, sizes, problem);
  problem.causal = line.flag("causal");
  if (const int64_t window = line.number("window", -1); window >= 0) problem.window_left = window;
  if (line.flag("dropout")) problem.dropout = 0.1;
  if (line.flag("softcap")) problem.softcap = 50;
  if (line.flag("frozen_bias")) problem.gradients.erase("d_bias");
  if (line.flag("forward")) problem.gradients.clear();
  problem.row_invariant = line.flag("row_invariant");
  if (line.flag("tangents")) problem.directions = {{"q", "k", "v"}};
  const bool packs = line.flag("packed");
  const int64_t page_size = line.number("page_size", 0);
  line.check_all_read();
  Random random(0);
  if (packs) return packed(problem, random, page_size);
  return page_size > 0 ? paged(problem, random, page_size) : problem;
}

Workload workload_of(std::string name, Case problem) {
  return {std::move(name),
          [problem = std::move(problem)](Device& device) { run(problem, device); }};
}

struct CommonProblem {
  const char* line;
  bool hopper_only;
  std::optional<TileCost> reference_cost{};  // With NVRTC 13.0.
};

const std::vector<CommonProblem> kCommonProblems = {
    {"dim=128,causal", false, TileCost{523, 487}},
    {"dim=64,bias=1hts,dropout", false, TileCost{933, 1089}},
    {"dim=128,heads=8,kv_heads=2,q_len=1,kv_len=4096,forward", false},
    {"dim=128,causal,packed", false},
    {"dim=128,causal,row_invariant,forward", false},
    {"dim=128,heads=8,kv_heads=2,q_len=1,kv_len=4096,page_size=16,forward", false},
    {"dim=64,causal,packed", true},
    {"dim=64", true, TileCost{502, 719}},
    {"dim=64,bias=1hts", true, TileCost{650, 744}},
    {"dim=64,dropout", true, TileCost{791, 1075}},
    {"dim=64,segments", true},
    {"dim=128,segments", true},
    {"dim=128,bias=11ts", true},
    {"dim=32,bias=1hts,mask=b11s", true},
    {"dim=256", true}};

std::vector<Workload> common_workloads_for(bool hopper_only) {
  std::vector<Workload> workloads;
  for (const CommonProblem& problem : kCommonProblems) {
    if (problem.hopper_only == hopper_only) workloads.push_back(attention_workload(problem.line));
  }
  return workloads;
}

}  // namespace

Workload attention_workload(const std::string& line) {
  Workload workload = workload_of(line, case_from(line));
  for (const CommonProblem& problem : kCommonProblems) {
    if (line != problem.line) continue;
    workload.common = true;
    workload.reference_cost = problem.reference_cost;
  }
  return workload;
}

std::vector<Workload> common_workloads() { return common_workloads_for(false); }
std::vector<Workload> hopper_workloads() { return common_workloads_for(true); }

std::vector<Workload> rare_workloads() {
  Choices choices;
  choices.lengths = {1, 3, 40, 136};
  choices.most_work = 1e7;
  std::vector<Workload> workloads;
  for (u64 seed = 0; seed < 200; ++seed) {
    workloads.push_back(workload_of(concat("seed ", seed), random_case(seed, choices)));
  }
  choices.functions = 1;
  for (u64 seed = 0; seed < 30; ++seed) {
    workloads.push_back(workload_of(concat("functions ", seed), random_case(seed, choices)));
  }
  choices.functions = 0.3;
  choices.tangents = true;
  for (u64 seed = 0; seed < 12; ++seed) {
    workloads.push_back(workload_of(concat("tangents ", seed), random_case(seed, choices)));
  }
  for (const LayerCase& layer : cases_of_every_kernel()) {
    workloads.push_back({"layers", [layer](Device& device) { run(layer, device); }});
  }
  return workloads;
}

}  // namespace trueattn::testing
