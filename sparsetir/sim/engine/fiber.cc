#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>

// swapcontext makes a system call at every switch, which would cost more than most threads do.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl sim_switch_context
  .hidden sim_switch_context
  .type sim_switch_context, @function
sim_switch_context:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
// Six registers, the address to resume at, and the slot of the entry's own return address.
constexpr int kFrameWords = 8, kResumeWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .balign 4
  .globl sim_switch_context
  .hidden sim_switch_context
  .type sim_switch_context, %function
  .macro each_register_pair op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
sim_switch_context:
  sub sp, sp, 160
  each_register_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_register_pair ldp
  add sp, sp, 160
  ret
  .popsection
)");
constexpr int kFrameWords = 20, kResumeWord = 11;
#else
#error "the CUDA simulator needs an x86-64 or aarch64 processor"
#endif

namespace sim {

bool Fiber::reserve_stacks() {
  if (stacks_) return true;
  void* stacks = mmap(nullptr, kCount * kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return false;
  madvise(stacks, kCount * kStackBytes, MADV_NOHUGEPAGE);
  stacks_ = reinterpret_cast<uintptr_t>(stacks);
  return true;
}

Context Fiber::start(int stack, void (*entry)()) {
  uintptr_t* frame = reinterpret_cast<uintptr_t*>(bottom(stack + 1)) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kResumeWord] = reinterpret_cast<uintptr_t>(entry);
  return frame;
}

}  // namespace sim
