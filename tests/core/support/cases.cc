#include "support/cases.h"

#include <cmath>
#include <sstream>

#include "support/functions.h"
#include "support/sequences.h"
#include "support/tangents.h"

namespace trueattn::testing {
namespace {

// Draws one problem. Each step adds one family of options.
class CaseDrawer {
 public:
  CaseDrawer(uint64_t seed, const Choices& choices) : random_(seed), choices_(choices) {}

  Case draw() {
    draw_sizes();
    layout_ = random_.choice(choices_.layouts);
    problem_ = plain_case(random_.choice(choices_.types), sizes_, random_.bits(), layout_);
    share_keys();
    add_score_terms();
    add_positions();
    add_masks();
    add_padding("q_lengths", sizes_.q_len, {"q", "d_out"});
    add_padding("kv_lengths", sizes_.kv_len, {"k", "v"});
    add_dropout();
    choose_gradients();
    return problem_;
  }

 private:
  void draw_sizes() {
    double work = 0;
    do {
      sizes_.batch = random_.choice<Shape>({{}, {1}, {2}, {2}, {3}, {2, 2}, {2, 1, 1, 2}});
      sizes_.kv_heads = random_.integer(1, 2);
      sizes_.heads = sizes_.kv_heads * random_.choice<int64_t>({1, 1, 2, 3, 5});
      sizes_.q_len = random_.choice(choices_.lengths);
      sizes_.kv_len = random_.chance(0.5) ? sizes_.q_len : random_.choice(choices_.lengths);
      sizes_.dim = random_.choice(choices_.dims);
      sizes_.v_dim = random_.chance(0.7) ? sizes_.dim : random_.choice(choices_.dims);
      work = static_cast<double>(sizes_.heads * sizes_.q_len * sizes_.kv_len *
                                 std::max(sizes_.dim, sizes_.v_dim));
      for (const int64_t size : sizes_.batch) work *= static_cast<double>(size);
    } while (work > choices_.most_work);
  }

  // Sets some axes to 1 and drops some leading ones.
  Shape broadcast(Shape shape) {
    for (int64_t& size : shape) size = random_.chance(0.3) ? 1 : size;
    while (!shape.empty() && random_.chance(0.25)) shape.erase(shape.begin());
    return shape;
  }

  Shape score_shape() const {
    return sizes_.batch + Shape{sizes_.heads, sizes_.q_len, sizes_.kv_len};
  }
  Layout score_layout() {
    return layout_ == Layout::kTransposed && random_.chance(0.5) ? Layout::kInnermost : layout_;
  }

  Array integers(const Shape& shape, const std::function<int64_t(const Shape&)>& value) {
    Array result(random_.chance(0.5) ? DType::kInt32 : DType::kInt64, shape, layout_);
    return result.fill([&](const Shape& index) { return static_cast<double>(value(index)); });
  }

  void share_keys() {
    for (const char* name : {"k", "v"}) {
      if (!random_.chance(0.12)) continue;
      const Shape& full = problem_[name].shape;
      const Shape shape = broadcast(sizes_.batch) + Shape(full.end() - 3, full.end());
      problem_.with(name, random_.noise(problem_.type(), shape, layout_));
    }
  }

  void add_score_terms() {
    const DType type = problem_.type();
    if (random_.chance(0.5)) {
      const DType bias_type =
          type == DType::kFloat64 || random_.chance(0.5) ? type : DType::kFloat32;
      const Shape shape = broadcast(score_shape());
      Array bias = random_.noise(bias_type, shape, score_layout());
      const double hidden = random_.chance(0.3) ? 0.25 : 0;
      bias.fill(
          [&](const Shape& index) { return random_.chance(hidden) ? -HUGE_VAL : bias.get(index); });
      problem_.with("bias", bias);
    }
    if (random_.chance(0.25)) {
      problem_.scale = random_.choice<double>({0, -1, 0.5, 2}) / std::sqrt(sizes_.dim);
    }
    if (random_.chance(0.2)) problem_.softcap = random_.choice<double>({1.5, 50});
    if (random_.chance(0.2)) {
      const DType slope_type = random_.choice(choices_.types);
      Array slopes(slope_type, broadcast(sizes_.batch + Shape{sizes_.heads}));
      problem_.with("alibi_slopes",
                    slopes.fill([&](const Shape&) { return random_.uniform() / 64; }));
    }
    if (random_.chance(0.25)) {
      problem_.with("sinks",
                    random_.noise(sum_type(type), broadcast(sizes_.batch + Shape{sizes_.heads})));
    }
  }

  void add_positions() {
    problem_.causal = random_.chance(0.4);
    if (random_.chance(0.2)) problem_.window_left = random_.choice<int64_t>({0, 7, 64, 150});
    if (random_.chance(0.15)) problem_.window_right = random_.choice<int64_t>({0, 2, 80});
    if (sizes_.q_len == sizes_.kv_len && random_.chance(0.7)) return;
    const int64_t form = random_.integer(0, 3);
    if (form < 2) {
      problem_.q_offset = form * (sizes_.kv_len - sizes_.q_len);
    } else if (form == 2) {
      problem_.with("q_offsets", integers(broadcast(sizes_.batch), [&](const Shape&) {
                      return random_.integer(-9, sizes_.kv_len);
                    }));
    } else {
      problem_.with("q_positions", integers(broadcast(sizes_.batch) + Shape{sizes_.q_len},
                                            [&](const Shape& index) {
                                              return index.back() + random_.integer(-12, 12);
                                            }));
    }
  }

  void add_masks() {
    if (random_.chance(0.25)) {
      // Noise makes every tile partial; blocks make some hidden and some full.
      const auto visible = random_.choice<double>({0.04, 0.75, 0});
      const Shape shape = broadcast(score_shape());
      problem_.with(
          "mask", Array(DType::kBool, shape, score_layout()).fill([&](const Shape& index) {
            int64_t block = 0;
            for (const int64_t at : index) block += at / 130 + at % 130 / 128;
            return static_cast<double>(visible > 0 ? random_.chance(visible) : block % 2 == 0);
          }));
    }
    if (random_.chance(0.25)) {
      const auto run = random_.choice<int64_t>({0, 25, 140});
      const auto id = [&](const Shape& index) {
        return run == 0 ? random_.integer(-1, 1) : index.back() / run - 1;
      };
      problem_.with("q_segment_ids", integers(broadcast(sizes_.batch) + Shape{sizes_.q_len}, id));
      problem_.with("kv_segment_ids", integers(broadcast(sizes_.batch) + Shape{sizes_.kv_len}, id));
    }
  }

  void add_padding(const char* name, int64_t axis, std::initializer_list<const char*> padded) {
    if (!random_.chance(0.25)) return;
    const Array lengths =
        integers(sizes_.batch, [&](const Shape&) { return random_.integer(-1, axis + 1); });
    problem_.with(name, lengths);
    for (const char* tensor : padded) {
      Array& array = problem_.arrays.at(tensor);
      if (Shape(array.shape.begin(), array.shape.end() - 3) != sizes_.batch) continue;
      array.fill([&](const Shape& index) {
        return index.end()[-3] < lengths.get_integer({index.begin(), index.end() - 3})
                   ? array.get(index)
                   : NAN;
      });
    }
  }

  void add_dropout() {
    if (!random_.chance(0.35)) return;
    problem_.dropout = random_.choice<double>({0.1, 0.6});
    problem_.seed = random_.bits();
    if (random_.chance(0.5)) problem_.dropout_origin = {2, 5, 33, 1000};
  }

  void choose_gradients() {
    if (random_.chance(0.3)) problem_.arrays.erase("d_lse");
    if (problem_.gradients.contains("d_bias") && random_.chance(0.1))
      problem_.gradients["d_bias"] = score_shape();
    if (random_.chance(0.2))
      std::erase_if(problem_.gradients, [&](const auto&) { return random_.chance(0.4); });
  }

  Random random_;
  const Choices& choices_;
  Sizes sizes_;
  Layout layout_ = Layout::kDense;
  Case problem_;
};

}  // namespace

const Array* Case::find(const std::string& name) const {
  const auto found = arrays.find(name);
  return found == arrays.end() ? nullptr : &found->second;
}

Case& Case::with(const std::string& name, Array array) {
  if (name == "q" || name == "k" || name == "v" || name == "bias" || name == "sinks" ||
      name == "real_tables") {
    gradients["d_" + name] = array.shape;
  }
  arrays[name] = std::move(array);
  return *this;
}

Shape Case::batch() const {
  const Shape& shape = (*this)["q"].shape;
  return {shape.begin(), shape.end() - 3};
}

std::string describe(const Case& problem) {
  std::ostringstream text;
  for (const auto& [name, array] : problem.arrays) text << name << "=" << describe(array) << " ";
  const auto show = [&](const char* name, const auto& value) {
    if (value) text << name << "=" << *value << " ";
  };
  show("q_offset", problem.q_offset);
  show("window_left", problem.window_left);
  show("window_right", problem.window_right);
  show("scale", problem.scale);
  show("softcap", problem.softcap);
  for (const auto& [operation, x] : problem.expressions)
    text << operation << "(" << x[0] << "," << x[1] << "," << x[2] << ") ";
  text << "causal=" << problem.causal << " row_invariant=" << problem.row_invariant
       << " dropout=" << problem.dropout << " wanted:";
  for (const auto& [name, shape] : problem.gradients) text << " " << name;
  for (const auto& direction : problem.directions) {
    text << " moving:";
    for (const std::string& name : direction) text << " " << name;
  }
  return text.str();
}

Array Random::noise(DType type, const Shape& shape, Layout layout) {
  return Array(type, shape, layout).fill([&](const Shape&) {
    return (uniform() - uniform()) * std::sqrt(6.0);
  });
}

Case plain_case(DType type, const Sizes& sizes, uint64_t seed, Layout layout) {
  Random random(seed);
  Case problem;
  problem.result_layout = layout;
  const auto add = [&](const char* name, DType element, const Shape& inner) {
    problem.with(name, random.noise(element, sizes.batch + inner, layout));
  };
  add("q", type, {sizes.q_len, sizes.heads, sizes.dim});
  add("k", type, {sizes.kv_len, sizes.kv_heads, sizes.dim});
  add("v", type, {sizes.kv_len, sizes.kv_heads, sizes.v_dim});
  add("d_out", type, {sizes.q_len, sizes.heads, sizes.v_dim});
  add("d_lse", sum_type(type), {sizes.heads, sizes.q_len});
  return problem;
}

Case random_case(uint64_t seed, const Choices& choices) {
  Case problem = CaseDrawer(seed, choices).draw();
  if (Random random(seed << 20); random.chance(choices.functions))
    add_random_functions(problem, random);
  if (Random random(seed << 10); choices.tangents) add_random_directions(problem, random);
  Random random(~seed);
  problem.row_invariant = random.chance(choices.row_invariant);
  const bool packs = random.chance(choices.packed) && !problem.batch().empty();
  const int64_t page_size =
      random.chance(choices.paged) ? random.choice<int64_t>({1, 7, 16, 128}) : 0;
  if (packs) return packed(with_random_lengths(problem, random), random, page_size);
  return page_size > 0 ? paged(problem, random, page_size) : problem;
}

}  // namespace trueattn::testing
