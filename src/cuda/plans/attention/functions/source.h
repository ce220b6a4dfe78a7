// Writes a plan's programs as the members of a kernel's Settings, over attention/functions.cuh.
#pragma once

#include <string>

#include "functions/plan.h"

namespace trueattn::cuda {

struct FunctionSource {
  // What the source leaves open. Some words are the places of arrays, which are not yet known.
  struct Word {
    enum class Meaning { kNumber, kArray, kGradient } meaning;
    u64 value;  // The number's bits, or the array.
  };

  std::string of_pairs;  // mask, score and slope, and in a tangent pass higher.
  std::string
      of_helpers;  // Those, stage and share. The score's shares come first, then the stages'.
  std::vector<Word> words;
};

FunctionSource write_source(const Problem& p, std::span<const Tangents> directions,
                            const functions::Plan& plan);

}  // namespace trueattn::cuda
