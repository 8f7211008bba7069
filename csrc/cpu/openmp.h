// The kernels run on the threads of torch's own OpenMP runtime, which is looked up at run time. A
// second runtime would create a second thread pool, and the two pools would contend for the cores.
// So the build needs neither omp.h nor -fopenmp, and is the same for every compiler.
#pragma once

namespace lite::openmp {

// Uses the OpenMP runtime that the already loaded `library` links, and returns whether it has one.
// Without one, everything runs on the calling thread.
bool use_runtime_of(const char* library);

// Calls callback(context, thread, team_size) on each thread of a team of at most `threads`.
using Callback = void (*)(const void* context, int thread, int team_size);
void run_team(int threads, Callback callback, const void* context);

}  // namespace lite::openmp
