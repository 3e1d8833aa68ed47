// What all kernels share: their one parameter, element types, and strided addressing. No CUDA header is needed.
#pragma once

using i64 = long long;
using u32 = unsigned;

// backends/cuda/kernel.py mirrors everything down to Params.
enum DType { ABSENT, FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, BOOL };
enum Role { OUT, FIRST, SECOND, THIRD, FOURTH, FIFTH, SIXTH, SEVENTH, EIGHTH };  // There are ROLES in all.
constexpr int AXES = 8;

// Offsets and steps count elements. Axes are aligned to the right, so the last is always AXES - 1.
struct Operand {
  union {
    i64 offset;
    double number;  // The value of an operand that is a number, and has no data.
  };
  i64 step[AXES];
  int dtype;
  short vector;   // Whether runs of four along the last axis are whole, contiguous and aligned.
  short aligned;  // The same, except that the last run of a row may be short.
};

struct Params {
  char* data[ROLES];
  Operand operand[ROLES];
  i64 size[AXES];  // The output's shape.
  i64 count;       // Threads or rows that have work.
  i64 depth;       // A product's K, or the period of a transform's signs.
  double alpha, beta;
  int first_axis;
  int code;  // What it means is up to each kernel.
};
static_assert(sizeof(Params) == PARAMS_BYTES, "kernel.py and common.cuh disagree");

#define INLINE __device__ __forceinline__

// From sm_90 on, a kernel is launched while the one before it drains, and must wait before it touches memory.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// That launch comes at the wait above, unless a kernel with work to do before it calls this first.
INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#define KERNEL(threads, blocks)                                                                         \
  INLINE void body(const Params& p);                                                                    \
  extern "C" __global__ void __launch_bounds__(threads, blocks) run(const __grid_constant__ Params p) { \
    await_previous_kernel();                                                                            \
    body(p);                                                                                            \
  }                                                                                                     \
  INLINE void body(const Params& p)

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
using float32 = float;
using float64 = double;
using int32 = int;
using boolean = unsigned char;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T>
INLINE const Pack<T, 4>& as_run(const T* first) { return *(const Pack<T, 4>*)first; }

// To save a few moves, the assembler may split a plain vector store into four, which more than halves the bandwidth.
// It leaves one with a cache hint whole.
template <class T, int N>
INLINE void store_whole(void* address, const Pack<T, N>& pack) {
  if constexpr (sizeof(pack) == 8) __stwb((uint2*)address, (const uint2&)pack);
  else if constexpr (sizeof(pack) == 16) __stwb((uint4*)address, (const uint4&)pack);
  else *(Pack<T, N>*)address = pack;
}

INLINE float widen(float x) { return x; }
INLINE double widen(double x) { return x; }
INLINE int widen(int x) { return x; }
INLINE int widen(boolean x) { return x != 0; }
INLINE float widen(bfloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
INLINE float widen(float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// All narrowing rounds once, to nearest even.
template <class T> INLINE void narrow(float& y, T x) { y = float(x); }
template <class T> INLINE void narrow(double& y, T x) { y = x; }
INLINE void narrow(int& y, int x) { y = x; }
INLINE void narrow(boolean& y, int x) { y = x; }
INLINE void narrow(float16& y, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
INLINE void narrow(float16& y, double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x)); }
INLINE void narrow(bfloat16& y, float x) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
  u32 bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
INLINE void narrow(bfloat16& y, double x) {
  // Rounding to odd first keeps the second rounding from meeting a false tie.
  float chopped = __double2float_rz(x);
  narrow(y, __uint_as_float(__float_as_uint(chopped) | (chopped != x)));
}

// The two half values in a word.
INLINE float2 unpack(float16, u32 word) {
  return {widen(float16{(unsigned short)word}), widen(float16{(unsigned short)(word >> 16)})};
}
INLINE float2 unpack(bfloat16, u32 word) { return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)}; }

template <class Half>
INLINE u32 pack(Half, float low, float high) {
  Half pair[2];
  narrow(pair[0], low), narrow(pair[1], high);
  return pair[0].bits | u32(pair[1].bits) << 16;
}
#if __CUDA_ARCH__ >= 800
INLINE u32 pack(float16, float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
INLINE u32 pack(bfloat16, float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif

// Rounds COUNT values, at most 16 bytes of them, and stores them with one instruction.
template <class T, int COUNT>
INLINE void store_run(T* first, const float (&values)[COUNT]) {
  Pack<T, COUNT> run;
#pragma unroll
  for (int i = 0; i < COUNT; i++) narrow(run.at[i], values[i]);
  store_whole(first, run);
}

// The 4 or 8 values in 16 bytes.
template <class T>
INLINE void unpack(uint4 bits, float* values) {
  const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if constexpr (sizeof(T) == 4) {
      values[i] = __uint_as_float(words[i]);
    } else {
      float2 pair = unpack(T{}, words[i]);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }
}

// Calls `use` with the operand's typed pointer. The branch is uniform, so one kernel serves every dtype.
template <class Real, class Use>
INLINE void with_pointer(const Params& p, int role, Use use) {
  const int dtype = p.operand[role].dtype;
  if (dtype == FLOAT32) use((float*)p.data[role]);
  else if (dtype == FLOAT16) use((float16*)p.data[role]);
  else if (dtype == BFLOAT16) use((bfloat16*)p.data[role]);
  else if constexpr (sizeof(Real) == 8) use((double*)p.data[role]);
}

INLINE bool present(const Params& p, int role) { return p.operand[role].dtype != ABSENT; }

template <class Real>
INLINE Real load(const Params& p, int role, i64 index) {
  Real value = 0;
  with_pointer<Real>(p, role, [&](auto* data) { value = widen(data[index]); });
  return value;
}

template <class Real>
INLINE void store(const Params& p, i64 index, Real value) {
  with_pointer<Real>(p, OUT, [&](auto* data) { narrow(data[index], value); });
}

// Divides `flat` by `size` and returns the remainder. 64-bit division is many times slower, and rarely needed.
INLINE i64 split(i64& flat, i64 size) {
  const i64 whole = flat;
  flat = (whole | size) >> 32 ? whole / size : u32(whole) / u32(size);
  return whole - flat * size;
}

// An element index in each operand.
struct Place {
  i64 at[ROLES];

  INLINE void advance(const Params& p, int axis, i64 count) {
#pragma unroll
    for (int role = 0; role < ROLES; role++) at[role] += count * p.operand[role].step[axis];
  }
};

// Where row-major index `flat` lies among the axes before `end`.
INLINE Place locate(const Params& p, i64 flat, int end) {
  Place place;
#pragma unroll
  for (int role = 0; role < ROLES; role++) place.at[role] = p.operand[role].offset;
#pragma unroll 1
  for (int axis = end - 1; axis > p.first_axis; axis--) place.advance(p, axis, split(flat, p.size[axis]));
  place.advance(p, p.first_axis, flat);
  return place;
}
