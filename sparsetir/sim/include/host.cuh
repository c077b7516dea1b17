// The parts of the CUDA runtime and of tvm_ffi that TVM's launcher uses.
//
// All are inline, because the real libraries may be loaded in the same process. None returns an
// error: the engine ends the run at a fault.
#pragma once

#include "language.cuh"

struct TVMFFIAny {
  int32_t type_index;
  uint32_t zero_padding;
  union {
    int64_t v_int64;
    double v_float64;
    void* v_ptr;
  };
};

enum { kDLCUDA = 2 };

#define TVM_FFI_DLL_EXPORT SIM_EXPORT
#define TVM_FFI_SAFE_CALL_BEGIN()
#define TVM_FFI_SAFE_CALL_END() return 0

inline void* TVMFFIEnvGetStream(int, int) { return nullptr; }
inline void TVMFFIErrorSetRaisedFromCStrParts(const char*, const char** parts, int count) {
  sim_launcher_error(parts, count);
}

enum cudaError_t { cudaSuccess, cudaErrorCudartUnloading };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct dim3 : sim::Index3 {
  SIM_UNCHECKED dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : Index3{x, y, z} {}
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute, int nbytes) {
  sim_allow_dynamic_shared(reinterpret_cast<const void*>(kernel), nbytes);
  return cudaSuccess;
}

namespace sim {

// A kernel works on the engine's copies of the buffers, so its pointers are translated.
template <class T>
SIM_UNCHECKED T on_device(T value) { return value; }
template <class T>
SIM_UNCHECKED T* on_device(T* pointer) {
  return reinterpret_cast<T*>(sim_device_pointer(reinterpret_cast<Size>(pointer)));
}
SIM_UNCHECKED int64_t on_device(int64_t value) { return sim_device_integer(value); }

template <class Function, class... Args>
SIM_UNCHECKED void launch(const cudaLaunchConfig_t* config, Function* kernel, Args... args) {
  auto call = [=]() __attribute__((no_sanitize_thread)) { kernel(args...); };
  sim_launch(reinterpret_cast<const void*>(kernel), config->gridDim, config->blockDim,
             config->dynamicSmemBytes,
             [](void* closure) { (*static_cast<decltype(call)*>(closure))(); }, &call);
}

}  // namespace sim

template <class Function, class... Args>
SIM_UNCHECKED cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Function* kernel,
                                             Args... args) {
  sim::launch(config, kernel, sim::on_device(args)...);
  return cudaSuccess;
}
