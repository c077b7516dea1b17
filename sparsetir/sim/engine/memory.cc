#include "memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "fault.h"

namespace sim {

Buffer::~Buffer() { munmap(reinterpret_cast<void*>(base), mapped_bytes); }

const Region& Buffer::region_at(Size address) const {
  const Region* nearest = &regions[0];
  for (const Region& region : regions) {
    if (address - region.address < region.nbytes) return region;
    if (long(address - start) > 0 &&
        region.address + region.nbytes > nearest->address + nearest->nbytes)
      nearest = &region;
  }
  return *nearest;
}

// The gaps are not reserved: an access is checked before it happens, so they need only be unused.
Buffer& Memory::allocate(Space space, Size offset, Size capacity) {
  Size length = offset + capacity + 1;
  // Each buffer has its own place in its zone, so no round stride leads from one into another.
  Size stagger = (buffers_.size() + 1) * 0x9E3779B97F4A7C15 >> (64 - kZoneShift) & -Size(1 << 16);
  Size zone_count = (stagger + length) / kZoneBytes + 3;
  for (; next_zone_ + zone_count <= kLastZone; ++next_zone_) {
    void* wanted = reinterpret_cast<void*>((next_zone_ + 1) * kZoneBytes + stagger);
    void* mapping = mmap(wanted, length, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) break;
    if (mapping != wanted) {
      munmap(mapping, length);
      continue;
    }
    madvise(mapping, length, MADV_NOHUGEPAGE);
    Buffer& buffer = *buffers_.emplace_back(std::make_unique<Buffer>());
    buffer.space = space;
    buffer.base = reinterpret_cast<Size>(mapping);
    buffer.mapped_bytes = length;
    buffer.start = buffer.base + offset;
    if (space != Space::kLocal) buffer.shadow.cover(length);
    std::fill_n(zones_ + next_zone_, zone_count, &buffer);
    next_zone_ += zone_count;
    return buffer;
  }
  fail(format("the simulator has no room for a buffer of %lu bytes beside %zu others", capacity,
              buffers_.size()));
}

void Memory::release_all() {
  std::fill(zones_ + kFirstZone, zones_ + next_zone_, nullptr);
  next_zone_ = kFirstZone;
  buffers_.clear();
}

const Buffer* Memory::origin_of_stray(Size address) const {
  const Buffer* neighbour = near(address);
  if (neighbour && std::labs(address - neighbour->start) < long(neighbour->nbytes + (1 << 28)))
    return neighbour;
  // A 64-bit index with a wrong upper half still has the right place in a zone.
  for (const auto& buffer : buffers_)
    if (buffer->nbytes < (1 << 28) && (address - buffer->own_start()) % kZoneBytes < buffer->nbytes)
      return buffer.get();
  return neighbour;
}

}  // namespace sim
