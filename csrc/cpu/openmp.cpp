#include "cpu/openmp.h"

#include <dlfcn.h>

namespace lite::openmp {
namespace {

// GOMP_parallel is what GCC compiles `omp parallel` to. LLVM's and Intel's runtimes export it too.
struct Runtime {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*get_thread_index)();
  int (*get_team_size)();
};
Runtime runtime = {};

template <class Function>
bool find_symbol(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

bool use_runtime_of(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  Runtime found;
  if (!(handle && find_symbol(handle, "GOMP_parallel", found.parallel) &&
        find_symbol(handle, "omp_get_thread_num", found.get_thread_index) &&
        find_symbol(handle, "omp_get_num_threads", found.get_team_size))) {
    return false;
  }
  runtime = found;
  return true;
}

void run_team(int threads, Callback callback, const void* context) {
  if (!runtime.parallel) return callback(context, 0, 1);
  struct Job {
    Callback callback;
    const void* context;
  } job = {callback, context};
  const auto body = [](void* data) {
    const Job& shared = *static_cast<Job*>(data);
    shared.callback(shared.context, runtime.get_thread_index(), runtime.get_team_size());
  };
  runtime.parallel(body, &job, threads, 0);
}

}  // namespace lite::openmp
