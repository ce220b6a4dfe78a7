// A library that is opened at run time and never closed.
#pragma once

#include <string>

namespace trueattn::cuda {

class SharedLibrary {
 public:
  // Throws TRUEATTN_UNAVAILABLE with the loader's reason.
  explicit SharedLibrary(const std::string& name);

  // Where the loader found it.
  std::string path() const;

  // Converts to any function pointer.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  // Throws TRUEATTN_UNAVAILABLE if there is none.
  Symbol symbol(const char* name) const;

 private:
  void* handle_;
};

}  // namespace trueattn::cuda
