#pragma once

#include <cstddef>

namespace trueattn::cpu {

// Asks the system to back the whole 2 MiB pages within memory that is about to be written in full.
// Frameworks hand over fresh memory on every call, and faulting it in 4 KiB at a time can cost a
// sixth of a training step. It is a hint that changes no contents.
void advise_huge_pages(void* data, size_t bytes);

}  // namespace trueattn::cpu
