#include "fault.h"

#include <cstdarg>
#include <cstdio>
#include <utility>

#include "fiber.h"

namespace sim {
namespace {

Context catcher;
void (*guarded_body)();
std::string caught_message;

[[noreturn]] void return_to_catcher() {
  Context abandoned;
  sim_switch_context(&abandoned, catcher);
  __builtin_unreachable();
}

}  // namespace

std::string format(const char* pattern, ...) {
  char text[2048];
  va_list args;
  va_start(args, pattern);
  vsnprintf(text, sizeof text, pattern, args);
  va_end(args);
  return text;
}

std::string catch_fault(void (*body)()) {
  if (!Fiber::reserve_stacks()) return "the simulator has no memory for its threads' stacks";
  guarded_body = body;
  sim_switch_context(&catcher, Fiber::start(Fiber::kLauncher, [] {
    guarded_body();
    return_to_catcher();
  }));
  return std::exchange(caught_message, {});
}

void fail(std::string message) {
  caught_message = std::move(message);
  return_to_catcher();
}

}  // namespace sim
