#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/functions.h"
#include "support/sequences.h"
#include "support/tangents.h"

namespace trueattn::testing {
namespace {

using Row = std::vector<double>;

std::array<uint32_t, 4> philox_words(uint64_t seed, int64_t index, int64_t head, int64_t batch) {
  std::array<uint32_t, 4> x = {static_cast<uint32_t>(index), static_cast<uint32_t>(head),
                               static_cast<uint32_t>(batch), 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t even = 0xD2511F53ULL * x[0];
    const uint64_t odd = 0xCD9E8D57ULL * x[2];
    x = {static_cast<uint32_t>((odd >> 32) ^ x[1] ^ (seed + round * 0x9E3779B9ULL)),
         static_cast<uint32_t>(odd),
         static_cast<uint32_t>((even >> 32) ^ x[3] ^ ((seed >> 32) + round * 0xBB67AE85ULL)),
         static_cast<uint32_t>(even)};
  }
  return x;
}

// A result that terms are added to, at an index that broadcasts to its shape.
class Sum {
 public:
  Sum() = default;
  Sum(const Shape& shape, Exact& exact) : layout_(DType::kBool, shape), exact_(&exact) {
    exact.values = exact.squares = Row(layout_.size());
  }

  int64_t place(const Shape& index) const { return layout_.place(index); }

  void add(int64_t place, double term, double square) {
    if (exact_ == nullptr) return;
    exact_->values[place] += term;
    exact_->squares[place] += square;
  }

  void add_scaled(int64_t place, double factor, double factor_square, const Row& row) {
    for (const double x : row) add(place++, factor * x, factor_square * x * x);
  }

 private:
  Array layout_;
  Exact* exact_ = nullptr;
};

// What one query makes of one visible key.
struct Pair {
  int64_t key;
  double distance, logit, cap_slope, keep;
  FunctionValues function;
  double weight = 0, d_weight = 0, d_weight_square = 0;
};

class Formula {
 public:
  explicit Formula(const Case& c) : c_(c) {
    std::map<std::string, Shape> shapes = c.gradients;
    shapes["out"] = c.batch() + Shape{c.q_len(), c.heads(), c.v_dim()};
    shapes["lse"] = c.batch() + Shape{c.heads(), c.q_len()};
    for (const auto& [name, shape] : shapes) sums_[name] = Sum(shape, results_[name]);
  }

  Reference evaluate() {
    for_each_index(c_.batch(), [&](const Shape& b) {
      b_ = b;
      scale_ = option("scales", {}, c_.scale.value_or(1 / std::sqrt(c_.dim())));
      for (head_ = 0; head_ < c_.heads(); ++head_) attend_head();
      ++entry_;
    });
    return results_;
  }

 private:
  double option(const char* name, const Shape& inner, double absent) const {
    const Array* array = c_.find(name);
    return array == nullptr ? absent : array->get(b_ + inner);
  }

  // One row of an array whose last axis is the keys.
  Row along_keys(const char* name, const Shape& inner, double absent) const {
    const Array* array = c_.find(name);
    Row row(c_.kv_len(), absent);
    Shape index = b_ + inner + Shape{0};
    for (; array != nullptr && index.back() < c_.kv_len(); ++index.back())
      row[index.back()] = array->get(index);
    return row;
  }

  Row token(const char* name, int64_t position, int64_t head) const {
    const Array& array = c_[name];
    Row row(array.shape.back());
    Shape index = b_ + Shape{position, head, 0};
    for (double& x : row) {
      x = array.get(index);
      ++index.back();
    }
    return row;
  }

  std::array<uint32_t, 4> words(int64_t index) const {
    return philox_words(c_.seed, index, c_.dropout_origin[1] + head_,
                        c_.dropout_origin[0] + entry_);
  }

  void attend_head() {
    kv_head_ = head_ / (c_.heads() / c_.kv_heads());
    keys_.clear();
    values_.clear();
    key_words_.clear();
    const double kv_length = option("kv_lengths", {}, HUGE_VAL);
    for (int64_t j = 0; j < c_.kv_len() && static_cast<double>(j) < kv_length; ++j) {
      keys_.push_back(token("k", j, kv_head_));
      values_.push_back(token("v", j, kv_head_));
      key_words_.push_back(words(c_.dropout_origin[3] + j));
    }
    for (int64_t i = 0; i < c_.q_len(); ++i) attend_query(i);
  }

  std::vector<Pair> visible_pairs(int64_t i, const Row& q) const {
    std::vector<Pair> pairs;
    if (static_cast<double>(i) >= option("q_lengths", {}, HUGE_VAL)) return pairs;
    const double offset = option("q_offsets", {}, static_cast<double>(c_.q_offset.value_or(0)));
    const double position = option("q_positions", {i}, offset + static_cast<double>(i));
    const double slope = option("alibi_slopes", {head_}, 0);
    const double segment = option("q_segment_ids", {i}, 0);
    const Row segments = along_keys("kv_segment_ids", {}, 0);
    const Row bias = along_keys("bias", {head_, i}, 0);
    const Row mask = along_keys("mask", {head_, i}, 1);
    const auto query_words = words(c_.dropout_origin[2] + i);
    for (int64_t j = 0; j < std::ssize(keys_); ++j) {
      const double behind = position - static_cast<double>(j);
      if (mask[j] == 0 || segments[j] != segment || (c_.causal && behind < 0) ||
          bias[j] == -HUGE_VAL)
        continue;
      if (c_.window_left && behind > static_cast<double>(*c_.window_left)) continue;
      if (c_.window_right && -behind > static_cast<double>(*c_.window_right)) continue;
      double logit = scale_ * std::inner_product(q.begin(), q.end(), keys_[j].begin(), 0.0);
      const double squashed = c_.softcap ? std::tanh(logit / *c_.softcap) : 0;
      if (c_.softcap) logit = *c_.softcap * squashed;
      const uint32_t draw = query_words[0] * key_words_[j][2] + query_words[1] * key_words_[j][3];
      const bool kept = draw >= std::floor(c_.dropout * 0x1p32);
      FunctionValues function =
          evaluate_functions(c_, b_, entry_, head_, static_cast<int64_t>(position), j,
                             logit + bias[j] - slope * std::abs(behind));
      if (!function.is_visible) continue;
      pairs.push_back({j, std::abs(behind), function.logit, 1 - squashed * squashed,
                       kept ? 1 / (1 - c_.dropout) : 0, std::move(function)});
    }
    return pairs;
  }

  void attend_query(int64_t i) {
    const Row q = token("q", i, head_);
    std::vector<Pair> pairs = visible_pairs(i, q);
    const double sink = option("sinks", {head_}, -HUGE_VAL);
    double top = sink;
    for (const Pair& pair : pairs) top = std::max(top, pair.logit);
    const double shift = top == -HUGE_VAL ? 0 : top;
    double total = std::exp(sink - shift);
    for (const Pair& pair : pairs) total += std::exp(pair.logit - shift);
    Sum& lse = sums_["lse"];
    lse.add(lse.place(b_ + Shape{head_, i}), shift + std::log(total), 0);
    if (total == 0) return;

    Sum& out = sums_["out"];
    const int64_t place = out.place(b_ + Shape{i, head_, 0});
    for (Pair& pair : pairs) {
      pair.weight = std::exp(pair.logit - shift) / total;
      out.add_scaled(place, pair.weight * pair.keep, std::pow(pair.weight * pair.keep, 2),
                     values_[pair.key]);
    }
    if (!c_.gradients.empty()) differentiate(i, q, pairs, std::exp(sink - shift) / total);
  }

  void differentiate(int64_t i, const Row& q, std::vector<Pair>& pairs, double sink_weight) {
    const Row d_out = token("d_out", i, head_);
    double mean = -option("d_lse", {head_, i}, 0);
    double mean_square = mean * mean;
    for (Pair& pair : pairs) {
      for (size_t e = 0; e < d_out.size(); ++e) {
        const double term = pair.keep * d_out[e] * values_[pair.key][e];
        pair.d_weight += term;
        pair.d_weight_square += term * term;
      }
      mean += pair.weight * pair.d_weight;
      mean_square += pair.weight * pair.weight * pair.d_weight_square;
    }
    Sum& d_q = sums_["d_q"];
    Sum& d_k = sums_["d_k"];
    Sum& d_v = sums_["d_v"];
    Sum& d_bias = sums_["d_bias"];
    Sum& d_tables = sums_["d_real_tables"];
    Sum& d_slopes = sums_["d_alibi_slopes"];
    Sum& d_sinks = sums_["d_sinks"];
    d_sinks.add(d_sinks.place(b_ + Shape{head_}), -sink_weight * mean,
                sink_weight * sink_weight * mean_square);
    const int64_t query_place = d_q.place(b_ + Shape{i, head_, 0});
    Shape key_index = b_ + Shape{0, kv_head_, 0};
    Shape score_index = b_ + Shape{head_, i, 0};
    for (const Pair& pair : pairs) {
      key_index.end()[-3] = score_index.back() = pair.key;
      const double d_logit = pair.weight * (pair.d_weight - mean);
      const double square = pair.weight * pair.weight * (pair.d_weight_square + mean_square);
      for (const auto& [element, slope] : pair.function.by_element)
        d_tables.add(d_tables.place(b_ + Shape{element}), d_logit * slope, square * slope * slope);
      const double d_score = d_logit * pair.function.slope;
      const double d_dot = d_score * pair.cap_slope * scale_;
      d_bias.add(d_bias.place(score_index), d_score, square);
      d_slopes.add(d_slopes.place(b_ + Shape{head_}), -d_score * pair.distance,
                   square * pair.distance * pair.distance);
      d_q.add_scaled(query_place, d_dot, square * scale_ * scale_, keys_[pair.key]);
      d_k.add_scaled(d_k.place(key_index), d_dot, square * scale_ * scale_, q);
      d_v.add_scaled(d_v.place(key_index), pair.weight * pair.keep,
                     std::pow(pair.weight * pair.keep, 2), d_out);
    }
  }

  const Case& c_;
  double scale_ = 1;
  Reference results_;
  std::map<std::string, Sum> sums_;

  Shape b_;
  int64_t entry_ = 0, head_ = 0, kv_head_ = 0;
  std::vector<Row> keys_, values_;
  std::vector<std::array<uint32_t, 4>> key_words_;
};

}  // namespace

Reference reference(const Case& problem) {
  Reference results = problem.padded ? laid_out_like(problem, Formula(*problem.padded).evaluate())
                                     : Formula(problem).evaluate();
  if (!problem.directions.empty()) add_reference_tangents(problem, results);
  return results;
}

}  // namespace trueattn::testing
