// Kernel launches, with the limits of sm_80.
#pragma once

#include "../include/abi.h"

namespace sim {

// Sets the kernels that the next run may launch.
void use_kernels(const Kernel* table);

}  // namespace sim
