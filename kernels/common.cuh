// Placed before every kernel file. NVRTC has no standard headers, so nothing is included.
//
// Templates on the device are two arrays, codes and masks, of u32 [templates][rows][row_words]. A
// row holds its packed bytes as they are stored, the first column in the top bit of the first
// byte, and then zeros. Offsets are 64-bit, since 32 bits overflow below a million templates.
//
// The operands of a product are *tiled*: [tile][chunk][line], where a line is a query or a gallery
// row and a chunk is 16 of its bytes. Any run of a tile's chunks is then one contiguous copy.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

[[maybe_unused]] constexpr u32 WHOLE_WARP = 0xFFFFFFFFu;
[[maybe_unused]] constexpr int TILE_ROWS = 128;  // gallery rows in a tile

// What the screen's tiles of queries meet: so many tiles of rows, all of them; or with RUNS, the
// tiles from x up to y, by a table with an entry for each tile of queries.
#ifdef RUNS
typedef const int2* RowTiles;
#else
typedef int RowTiles;
#endif

struct alignas(16) Words4 {
  u32 word[4];
};

static_assert(sizeof(u32) == 4 && sizeof(int) == 4 && sizeof(i64) == 8, "the host passes int32 and int64");
static_assert(sizeof(Words4) == 16 && sizeof(uint2) == 8, "a chunk is 16 bytes, and a survivor two words");

__device__ __forceinline__ i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ __forceinline__ i64 thread_count() { return (i64)gridDim.x * blockDim.x; }
__device__ __forceinline__ int lane_number() { return threadIdx.x % 32; }

template <class T>
__device__ __forceinline__ T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
__device__ __forceinline__ T most(T a, T b) {
  return a > b ? a : b;
}

// Positive if a pair with these counts may reach a min key. `fraction` is that key as a plain
// fraction, lowered by more than these floats can be off. With no valid bit the result is zero.
__device__ __forceinline__ float surplus(float differing, float valid, bool normalised, float fraction) {
  const float agreement = valid - 2 * differing;
  return agreement * (normalised ? fabsf(agreement) : 1.0f) - fraction * valid;
}

// What a product lists: (query, row) pairs in one part of `found` for each of its blocks.
// counts[part] is the true number, even beyond the part's capacity.
struct Survivors {
  const uint2* pairs;
  int count, block, blocks;  // this is block `block` of the `blocks` that share the part

  __device__ Survivors(const uint2* found, const int* counts, int parts, int capacity)
      : pairs(found + (i64)(blockIdx.x % parts) * capacity),
        count(counts[blockIdx.x % parts]),
        block(blockIdx.x / parts),
        blocks(gridDim.x / parts) {}
};

// What a queued call gives the host: entries of WIDTH ints, in any order, of which the first names
// the step that wrote it. tally[0] counts them. tally[1 + step] is set if a list overflowed in that
// step, and the host then runs the step again in smaller pieces.
template <int WIDTH>
struct Results {
  static_assert(WIDTH >= 3, "the host reads a step, a probe and a row from each entry");
  int *entries, capacity, *tally, step;

  __device__ void overflowed() const { tally[1 + step] = 1; }
  __device__ void append(const int (&values)[WIDTH - 1]) const {
    // Reading first keeps the count from growing without bound.
    const int slot = *(volatile int*)tally < capacity ? atomicAdd(tally, 1) : capacity;
    if (slot >= capacity) return overflowed();
    entries[(i64)slot * WIDTH] = step;
#pragma unroll
    for (int i = 1; i < WIDTH; i++) entries[(i64)slot * WIDTH + i] = values[i - 1];
  }
};

// Every lane must call, and every lane gets the sum.
__device__ __forceinline__ int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800 || defined(EMULATED)
  return __reduce_add_sync(WHOLE_WARP, value);
#else
#pragma unroll
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, step);
  return value;
#endif
}

// Inline PTX. The tests' emulator brings its own version of each.
#ifndef EMULATED
extern __shared__ __align__(128) u32 dynamic_words[];
__device__ __forceinline__ u32* shared_memory() { return dynamic_words; }

// Starts a 16-byte copy to shared memory, which is complete after `wait_for_copies`.
__device__ __forceinline__ void start_copy(u32* target, const u32* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(target)),
               "l"(__cvta_generic_to_global(source))
               : "memory");
#else
  *(Words4*)target = *(const Words4*)source;
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's copies, except those of its latest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if defined(TENSOR) && TENSOR
// Lane 8j + r names row r of matrix j. Lane l receives word l % 4 of row l / 4 of each matrix.
__device__ __forceinline__ void load_matrices(u32 (&out)[4], const u32* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"((u32)__cvta_generic_to_shared(row))
               : "memory");
}

// sums += popcount(a & b), for 16 rows of a and 8 columns of b, 256 bits each.
__device__ __forceinline__ void count_common(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
#endif
