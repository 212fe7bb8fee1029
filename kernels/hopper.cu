// Thresholded 1-bit matrix products on Hopper's wgmma (sm_90a). Each lists (query, row) pairs.
//
//   screen   popcount(query & row) >= cut[query], for short rows. The queries stay in registers.
//   bound    For long rows; both operands stream. A query has the planes [zeros, ones] and a row
//            [ones, zeros], so the product counts differing bits. The valid bits are taken as the
//            smaller mask's, which can only let more pairs pass.
//   exact    As `bound`, with the masks as a third plane. One sum holds both counts, differing bits
//            above valid ones, so a template must have under 65,536 bits.
//
// Streamed operands are tiled (common.cuh), so one bulk copy fills a stage and no tensor map is
// needed. A stage holds STEPS steps of 256 bits. A block is GROUPS warpgroups that count. In `bound`
// and `exact` one more warp copies; in `screen` thread 0 does, since a 17th warp would cut each
// thread to 96 registers. Blocks are persistent, and list their pairs as Survivors (common.cuh).
//
// The PTX, the descriptors and the order of the barriers are those that were proven on an H100.
// Change them only with a card at hand.

constexpr int ROWS = TILE_ROWS, ROW_BYTES = ROWS * 32 * STEPS;
constexpr int SHARED_LIMIT = 226 << 10;  // for the stages: a block's 227 KB, less the barriers

static_assert(ROWS == 128, "the wgmma instruction is m64n128, and a thread holds 64 of its counts");
static_assert(SHARED_LIMIT < 1 << 18, "a descriptor has 18 bits for an address");

#ifndef EMULATED
__device__ __forceinline__ void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
__device__ __forceinline__ void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ __forceinline__ void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
__device__ __forceinline__ void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ __forceinline__ void barrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}
__device__ __forceinline__ void bulk_copy(u32 target, const void* source, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

#define EIGHT(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])
#define SUMS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)

#define SUM_NAMES \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}"

// d (+)= popcount(a & b) for 64 queries x 128 rows x 256 bits. With g = lane / 4 and t = lane % 4,
// d[4j + i] is for query 16 * warp + g + 8 * (i / 2) and row 8j + 2t + i % 2.
__device__ __forceinline__ void count_common(int (&d)[64], u64 a, u64 b, int add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128k256.s32.b1.b1.and.popc " SUM_NAMES
               ", %64, %65, add; }"
               : SUMS
               : "l"(a), "l"(b), "r"(add));
}
// The same from registers: a[i] is word t + 4 * (i / 2) of query 16 * warp + g + 8 * (i % 2).
__device__ __forceinline__ void count_common(int (&d)[64], const u32 (&a)[4], u64 b, int add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0; wgmma.mma_async.sync.aligned.m64n128k256.s32.b1.b1.and.popc " SUM_NAMES
               ", {%64, %65, %66, %67}, %68, add; }"
               : SUMS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}
__device__ __forceinline__ void begin_counts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_counts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void await_counts(int (&d)[64]) { asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory"); }

// These two keep a sum in its register. Plain C++ would make the compiler copy it, and spill.
__device__ __forceinline__ void move_to_high_half(int& sum) { asm volatile("shl.b32 %0, %0, 16;" : "+r"(sum)); }
__device__ __forceinline__ void replace_with_bits(int& sum, float value) {
  asm volatile("mov.b32 %0, %1;" : "+r"(sum) : "f"(value));
}
#endif

// No swizzle: eight lines of 16 bytes are contiguous, and the next chunk lies 16 * `lines` bytes on.
__device__ __forceinline__ u64 descriptor(u32 address, int lines) {
  return (address & 0x3FFFF) >> 4 | (u64)lines << 16 | (u64)8 << 32;
}

// The ring of stages, as one thread goes round it. A stage has two barriers: full, then empty.
struct Ring {
  u32 barriers, stage = 0, phase = 0;

  __device__ Ring(u64* words, int* listed) : barriers(__cvta_generic_to_shared(words)) {
    if (threadIdx.x == 0) {
      for (int i = 0; i < STAGES; i++) barrier_init(barriers + 16 * i, 1), barrier_init(barriers + 16 * i + 8, 4 * GROUPS);
      *listed = 0;
      publish_barriers();
    }
    __syncthreads();
  }
  __device__ u32 full() const { return barriers + 16 * stage; }
  __device__ void wait_until_full() const { barrier_wait(full(), phase); }
  __device__ void claim(int bytes) const { barrier_wait(full() + 8, phase ^ 1), barrier_expect(full(), bytes); }
  // Only wgmma may read a stage: an ordinary load could still be in flight when the next copy lands.
  __device__ void release() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(full() + 8);
  }
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Lists those of a thread's 32 counts for one query that reach `cut`. It tries their maximum first,
// then the maxima of four parts, and single counts only in a part that passes.
__device__ __forceinline__ void list_passing(const int (&d)[64], int half, int cut, u32 query, u32 first_row, uint2* found,
                                             int capacity, int* listed) {
  auto count = [&](int j) { return d[j / 2 * 4 + 2 * half + j % 2]; };
  int parts[4];
#pragma unroll
  for (int part = 0; part < 4; part++) {
    const int first = 9 * part;
    parts[part] = __vimax3_s32(count(first), count(first + 1), count(first + 2));
#pragma unroll
    for (int j = first + 3; j < first + 9 && j < 32; j += 2) parts[part] = __vimax3_s32(parts[part], count(j), count(j + 1));
  }
  if (__vimax3_s32(parts[0], parts[1], parts[2]) < cut && parts[3] < cut) return;
  u32 bits = 0;
#pragma unroll
  for (int part = 0; part < 4; part++)
    if (parts[part] >= cut)
#pragma unroll
      for (int j = 9 * part; j < 9 * part + 9 && j < 32; j++) bits |= (u32)(count(j) >= cut) << j;
  for (; bits; bits &= bits - 1) {
    const int j = __ffs(bits) - 1, slot = atomicAdd(listed, 1);
    if (slot < capacity) found[(u64)blockIdx.x * capacity + slot] = {query, first_row + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2};
  }
}

#ifdef DEPTH
static_assert(GROUPS <= 4, "a 17th warp would cut each thread to 96 registers");
static_assert(STAGES >= 2 && STAGES % 2 == 0, "half of the ring is fetched ahead");
static_assert(STAGES * ROW_BYTES <= SHARED_LIMIT, "the ring must fit in shared memory");

// A unit of work is one tile of 64 * GROUPS * DEPTH queries, in plain rows, against `run` tiles of rows.
// Neighbouring blocks take the same rows, so that those come from the L2 cache. With RUNS, a tile of
// queries is one unit, and the table gives its rows.
extern "C" __global__ void __launch_bounds__(128 * GROUPS, 1)
    screen(const u32* queries, const int* cuts, int query_tiles, const u8* rows, RowTiles row_tiles, int run, uint2* found,
           int capacity, int* counts) {
  __shared__ u64 barriers[2 * STAGES];
  __shared__ int listed;
  Ring ring(barriers, &listed);
  const u32 stages = __cvta_generic_to_shared(shared_memory());
#ifdef RUNS
  const int units = query_tiles, lane = threadIdx.x % 32;
#else
  const int units = query_tiles * ((row_tiles + run - 1) / run), lane = threadIdx.x % 32;
#endif

  Ring filling = ring;
  int d[64], cut[DEPTH][2];
  u32 a[DEPTH][STEPS][4];
  for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
#ifdef RUNS
    const int first = row_tiles[unit].x, stop = row_tiles[unit].y;
#else
    const int first = unit / query_tiles * run, stop = least(first + run, row_tiles);
#endif
    auto fetch = [&](int tile) {
      if (tile >= stop) return;
      if (threadIdx.x == 0) {
        filling.claim(ROW_BYTES);
        bulk_copy(stages + filling.stage * ROW_BYTES, rows + (u64)tile * ROW_BYTES, ROW_BYTES, filling.full());
      }
      filling.advance();
    };
    for (int tile = first; tile < first + STAGES / 2; tile++) fetch(tile);
    // A block takes another tile of queries in each run, so that one with many survivors delays no block for long.
    const u32 query = ((unit + unit / query_tiles) % query_tiles * 4 * GROUPS + threadIdx.x / 32) * 16 * DEPTH + lane / 4;
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
#pragma unroll
      for (int i = 0; i < 4 * STEPS; i++)
        a[k][i / 4][i % 4] = queries[(u64)(query + 16 * k + 8 * (i % 2)) * 8 * STEPS + i / 2 * 4 + lane % 4];
      cut[k][0] = cuts[query + 16 * k], cut[k][1] = cuts[query + 16 * k + 8];
    }
    for (int tile = first; tile < stop; tile++, ring.advance()) {
      const u64 b = descriptor(stages + ring.stage * ROW_BYTES, ROWS);
      ring.wait_until_full();
#pragma unroll
      for (int k = 0; k < DEPTH; k++) {
        __syncwarp();
        begin_counts();
#pragma unroll
        for (int step = 0; step < STEPS; step++) count_common(d, a[k][step], b + 2 * ROWS * step, step);
        commit_counts();
        if (k == 0) fetch(tile + STAGES / 2), __syncwarp();
        await_counts(d);
        if (k == DEPTH - 1) ring.release();
#pragma unroll
        for (int half = 0; half < 2; half++)
          list_passing(d, half, cut[k][half], query + 16 * k + 8 * half, tile * ROWS, found, capacity, &listed);
      }
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) counts[blockIdx.x] = listed;
}

#else
static_assert(STEPS == 4, "a stage is one slice of 1,024 bits, as in backends/cuda/routes.py");
static_assert(EXACT == 0 || EXACT == 1, "EXACT is added to the number of planes");
static_assert(STAGES * (ROW_BYTES + 64 * GROUPS * 32 * STEPS) <= SHARED_LIMIT, "the ring must fit in shared memory");

// `exact` if EXACT, else `bound`. A unit of work is one tile of 64 * GROUPS queries against one tile of
// rows. A plane is `plane_slices` stages long, and a tile of rows always has three planes.
// BAND tiles of queries pass over the rows together.
extern "C" __global__ void __launch_bounds__(128 * GROUPS + 32, 1)
    scan(const u8* queries, const float* fractions, const int* query_valid, int query_tiles, const u8* rows,
         const int* row_valid, int row_tiles, int plane_slices, int normalised, uint2* found, int capacity, int* counts) {
  constexpr int QUERIES = 64 * GROUPS, QUERY_BYTES = QUERIES * 32 * STEPS, STAGE_BYTES = ROW_BYTES + QUERY_BYTES, BAND = 8;
  __shared__ u64 barriers[2 * STAGES];
  __shared__ int listed;
  Ring ring(barriers, &listed);
  const u32 stages = __cvta_generic_to_shared(shared_memory());
  const int units = query_tiles * row_tiles, group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
  const int slices = (2 + EXACT) * plane_slices;
  auto tiles_of = [=](int unit) {
    const int top = unit / (BAND * row_tiles) * BAND, height = least(BAND, query_tiles - top), within = unit - top * row_tiles;
    return int2{top + within % height, within / height};
  };

  if (group == GROUPS) {
    for (int unit = blockIdx.x; lane == 0 && unit < units; unit += gridDim.x) {
      const auto [query_tile, row_tile] = tiles_of(unit);
      for (int slice = 0; slice < slices; slice++, ring.advance()) {
        const u32 target = stages + ring.stage * STAGE_BYTES;
        ring.claim(STAGE_BYTES);
        bulk_copy(target, rows + ((u64)row_tile * 3 * plane_slices + slice) * ROW_BYTES, ROW_BYTES, ring.full());
        bulk_copy(target + ROW_BYTES, queries + ((u64)query_tile * slices + slice) * QUERY_BYTES, QUERY_BYTES, ring.full());
      }
    }
  } else {
    int d[64];
    for (int unit = blockIdx.x; unit < units; unit += gridDim.x) {
      const auto [query_tile, row_tile] = tiles_of(unit);
      const u32 query = query_tile * QUERIES + threadIdx.x / 32 * 16 + lane / 4;
      const float fraction[2] = {fractions[query], fractions[query + 8]};
#pragma unroll 1
      for (int slice = 0; slice < slices; slice++, ring.advance()) {
        const u32 stage = stages + ring.stage * STAGE_BYTES;
        const u64 a = descriptor(stage + ROW_BYTES + 64 * 16 * group, QUERIES), b = descriptor(stage, ROWS);
        ring.wait_until_full();
        begin_counts();
#pragma unroll
        for (int step = 0; step < STEPS; step++) count_common(d, a + 2 * QUERIES * step, b + 2 * ROWS * step, step || slice);
        commit_counts(), await_counts(d);
        ring.release();
        if (EXACT && slice + 1 == 2 * plane_slices)
#pragma unroll
          for (int i = 0; i < 64; i++) move_to_high_half(d[i]);
      }
      // Each count becomes the bits of its surplus. A positive float is a positive integer.
      const int* const valid_of_rows = row_valid + row_tile * ROWS + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < 64; i++) {
        const int half = i / 2 % 2, differing = EXACT ? (u32)d[i] >> 16 : d[i];
        const int valid = EXACT ? d[i] & 0xFFFF : least(query_valid[query + 8 * half], valid_of_rows[i / 4 * 8 + i % 2]);
        replace_with_bits(d[i], surplus(differing, valid, normalised, fraction[half]));
      }
#pragma unroll
      for (int half = 0; half < 2; half++) list_passing(d, half, 1, query + 8 * half, row_tile * ROWS, found, capacity, &listed);
      __syncwarp();
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) counts[blockIdx.x] = listed;
}
#endif
