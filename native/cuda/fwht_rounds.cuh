// The butterflies of a tile, between the loads and the stores of fwht_rows.cu and fwht_tiles.cu.
//
// A block takes a tile of 2^TILE_BITS elements as vectors of four floats. From the top, the bits of an element's index
// give its row, its point (POINT_BITS) and its column (COLUMN_BITS, where another axis is closer in memory than the
// transformed one). The transform is one butterfly for each bit of the point. IN_VECTOR of those lie within a vector.
// The others, bits of the vector's index, take turns in registers, and the tile passes through shared memory between
// rounds. A few may instead lie across the lanes of a warp in the first round, and go through shuffles.
//
// LAYOUTS      for each round, one hex digit for each bit, lowest first: the bit of the vector's index that each of
//              the REGISTER_BITS bits of a register's number stands for, and then each bit of the thread's
// BUTTERFLIES  for each round, the bits of a register's number that take their butterfly
// SHUFFLES     the bits of the lane that do
// CLUSTER_BITS the highest bits of the point, which lie across the blocks of a cluster (sm_90 on)
// ORDERING     an `Ordering`. Only NATURAL goes with a cluster
// CHECKING     a `Checking`. Unless it is FLOATS, the floats are the bits of int32, and there are no SHUFFLES
// TURNED       whether the point lies below the column until the coefficients are ordered, as it does in x
#pragma once
#include "fwht.cuh"

constexpr int REGISTERS = 1 << REGISTER_BITS, THREAD_BITS = TILE_BITS - 2 - REGISTER_BITS;
constexpr unsigned long long layouts[] = {LAYOUTS};
constexpr int butterflies[] = {BUTTERFLIES};
constexpr int ROUNDS = sizeof(butterflies) / sizeof(int);

using Registers = float[REGISTERS * 4];

enum Checking { FLOATS, WHOLE_SUMS, HALVED_SUMS };

// `combine`, or the same for integers as `Checked` in plan/specs.py describes it.
template <int MASK>
INLINE void butterflies_of(const Params& p, Registers& v) {
  if constexpr (CHECKING == FLOATS) return combine<MASK>(v);
  u32 wrong = 0;
  each_pair<MASK>(v, [&](float& low, float& high) {
    const u32 a = __float_as_uint(low), b = __float_as_uint(high);
    const u32 difference = CHECKING == HALVED_SUMS ? (int(a) >> 1) - (int(b) >> 1) : a - b;
    const u32 sum = CHECKING == HALVED_SUMS ? difference + b : a + b;
    wrong |= CHECKING == HALVED_SUMS ? a ^ b : ((a ^ sum) & (b ^ sum)) | ((a ^ b) & (a ^ difference));
    low = __uint_as_float(sum), high = __uint_as_float(difference);
  });
  if (wrong & (CHECKING == HALVED_SUMS ? 1 : 1u << 31)) ((int*)p.data[SECOND])[p.operand[SECOND].offset] = 1;
}

template <int ROUND, int FIRST_DIGIT, int BITS>
INLINE u32 deposit(u32 value) {
  constexpr unsigned long long digits = layouts[ROUND] >> 4 * FIRST_DIGIT;
  u32 index = 0;
#pragma unroll
  for (int bit = 0; bit < BITS; bit++) index |= (value >> bit & 1) << (digits >> 4 * bit & 15);
  return index;
}

template <int ROUND> INLINE u32 of_register(int r) { return deposit<ROUND, 0, REGISTER_BITS>(r); }
template <int ROUND> INLINE u32 of_thread() { return deposit<ROUND, REGISTER_BITS, THREAD_BITS>(threadIdx.x); }

// A thread writes only the slots that it last read, so that needs no barrier.
template <int ROUND>
INLINE void write_tile(const Registers& v) {
  extern __shared__ float4 tile[];
  const u32 first = slot(of_thread<ROUND>());
#pragma unroll
  for (int r = 0; r < REGISTERS; r++)
    tile[first ^ slot(of_register<ROUND>(r))] = {v[4 * r], v[4 * r + 1], v[4 * r + 2], v[4 * r + 3]};
}

template <int ROUND>
INLINE void rounds_from(const Params& p, Registers& v) {
  if constexpr (ROUND < ROUNDS) {
    extern __shared__ float4 tile[];
    write_tile<ROUND - 1>(v);
    const u32 to = slot(of_thread<ROUND>());
    __syncthreads();
#pragma unroll
    for (int r = 0; r < REGISTERS; r++) {
      const float4 read = tile[to ^ slot(of_register<ROUND>(r))];
      v[4 * r] = read.x, v[4 * r + 1] = read.y, v[4 * r + 2] = read.z, v[4 * r + 3] = read.w;
    }
    butterflies_of<butterflies[ROUND] * 4>(p, v);
    rounds_from<ROUND + 1>(p, v);
  }
}

constexpr int CLUSTER = 1 << CLUSTER_BITS, VECTOR_BITS = TILE_BITS - 2;
// After a cluster's round or a reordering, threads hold the lowest bits of the vector's index, and registers the rest.
constexpr bool REDEALT = CLUSTER_BITS || ORDERING != NATURAL;
// Half types move two vectors at once, where the thread holds neighbours.
template <class T> constexpr int LOADED = 4 / sizeof(T);
template <class T> constexpr int STORED = sizeof(T) == 2 && !REDEALT && (layouts[ROUNDS - 1] & 15) == 0 ? 2 : 1;

// From an index as the layouts count it. This is linear over XOR.
INLINE u32 upright(u32 index) {
  constexpr u32 BOTH = (1 << (POINT_BITS + COLUMN_BITS)) - 1;
  return TURNED ? (index & ~BOTH) | (index << COLUMN_BITS & BOTH) | (index & BOTH) >> POINT_BITS : index;
}

// The index of an element within the cluster's tiles is a part from the thread plus a part from the register.
INLINE u32 loaded_by_thread() { return blockIdx.x % CLUSTER << TILE_BITS | 4 * of_thread<0>(); }
INLINE u32 loaded_in_register(int r) { return 4 * of_register<0>(r); }

INLINE u32 stored_by_thread() {
  return REDEALT ? blockIdx.x % CLUSTER << (TILE_BITS - CLUSTER_BITS) | 4 * threadIdx.x : 4 * of_thread<ROUNDS - 1>();
}
INLINE u32 stored_in_register(int r) {
  return REDEALT ? r % CLUSTER << TILE_BITS | 4 * (r / CLUSTER) << THREAD_BITS : 4 * of_register<ROUNDS - 1>(r);
}

// Each block takes one slice from the tiles of all.
INLINE void cluster_round(const Params& p, Registers& v) {
#if CLUSTER_BITS
  extern __shared__ float4 tile[];
  write_tile<ROUNDS - 1>(v);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  const u32 base = __cvta_generic_to_shared(tile), first = slot(stored_by_thread() / 4);
#pragma unroll
  for (int r = 0; r < REGISTERS; r++) {
    u32 remote = base + 16 * (first ^ slot(r / CLUSTER << THREAD_BITS));
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(remote) : "r"(r % CLUSTER));
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[4 * r]), "=f"(v[4 * r + 1]), "=f"(v[4 * r + 2]), "=f"(v[4 * r + 3])
                 : "r"(remote)
                 : "memory");
  }
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  butterflies_of<(CLUSTER - 1) * 4>(p, v);
#endif
}

// A block's shared memory must last until the others have read it.
INLINE void leave_cluster() {
#if CLUSTER_BITS
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

constexpr u32 POINT_MASK = ((1 << POINT_BITS) - 1) << COLUMN_BITS;

// Any five neighbouring bits of the index fall on different banks.
INLINE u32 bank_spread(u32 index) { return index ^ ((index >> 5 ^ index >> 10) & 31); }

// Coefficients pass through shared memory in dyadic order. These give the place there of one in natural order, and of
// one in the order wanted. Both are linear over XOR, so the register's part of an address is a constant.
INLINE u32 place_of_natural(u32 as_laid_out) {
  const u32 index = upright(as_laid_out);
  u32 reversed = 0;
#pragma unroll
  for (int bit = 0; bit < POINT_BITS; bit++)
    reversed |= (index >> (COLUMN_BITS + bit) & 1) << (COLUMN_BITS + POINT_BITS - 1 - bit);
  return bank_spread((index & ~POINT_MASK) | reversed);
}
INLINE u32 place_of_ordered(u32 index) {
  constexpr u32 GRAY = ORDERING == ZIGZAG ? POINT_MASK : ORDERING == SEQUENCY ? POINT_MASK >> 1 & POINT_MASK : 0;
  return bank_spread((index ^ (index >> 1 & GRAY)) & ((1 << TILE_BITS) - 1));
}

INLINE void reorder(Registers& v, bool odd_first_row) {
  extern __shared__ float4 tile[];
  float* elements = (float*)tile;
  const u32 from = place_of_natural(4 * of_thread<ROUNDS - 1>());
  const u32 to = place_of_ordered(stored_by_thread() | odd_first_row << (COLUMN_BITS + POINT_BITS));
  if (ROUNDS > 1) __syncthreads();
#pragma unroll
  for (int i = 0; i < REGISTERS * 4; i++)
    elements[from ^ place_of_natural(4 * of_register<ROUNDS - 1>(i / 4) + i % 4)] = v[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < REGISTERS * 4; i++) v[i] = elements[to ^ place_of_ordered(stored_in_register(i / 4) + i % 4)];
}

// From the registers as they were loaded to the registers as they are stored.
INLINE void transform_tile(const Params& p, Registers& v, bool odd_first_row) {
  butterflies_of<butterflies[0] * 4 + (1 << IN_VECTOR) - 1>(p, v);
#pragma unroll
  for (int distance = 1; distance <= SHUFFLES; distance *= 2)
    if (SHUFFLES & distance) {
      const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
      for (int i = 0; i < REGISTERS * 4; i++) v[i] = fmaf(sign, v[i], __shfl_xor_sync(~0u, v[i], distance));
    }
  rounds_from<1>(p, v);
  cluster_round(p, v);
  if constexpr (ORDERING != NATURAL) reorder(v, odd_first_row);
  if constexpr (CHECKING != FLOATS) return;
  const float scale = p.alpha;
#pragma unroll
  for (int i = 0; i < REGISTERS * 4; i++) v[i] *= scale;
}

#if CLUSTER_BITS
#define CLUSTER_SHAPE __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_SHAPE
#endif

#define TILE_KERNEL                                                                                  \
  INLINE void body(const Params& p);                                                                 \
  extern "C" __global__ void CLUSTER_SHAPE __launch_bounds__(1 << THREAD_BITS, BLOCKS)               \
      run(const __grid_constant__ Params p) {                                                        \
    await_previous_kernel();                                                                         \
    body(p);                                                                                         \
    leave_cluster();                                                                                 \
  }                                                                                                  \
  INLINE void body(const Params& p)
