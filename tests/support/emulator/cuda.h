// Enough of CUDA to run a twin's source on the host, a block at a time. Its threads are coroutines.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

template <typename To, typename From>
static To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
static int __float_as_int(float x) { return same_bits<int>(x); }
static float __int_as_float(int x) { return same_bits<float>(x); }
static long long __double_as_longlong(double x) { return same_bits<long long>(x); }
static double __longlong_as_double(long long x) { return same_bits<double>(x); }
static unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
static unsigned atomicAdd(unsigned* word, unsigned more) { return (*word += more) - more; }
static void __threadfence_block() {}
static unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= ((1ull * b << 32 | a) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
template <typename T> static T min(T a, T b) { return a < b ? a : b; }
template <typename T> static T max(T a, T b) { return a > b ? a : b; }

namespace emulator {

constexpr int MOST = 1024, STACK = 1 << 16;
struct Barrier { unsigned live, waiting, turn; };
static Barrier block, warps[MOST / 32];
// Only a thread's start needs a context. Jumps make no system call, and so are far quicker.
static jmp_buf scheduler, threads[MOST];
static char stacks[MOST][STACK];
static bool has_ended[MOST], needs_coroutines;
static jmp_buf restart;
static void (*body)();

static void yield() {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void wait_at(Barrier& barrier) {
  // Threads run as plain calls until one first waits. No kernel has written global memory by then.
  if (!needs_coroutines) longjmp(restart, 1);
  unsigned turn = barrier.turn;
  for (barrier.waiting++; barrier.turn == turn;) {
    if (barrier.waiting == barrier.live) barrier.waiting = 0, barrier.turn++;
    else yield();
  }
}

static void run_thread() {
  for (;;) {
    yield();
    body();
    has_ended[threadIdx.x] = true, block.live--, warps[threadIdx.x / 32].live--;
  }
}

static void start_threads() {
  static ucontext_t start;
  for (threadIdx.x = 0; threadIdx.x < MOST; threadIdx.x++) {
    getcontext(&start);
    start.uc_stack = {stacks[threadIdx.x], 0, STACK};
    makecontext(&start, run_thread, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
  }
}

static void run_block() {
  block = {blockDim.x};
  for (unsigned t = 0; t < blockDim.x; t++) warps[t / 32] = {t % 32 + 1}, has_ended[t] = false;
  while (block.live)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
      if (!has_ended[threadIdx.x] && !_setjmp(scheduler)) _longjmp(threads[threadIdx.x], 1);
}

static void run(unsigned grid, unsigned size, void (*kernel)()) {
  body = kernel, blockDim.x = size, gridDim.x = grid;
  if (setjmp(restart)) needs_coroutines = true, start_threads();
  // Backwards, since no order of blocks may matter.
  for (blockIdx.x = grid; blockIdx.x--;) {
    if (needs_coroutines) run_block();
    else for (threadIdx.x = 0; threadIdx.x < size; threadIdx.x++) body();
  }
}

// What each lane of this warp gives. Calls take turns with two tables, so one wait is enough.
template <typename T>
static const T* from_warp(T value) {
  static T tables[2][MOST];
  T* table = tables[warps[threadIdx.x / 32].turn % 2];
  table[threadIdx.x] = value;
  wait_at(warps[threadIdx.x / 32]);
  return table + threadIdx.x / 32 * 32;
}

}  // namespace emulator

static void __syncthreads() { emulator::wait_at(emulator::block); }
static void __syncwarp() { emulator::wait_at(emulator::warps[threadIdx.x / 32]); }

template <typename T>
static T __shfl_xor_sync(unsigned, T value, int gap) { return emulator::from_warp(value)[threadIdx.x % 32 ^ gap]; }

template <typename T>
static T __shfl_sync(unsigned, T value, int lane) { return emulator::from_warp(value)[lane]; }

static unsigned __ballot_sync(unsigned, bool vote) {
  unsigned bits = 0;
  const bool* votes = emulator::from_warp(vote);
  for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
  return bits;
}
