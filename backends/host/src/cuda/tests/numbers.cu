#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

__device__ int both(__half narrow, __nv_bfloat16 wide) {
    return __half_as_ushort(narrow) | __bfloat16_as_ushort(wide) << 16;
}

// Each thread replaces the first of its three words by a function of them.
__global__ void numbers(int* data, int choice) {
    int* own = data + 3 * (blockIdx.x * blockDim.x + threadIdx.x);
    const int a = own[0], b = own[1], c = own[2];
    const __half ha = __ushort_as_half(a), hb = __ushort_as_half(b), hc = __ushort_as_half(c);
    const __nv_bfloat16 ba = __ushort_as_bfloat16(a), bb = __ushort_as_bfloat16(b), bc = __ushort_as_bfloat16(c);
    const float x = __int_as_float(a);
    __nv_fp8_e4m3 tiny;
    tiny.__x = a;
    const int results[] = {
        __float_as_int(ha),
        both(x, x),
        both(ha + hb, ba + bb),
        both(__high2half(__hmul2(make_half2(hc, ha), make_half2(hc, hb))), ba * bb),
        both(__hfma(ha, hb, hc), __hfma(ba, bb, bc)),
        both(__float2half_rz(x), __float2bfloat16_rz(x)),
        __float_as_int(float(tiny)),
        __nv_fp8_e4m3(x).__x,
        __float2int_rn(x),
        __dp4a(a, b, c),
        int(__vsubss4(a, b)),
        int(__vcmpgtu4(a, b)),
        int(__byte_perm(a, b, c)),
    };
    own[0] = results[choice];
}
