// From sm_90 on, SPLITS neighbouring blocks can be a cluster, and read each other's shared memory.
#pragma once
#include "common.cuh"

#if SPLITS > 1
#define CLUSTER __attribute__((cluster_dims(SPLITS, 1, 1)))

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <class T>
INLINE const T& in_block(int rank, const T& mine) {
  const T* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(&mine), "r"(rank));
  return *theirs;
}
#else
#define CLUSTER

INLINE void sync_cluster() { __syncthreads(); }

template <class T>
INLINE const T& in_block(int rank, const T& mine) { return mine; }
#endif
