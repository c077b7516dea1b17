// All that nvcc and the included headers give a CUDA file, in few enough lines to compile quickly.
#pragma once

#include "language.cuh"

#include "arrays.cuh"
#include "atomics.cuh"
#include "host.cuh"
#include "math.cuh"
#include "threads.cuh"
#include "vectors.cuh"
