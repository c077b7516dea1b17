// Who has accessed a piece of memory, and whether that races with the running thread.
#pragma once

#include <optional>

#include "grid.h"

namespace sim {

struct Conflict {
  Access access;
  int thread;
  Time time;
};

// Accesses of one kind by some lanes of one warp, at the head of a list of more such groups.
// The list holds just enough to find a race if there is one, and lasts until the next barrier.
struct Accesses {
  Time time : 59;
  Time warp : 5;
  uint32_t lanes;
  uint32_t next;
};

// All zeros is the history of memory that was never touched.
class History {
 public:
  // Records an access by the running thread, unless it races with one made at `since` or later.
  std::optional<Conflict> record(Access access, Time since);

  bool written_since(Time since) const { return write_time_ >= since || atomics_.time >= since; }
  // A copy that shares no list with this one.
  History clone() const;

 private:
  Time write_time_ : 54;
  Time writer_ : 10;
  Accesses reads_, atomics_;
};

}  // namespace sim
