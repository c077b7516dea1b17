// The histories of a buffer's memory, made page by page as it is touched.
#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "history.h"

namespace sim {

constexpr Size kPageBytes = 4096;

struct Free {
  void operator()(void* memory) const { free(memory); }
};

template <class T>
using ZeroedArray = std::unique_ptr<T[], Free>;

// One history covers as many bytes as the page's narrowest access so far.
struct Page {
  Size first_byte;
  int cell_shift = 0;
  ZeroedArray<History> cells;

  Size cell_bytes() const { return Size(1) << cell_shift; }
  Size cell_count() const { return kPageBytes >> cell_shift; }

  // The first of the histories of an aligned access, whose size is a power of two.
  History* cells_at(Size offset, Size size) {
    if (!cells || size < cell_bytes()) split_cells(size);
    return &cells[(offset - first_byte) >> cell_shift];
  }

 private:
  void split_cells(Size size);
};

class Shadow {
 public:
  void cover(Size nbytes);
  Page* find(Size offset) const { return table_[offset / kPageBytes]; }
  Page* add(Size offset);
  const std::vector<std::unique_ptr<Page>>& pages() const { return pages_; }

 private:
  ZeroedArray<Page*> table_;
  std::vector<std::unique_ptr<Page>> pages_;
};

}  // namespace sim
