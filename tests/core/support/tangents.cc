#include "support/tangents.h"

#include <cmath>

namespace trueattn::testing {
namespace {

// A step along each direction, in float64.
Case moved(const Case& problem, const std::vector<double>& steps) {
  Case result = problem;
  result.directions.clear();
  if (problem.padded) {
    result.padded = std::make_shared<Case>(moved(*problem.padded, steps));
    return result;
  }
  for (size_t n = 0; n < steps.size(); ++n) {
    for (const std::string& name : problem.directions[n]) {
      const Array tangent = tangent_of(problem, name, n);
      Array to(DType::kFloat64, tangent.shape);
      result.arrays[name] = to.fill([&](const Shape& at) {
        const double x = result[name].get(at);
        return std::isfinite(x) ? x + steps[n] * tangent.get(at) : x;
      });
    }
  }
  return result;
}

struct Point {
  std::vector<double> steps;
  double weight;
};

// Each term of a derivative is a term of the result times that many tangents of a logit.
void add_differences(const Case& problem, const std::string& prefix,
                     const std::vector<Point>& points, Reference& results) {
  constexpr double kLogitTangentSquare = 3;
  for (const auto& [steps, weight] : points) {
    for (const auto& [name, exact] : reference(moved(problem, steps))) {
      Exact& sum = results[prefix + name];
      sum.values.resize(exact.values.size());
      sum.squares.resize(exact.values.size());
      for (size_t i = 0; i < exact.values.size(); ++i) {
        if (std::isfinite(exact.values[i])) sum.values[i] += weight * exact.values[i];
        sum.squares[i] = std::max(sum.squares[i],
                                  exact.squares[i] * std::pow(kLogitTangentSquare, steps.size()));
      }
    }
  }
}

}  // namespace

Array tangent_of(const Case& problem, const std::string& name, size_t direction) {
  const Array& x = problem[name];
  const double size = name == "alibi_slopes" ? 1.0 / 128 : std::sqrt(2.0);
  const auto frequency = static_cast<double>(100003 + 777 * direction);
  return Array(x.type, x.shape, problem.result_layout).fill([&](const Shape& at) {
    return size * std::sin(frequency * x.get(at));
  });
}

void add_random_directions(Case& problem, Random& random) {
  const bool has_positions = problem.q_len() == problem.kv_len() || problem.q_offset ||
                             problem.find("q_offsets") || problem.find("q_positions");
  if (has_positions && random.chance(0.2)) {
    Array slopes(DType::kFloat32, {problem.heads()});
    problem.with("alibi_slopes", slopes.fill([&](const Shape&) { return random.uniform() / 64; }));
  }
  if (const Array* slopes = problem.find("alibi_slopes"))
    problem.gradients["d_alibi_slopes"] = slopes->shape;
  if (!problem.scale && random.chance(0.25)) {
    Array scales(DType::kFloat32, random.chance(0.5) ? problem.batch() : Shape{});
    problem.with("scales", scales.fill([&](const Shape&) {
      return (random.uniform() * 3 - 1.5) / std::sqrt(problem.dim());
    }));
  }
  problem.directions.resize(random.integer(1, 2));
  for (std::vector<std::string>& direction : problem.directions) {
    const double chance = random.choice<double>({1, 1, 0.5});
    for (const char* name :
         {"q", "k", "v", "bias", "sinks", "real_tables", "alibi_slopes", "d_out", "d_lse"}) {
      if (problem.find(name) != nullptr && random.chance(chance)) direction.emplace_back(name);
    }
  }
}

void add_reference_tangents(const Case& problem, Reference& results) {
  constexpr double kStep = 0x1p-17, kWideStep = 0x1p-13;
  add_differences(problem, "t_", {{{kStep}, 0.5 / kStep}, {{-kStep}, -0.5 / kStep}}, results);
  if (problem.directions.size() < 2) return;
  Case outputs_only = problem;
  outputs_only.gradients.clear();
  if (problem.padded) {
    auto padded = std::make_shared<Case>(*problem.padded);
    padded->gradients.clear();
    outputs_only.padded = padded;
  }
  std::vector<Point> corners;
  for (const double u : {kWideStep, -kWideStep}) {
    for (const double w : {kWideStep, -kWideStep}) corners.push_back({{u, w}, 0.25 / (u * w)});
  }
  add_differences(outputs_only, "tt_", corners, results);
}

}  // namespace trueattn::testing
