#include "support/layer_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

namespace trueattn::testing {
namespace {

using Values = std::vector<double>;
using Row = std::vector<size_t>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Its scale is the sum of the terms' sizes.
class Sum {
 public:
  void add(double term, double scale = 0) {
    value_ += term;
    scale_ += std::abs(term) + scale;
  }
  double value() const { return static_cast<double>(value_); }
  double scale() const { return scale_; }
  Exact over(double divisor) const { return {value() / divisor, scale_ / std::abs(divisor)}; }

 private:
  long double value_ = 0;
  double scale_ = 0;
};

size_t flat_index(const Shape& index, const Shape& shape) {
  size_t flat = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) flat = flat * shape[axis] + index[axis];
  return flat;
}

size_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
}

// The row-major places of each row's elements.
std::vector<Row> rows_of(const Shape& shape, uint64_t axes) {
  const Shape kept = select_axes(shape, ~axes);
  std::vector<Row> rows(count_of(kept));
  size_t place = 0;
  for_each_index(shape, [&](const Shape& index) {
    rows[flat_index(select_axes(index, ~axes), kept)].push_back(place++);
  });
  return rows;
}

Values values_or(const Arrays& arrays, const char* name, size_t count, double otherwise) {
  return arrays.contains(name) ? arrays.at(name).values() : Values(count, otherwise);
}

Values log_softmax(const Values& x, const Row& row, bool share_infinity) {
  size_t top = row[0];
  for (const size_t i : row) top = x[i] > x[top] ? i : top;
  const bool shares = share_infinity && x[top] == kInfinity;
  const auto gap = [&](size_t i) { return shares && x[i] == kInfinity ? 0 : x[i] - x[top]; };
  Sum others;
  for (const size_t i : row) others.add(i == top ? gap(i) : std::exp(gap(i)));
  const double log_total = std::log1p(others.value());
  Values result;
  for (const size_t i : row) result.push_back(gap(i) - log_total);
  return result;
}

// Rounding an exponent changes its exponential in proportion to its size.
Exact exponential(double exponent) {
  const double value = std::exp(exponent);
  return {value, value == 0 ? 0 : value * (1 + std::abs(exponent))};
}

// probability * mass - target, without cancellation where a one-hot target is nearly met.
Exact logit_gradient(double log_p, const Sum& mass, double target) {
  const Exact p = exponential(log_p);
  if (p.value > 0.5 && mass.scale() == std::abs(target)) {
    const double value = std::expm1(log_p) * target;
    return {value, exponential(std::log(-std::expm1(log_p))).scale * std::abs(target)};
  }
  return {p.value * mass.value() - target, p.scale * mass.scale() + std::abs(target)};
}

Expected reference(const trueattn_softmax_arguments& a, const Arrays& arrays) {
  const Values x = arrays.at("x").values();
  const Values d_y = arrays.at("d_y").values();
  const bool log = (a.flags & TRUEATTN_SOFTMAX_LOG) != 0;
  std::vector<Exact> y(x.size());
  std::vector<Exact> d_x(x.size());
  for (const Row& row : rows_of(arrays.at("x").shape, a.axes)) {
    if (row.empty()) continue;
    const Values log_p = log_softmax(x, row, (a.flags & TRUEATTN_SOFTMAX_SHARE_INFINITY) != 0);
    Sum sum;
    for (size_t j = 0; j < row.size(); ++j) {
      const Exact p = exponential(log_p[j]);
      sum.add(log ? -d_y[row[j]] : p.value * d_y[row[j]],
              log ? 0 : p.scale * std::abs(d_y[row[j]]));
    }
    for (size_t j = 0; j < row.size(); ++j) {
      const size_t i = row[j];
      const Exact p = exponential(log_p[j]);
      const double near_zero = log_p[j] > -1 ? exponential(std::log(-log_p[j])).scale : 0;
      y[i] = log ? Exact{log_p[j], std::max(-log_p[j], near_zero)} : p;
      d_x[i] =
          log ? logit_gradient(log_p[j], sum, -d_y[i])
              : Exact{p.value * (d_y[i] - sum.value()), p.scale * (std::abs(d_y[i]) + sum.scale())};
    }
  }
  return {{"y", y}, {"d_x", d_x}};
}

Expected reference(const trueattn_cross_entropy_arguments& a, const Arrays& arrays) {
  const Shape& shape = arrays.at("logits").shape;
  const std::vector<Row> rows = rows_of(shape, a.axes);
  const size_t classes = count_of(select_axes(shape, a.axes));
  const Values x = arrays.at("logits").values();
  const Values weights = values_or(arrays, "class_weights", classes, 1);
  const Values indices = values_or(arrays, "indices", 0, 0);
  const Values d_loss = arrays.at("d_loss").values();
  Values targets = values_or(arrays, "targets", x.size(), 0);
  const auto is_ignored = [&](size_t r) {
    return a.flags == TRUEATTN_HAS_IGNORE_INDEX &&
           indices[r] == static_cast<double>(a.ignore_index);
  };
  Sum shares;
  for (size_t r = 0; r < rows.size(); ++r) {
    if (indices.empty()) shares.add(1);
    if (indices.empty() || is_ignored(r)) continue;
    const size_t column = static_cast<int64_t>(indices[r]) - a.first_index;
    targets[rows[r][column]] = 1;
    shares.add(weights[column]);
  }
  const bool reduces = a.reduction != TRUEATTN_REDUCE_NONE;
  const double divisor = a.reduction == TRUEATTN_REDUCE_MEAN ? shares.value() : 1;
  const double kept = 1 - a.label_smoothing;
  std::vector<Sum> losses(reduces ? 1 : rows.size());
  Expected expected{{"d_logits", std::vector<Exact>(x.size())},
                    {"d_targets", std::vector<Exact>(x.size())}};
  for (size_t r = 0; r < rows.size(); ++r) {
    if (is_ignored(r)) continue;
    const Values log_p = log_softmax(x, rows[r], false);
    const double factor = d_loss[reduces ? 0 : r] / divisor;
    Sum mass;
    for (size_t j = 0; j < classes; ++j) {
      double& target = targets[rows[r][j]];
      target = (target * kept + a.label_smoothing / static_cast<double>(classes)) * weights[j];
      mass.add(target);
      if (target != 0) losses[reduces ? 0 : r].add(-target * log_p[j]);
    }
    for (size_t j = 0; j < classes; ++j) {
      const size_t i = rows[r][j];
      const Exact gradient = logit_gradient(log_p[j], mass, targets[i]);
      expected["d_logits"][i] = {gradient.value * factor, gradient.scale * std::abs(factor)};
      const double d_target = -log_p[j] * weights[j] * kept * factor;
      expected["d_targets"][i] = {d_target, 2 * std::abs(d_target)};
    }
  }
  expected["loss"] = {};
  for (const Sum& loss : losses) expected["loss"].push_back(loss.over(divisor));
  return expected;
}

// The value and the slope.
std::pair<Exact, Exact> activate(const trueattn_activation_arguments& a, double x) {
  const auto logistic = [](double z) {
    return z < 0 ? std::exp(z) / (1 + std::exp(z)) : 1 / (1 + std::exp(-z));
  };
  const auto plain = [](double value) { return Exact{value, std::abs(value)}; };
  // `exponent` is that of the gate's tail.
  const auto gated = [&](double gate, double slope, double exponent) {
    const double tail = 1 + (x < 0 && gate > 0 ? std::abs(exponent) : 0);
    const double value = gate == 0 ? 0 : x * gate;
    const double bend = slope == 0 ? 0 : x * slope;
    return std::pair(Exact{value, std::abs(value) * tail},
                     Exact{gate + bend, (gate + std::abs(bend)) * tail});
  };
  const double root = std::sqrt(8 / std::numbers::pi);
  const double cubic = root * (x + 0.044715 * x * x * x);
  const double cubic_slope = logistic(cubic) * logistic(-cubic);
  switch (a.kind) {
    case TRUEATTN_RELU:
      return {{x <= 0 ? 0 : x}, {x <= 0 ? 0.0 : 1.0}};
    case TRUEATTN_SIGMOID:
      return {plain(logistic(x)), plain(logistic(x) * logistic(-x))};
    case TRUEATTN_TANH:
      return {plain(std::tanh(x)), plain(4 * logistic(2 * x) * logistic(-2 * x))};
    case TRUEATTN_ELU:
      return {plain(x > 0 ? x : a.alpha * std::expm1(x)), plain(x > 0 ? 1 : a.alpha * std::exp(x))};
    case TRUEATTN_SILU:
      return gated(logistic(x), logistic(x) * logistic(-x), 0);
    case TRUEATTN_GELU:
      return gated(std::erfc(-x / std::numbers::sqrt2) / 2,
                   std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi), x * x / 2);
    default:
      return gated(logistic(cubic),
                   cubic_slope == 0 ? 0 : cubic_slope * root * (1 + 3 * 0.044715 * x * x), cubic);
  }
}

Expected reference(const trueattn_activation_arguments& a, const Arrays& arrays) {
  const Values x = arrays.at("x").values();
  const Values d_y = arrays.at("d_y").values();
  Expected expected{{"y", {}}, {"d_x", {}}};
  for (size_t i = 0; i < x.size(); ++i) {
    const auto [value, slope] = activate(a, x[i]);
    expected["y"].push_back(value);
    expected["d_x"].push_back({slope.value * d_y[i], slope.scale * std::abs(d_y[i])});
  }
  return expected;
}

struct Window {
  Row places;
  double padded_count = 0;
};

Window window_at(const trueattn_pool_arguments& a, const Shape& shape, const Shape& output) {
  const size_t first = shape.size() - a.rank;
  Window window;
  for_each_index(Shape(a.window, a.window + a.rank), [&](const Shape& tap) {
    Shape index = output;
    bool inside = true;
    bool within_padding = true;
    for (size_t k = 0; k < tap.size(); ++k) {
      int64_t& at = index[first + k];
      at = at * (a.stride[k] != 0 ? a.stride[k] : a.window[k]) - a.padding_before[k] +
           tap[k] * std::max<int64_t>(a.dilation[k], 1);
      inside = inside && at >= 0 && at < shape[first + k];
      within_padding = within_padding && at < shape[first + k] + a.padding_after[k];
    }
    if (inside) window.places.push_back(flat_index(index, shape));
    window.padded_count += within_padding ? 1 : 0;
  });
  return window;
}

Expected reference(const trueattn_pool_arguments& a, const Arrays& arrays) {
  const Shape& shape = arrays.at("x").shape;
  const size_t plane = count_of(Shape(shape.end() - a.rank, shape.end()));
  const Values x = arrays.at("x").values();
  std::vector<Sum> d_x(x.size());
  Expected expected{{"y", {}}, {"d_x", {}}, {"indices", {}}};
  for_each_index(arrays.at("y").shape, [&](const Shape& output) {
    const auto [places, padded_count] = window_at(a, shape, output);
    const double d_y = arrays.at("d_y").get(output);
    if (a.kind == TRUEATTN_POOL_MEAN) {
      const bool excludes = (a.flags & TRUEATTN_POOL_EXCLUDE_PADDING) != 0;
      const double count =
          std::max(excludes ? static_cast<double>(places.size()) : padded_count, 1.0);
      const double divisor = a.divisor != 0 ? static_cast<double>(a.divisor) : count;
      Sum sum;
      for (const size_t i : places) sum.add(x[i]), d_x[i].add(d_y / divisor);
      expected["y"].push_back(sum.over(divisor));
      return;
    }
    const auto best = std::ranges::max_element(
        places, [&](size_t i, size_t j) { return !std::isnan(x[i]) && !(x[j] <= x[i]); });
    expected["y"].push_back({places.empty() ? -kInfinity : x[*best]});
    expected["indices"].push_back({places.empty() ? -1 : static_cast<double>(*best % plane)});
    if (!places.empty()) d_x[*best].add(d_y);
  });
  for (const Sum& sum : d_x) expected["d_x"].push_back(sum.over(1));
  return expected;
}

struct Moments {
  long double mean = 0, variance = 0;
};

Moments moments_of(const Values& x, const Row& row, bool centred) {
  const auto count = static_cast<long double>(row.size());
  Moments moments;
  // Summing distances from the first element keeps float64 rows with a large mean exact enough.
  for (const size_t i : row)
    moments.mean += centred ? x[i] - static_cast<long double>(x[row[0]]) : 0;
  if (centred && !row.empty()) moments.mean = moments.mean / count + x[row[0]];
  for (const size_t i : row)
    moments.variance += (x[i] - moments.mean) * (x[i] - moments.mean) / count;
  return moments;
}

void move_running_statistics(const trueattn_norm_arguments& a, const Arrays& arrays, size_t r,
                             const Moments& moments, double count, Expected& expected) {
  const auto move = [&](const char* name, long double to, double scale) {
    const double old = arrays.at(name).values()[r];
    const double value = count == 0 ? old : old + a.momentum * (static_cast<double>(to) - old);
    expected[name].push_back({value, std::abs(old) + std::abs(value) + scale});
  };
  move("running_mean", moments.mean, std::sqrt(static_cast<double>(moments.variance)));
  move("running_variance", moments.variance * count / (count - 1), 0);
}

Expected reference(const trueattn_norm_arguments& a, const Arrays& arrays) {
  const Shape& shape = arrays.at("x").shape;
  const bool batch = a.kind == TRUEATTN_NORM_BATCH;
  const bool fixed = a.flags == TRUEATTN_NORM_USE_RUNNING;
  const size_t parameters = count_of(select_axes(shape, batch ? ~a.axes : a.axes));
  const Values x = arrays.at("x").values();
  const Values d_y = arrays.at("d_y").values();
  const Values weight = values_or(arrays, "weight", parameters, 1);
  const Values bias = values_or(arrays, "bias", parameters, 0);
  std::vector<Sum> d_weight(parameters);
  std::vector<Sum> d_bias(parameters);
  Expected expected{{"y", std::vector<Exact>(x.size())},
                    {"d_x", std::vector<Exact>(x.size())},
                    {"d_weight", {}},
                    {"d_bias", {}}};
  const std::vector<Row> rows = rows_of(shape, a.axes);
  for (size_t r = 0; r < rows.size(); ++r) {
    const Row& row = rows[r];
    const auto count = static_cast<double>(row.size());
    const Moments moments = fixed ? Moments{arrays.at("running_mean").values()[r],
                                            arrays.at("running_variance").values()[r]}
                                  : moments_of(x, row, a.kind != TRUEATTN_NORM_RMS);
    if (!fixed && arrays.contains("running_mean"))
      move_running_statistics(a, arrays, r, moments, count, expected);
    const auto inverse = static_cast<double>(1 / std::sqrt(moments.variance + a.epsilon));
    const auto standard = [&](size_t i) {
      return static_cast<double>(x[i] - moments.mean) * inverse;
    };
    Sum plain;
    Sum sloped;
    for (size_t j = 0; j < row.size(); ++j) {
      const size_t i = row[j];
      const size_t k = batch ? r : j;
      expected["y"][i] = {standard(i) * weight[k] + bias[k],
                          (1 + std::abs(standard(i))) * std::abs(weight[k]) + std::abs(bias[k])};
      d_weight[k].add(d_y[i] * standard(i), std::abs(d_y[i]));
      d_bias[k].add(d_y[i]);
      if (!fixed && a.kind != TRUEATTN_NORM_RMS) plain.add(d_y[i] * weight[k] / count);
      if (!fixed) sloped.add(d_y[i] * weight[k] * standard(i) / count);
    }
    for (size_t j = 0; j < row.size(); ++j) {
      const size_t i = row[j];
      const double gradient = d_y[i] * weight[batch ? r : j];
      expected["d_x"][i] = {
          (gradient - plain.value() - standard(i) * sloped.value()) * inverse,
          (std::abs(gradient) + plain.scale() + (1 + std::abs(standard(i))) * sloped.scale()) *
              inverse};
    }
  }
  for (const Sum& sum : d_weight) expected["d_weight"].push_back(sum.over(1));
  for (const Sum& sum : d_bias) expected["d_bias"].push_back(sum.over(1));
  return expected;
}

std::vector<Exact> exact_values(const std::vector<Sum>& sums) {
  std::vector<Exact> values(sums.size());
  std::ranges::transform(sums, values.begin(), [](const Sum& sum) { return sum.over(1); });
  return values;
}

Expected reference(const trueattn_linear_arguments& /*a*/, const Arrays& arrays) {
  const auto outputs = static_cast<size_t>(arrays.at("weight").shape[0]);
  const auto inputs = static_cast<size_t>(arrays.at("weight").shape[1]);
  const Values x = arrays.at("x").values();
  const Values weight = arrays.at("weight").values();
  const Values bias = values_or(arrays, "bias", outputs, 0);
  const Values d_y = arrays.at("d_y").values();
  std::vector<Sum> y(d_y.size());
  std::vector<Sum> d_x(x.size());
  std::vector<Sum> d_weight(weight.size());
  std::vector<Sum> d_bias(bias.size());
  for (size_t i = 0; i < y.size(); ++i) {
    y[i].add(bias[i % bias.size()]);
    d_bias[i % bias.size()].add(d_y[i]);
    for (size_t k = 0; k < inputs; ++k) {
      const size_t in_x = i / outputs * inputs + k;
      const size_t in_weight = i % outputs * inputs + k;
      y[i].add(x[in_x] * weight[in_weight]);
      d_x[in_x].add(d_y[i] * weight[in_weight]);
      d_weight[in_weight].add(d_y[i] * x[in_x]);
    }
  }
  return {{"y", exact_values(y)},
          {"d_x", exact_values(d_x)},
          {"d_weight", exact_values(d_weight)},
          {"d_bias", exact_values(d_bias)}};
}

}  // namespace

Expected reference(const LayerCase& layer) {
  return std::visit([&](const auto& options) { return reference(options, layer.arrays); },
                    layer.options);
}

}  // namespace trueattn::testing
