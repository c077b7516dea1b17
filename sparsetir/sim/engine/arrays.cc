#include "arrays.h"

#include <algorithm>
#include <cstring>

#include "fault.h"

namespace sim {
namespace {

constexpr Size kMaxLocalBytes = 512 << 10;

struct Arrays {
  std::vector<Buffer*> by_line;
  // Every `extern __shared__` array is this one.
  Buffer* dynamic;
  Size static_bytes, dynamic_bytes, shared_limit;
} arrays;

void name_array(Buffer& buffer, const char* name, Size nbytes, Size itemsize) {
  buffer.nbytes = nbytes;
  buffer.regions = {{name, buffer.start, nbytes, itemsize, true, false}};
}

// An array gets no more alignment than it asks for, since that is all that nvcc promises.
Buffer& allocate_array(Space space, const char* name, Size nbytes, Size itemsize, Size alignment) {
  bool local = space == Space::kLocal;
  if (local && nbytes > kMaxLocalBytes)
    fail_here(format("too much local memory: %s has %lu bytes, and the limit is %lu", name, nbytes,
                     kMaxLocalBytes));
  Size step = std::max<Size>(alignment, 16);
  Size stride = local ? (2 * nbytes + step - 1) & -step : 0;
  Buffer& buffer = memory.allocate(space, alignment, local ? stride * kMaxThreads : nbytes);
  buffer.stride = stride;
  name_array(buffer, name, nbytes, itemsize);
  return buffer;
}

void count_static_shared(const char* name, Size nbytes) {
  arrays.static_bytes += nbytes;
  Size limit = std::min(kDefaultSharedBytes, arrays.shared_limit - arrays.dynamic_bytes);
  if (arrays.static_bytes > limit)
    fail_here(format("too much shared memory: %s brings the static arrays to %lu bytes, and with "
                     "%lu dynamic bytes the limit is %lu",
                     name, arrays.static_bytes, arrays.dynamic_bytes, limit));
}

Buffer& declare_dynamic(const char* name, Size itemsize) {
  if (!arrays.dynamic) arrays.dynamic = &memory.allocate(Space::kShared, 0, kMaxSharedBytes);
  if (arrays.dynamic->launch != grid.launch_start) {
    arrays.dynamic->launch = grid.launch_start;
    name_array(*arrays.dynamic, name, arrays.dynamic_bytes, itemsize);
  }
  return *arrays.dynamic;
}

}  // namespace

void begin_shared_memory(Size dynamic_bytes, Size limit) {
  arrays.static_bytes = 0;
  arrays.dynamic_bytes = dynamic_bytes;
  arrays.shared_limit = limit;
}

void forget_arrays() { arrays = {}; }

}  // namespace sim

using namespace sim;

void* sim_declare(Space space, const char* name, int line, Size nbytes, Size itemsize,
                  Size alignment) {
  if (space == Space::kDynamicShared)
    return reinterpret_cast<void*>(declare_dynamic(name, itemsize).start);
  if (arrays.by_line.size() <= Size(line)) arrays.by_line.resize(line + 1);
  Buffer*& buffer = arrays.by_line[line];
  if (!buffer) buffer = &allocate_array(space, name, nbytes, itemsize, alignment);
  if (space == Space::kLocal) {
    memset(buffer->written_flags(buffer->own_start()), 0, nbytes);
  } else if (buffer->launch != grid.launch_start) {
    buffer->launch = grid.launch_start;
    count_static_shared(name, nbytes);
  }
  return reinterpret_cast<void*>(buffer->own_start());
}
