// Enough of CUDA's runtime for the launch code beside a kernel to compile. That code never runs, so each call fails.
#pragma once

using cudaStream_t = struct CUstream_st*;
enum cudaError { cudaSuccess = 0, cudaErrorInvalidValue = 1, cudaErrorNotSupported = 801 };
using cudaError_t = cudaError;
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16, cudaDevAttrMaxSharedMemoryPerBlockOptin = 97 };

inline const char* cudaGetErrorString(cudaError_t) { return "host code does not run"; }

#define LAYERDIFF_HOST_CALL(name) \
    template <class... Arguments> \
    inline cudaError_t name(Arguments...) { return cudaErrorNotSupported; }
LAYERDIFF_HOST_CALL(cudaDeviceGetAttribute)
LAYERDIFF_HOST_CALL(cudaDeviceSynchronize)
LAYERDIFF_HOST_CALL(cudaFree)
LAYERDIFF_HOST_CALL(cudaFreeAsync)
LAYERDIFF_HOST_CALL(cudaFuncSetAttribute)
LAYERDIFF_HOST_CALL(cudaGetDevice)
LAYERDIFF_HOST_CALL(cudaGetLastError)
LAYERDIFF_HOST_CALL(cudaMalloc)
LAYERDIFF_HOST_CALL(cudaMallocAsync)
LAYERDIFF_HOST_CALL(cudaMemcpy)
LAYERDIFF_HOST_CALL(cudaMemcpyAsync)
LAYERDIFF_HOST_CALL(cudaMemset)
LAYERDIFF_HOST_CALL(cudaMemsetAsync)
LAYERDIFF_HOST_CALL(cudaPeekAtLastError)
LAYERDIFF_HOST_CALL(cudaSetDevice)
LAYERDIFF_HOST_CALL(cudaStreamSynchronize)
