// The signals that end a run: a trapped division, and Ctrl-C.
#pragma once

#include <atomic>

namespace sim {

inline std::atomic<bool> interrupted;

void catch_signals();
void release_signals();

}  // namespace sim
