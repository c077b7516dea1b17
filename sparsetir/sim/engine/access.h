// The one gate that every load, store and atomic passes before it happens.
#pragma once

#include "../include/abi.h"

namespace sim {

// Returns only if the access is sound. `alignment` is a power of two that divides `size`.
void check_access(Size address, Size size, Size alignment, Access access);

// Finishes the check of the running thread's last read. Due before the thread meets any other.
void settle_last_read();
void forget_last_read();

}  // namespace sim
