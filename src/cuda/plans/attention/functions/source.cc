#include "cuda/plans/attention/functions/source.h"

#include <map>
#include <string_view>

namespace trueattn::cuda {
namespace {

using functions::Kind;
using functions::Node;
using functions::Program;
using Meaning = FunctionSource::Word::Meaning;

struct Names {
  const char* of_integers;
  const char* of_reals = of_integers;
};

const std::map<int, Names> kOperations = {
    {TRUEATTN_OP_ADD, {"op::add"}},
    {TRUEATTN_OP_SUBTRACT, {"op::subtract"}},
    {TRUEATTN_OP_MULTIPLY, {"op::multiply"}},
    {TRUEATTN_OP_DIVIDE, {"op::divide"}},
    {TRUEATTN_OP_FLOOR_DIVIDE, {"op::floor_divide", "real_op::floor_divide"}},
    {TRUEATTN_OP_FLOOR_REMAINDER, {"op::floor_remainder", "real_op::floor_remainder"}},
    {TRUEATTN_OP_TRUNC_DIVIDE, {"op::trunc_divide", "real_op::trunc_divide"}},
    {TRUEATTN_OP_TRUNC_REMAINDER, {"op::trunc_remainder", "ptx::fmod"}},
    {TRUEATTN_OP_POWER, {"op::power", "ptx::pow"}},
    {TRUEATTN_OP_MINIMUM, {"op::minimum"}},
    {TRUEATTN_OP_MAXIMUM, {"op::maximum"}},
    {TRUEATTN_OP_LESS, {"op::less"}},
    {TRUEATTN_OP_LESS_EQUAL, {"op::less_equal"}},
    {TRUEATTN_OP_EQUAL, {"op::equal"}},
    {TRUEATTN_OP_NOT_EQUAL, {"op::not_equal"}},
    {TRUEATTN_OP_AND, {"op::bit_and"}},
    {TRUEATTN_OP_OR, {"op::bit_or"}},
    {TRUEATTN_OP_XOR, {"op::bit_xor"}},
    {TRUEATTN_OP_SHIFT_LEFT, {"op::shift_left"}},
    {TRUEATTN_OP_SHIFT_RIGHT, {"op::shift_right"}},
    {TRUEATTN_OP_NEGATE, {"op::negate"}},
    {TRUEATTN_OP_ABS, {"op::abs", "ptx::abs"}},
    {TRUEATTN_OP_FLOOR, {"ptx::floor"}},
    {TRUEATTN_OP_STOP_GRADIENT, {""}},
    {TRUEATTN_OP_TO_REAL, {"static_cast<Real>"}},
    {TRUEATTN_OP_EXP, {"ptx::exp"}},
    {TRUEATTN_OP_EXP2, {"ptx::exp2"}},
    {TRUEATTN_OP_EXPM1, {"ptx::expm1"}},
    {TRUEATTN_OP_LOG, {"ptx::log"}},
    {TRUEATTN_OP_LOG2, {"ptx::log2"}},
    {TRUEATTN_OP_LOG1P, {"ptx::log1p"}},
    {TRUEATTN_OP_SQRT, {"ptx::sqrt"}},
    {TRUEATTN_OP_RSQRT, {"real_op::rsqrt"}},
    {TRUEATTN_OP_TANH, {"ptx::tanh"}},
    {TRUEATTN_OP_SIGMOID, {"real_op::sigmoid"}},
    {TRUEATTN_OP_ERF, {"ptx::erf"}},
    {TRUEATTN_OP_SIN, {"ptx::sin"}},
    {TRUEATTN_OP_COS, {"ptx::cos"}},
    {TRUEATTN_OP_TO_INTEGER, {"op::to_integer"}},
    {TRUEATTN_OP_WRAP, {"op::wrap"}},
    {TRUEATTN_OP_WHERE, {"op::where"}},
    {TRUEATTN_OP_INDEX, {"op::index"}},
    {functions::kConvert, {""}},
    {functions::kChain, {"op::chain"}}};

const std::map<int, const char*> kLeaves = {
    {TRUEATTN_OP_SCORE, "at.score"},
    {TRUEATTN_OP_BATCH, "at.indices().batch()"},
    {TRUEATTN_OP_HEAD, "at.indices().head(at.head)"},
    {TRUEATTN_OP_QUERY, "at.indices().query(at.query)"},
    {TRUEATTN_OP_KEY, "at.indices().key(at.key)"},
    {functions::kDistance, "at.indices().distance(at.query, at.key)"}};

const char* type_of(Kind kind) {
  return kind == Kind::kReal ? "Real" : kind == Kind::kInt32 ? "int" : "i64";
}

// This runs in every call, and a stream would take several times as long.
template <class... Parts>
void append(std::string& text, const Parts&... parts) {
  const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (add(parts), ...);
}

class Writer {
 public:
  Writer(const Problem& p, std::span<const Tangents> directions, const functions::Plan& plan)
      : p_(p), directions_(directions), plan_(plan) {}

  FunctionSource run() && {
    const functions::Score& score = plan_.score;
    write("  using Real = RealOf<kType>;\n  using Point = FunctionPoint<Real>;\n");
    write("  using Range = functions::Range;\n");
    write_function("int mask", plan_.mask.program, plan_.mask.result, "");
    write_mask_range(plan_.mask.program, plan_.mask.result);
    write_function("Real score", score.program, score.result, score.is_added ? "at.score + " : "");
    write_function("Real slope", score.program, score.slope, "");
    if (!directions_.empty()) write_higher(score);
    std::string of_pairs = text_;
    write("  TRUEATTN_DEVICE static void stage(int number, const Point& at) {\n");
    for (size_t n = 0; n < plan_.stages.size(); ++n) write_stage(n, plan_.stages[n]);
    write("  }\n  TRUEATTN_DEVICE static ShareTerm<Real> share(int number, const Point& at) {\n");
    for (const functions::Share& share : score.shares) write_share(score.program, share);
    for (const functions::Stage& stage : plan_.stages) {
      for (const functions::Share& share : stage.shares) write_share(stage.backward, share);
    }
    write("    return {};\n  }\n");
    return {std::move(of_pairs), std::move(text_), std::move(words_)};
  }

 private:
  template <class... Parts>
  void write(const Parts&... parts) {
    append(text_, parts...);
  }

  size_t word(Meaning meaning, u64 value) {
    words_.push_back({meaning, value});
    return words_.size() - 1;
  }

  // A function that the plan lacks gives 1.
  void write_function(const char* head, const Program& program, int result, const char* prefix) {
    write("  TRUEATTN_DEVICE static ", head, "(const Point& at) {\n");
    write_nodes(program, {result});
    result < 0 ? write("    return 1;\n  }\n")
               : write("    return ", prefix, "n", result, ";\n  }\n");
  }

  void write_higher(const functions::Score& score) {
    write("  TRUEATTN_DEVICE static Real higher(int number, const Point& at) {\n");
    for (int n = 0; n < HigherDerivative::kCount; ++n) {
      if (score.higher[n] < 0) continue;
      write("   if (number == ", n, ") {\n");
      write_nodes(score.program, {score.higher[n]});
      write("    return n", score.higher[n], ";\n   }\n");
    }
    write("    return 0;\n  }\n");
  }

  // The mask's program on intervals. Only the kernel that classifies tiles instantiates it.
  void write_mask_range(const Program& program, int result) {
    if (result < 0) return;
    write("  template <class Tile>\n  TRUEATTN_DEVICE static Range mask_range(const Tile& at) {\n");
    for (size_t n = 0; n < program.size(); ++n) {
      if (program[n].kind == Kind::kReal) continue;
      write("    const Range n", n, " = ");
      write_range(program, program[n]);
      write(";\n");
    }
    write("    return n", result, ";\n  }\n");
  }

  void write_range(const Program& program, const Node& node) {
    if (node.is_constant()) return write("at.number(", word(Meaning::kNumber, node.value), ")");
    if (node.op == functions::kHoisted) {
      return write("at.template read<", type_of(node.kind), ">(", word(Meaning::kArray, node.value),
                   ", ", node.axes, ")");
    }
    if (node.is_load()) {
      write("at.template load<");
      return write_load(node);
    }
    if (program[node.in[0]].kind == Kind::kReal)
      return write(node.is_comparison() ? "Range{0, 1}" : "Range{}");
    const std::string_view name = kOperations.at(node.op).of_integers;
    if (!name.empty()) write("functions::intervals", name.substr(name.find(':')));
    write_operands(node);
  }

  void write_stage(size_t number, const functions::Stage& stage) {
    write("   if (number == ", number, ") {\n");
    std::vector<int> results;
    for (const functions::Store& store : stage.stores) results.push_back(store.node);
    write_nodes(stage.forward, results);
    for (const functions::Store& store : stage.stores) {
      write("    ptx::store_global(at.in_array<", type_of(stage.forward[store.node].kind), ">(",
            word(Meaning::kArray, store.array), ", ", stage.axes, "), n", store.node, ");\n");
    }
    write("   }\n");
  }

  void write_share(const Program& program, const functions::Share& share) {
    write("   if (number == ", shares_++, ") {\n");
    write_nodes(program, {share.node, share.row, share.column});
    write("    return {n", share.node, share.array < 0 ? ", at.element(" : ", (");
    share.array < 0 ? write_element(share.table, share.row, share.column) : write(0);
    write(")};\n   }\n");
  }

  void write_nodes(const Program& program, const std::vector<int>& results) {
    std::vector<bool> is_needed(program.size());
    const auto need = [&](const auto& nodes) {
      for (const int n : nodes) {
        if (n >= 0) is_needed[n] = true;
      }
    };
    need(results);
    for (size_t n = program.size(); n-- > 0;) {
      if (is_needed[n]) need(program[n].in);
    }
    for (size_t n = 0; n < program.size(); ++n) {
      if (!is_needed[n]) continue;
      write("    const ", type_of(program[n].kind), " n", n, " = ");
      write_value(program, program[n]);
      write(";\n");
    }
  }

  void write_element(const functions::Table& table, int row, int column) {
    write(word(Meaning::kNumber, table.start), ", n", row, ", n", column);
    word(Meaning::kNumber, table.rows);
    word(Meaning::kNumber, table.columns);
  }

  void write_tangent(const Operand& tables) {
    write("tangent(", word(Meaning::kNumber, bits_as<u64>(tables.data)), ")");
    for (const i64 stride : tables.batch_stride) word(Meaning::kNumber, stride);
    word(Meaning::kNumber, tables.stride[0]);
  }

  // From the table's type on.
  void write_load(const Node& node) {
    const auto input =
        static_cast<Input>(static_cast<int>(Input::real_tables) + node.op - TRUEATTN_OP_LOAD_REAL);
    write("DType{", static_cast<int>(p_[input].type), "}>(at.");
    node.value == 0 ? write("p.", spec_of(input).field)
                    : write_tangent(directions_[node.value - 1].t_real_tables);
    write(", ");
    write_element(node.table, node.in[0], node.in[1]);
    write(")");
  }

  void write_operands(const Node& node) {
    write("(n", node.in[0]);
    for (int i = 1; i < 3 && node.in[i] >= 0; ++i) write(", n", node.in[i]);
    write(")");
  }

  void write_value(const Program& program, const Node& node) {
    const char* const type = type_of(node.kind);
    if (node.is_constant()) {
      const bool is_float = node.kind == Kind::kReal && p_.q.type != DType::kFloat64;
      const u64 bits = is_float ? bits_as<u32>(static_cast<float>(node.real())) : node.value;
      write("at.number<", type, ">(", word(Meaning::kNumber, bits), ")");
    } else if (node.op == functions::kHoisted) {
      write("at.read<", type, ">(", word(Meaning::kArray, node.value), ", ", node.axes, ")");
    } else if (node.op == functions::kGradient) {
      write("at.gradient(", word(Meaning::kGradient, node.value), ", ", node.axes, ")");
    } else if (node.in[0] < 0) {
      write(kLeaves.at(node.op));
    } else if (node.is_load()) {
      write("at.load<", type, ", ");
      write_load(node);
    } else {
      const Names& names = kOperations.at(node.op);
      write(program[node.in[0]].kind == Kind::kReal ? names.of_reals : names.of_integers);
      write_operands(node);
    }
  }

  const Problem& p_;
  std::span<const Tangents> directions_;
  const functions::Plan& plan_;
  std::string text_;
  std::vector<FunctionSource::Word> words_;
  int shares_ = 0;
};

}  // namespace

FunctionSource write_source(const Problem& p, std::span<const Tangents> directions,
                            const functions::Plan& plan) {
  return Writer(p, directions, plan).run();
}

}  // namespace trueattn::cuda
