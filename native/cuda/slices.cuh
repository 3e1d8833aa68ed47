// x as gemm_quantized_hopper.cu takes it: in slices of SLICE_LINES rows and 128 depths, each of which is one block of
// memory in the tensor cores' swizzled layout. A tile's slices follow each other.
//
// A sum does not care in which order it meets k. So the depths of a slice are put in the order that lets each of a
// line's four lanes decode one unit of the weight, whole: chunk i of 16 bytes holds a word of each of the four units.
#pragma once
#include "common.cuh"

constexpr int SLICE_DEPTH = 128;

// The chunk of word `word` of a unit's octet, where an octet takes WORDS. Two octets fill a sector of 32 bytes.
template <int WORDS>
INLINE int chunk_of(int octet, int word) { return (octet / 2 * WORDS + word) * 2 + octet % 2; }

// The inverse, as an index among all the unit's words.
template <int WORDS>
INLINE int word_in(int chunk) { return (chunk / 2 / WORDS * 2 + chunk % 2) * WORDS + chunk / 2 % WORDS; }

// Stores the octet that starts at depth `first` of a row, which is `depth` long with its padding.
template <int LINES, int WORDS>
INLINE void store_in_slice(char* slices, u32 row, int first, int depth, const Pack<u32, WORDS>& words) {
  constexpr int BYTES = WORDS / 2;
  const u32 line = row % LINES;
  char* slice = slices + (i64(row / LINES) * depth + first / SLICE_DEPTH * SLICE_DEPTH) * LINES * BYTES;
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    const u32 chunk = chunk_of<WORDS>(first / 8 % 4, i);
    *(u32*)(slice + (chunk / 8 * LINES + line) * 128 + (chunk ^ line) % 8 * 16 + first / 32 % 4 * 4) = words.at[i];
  }
}
