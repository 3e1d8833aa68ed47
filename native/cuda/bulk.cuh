// Hopper's copy engine, and the barriers in shared memory that say when its buffers are full or free.
#pragma once
#include "common.cuh"

// A whole warp calls each function, and one lane acts for it. With a branch in the place of this, the compiler would no
// longer trust the lanes to agree, and would wait for every product by itself.
#define ONE_LANE "{ .reg .pred one; elect.sync _|one, 0xffffffff; @one "

// Its phase ends, and its parity flips, when enough warps have arrived and the bytes that they announced are in.
struct Barrier {
  unsigned long long state;

  INLINE u32 address() const { return __cvta_generic_to_shared(this); }

  INLINE void expect(int warps) { asm volatile(ONE_LANE "mbarrier.init.shared.b64 [%0], %1; }" ::"r"(address()), "r"(warps) : "memory"); }

  INLINE void arrive() { asm volatile(ONE_LANE "mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(address()) : "memory"); }

  // Waits for the end of the phase with this parity. A new barrier lets 1 pass.
  INLINE void await(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(address()), "r"(parity) : "memory");
  }

  // Arrives, and starts a copy that the phase also waits for.
  INLINE void copy(void* to, const void* from, u32 bytes) {
    asm volatile(
        ONE_LANE "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0]; }"
        ::"r"(address()), "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(bytes) : "memory");
  }
};
