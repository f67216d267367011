// The instructions that C++ cannot spell. nvrtc.py sets GENERATION, such as 75 or 90.
#pragma once
#include "common.cuh"

// A warp's 16 x 8 sums take 32 more terms. Lane 4 g + t has the sums of rows g and g + 8 in columns 2 t and
// 2 t + 1. It gives two words of each of those rows, and the same two of column g.
__device__ inline void multiply_add(int (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* column) {
#if GENERATION >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]));
#else
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"((i % 2 ? lower : upper)[i / 2]), "r"(column[i / 2]));
#endif
}

#if GENERATION == 90

__device__ inline int* dynamic_shared() {
  extern __shared__ __align__(128) int words[];
  return words;
}

__device__ inline unsigned shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// A phase ends once so many threads have called `arrive` or `expect`, and the expected bytes are in.
struct Arrival {
  u64 state;

  __device__ void set_up(unsigned threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  __device__ void expect(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  __device__ void copy(int* target, const int* source, unsigned bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(this)) : "memory");
  }

  // `parity` is that of the phase's number.
  __device__ void wait(unsigned parity) {
    for (unsigned is_over = 0; !is_over;)
      asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; selp.u32 %0, 1, 0, over; }"
                   : "=r"(is_over) : "r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// Four warps give up registers, or wait until they can have so many.
template <int COUNT, bool IS_MORE>
__device__ inline void keep_registers() {
  if constexpr (IS_MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Two groups of four warps take turns.
__device__ inline void await_turn(int group) { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
__device__ inline void give_turn(int group) { asm volatile("bar.arrive %0, 256;" ::"r"(1 + group) : "memory"); }

// A factor in shared memory, without swizzling. The strides count words: to the next 16 terms, and 8 rows.
__device__ inline u64 describe(const int* codes, int chunk_stride, int group_stride) {
  return (shared_address(codes) & 0x3ffff) >> 4 | u64(chunk_stride / 4) << 16 | u64(group_stride / 4) << 32;
}

#define FOUR(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define THIRTY_TWO(i) FOUR(i), FOUR(i + 1), FOUR(i + 2), FOUR(i + 3), FOUR(i + 4), FOUR(i + 5), FOUR(i + 6), FOUR(i + 7)
#define FIRST_SUMS                                                                    \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LATER_SUMS                                                                    \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Four warps start to add 32 terms to 64 rows of sums, or unless `adds`, to zeros. Each warp has 16 of the
// rows, and each 8 columns lie as in `multiply_add`.
template <int TILES>
__device__ inline void start_product(int (&sums)[TILES][4], u64 rows, u64 columns, int adds) {
  if constexpr (TILES == 8)
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" FIRST_SUMS "}, %32, %33, adds; }"
                 : THIRTY_TWO(0) : "l"(rows), "l"(columns), "r"(adds));
  else
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" FIRST_SUMS ", " LATER_SUMS "}, %64, %65, adds; }"
                 : THIRTY_TWO(0), THIRTY_TWO(8) : "l"(rows), "l"(columns), "r"(adds));
}

// The compiler must not move any use of the sums past this.
template <int TILES>
__device__ inline void pin(int (&sums)[TILES][4]) {
#pragma unroll
  for (int i = 0; i < TILES; i++) asm volatile("" : FOUR(i)::"memory");
}

__device__ inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#endif
