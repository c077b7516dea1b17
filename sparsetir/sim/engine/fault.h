// Ending a run with a message.
#pragma once

#include <string>

namespace sim {

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));

// Calls `body` on the launcher's stack, and returns the fault that ended it, if one did.
std::string catch_fault(void (*body)());

// Abandons every fiber without unwinding it, so none may own anything but this message.
[[noreturn]] void fail(std::string message);

}  // namespace sim
