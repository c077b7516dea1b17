#include "shadow.h"

#include "fault.h"

namespace sim {
namespace {

// A large calloc takes no memory until it is touched.
template <class T>
ZeroedArray<T> allocate_zeroed(Size count) {
  void* memory = calloc(count, sizeof(T));
  if (!memory) fail("the simulator is out of memory");
  return ZeroedArray<T>(static_cast<T*>(memory));
}

}  // namespace

void Page::split_cells(Size size) {
  int shift = __builtin_ctzl(size);
  auto finer = allocate_zeroed<History>(kPageBytes >> shift);
  for (Size i = 0; cells && i < kPageBytes >> shift; ++i)
    finer[i] = cells[i >> (cell_shift - shift)].clone();
  cells = std::move(finer);
  cell_shift = shift;
}

void Shadow::cover(Size nbytes) { table_ = allocate_zeroed<Page*>(nbytes / kPageBytes + 1); }

Page* Shadow::add(Size offset) {
  Page* page = pages_.emplace_back(std::make_unique<Page>()).get();
  page->first_byte = offset & -kPageBytes;
  return table_[offset / kPageBytes] = page;
}

}  // namespace sim
