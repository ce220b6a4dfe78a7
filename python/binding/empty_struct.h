#pragma once

namespace trueattn {

// A struct of the C ABI with every field at its default.
template <class Struct>
Struct empty_struct() {
  Struct result{};
  result.struct_size = sizeof(Struct);
  return result;
}

}  // namespace trueattn
