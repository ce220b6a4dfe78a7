// A seed's mask must never change, so its words are pinned.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "support/array.h"

namespace trueattn::testing {
namespace {

// The four words of each token of each entry, for one head.
std::vector<double> words(trueattn_dropout_arguments arguments, const Shape& batch,
                          int64_t tokens) {
  Array all(DType::kUInt32, batch + Shape{1, tokens, 4});
  const Shape half = batch + Shape{1, tokens, 2};
  trueattn_tensor q_words = all.view(all.storage.data());
  q_words.shape = half.data();
  trueattn_tensor kv_words = q_words;
  kv_words.byte_offset = 8;
  arguments.struct_size = sizeof arguments;
  arguments.q_words = &q_words;
  arguments.kv_words = &kv_words;
  EXPECT_EQ(trueattn_dropout_words(&arguments, nullptr), TRUEATTN_OK) << trueattn_last_error();
  return all.values();
}

TEST(DropoutWords, ArePhiloxsPublishedAnswerForZeros) {
  EXPECT_THAT(words({}, {}, 1),
              ::testing::ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
}

TEST(DropoutWords, MappedSeedsGiveWhatALoopGives) {
  Array seeds = array_of(DType::kUInt32, {2, 1, 2}, {0xffffffff, 5, 7, 0x80000000});
  const trueattn_tensor tensor = seeds.view(seeds.storage.data());
  trueattn_dropout_arguments mapped{};
  mapped.seeds = &tensor;
  mapped.mapped_axes = 1;
  std::vector<double> looped;
  for (const uint64_t seed : {uint64_t{0xffffffff00000005}, uint64_t{0x780000000}}) {
    trueattn_dropout_arguments one{};
    one.seed = seed;
    for (const double word : words(one, {3}, 2)) looped.push_back(word);
  }
  EXPECT_EQ(words(mapped, {2, 3}, 2), looped);
}

}  // namespace
}  // namespace trueattn::testing
