#include "cuda/runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "base/error.h"

namespace trueattn::cuda {

SharedLibrary::SharedLibrary(const std::string& name)
    : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread.
  if (handle_ == nullptr) fail(TRUEATTN_UNAVAILABLE, dlerror());
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

SharedLibrary::Symbol SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(TRUEATTN_UNAVAILABLE, path(), " has no function ", name);
  return {address};
}

}  // namespace trueattn::cuda
