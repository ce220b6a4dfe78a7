#include "support/sequences.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace trueattn::testing {
namespace {

// An array with a whole token axis, and how many others come before and after that, batch aside.
struct TokenArray {
  const char* name;
  int before, after;
};

const std::vector<TokenArray> kByQuery = {
    {"q", 0, 2},     {"d_out", 0, 2}, {"out", 0, 2},         {"d_q", 0, 2},
    {"d_lse", 1, 0}, {"lse", 1, 0},   {"q_positions", 0, 0}, {"q_segment_ids", 0, 0}};
const std::vector<TokenArray> kByKey = {
    {"k", 0, 2}, {"v", 0, 2}, {"d_k", 0, 2}, {"d_v", 0, 2}, {"kv_segment_ids", 0, 0}};

Shape head(const Shape& shape, size_t count) { return {shape.begin(), shape.begin() + count}; }
Shape tail(const Shape& shape, size_t count) { return {shape.end() - count, shape.end()}; }
Shape packs_of(const Case& padded) { return head(padded.batch(), padded.batch().size() - 1); }

int64_t length_of(const Case& problem, const char* name, const Shape& b, int64_t axis) {
  const Array* lengths = problem.find(name);
  return lengths == nullptr ? axis : std::clamp<int64_t>(lengths->get_integer(b), 0, axis);
}

// The shape of an array in which the batch's last axis has gone into the token axis.
Shape packed_shape(const TokenArray& kind, const Shape& padded, const Shape& packs,
                   int64_t tokens) {
  Shape inner = tail(padded, kind.before + 1 + kind.after);
  inner[kind.before] = tokens;
  return packs + inner;
}

// Calls visit(index when packed, index when padded) for each element that a sequence holds.
void for_each_packed(const TokenArray& kind, const Shape& shape, const Array& starts,
                     const std::function<void(const Shape&, const Shape&)>& visit) {
  const size_t pack_axes = starts.shape.size() - 1;
  for_each_index(shape, [&](const Shape& index) {
    const Shape pack = head(index, pack_axes);
    Shape inner = tail(index, index.size() - pack_axes);
    for (int64_t n = 0; n + 1 < starts.shape.back(); ++n) {
      const int64_t first = starts.get_integer(pack + Shape{n});
      if (inner[kind.before] < first ||
          inner[kind.before] >= starts.get_integer(pack + Shape{n + 1}))
        continue;
      inner[kind.before] -= first;
      return visit(index, pack + Shape{n} + inner);
    }
  });
}

// Half of the time a sequence has padding of its own, and the lengths stay.
void pack_axis(Case& problem, const Case& padded, const std::string& side, int64_t axis,
               Random& random) {
  const std::string lengths = side + "_lengths";
  const Shape packs = packs_of(padded);
  const bool keeps_lengths = random.chance(0.5);
  if (!keeps_lengths) problem.arrays.erase(lengths);
  Array starts(random.chance(0.5) ? DType::kInt32 : DType::kInt64,
               packs + Shape{padded.batch().back() + 1});
  int64_t tokens = 0;
  for_each_index(packs, [&](const Shape& pack) {
    int64_t start = random.chance(0.2) ? 3 : 0;
    for (int64_t n = 0; n < starts.shape.back(); ++n) {
      starts.set_integer(pack + Shape{n}, start);
      if (n == padded.batch().back()) break;
      const int64_t length = length_of(padded, lengths.c_str(), pack + Shape{n}, axis);
      start += keeps_lengths ? random.integer(length, axis) : length;
    }
    tokens = std::max(tokens, start + (random.chance(0.5) ? 0 : 37));
  });
  problem.arrays[side + "_starts"] = starts;
  for (const TokenArray& kind : side == "q" ? kByQuery : kByKey) {
    const Array* from = padded.find(kind.name);
    if (from == nullptr) continue;
    Array to(from->type, packed_shape(kind, from->shape, packs, tokens), padded.result_layout);
    for_each_packed(kind, to.shape, starts,
                    [&](const Shape& at, const Shape& source) { to.set(at, from->get(source)); });
    const std::string gradient = std::string("d_") + kind.name;
    if (problem.gradients.contains(gradient)) problem.gradients[gradient] = to.shape;
    problem.arrays[kind.name] = std::move(to);
  }
}

// Gives an array `count` elements on the axis that is `from_end`, if it is not broadcast there.
void lengthen(Case& problem, const std::string& name, size_t from_end, int64_t old, int64_t count) {
  const auto lengthened = [&](Shape shape) {
    if (shape.size() >= from_end && shape.end()[-from_end] == old) shape.end()[-from_end] = count;
    return shape;
  };
  if (problem.find(name) == nullptr) return;
  const Array from = problem[name];
  Array to(from.type, lengthened(from.shape), problem.result_layout);
  problem.arrays[name] = to.fill([&](Shape index) {
    if (index.size() >= from_end) index.end()[-from_end] %= old;
    return from.get(index);
  });
  if (const auto found = problem.gradients.find("d_" + name); found != problem.gradients.end())
    found->second = lengthened(found->second);
}

// Makes S a whole number of pages, without changing what any query sees.
void fill_last_page(Case& problem, int64_t page_size) {
  const int64_t keys = problem.kv_len();
  const Case before = problem;
  problem.arrays["kv_lengths"] = Array(DType::kInt32, problem.batch()).fill([&](const Shape& b) {
    return static_cast<double>(length_of(before, "kv_lengths", b, keys));
  });
  if (!problem.find("q_offsets") && !problem.find("q_positions"))
    problem.q_offset = problem.q_offset.value_or(0);
  const int64_t slots = round_up(keys, page_size);
  for (const char* name : {"k", "v"}) {
    lengthen(problem, name, 3, keys, slots);
    problem.gradients.erase(std::string("d_") + name);
    for (auto& direction : problem.directions) std::erase(direction, name);
  }
  for (const char* name : {"bias", "mask", "kv_segment_ids"})
    lengthen(problem, name, 1, keys, slots);
}

void put_in_pages(Case& problem, const Case& padded, Random& random, int64_t page_size) {
  Array table(DType::kInt32, padded.batch() + Shape{padded.kv_len() / page_size},
              padded.result_layout);
  std::vector<int64_t> pages(table.size() + 1);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(random.bits()));
  for (const char* name : {"k", "v"}) {
    const Array& from = padded[name];
    Array pool(from.type, Shape{std::ssize(pages), page_size} + tail(from.shape, 2),
               padded.result_layout);
    size_t next = 0;
    for_each_index(table.shape, [&](const Shape& place) {
      const Shape b = head(place, place.size() - 1);
      const int64_t first = place.back() * page_size;
      const int64_t keys = std::min(padded["kv_lengths"].get_integer(b) - first, page_size);
      const int64_t page = pages[next++];
      table.set_integer(place, keys > 0 ? page : 1 << 30);
      for_each_index(Shape{std::max<int64_t>(keys, 0)} + tail(from.shape, 2), [&](const Shape& at) {
        pool.set(Shape{page} + at, from.get(b + Shape{first + at[0], at[1], at[2]}));
      });
    });
    problem.arrays[name] = std::move(pool);
  }
  problem.arrays["page_table"] = table;
}

}  // namespace

Case with_lengths(Case problem, const std::vector<double>& q_lengths,
                  const std::vector<double>& kv_lengths) {
  problem.with("q_lengths", array_of(DType::kInt32, problem.batch(), q_lengths));
  return problem.with("kv_lengths", array_of(DType::kInt32, problem.batch(), kv_lengths));
}

Case with_random_lengths(Case problem, Random& random) {
  for (const auto& [name, axis] :
       {std::pair{"q_lengths", problem.q_len()}, {"kv_lengths", problem.kv_len()}}) {
    if (problem.find(name) != nullptr) continue;
    problem.with(name, Array(DType::kInt32, problem.batch()).fill([&, most = axis](const Shape&) {
      return static_cast<double>(random.chance(0.3) ? most : random.integer(0, most));
    }));
  }
  return problem;
}

Case packed(Case problem, Random& random, int64_t page_size) {
  if (page_size > 0) fill_last_page(problem, page_size);
  for (const char* name : {"d_k", "d_v"}) {
    if (problem.gradients.contains(name))
      problem.gradients[name] = problem.batch() + tail(problem.gradients[name], 3);
  }
  // Only a bias's own shape tells T and S.
  if (problem.gradients.contains("d_bias")) problem.gradients["d_bias"] = problem["bias"].shape;
  Case padded = problem;
  if (!problem.find("q_offsets") && !problem.find("q_positions") &&
      (!problem.q_offset || random.chance(0.5))) {
    problem.q_offset = padded.q_offset = std::nullopt;
    padded.arrays["q_offsets"] = Array(DType::kInt32, problem.batch()).fill([&](const Shape& b) {
      return static_cast<double>(length_of(problem, "kv_lengths", b, problem.kv_len()) -
                                 length_of(problem, "q_lengths", b, problem.q_len()));
    });
  }
  pack_axis(problem, padded, "q", padded.q_len(), random);
  if (page_size > 0) {
    put_in_pages(problem, padded, random, page_size);
  } else {
    pack_axis(problem, padded, "kv", padded.kv_len(), random);
  }
  // Rows that no sequence holds send nothing to the sinks.
  if (padded.find("d_lse") != nullptr) {
    Array& d_lse = padded.arrays["d_lse"];
    d_lse.fill([](const Shape&) { return 0; });
    for_each_packed(
        {"d_lse", 1, 0}, problem["d_lse"].shape, problem["q_starts"],
        [&](const Shape& at, const Shape& to) { d_lse.set(to, problem["d_lse"].get(at)); });
  }
  problem.padded = std::make_shared<Case>(std::move(padded));
  return problem;
}

Case paged(Case problem, Random& random, int64_t page_size) {
  fill_last_page(problem, page_size);
  problem.padded = std::make_shared<Case>(problem);
  put_in_pages(problem, *problem.padded, random, page_size);
  return problem;
}

Reference laid_out_like(const Case& problem, Reference padded) {
  const Case& source = *problem.padded;
  std::map<std::string, Shape> shapes = source.gradients;
  shapes["out"] = source.batch() + Shape{source.q_len(), source.heads(), source.v_dim()};
  shapes["lse"] = source.batch() + Shape{source.heads(), source.q_len()};
  for (const bool by_query : {true, false}) {
    const Array* starts = problem.find(by_query ? "q_starts" : "kv_starts");
    for (const TokenArray& kind : by_query ? kByQuery : kByKey) {
      if (starts == nullptr || !padded.contains(kind.name)) continue;
      const Array from(DType::kBool, shapes.at(kind.name));
      const Array to(DType::kBool, packed_shape(kind, from.shape, packs_of(source),
                                                by_query ? problem.q_len() : problem.kv_len()));
      const Exact& exact = padded.at(kind.name);
      Exact result{std::vector(to.size(), kind.name == std::string("lse") ? -HUGE_VAL : 0.0),
                   std::vector(to.size(), 0.0)};
      for_each_packed(kind, to.shape, *starts, [&](const Shape& at, const Shape& place) {
        result.values[to.place(at)] = exact.values[from.place(place)];
        result.squares[to.place(at)] = exact.squares[from.place(place)];
      });
      padded[kind.name] = std::move(result);
    }
  }
  return padded;
}

}  // namespace trueattn::testing
