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
#pragma once
#include "fwht.cuh"

constexpr int REGISTERS = 1 << REGISTER_BITS, THREAD_BITS = TILE_BITS - 2 - REGISTER_BITS;
constexpr unsigned long long layouts[] = {LAYOUTS};
constexpr int butterflies[] = {BUTTERFLIES};
constexpr int ROUNDS = sizeof(butterflies) / sizeof(int);

using Registers = float[REGISTERS * 4];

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
INLINE void rounds_from(Registers& v) {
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
    combine<butterflies[ROUND] * 4>(v);
    rounds_from<ROUND + 1>(v);
  }
}

constexpr int CLUSTER = 1 << CLUSTER_BITS, VECTOR_BITS = TILE_BITS - 2;
// After a cluster's round or a reordering, threads hold the lowest bits of the vector's index, and registers the rest.
constexpr bool REDEALT = CLUSTER_BITS || ORDERING != NATURAL;
// Half types move two vectors at once, where the thread holds neighbours.
template <class T> constexpr int LOADED = 4 / sizeof(T);
template <class T> constexpr int STORED = sizeof(T) == 2 && !REDEALT && (layouts[ROUNDS - 1] & 15) == 0 ? 2 : 1;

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
INLINE void cluster_round(Registers& v) {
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
  combine<(CLUSTER - 1) * 4>(v);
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
INLINE u32 place_of_natural(u32 index) {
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
INLINE void transform_tile(Registers& v, float scale, bool odd_first_row) {
  combine<butterflies[0] * 4 + (1 << IN_VECTOR) - 1>(v);
#pragma unroll
  for (int distance = 1; distance <= SHUFFLES; distance *= 2)
    if (SHUFFLES & distance) {
      const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
      for (int i = 0; i < REGISTERS * 4; i++) v[i] = fmaf(sign, v[i], __shfl_xor_sync(~0u, v[i], distance));
    }
  rounds_from<1>(v);
  cluster_round(v);
  if constexpr (ORDERING != NATURAL) reorder(v, odd_first_row);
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
