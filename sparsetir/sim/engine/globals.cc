#include "globals.h"

#include <algorithm>
#include <cstring>

namespace sim {
namespace {

char* original_of(const Buffer& buffer, Size address) {
  return reinterpret_cast<char*>(address - buffer.start + buffer.host_start);
}

void mirror(const Region* first, const Region* last, Size nbytes) {
  // The same place in a page keeps the caller's alignment.
  Buffer& buffer = memory.allocate(Space::kGlobal, first->address % kPageBytes, nbytes);
  buffer.host_start = first->address;
  buffer.nbytes = nbytes;
  buffer.regions.assign(first, last);
  for (Region& region : buffer.regions) region.address += buffer.start - buffer.host_start;
}

}  // namespace

void mirror_regions(const Region* regions, Size count) {
  static std::vector<Region> sorted;
  sorted.assign(regions, regions + count);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const Region& a, const Region& b) { return a.address < b.address; });
  // Regions that overlap share one buffer, so that a write through one shows in the other.
  for (Size first = 0, last; first < count; first = last) {
    Size end = sorted[first].address + sorted[first].nbytes;
    for (last = first + 1; last < count && sorted[last].address < end; ++last)
      end = std::max(end, sorted[last].address + sorted[last].nbytes);
    mirror(&sorted[first], sorted.data() + last, end - sorted[first].address);
  }
}

void copy_page_in(const Buffer& buffer, const Page& page) {
  Size from = std::max(buffer.base + page.first_byte, buffer.start);
  Size to = std::min(buffer.base + page.first_byte + kPageBytes, buffer.start + buffer.nbytes);
  memcpy(reinterpret_cast<void*>(from), original_of(buffer, from), to - from);
}

void copy_writes_out() {
  for (const auto& buffer : memory.buffers()) {
    if (buffer->space != Space::kGlobal) continue;
    for (const auto& page : buffer->shadow.pages()) {
      for (Size i = 0; page->cells && i < page->cell_count(); ++i) {
        if (!page->cells[i].written_since(1)) continue;
        Size address = buffer->base + page->first_byte + i * page->cell_bytes();
        memcpy(original_of(*buffer, address), reinterpret_cast<void*>(address), page->cell_bytes());
      }
    }
  }
}

const Buffer* mirror_of(Size host_address) {
  for (const auto& buffer : memory.buffers())
    if (buffer->space == Space::kGlobal && host_address - buffer->host_start < buffer->nbytes)
      return buffer.get();
  return nullptr;
}

}  // namespace sim

using namespace sim;

Size sim_device_pointer(Size host_address) {
  if (const Buffer* buffer = mirror_of(host_address))
    return host_address - buffer->host_start + buffer->start;
  // An empty region, or the end of one: of no use, but its name belongs in the report.
  for (const auto& buffer : memory.buffers())
    if (buffer->space == Space::kGlobal && host_address == buffer->host_start + buffer->nbytes)
      return buffer->start + buffer->nbytes;
  return host_address;
}

// A kernel may take an address as an integer and cast it itself.
Size sim_device_integer(Size value) {
  const Buffer* buffer = mirror_of(value);
  if (!buffer) return value;
  for (const Region& region : buffer->regions)
    if (region.address - buffer->start == value - buffer->host_start) return region.address;
  return value;
}
