// The device's copies of the caller's regions. A page is copied in when it is first touched.
#pragma once

#include "memory.h"

namespace sim {

void mirror_regions(const Region* regions, Size count);
void copy_page_in(const Buffer& buffer, const Page& page);
// Hands the caller what the kernels wrote.
void copy_writes_out();

// The global buffer whose original holds this byte of the caller's memory, if any does.
const Buffer* mirror_of(Size host_address);

}  // namespace sim
