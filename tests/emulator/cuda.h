// Runs CUDA device code on the CPU, for tests: each thread of a block is a coroutine.
//
// A warp runs until it reaches a block barrier, and only then does the next warp start, so a
// missing barrier gives a wrong result. Asynchronous copies land only when waited for, and wgmma
// reads its operands only then. Blocks run one at a time, so races between blocks are not seen.
#include <setjmp.h>
#include <ucontext.h>

#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define EMULATED
#define __global__
#define __device__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) int2 { int x, y; };

namespace emulator {

enum Fault { NONE, DEADLOCK, MISALIGNED, OUTSIDE_SHARED_MEMORY, MISUSED_BARRIER, MISUSED_WGMMA };
constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 1 << 16, MAX_SHARED = 227 << 10;

// A queue of a fixed size. The standard one would double the time to compile.
template <class T>
struct Queue {
  T items[64];
  unsigned head, tail;
  bool empty() const { return head == tail; }
  void clear() { head = tail = 0; }
  T& front() { return items[head % 64]; }
  void pop() { head++; }
  void push(const T& item) { if (tail - head == 64) __builtin_trap(); items[tail++ % 64] = item; }
};

struct Barrier { unsigned waiting = 0, round = 0; };
struct Copy { void* target; const void* source; int group; };
struct Thread {
  jmp_buf state;
  bool finished;
  Barrier* barrier;
  unsigned round, exchanges;
  int group;
  Queue<Copy> copies;
  bool (*ready)(unsigned, unsigned);  // if set, the thread sleeps until this holds of `awaited`
  unsigned awaited[2];
};
struct Warp { Barrier barrier; alignas(8) char posted[2][32][24]; };

static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static Barrier block;
static jmp_buf scheduler;
static void (*kernel)();
alignas(128) static char shared[MAX_SHARED];
static unsigned shared_size;
static Fault fault;
static unsigned created;  // coroutines

static Thread& self() { return threads[threadIdx.x]; }
static void pause() { if (!_setjmp(self().state)) _longjmp(scheduler, 1); }
static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(self().state, 1);
}

// A coroutine is made once, and runs one kernel after another.
static void serve() {
  for (;;) {
    pause();
    kernel();
    self().finished = true;
  }
}
static void create(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void wait(Barrier& barrier, unsigned members) {
  self().barrier = &barrier, self().round = barrier.round;
  if (++barrier.waiting == members) barrier.waiting = 0, barrier.round++;
  pause();
}

// Each lane posts a value, and can then read any lane's.
template <class T>
auto exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(Warp::posted[0][0]));
  Warp& warp = warps[threadIdx.x / 32];
  auto posted = warp.posted[self().exchanges++ % 2];
  memcpy(posted[threadIdx.x % 32], &value, sizeof value);
  wait(warp.barrier, 32);
  return [posted](int lane) -> const T& { return *(const T*)posted[lane]; };
}

static void check_shared(const void* address) {
  if ((uintptr_t)address % 16) fault = MISALIGNED;
  if (address < shared || address >= shared + shared_size) fault = OUTSIDE_SHARED_MEMORY;
}

static void run_block(bool backwards) {
  const unsigned count = blockDim.x;
  block = {};
  for (unsigned i = 0; i < count; i++) {
    Thread& thread = threads[i];
    thread.finished = false, thread.barrier = nullptr, thread.ready = nullptr, thread.exchanges = thread.group = 0;
    thread.copies.clear(), warps[i / 32].barrier = {};
  }
  memset(shared, 0xC3, shared_size);
  for (bool moved = true; std::exchange(moved, false);)
    for (unsigned first = 0; first < count; first += 32)
      for (bool again = true; std::exchange(again, false);)
        for (unsigned i = first; i < first + 32; i++) {
          const unsigned number = backwards ? count - 1 - i : i;
          const Thread& thread = threads[number];
          if (thread.finished || (thread.barrier && thread.barrier->round == thread.round)) continue;
          if (thread.ready && !thread.ready(thread.awaited[0], thread.awaited[1])) continue;
          resume(number);
          moved = again = true;
        }
  for (unsigned i = 0; i < count; i++)
    if (!threads[i].finished && !fault) fault = DEADLOCK;
}

template <class... A, size_t... I>
void call(void (*function)(A...), void** arguments, std::index_sequence<I...>) {
  function(*(A*)arguments[I]...);
}

template <class... A>
int launch(void (*function)(A...), unsigned blocks, unsigned size, unsigned shared_bytes, void** arguments,
           bool backwards) {
  while (created < size) create(created++);
  static void (*launched)(A...);
  static void** given;
  launched = function, given = arguments, shared_size = shared_bytes;
  kernel = [] { call(launched, given, std::index_sequence_for<A...>{}); };
  gridDim.x = blocks, blockDim.x = size, fault = NONE;
  for (unsigned i = 0; i < blocks && !fault; i++) {
    blockIdx.x = backwards ? blocks - 1 - i : i;
    run_block(backwards);
  }
  if (fault) created = 0;
  return fault;
}

// Three letters for each parameter: " i4" for an int, "*f4" for a pointer to floats, and "*w " for
// one to packed bits, which the host may hold in any unsigned type.
template <class T>
void describe(char*& text) {
  using Value = std::remove_cv_t<std::remove_pointer_t<T>>;
  const bool bits = std::is_class_v<Value> || std::is_unsigned_v<Value>;
  *text++ = std::is_pointer_v<T> ? '*' : ' ';
  *text++ = bits ? 'w' : std::is_floating_point_v<Value> ? 'f' : 'i';
  *text++ = bits ? ' ' : '0' + sizeof(Value);
}
template <class... A>
const char* signature(void (*)(A...)) {
  static char text[3 * sizeof...(A) + 1];
  char* end = text;
  (describe<A>(end), ...);
  return text;
}

}  // namespace emulator

#define EXPORT(name)                                                                                  \
  extern "C" const char* signature_##name() { return emulator::signature(name); }                     \
  extern "C" int launch_##name(unsigned blocks, unsigned size, unsigned shared_bytes, void** arguments, \
                               bool backwards) {                                                      \
    return emulator::launch(name, blocks, size, shared_bytes, arguments, backwards);                  \
  }

// CUDA's built-in functions.
inline void __syncthreads() { emulator::wait(emulator::block, blockDim.x); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(unsigned value) { return __builtin_ffs(value); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline int atomicAdd(int* target, int value) { return std::exchange(*target, *target + value); }
inline long long atomicMax(long long* target, long long value) { return std::exchange(*target, *target > value ? *target : value); }
inline int atomicCAS(int* target, int expected, int value) { return std::exchange(*target, *target == expected ? value : *target); }
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline double rint(double value) { return __builtin_rint(value); }
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline int __vimax3_s32(int a, int b, int c) { return a > b ? (a > c ? a : c) : (b > c ? b : c); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
inline void __syncwarp() { emulator::wait(emulator::warps[threadIdx.x / 32].barrier, 32); }
template <class T>
T __shfl_xor_sync(unsigned, T value, int flip) { return emulator::exchange(value)(threadIdx.x % 32 ^ flip); }
template <class T>
T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)(lane); }
inline int __reduce_add_sync(unsigned, int value) {
  auto values = emulator::exchange(value);
  int sum = 0;
  for (int lane = 0; lane < 32; lane++) sum += values(lane);
  return sum;
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  auto votes = emulator::exchange(vote);
  unsigned all = 0;
  for (int lane = 0; lane < 32; lane++) all |= (unsigned)votes(lane) << lane;
  return all;
}

// The inline PTX of kernels/common.cuh, after the PTX manual.
inline unsigned* shared_memory() { return (unsigned*)emulator::shared; }
inline void start_copy(unsigned* target, const unsigned* source) {
  emulator::check_shared(target);
  if ((uintptr_t)source % 16) emulator::fault = emulator::MISALIGNED;
  if (emulator::fault) return;
  memset(target, 0x3C, 16);
  emulator::self().copies.push({target, source, emulator::self().group});
}
inline void close_copy_group() { emulator::self().group++; }
template <int PENDING>
void wait_for_copies() {
  auto& copies = emulator::self().copies;
  for (; !copies.empty() && copies.front().group < emulator::self().group - PENDING; copies.pop())
    memcpy(copies.front().target, copies.front().source, 16);
}
inline void load_matrices(unsigned (&out)[4], const unsigned* row) {
  emulator::check_shared(row);
  auto rows = emulator::exchange(row);
  for (int j = 0, lane = threadIdx.x % 32; j < 4; j++) out[j] = rows(8 * j + lane / 4)[lane % 4];
}
// With g = lane / 4 and t = lane % 4, a lane holds words t and t + 4 of rows g and g + 8 of A, as
// (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); the same words of column g of B; and the sums
// (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
inline void count_common(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Fragments { unsigned a[4], b[2]; };
  auto lanes = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int word = 0; word < 8; word++)
      sums[i] += __popc(lanes(row % 8 * 4 + word % 4).a[row / 8 + word / 4 * 2] &
                        lanes(column * 4 + word % 4).b[word / 4]);
  }
}
