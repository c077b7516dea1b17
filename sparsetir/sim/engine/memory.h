// The device's memory. Its buffers lie many gigabytes apart, so that an address tells which
// buffer it was meant for even when it is far out of bounds.
#pragma once

#include <memory>
#include <vector>

#include "shadow.h"

namespace sim {

// Laid out as in _abi.py.
struct Region {
  const char* name;
  Size address, nbytes, itemsize;
  bool writable, initialized;
  // Its place in the caller's list.
  Size position;
};

struct Buffer {
  Space space;
  // The mapping, and the start and length of the buffer in it.
  Size base = 0, mapped_bytes = 0, start = 0, nbytes = 0;
  // With device addresses. Several only where the caller's regions overlap.
  std::vector<Region> regions;
  Shadow shadow;

  // Global memory: where the caller has it.
  Size host_start = 0;
  // Local memory: each stack has this many bytes, for the array and then a flag for each byte.
  Size stride = 0;
  // Shared memory: the last launch that declared it.
  Time launch = 0;

  ~Buffer();
  // Of overlapping regions, the first that holds the address, or else the nearest.
  const Region& region_at(Size address) const;
  // The start of the array that the running thread sees.
  Size own_start() const { return start + stride * grid.current->stack; }
  char* written_flags(Size address) const { return reinterpret_cast<char*>(address + nbytes); }
};

class Memory {
 public:
  // A buffer that starts `offset` bytes into a mapping with room for `capacity` more.
  Buffer& allocate(Space space, Size offset, Size capacity);
  void release_all();

  // The buffer that lies around the address, if any does.
  Buffer* near(Size address) const {
    Size zone = address >> kZoneShift;
    return zone < kLastZone ? zones_[zone] : nullptr;
  }
  // The buffer that a stray address was most likely derived from, if any was.
  const Buffer* origin_of_stray(Size address) const;
  const std::vector<std::unique_ptr<Buffer>>& buffers() const { return buffers_; }

 private:
  // A zone is as far as a 32-bit index of 8-byte elements reaches. Linux leaves this range free.
  static constexpr int kZoneShift = 34;
  static constexpr Size kZoneBytes = Size(1) << kZoneShift, kFirstZone = 1024, kLastZone = 5120;

  Buffer* zones_[kLastZone] = {};
  Size next_zone_ = kFirstZone;
  std::vector<std::unique_ptr<Buffer>> buffers_;
};

inline Memory memory;

}  // namespace sim
