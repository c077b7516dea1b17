/* What TVM's CPU code calls. It is linked into each kernel, which then needs no TVM to run.
 * The threads are OpenMP's, which torch shares: two pools would fight over the cores. */

#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* More tasks than threads, so that a few long rows do not leave the other threads idle. */
enum { TASKS_PER_THREAD = 16 };

typedef struct {
  void* barrier;
  int32_t task_count;
} TaskGroup;

typedef int (*Task)(int number, TaskGroup* group, void* closure);

static int is_forked;
static void note_fork(void) { is_forked = 1; }

/* Only Linux knows of a fork before this library was loaded: it is a flag of the process. */
__attribute__((constructor)) static void watch_forks(void) {
  enum { FORKED_WITHOUT_EXEC = 0x40 };
  pthread_atfork(0, 0, note_fork);
  FILE* file = fopen("/proc/self/stat", "re");
  if (!file) return;
  char text[256] = {0};
  unsigned flags = 0;
  /* The process's name, in parentheses, may hold any character. */
  char* fields = fread(text, 1, sizeof text - 1, file) ? strrchr(text, ')') : 0;
  if (fields) sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  if (flags & FORKED_WITHOUT_EXEC) note_fork();
  fclose(file);
}

/* The thread that forked would wait for its team, which stayed in the parent. Others start anew. */
static int may_have_lost_threads(void) { return is_forked && syscall(SYS_gettid) == getpid(); }

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);

/* The only way in which a kernel fails. Its caller crashes if it finds no error on its thread. */
static void report_no_memory(void) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", "there is not enough memory for a temporary");
}

static int launch(Task task, void* closure, int requested) {
  (void)requested;
  int threads = may_have_lost_threads() || omp_in_parallel() ? 1 : omp_get_max_threads();
  TaskGroup group = {0, threads == 1 ? 1 : threads * TASKS_PER_THREAD};
  if (threads == 1) return task(0, &group, closure);

  /* Each thread starts on its own share, which its cache may hold from the call before. */
  struct { int taken; } __attribute__((aligned(64))) shares[threads];
  for (int owner = 0; owner < threads; owner++) shares[owner].taken = 0;
  int status = 0;
#pragma omp parallel num_threads(threads)
  for (int step = 0, self = omp_get_thread_num(); step < threads; step++) {
    int owner = (self + step) % threads, next;
    while ((next = __atomic_fetch_add(&shares[owner].taken, 1, __ATOMIC_RELAXED)) < TASKS_PER_THREAD)
      if (task(owner * TASKS_PER_THREAD + next, &group, closure) != 0)
        __atomic_store_n(&status, -1, __ATOMIC_RELAXED);
  }
  if (status != 0) report_no_memory();
  return status;
}

static void* allocate(int device, int index, uint64_t bytes, int type_code, int type_bits) {
  (void)device, (void)index, (void)type_code, (void)type_bits;
  void* memory = aligned_alloc(64, bytes / 64 * 64 + 64);
  if (!memory) report_no_memory();
  return memory;
}

static int release(int device, int index, void* memory) {
  (void)device, (void)index;
  free(memory);
  return 0;
}

/* Hidden, or loading the library would point them at TVM's own thread pool and allocator. */
#pragma GCC visibility push(hidden)
void* __TVMBackendParallelLaunch = (void*)launch;
void* __TVMBackendAllocWorkspace = (void*)allocate;
void* __TVMBackendFreeWorkspace = (void*)release;
#pragma GCC visibility pop

uint32_t sparsetir_swap32(uint32_t* address, uint32_t expected, uint32_t desired) {
  return __sync_val_compare_and_swap(address, expected, desired);
}

uint64_t sparsetir_swap64(uint64_t* address, uint64_t expected, uint64_t desired) {
  return __sync_val_compare_and_swap(address, expected, desired);
}
