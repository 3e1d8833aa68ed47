// Prepares a row of x in each block, as prologue.cuh does, and writes its first p.count values as the tensor cores take them:
//
// TERMS  three rows of bfloat16 that add up to it exactly
// HALF   float16, and the power of two that it was divided by to fit that type's range
// CODES  int8 within ±p.alpha, and a scale for each GROUP values. That is a power of two up to 256, or 0 for the row
//
// Unless SLICE_LINES is 0, the last two are laid out as in slices.cuh.
#include "prologue.cuh"
#include "slices.cuh"

enum Form { TERMS, HALF, CODES };
constexpr int SCALES = SECOND, ROW = AXES - 2;

// As integers, magnitudes keep their order, and an infinity or a NaN comes out on top.
INLINE u32 largest_in(const Octet& v, u32 size) {
#pragma unroll
  for (int i = 0; i < 8; i++) size = max(size, __float_as_uint(v[i]) & 0x7fffffff);
  return size;
}

template <int LANES>
INLINE u32 largest_among(u32 size) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) size = max(size, __shfl_xor_sync(~0u, size, distance));
  return size;
}

INLINE float scale_for(const Params& p, u32 size) {
  if constexpr (FORM == HALF) return __uint_as_float(max(int(size >> 23) - 14, 1) << 23);
  else return size < 0x7f800000 ? __uint_as_float(size) / float(p.alpha) : __uint_as_float(0x7fc00000);
}

INLINE Pack<u32, 2> codes_of(const Octet& v, float scale, float largest) {
  Pack<signed char, 8> codes;
#pragma unroll
  for (int i = 0; i < 8; i++) codes.at[i] = scale > 0 ? __float2int_rn(fminf(fmaxf(v[i] / scale, -largest), largest)) : 0;
  return (const Pack<u32, 2>&)codes;
}

INLINE Pack<u32, 4> halves_of(const Octet& v, float inverse) {
  Pack<u32, 4> halves;
#pragma unroll
  for (int i = 0; i < 4; i++) halves.at[i] = pack(float16{}, v[2 * i] * inverse, v[2 * i + 1] * inverse);
  return halves;
}

extern "C" __global__ void __launch_bounds__(1024, 1) run(const __grid_constant__ Params p) {
  // A layer's parameters never change, so this need not wait for the kernel before.
  if (blockIdx.x == 0) prefetch_gains<256>(p);
  await_previous_kernel();
  const i64 row = blockIdx.x;
  const int lane = threadIdx.x % 32, mine = first_octet(), turn = 8 * blockDim.x * gridDim.y, width = p.count;
  const i64 stride = FORM == CODES ? width : 2 * width;
  char* out = p.data[OUT] + row * (FORM == TERMS ? 3 : 1) * stride;
  float* scales = (float*)p.data[SCALES] + row * p.operand[SCALES].step[ROW];
  auto store = [&](int first, const auto& words) {
    if constexpr (SLICE_LINES > 0) store_in_slice<SLICE_LINES>(p.data[OUT], row, first, width, words);
    else store_whole(out + first / 8 * sizeof(words), words);
  };
  const InputRow<X_TYPE> input(p, row);
  Octet v;
  input.load(mine, v);

  float scale = 1;
  if constexpr (FORM != TERMS && GROUP == 0) {
    __shared__ u32 sizes[32];
    u32 size = largest_in(v, 0);
    // The whole warp must take each turn, so the bound is on its first octet.
    for (int first = mine + turn; first - 8 * lane < width; first += turn) {
      Octet later;
      input.load(first, later);
      size = largest_in(later, size);
    }
    size = largest_among<32>(size);
    if (lane == 0) sizes[threadIdx.x / 32] = size;
    __syncthreads();
    scale = scale_for(p, largest_among<32>(lane < blockDim.x / 32 ? sizes[lane] : 0));
    if (threadIdx.x == 0) scales[0] = scale;
  }

  for (int first = mine; first - 8 * lane < width; first += turn) {
    if (first != mine) input.load(first, v);
    if constexpr (GROUP > 0) {
      scale = scale_for(p, largest_among<GROUP / 8>(largest_in(v, 0)));
      if (first < width && (first & GROUP - 1) == 0) scales[first / max(GROUP, 1)] = scale;
    }
    if (first >= width) continue;
    if constexpr (FORM == TERMS) store_terms(out + 2 * first, stride, v);
    else if constexpr (FORM == CODES) store(first, codes_of(v, scale, p.alpha));
    else store(first, halves_of(v, 1 / scale));
  }
}
