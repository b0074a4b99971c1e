// What NVIDIA's compiler gives every file, and the headers of its toolkit, for a C++ compiler. Each name such as
// <cuda_runtime.h> or <cuda_fp16.h> is an empty file, since all of this comes first.
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <limits>
#include <type_traits>

#include "layerdiff/call.h"
#include "layerdiff/cuda/core.h"

// An A100, with CUDA 12.4. A launch file may define another architecture.
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 800
#endif
#define __CUDACC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 4
#define CUDA_VERSION 12040
#define CUDART_VERSION 12040

#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __noinline__
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#if !defined(__clang__)
#define __builtin_assume(condition) void()
#endif

using uint = unsigned;
using ushort = unsigned short;

namespace cuda::std {
using namespace ::std;
}

// `rewrite.rs` puts a call of this in place of each `asm`. The compiler objects only if it cannot drop the call.
__attribute__((error("inline PTX cannot run on the host; run this kernel on a GPU, or define a macro that turns it off")))
void layerdiff_inline_ptx();

namespace layerdiff {

[[noreturn]] inline void abort_at(const char* file, unsigned line, const char* what, const char* detail = "") {
    static char text[320];
    snprintf(text, sizeof(text), "%s:%u: %s%s", file, line, what, detail);
    abort_launch(text);
}

struct SourceLocation {
    const char* file;
    unsigned line;
};

}  // namespace layerdiff

[[noreturn]] inline void __trap(const char* file = __builtin_FILE(), unsigned line = __builtin_LINE()) {
    layerdiff::abort_at(file, line, "a trap");
}

// A GPU faults on a misaligned address, where a CPU mostly does not. The compiler's alignment sanitizer calls this.
LAYERDIFF_EXPORT void __ubsan_handle_type_mismatch_v1_abort(void* data, void*) {
    const auto& location = *static_cast<const layerdiff::SourceLocation*>(data);
    layerdiff::abort_at(location.file, location.line, "a misaligned address");
}

// This is our own, which calls `abort_at`.
#include <assert.h>

#include "layerdiff/cuda/vectors.h"
#include "layerdiff/cuda/floats.h"
#include "layerdiff/cuda/integers.h"
#include "layerdiff/cuda/halves.h"
#include "layerdiff/cuda/fp8.h"
#include "layerdiff/cuda/atomics.h"
#include "layerdiff/cuda/warps.h"
#include "layerdiff/cuda/host_api.h"
#include "layerdiff/reflect_cuda.h"
