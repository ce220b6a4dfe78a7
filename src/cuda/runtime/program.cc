#include "cuda/runtime/program.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace trueattn::cuda {

Program with_headers(std::string source, std::span<const EmbeddedFile> files) {
  constexpr std::string_view kDirective = "#include \"";
  Program program{std::move(source), {}};
  std::vector<std::string_view> unread = {program.source};
  while (!unread.empty()) {
    std::string_view text = unread.back();
    unread.pop_back();
    for (size_t at = text.find(kDirective); at != std::string_view::npos;
         at = text.find(kDirective)) {
      text.remove_prefix(at + kDirective.size());
      const std::string_view name = text.substr(0, text.find('"'));
      const auto file = std::find_if(files.begin(), files.end(),
                                     [&](const EmbeddedFile& f) { return name == f.name; });
      // The compiler reports a header that is missing.
      if (file != files.end() && program.headers.emplace(name, file->text).second) {
        unread.emplace_back(file->text);
      }
    }
  }
  return program;
}

}  // namespace trueattn::cuda
