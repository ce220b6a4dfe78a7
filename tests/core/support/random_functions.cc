#include "support/functions.h"

namespace trueattn::testing {
namespace {

class FunctionDrawer {
 public:
  FunctionDrawer(Case& problem, Random& random) : c_(problem), random_(random) {}

  void draw() {
    b_ = add(TRUEATTN_OP_BATCH);
    h_ = add(TRUEATTN_OP_HEAD);
    i_ = add(TRUEATTN_OP_QUERY);
    j_ = add(TRUEATTN_OP_KEY);
    const bool scores = random_.chance(0.8);
    if (scores) add(TRUEATTN_OP_RETURN_SCORE, logit());
    if (!scores || random_.chance(0.5)) add(TRUEATTN_OP_RETURN_MASK, mask());
    add_tables();
    for (const char* name : {"entry_numbers", "head_origin", "key_origin"}) {
      if (!random_.chance(0.15)) continue;
      Array origin(DType::kInt32, random_.chance(0.5) ? c_.batch() : Shape{});
      c_.with(name, origin.fill([&](const Shape&) { return random_.integer(0, 40); }));
    }
  }

 private:
  int64_t add(int64_t operation, int64_t x = 0, int64_t y = 0, int64_t z = 0) {
    return add_expression(c_, operation, x, y, z);
  }
  int64_t with_number(int64_t operation, int64_t x, int64_t number) {
    return add(operation, x, add(TRUEATTN_OP_INTEGER, number));
  }
  int64_t times(int64_t x, double factor) {
    return add(TRUEATTN_OP_MULTIPLY, x, add_real(c_, factor));
  }
  int64_t distance() { return add(TRUEATTN_OP_SUBTRACT, j_, i_); }

  // Compilers order arguments differently, so each draw has its own statement.
  int64_t integer(int depth) {
    const int64_t form = random_.integer(0, depth == 0 ? 4 : 10);
    if (form < 4) return std::array{b_, h_, i_, j_}[form];
    if (form == 4) return distance();
    const int64_t x = integer(depth - 1);
    if (form == 5) return load(TRUEATTN_OP_LOAD_INTEGER, {x});
    if (form == 6) return add(TRUEATTN_OP_ABS, x);
    const auto operation =
        form < 9 ? random_.choice<int64_t>({TRUEATTN_OP_FLOOR_DIVIDE, TRUEATTN_OP_FLOOR_REMAINDER,
                                            TRUEATTN_OP_MULTIPLY})
                 : random_.choice<int64_t>({TRUEATTN_OP_ADD, TRUEATTN_OP_SUBTRACT, TRUEATTN_OP_XOR,
                                            TRUEATTN_OP_MINIMUM});
    return form < 9 ? with_number(operation, x, random_.integer(2, 40))
                    : add(operation, x, integer(depth - 1));
  }

  // Half of the indices count from the end.
  int64_t load(int64_t operation, const std::vector<int64_t>& indices, Shape sizes = {}) {
    int64_t index = -1;
    int64_t elements = 1;
    for (const int64_t x : indices) {
      const int64_t size = sizes.empty() ? random_.integer(1, 24) : sizes.front();
      if (!sizes.empty()) sizes.erase(sizes.begin());
      const int64_t place =
          with_number(TRUEATTN_OP_FLOOR_REMAINDER, x, random_.chance(0.5) ? size : -size);
      index = add(TRUEATTN_OP_INDEX, place, size, index);
      elements *= size;
    }
    int64_t& length = lengths_[operation - TRUEATTN_OP_LOAD_REAL];
    const int64_t start = random_.integer(length / 2, length + 1);  // Tables may overlap.
    length = std::max(length, start + elements);
    return add(operation, index, start);
  }

  int64_t term() {
    const int64_t form = random_.integer(0, 6);
    if (form == 0)
      return load(TRUEATTN_OP_LOAD_REAL, {h_, i_, j_}, {c_.heads(), c_.q_len(), c_.kv_len()});
    if (form == 1) return times(with_number(TRUEATTN_OP_FLOOR_REMAINDER, integer(2), 33), 0.0625);
    if (form == 2) {
      const int64_t x = add(TRUEATTN_OP_SIGMOID, term());
      return add(TRUEATTN_OP_MULTIPLY, x, term());
    }
    std::vector<int64_t> indices(random_.integer(0, 3));
    for (int64_t& x : indices) x = integer(static_cast<int>(random_.integer(0, 2)));
    return load(TRUEATTN_OP_LOAD_REAL, indices);
  }

  int64_t logit() {
    const int64_t score = add(TRUEATTN_OP_SCORE);
    const int64_t form = random_.integer(0, 5);
    if (form < 2) return add(form == 0 ? TRUEATTN_OP_ADD : TRUEATTN_OP_SUBTRACT, score, term());
    int64_t x = add(form == 2 ? TRUEATTN_OP_ADD : TRUEATTN_OP_MULTIPLY, score,
                    add(TRUEATTN_OP_SIGMOID, term()));
    if (form == 4) x = times(add(TRUEATTN_OP_TANH, with_number(TRUEATTN_OP_DIVIDE, x, 3)), 3);
    if (form == 5) x = add(TRUEATTN_OP_WHERE, condition(), x, score);
    return add(TRUEATTN_OP_ADD, x, term());
  }

  int64_t condition() {
    const int64_t form = random_.integer(0, 5);
    if (form == 0)
      return add(TRUEATTN_OP_LESS_EQUAL, j_,
                 with_number(TRUEATTN_OP_ADD, i_, random_.integer(-3, 70)));
    if (form == 1)
      return with_number(TRUEATTN_OP_LESS, add(TRUEATTN_OP_ABS, distance()),
                         random_.integer(0, 140));
    if (form == 2) {
      const int64_t size = random_.integer(20, 150);
      const int64_t block = with_number(TRUEATTN_OP_FLOOR_DIVIDE, i_, size);
      return add(TRUEATTN_OP_EQUAL, block, with_number(TRUEATTN_OP_FLOOR_DIVIDE, j_, size));
    }
    const int64_t x = integer(2);
    const int64_t y = integer(2);
    return form == 3 ? load(TRUEATTN_OP_LOAD_BOOL, {x, y})
                     : add(form == 4 ? TRUEATTN_OP_LESS : TRUEATTN_OP_NOT_EQUAL, x, y);
  }

  int64_t mask() {
    const int64_t x = condition();
    if (random_.chance(0.4)) return x;
    const int64_t y = condition();
    return add(random_.chance(0.5) ? TRUEATTN_OP_AND : TRUEATTN_OP_OR, x, y);
  }

  void add_tables() {
    const auto shape = [&](int sort) {
      return (random_.chance(0.2) ? c_.batch() : Shape{}) + Shape{lengths_[sort]};
    };
    if (lengths_[0] > 0) {
      const DType type = random_.chance(0.5) ? c_.type() : sum_type(c_.type());
      c_.with("real_tables", random_.noise(type, shape(0), c_.result_layout));
      if (random_.chance(0.1)) c_.gradients.erase("d_real_tables");
      if (random_.chance(0.15)) c_.gradients["d_real_tables"] = c_.batch() + Shape{lengths_[0]};
    }
    if (lengths_[1] > 0) {
      const DType type = random_.chance(0.5) ? DType::kInt32 : DType::kInt64;
      c_.with("integer_tables", Array(type, shape(1), c_.result_layout).fill([&](const Shape&) {
        return random_.integer(-5, 99);
      }));
    }
    if (lengths_[2] > 0) {
      c_.with("bool_tables",
              Array(DType::kBool, shape(2), c_.result_layout).fill([&](const Shape&) {
                return random_.chance(0.6);
              }));
    }
  }

  Case& c_;
  Random& random_;
  int64_t b_ = 0, h_ = 0, i_ = 0, j_ = 0;
  std::array<int64_t, 3> lengths_{};
};

}  // namespace

int64_t add_expression(Case& problem, int64_t operation, int64_t x, int64_t y, int64_t z) {
  problem.expressions.push_back({operation, {x, y, z}});
  return std::ssize(problem.expressions) - 1;
}

int64_t add_real(Case& problem, double value) {
  problem.constants.push_back(value);
  return add_expression(problem, TRUEATTN_OP_REAL, std::ssize(problem.constants) - 1);
}

void add_random_functions(Case& problem, Random& random) { FunctionDrawer(problem, random).draw(); }

}  // namespace trueattn::testing
