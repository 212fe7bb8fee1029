// The inline PTX of kernels/hopper.cu, after the PTX manual: mbarrier, bulk copies and wgmma.
//
// Each asynchronous step happens as late as it may, and its target holds junk until then. A bulk
// copy lands when a thread waits for its barrier, and wgmma reads shared memory when it is awaited.
// So a stage that is read early or released early gives wrong sums.

namespace emulator {

constexpr unsigned DYNAMIC_START = 1024;  // static shared memory comes first

struct BulkCopy { char* target; const void* source; int bytes; };
struct MemoryBarrier {
  int arrivals, pending, bytes;
  unsigned phase;
  Queue<BulkCopy> copies;

  void settle() {
    if (pending < 0) fault = MISUSED_BARRIER;
    if (!pending && !bytes) phase ^= 1, pending = arrivals;
  }
};
static MemoryBarrier memory_barriers[DYNAMIC_START / 8];
static MemoryBarrier& barrier_at(unsigned address) {
  if (address % 8) fault = MISALIGNED;
  return memory_barriers[address % DYNAMIC_START / 8];
}

// True once the phase of this parity is over.
static bool phase_passed(unsigned address, unsigned parity) {
  MemoryBarrier& barrier = barrier_at(address);
  for (; barrier.phase == parity && !barrier.copies.empty(); barrier.copies.pop()) {
    const BulkCopy& copy = barrier.copies.front();
    memcpy(copy.target, copy.source, copy.bytes);
    barrier.bytes -= copy.bytes, barrier.settle();
  }
  return barrier.phase != parity;
}

// A thread's share of one wgmma. Operand A is in shared memory if `a` is not zero.
struct Wgmma { uint64_t a, b, lines[2][4]; int add; };
struct Wgmmas { Queue<Wgmma> issued; unsigned committed; bool fenced; int sums[64]; };
static Wgmmas wgmmas[MAX_THREADS];

// The 256 bits of a line, by a descriptor with no swizzle: its start, the distance to the second
// chunk, and the distance between groups of eight lines, each in units of 16 bytes.
static void read_line(uint64_t descriptor, int line, uint64_t (&bits)[4]) {
  const unsigned start = descriptor & 0x3FFF, leading = descriptor >> 16 & 0x3FFF, stride = descriptor >> 32 & 0x3FFF;
  if (descriptor & ~0x3FFF3FFF3FFFull) fault = MISUSED_WGMMA;
  for (int chunk = 0; chunk < 2; chunk++) {
    const unsigned at = 16 * (start + chunk * leading + line / 8 * stride + line % 8) - DYNAMIC_START;
    if (at >= shared_size) fault = OUTSIDE_SHARED_MEMORY;
    else memcpy(bits + 2 * chunk, shared + at, 16);
  }
}

static void issue(int (&d)[64], const Wgmma& wgmma) {
  Wgmmas& state = wgmmas[threadIdx.x];
  if (!state.fenced) fault = MISUSED_WGMMA;
  if (state.issued.empty()) memcpy(state.sums, d, sizeof d), memset(d, 0x5A, sizeof d);
  state.issued.push(wgmma);
}

}  // namespace emulator

inline unsigned __cvta_generic_to_shared(const void* pointer) {
  const uintptr_t offset = (const char*)pointer - emulator::shared;
  return offset < emulator::MAX_SHARED ? emulator::DYNAMIC_START + offset : (uintptr_t)pointer % emulator::DYNAMIC_START;
}
inline void barrier_init(unsigned address, int arrivals) { emulator::barrier_at(address) = {arrivals, arrivals}; }
inline void publish_barriers() {}
inline void barrier_expect(unsigned address, int bytes) {
  auto& barrier = emulator::barrier_at(address);
  barrier.bytes += bytes, barrier.pending--, barrier.settle();
}
inline void barrier_arrive(unsigned address) { barrier_expect(address, 0); }
inline void barrier_wait(unsigned address, unsigned parity) {
  auto& thread = emulator::self();
  if (emulator::phase_passed(address, parity)) return;
  thread.ready = emulator::phase_passed, thread.awaited[0] = address, thread.awaited[1] = parity;
  emulator::pause();
  thread.ready = nullptr;
}
inline void bulk_copy(unsigned target, const void* source, int bytes, unsigned address) {
  char* const start = emulator::shared + (target - emulator::DYNAMIC_START);
  emulator::check_shared(start), emulator::check_shared(start + bytes - 16);
  if ((uintptr_t)source % 16) emulator::fault = emulator::MISALIGNED;
  if (emulator::fault) return;
  memset(start, 0x3C, bytes);
  emulator::barrier_at(address).copies.push({start, source, bytes});
}

inline void begin_counts() { emulator::wgmmas[threadIdx.x].fenced = true; }
inline void count_common(int (&d)[64], unsigned long long a, unsigned long long b, int add) {
  emulator::issue(d, {a, b, {}, add});
}
// A's fragments are those of mma.m16n8k256, for each warp's 16 lines.
inline void count_common(int (&d)[64], const unsigned (&a)[4], unsigned long long b, int add) {
  struct Fragment { unsigned words[4]; };
  auto lanes = emulator::exchange(Fragment{{a[0], a[1], a[2], a[3]}});
  emulator::Wgmma wgmma = {0, b, {}, add};
  for (int half = 0; half < 2; half++)
    for (int word = 0; word < 8; word++)
      wgmma.lines[half][word / 2] |= (uint64_t)lanes(threadIdx.x % 32 / 4 * 4 + word % 4).words[half + word / 4 * 2] << word % 2 * 32;
  emulator::issue(d, wgmma);
}
inline void commit_counts() { emulator::wgmmas[threadIdx.x].committed = emulator::wgmmas[threadIdx.x].issued.tail; }
inline void await_counts(int (&d)[64]) {
  auto& state = emulator::wgmmas[threadIdx.x];
  const int lane = threadIdx.x % 32, first_line = threadIdx.x / 32 % 4 * 16 + lane / 4;
  if (state.committed != state.issued.tail) emulator::fault = emulator::MISUSED_WGMMA;
  for (; !state.issued.empty(); state.issued.pop()) {
    auto& wgmma = state.issued.front();
    if (wgmma.a)
      for (int half = 0; half < 2; half++) emulator::read_line(wgmma.a, first_line + 8 * half, wgmma.lines[half]);
    for (int j = 0; j < 32; j++) {
      uint64_t row[4] = {};
      emulator::read_line(wgmma.b, j / 2 * 8 + lane % 4 * 2 + j % 2, row);
      for (int half = 0; half < 2; half++) {
        unsigned sum = wgmma.add ? state.sums[j / 2 * 4 + 2 * half + j % 2] : 0;
        for (int word = 0; word < 4; word++) sum += __builtin_popcountll(wgmma.lines[half][word] & row[word]);
        state.sums[j / 2 * 4 + 2 * half + j % 2] = sum;
      }
    }
  }
  memcpy(d, state.sums, sizeof d);
  state.fenced = false;
  __syncwarp();  // the instruction is the whole warp's
}
inline void move_to_high_half(int& sum) { sum = (unsigned)sum << 16; }
inline void replace_with_bits(int& sum, float value) { memcpy(&sum, &value, 4); }
