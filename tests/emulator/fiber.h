// A call stack that can be suspended and resumed.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <memory>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace emulator {

class Fiber {
 public:
  // Represents the caller's own stack.
  Fiber() = default;

  // Will start at `entry`, which must end by calling `exit_to`.
  explicit Fiber(void (*entry)())
      : stack_(new char[kStackBytes]), bottom_(stack_.get()), size_(kStackBytes), entry_(entry) {}

  // swapcontext makes a system call on every switch, so ucontext only starts a fiber.
  [[gnu::noinline, gnu::no_sanitize_address]] void switch_to(Fiber& next) {
    if (__builtin_setjmp(registers_) == 0) jump_to(next, &fake_stack_);
    finish_switch();
  }
  void exit_to(Fiber& next) { jump_to(next, nullptr); }

 private:
  static constexpr std::size_t kStackBytes = 64 << 10;

  [[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Fiber& next,
                                                           [[maybe_unused]] void** fake_stack) {
    previous_ = this;
    current_ = &next;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(fake_stack, next.bottom_, next.size_);
#endif
    if (!next.entry_) __builtin_longjmp(next.registers_, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = current_->stack_.get();
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, start, 0);
    setcontext(&context);
  }

  static void start() {
    current_->finish_switch();
    std::exchange(current_->entry_, nullptr)();
  }

  void finish_switch() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->size_);
#endif
  }

  static inline Fiber *previous_, *current_;

  std::unique_ptr<char[]> stack_;
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
  void (*entry_)() = nullptr;  // null once started
  void* registers_[5] = {};
  void* fake_stack_ = nullptr;
};

}  // namespace emulator
