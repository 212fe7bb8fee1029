// The products of hopper.cu, with the same arguments, for any card: on mma.sync if TENSOR, and
// else on __popc.
//
// Mapping: a persistent block of 256 threads takes units of 256 queries x 128 rows. A warp takes
// 64 x 64, and a thread the 128 counts that the mma instruction gives it. With g = lane / 4 and
// t = lane % 4, count [m][n][i] is for query 16m + g + 8(i / 2) and row 8n + 2t + i % 2 of its warp.
// Shared memory: a ring of STAGES stages. Each holds one step of 256 bits, as two chunks of the
// queries and then two of the rows. The ring runs on from one unit into the next.

constexpr int THREADS = 256, QUERIES = 256, STAGE_WORDS = 8 * (QUERIES + TILE_ROWS);

static_assert(QUERIES == THREADS && 2 * TILE_ROWS == THREADS, "a thread copies both chunks of a query, and one of a row");
static_assert(THREADS / 32 == QUERIES / 64 * (TILE_ROWS / 64), "each warp takes 64 queries x 64 rows");
static_assert(STAGES >= 2, "one stage is read while another is filled");

using Counts = int[4][8][4];

// Adds one step. `queries` and `rows` point to the first chunk of the warp's first line.
#if TENSOR
__device__ __forceinline__ void multiply(const u32* queries, const u32* rows, Counts& counts) {
  const int lane = lane_number();
  u32 row_words[4][4];  // for two tiles of eight rows: both chunks of one, then of the other
#pragma unroll
  for (int pair = 0; pair < 4; pair++)
    load_matrices(row_words[pair], rows + 4 * (16 * pair + lane / 16 * 8 + lane % 8 + lane / 8 % 2 * TILE_ROWS));
#pragma unroll
  for (int m = 0; m < 4; m++) {
    u32 query_words[4];
    load_matrices(query_words, queries + 4 * (16 * m + lane % 16 + lane / 16 * QUERIES));
#pragma unroll
    for (int n = 0; n < 8; n++)
      count_common(counts[m][n], query_words, row_words[n / 2][n % 2 * 2], row_words[n / 2][n % 2 * 2 + 1]);
  }
}
#else
// popcount(a & b) of four words. __popc is slow beside logic, so three words are added first.
__device__ __forceinline__ int count_chunk(const Words4& a, const Words4& b) {
  const u32 x = a.word[0] & b.word[0], y = a.word[1] & b.word[1], z = a.word[2] & b.word[2];
  return __popc(x ^ y ^ z) + 2 * __popc((x & y) | (z & (x | y))) + __popc(a.word[3] & b.word[3]);
}

__device__ __forceinline__ void multiply(const u32* queries, const u32* rows, Counts& counts) {
  const Words4* const query_lines = (const Words4*)queries + lane_number() / 4;
  const Words4* const row_lines = (const Words4*)rows + lane_number() % 4 * 2;
  // Unrolled, this loop would spill. But registers cannot be indexed, so each pass works on the
  // first counts and moves them to the end.
#pragma unroll 1
  for (int n = 0; n < 8; n++) {
#pragma unroll
    for (int m = 0; m < 4; m++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int query = 16 * m + i / 2 * 8, row = 8 * n + i % 2;
        const int sum = counts[m][0][i] + count_chunk(query_lines[query], row_lines[row]) +
                        count_chunk(query_lines[QUERIES + query], row_lines[TILE_ROWS + row]);
#pragma unroll
        for (int later = 1; later < 8; later++) counts[m][later - 1][i] = counts[m][later][i];
        counts[m][7][i] = sum;
      }
  }
}
#endif

// A block's way through its units and their steps.
#ifdef RUNS
struct Cursor {
  RowTiles runs;
  int query_tiles, step, query_tile, row_tile, stop;

  __device__ Cursor(int query_tiles, RowTiles runs) : runs(runs), query_tiles(query_tiles) { enter(blockIdx.x); }
  __device__ bool done() const { return query_tile >= query_tiles; }
  __device__ void advance() {
    step = 0;
    if (++row_tile == stop) enter(query_tile + gridDim.x);
  }
  __device__ void enter(int next) {
    for (step = 0, query_tile = next; !done(); query_tile += gridDim.x) {
      row_tile = runs[query_tile].x, stop = runs[query_tile].y;
      if (row_tile < stop) return;
    }
  }
};
#else
constexpr int BAND = 8;  // tiles of queries that pass over the rows together, sharing the L2 cache

struct Cursor {
  int query_tiles, row_tiles, unit, step, query_tile, row_tile;

  __device__ Cursor(int query_tiles, int row_tiles) : query_tiles(query_tiles), row_tiles(row_tiles) { enter(blockIdx.x); }
  __device__ bool done() const { return unit >= query_tiles * row_tiles; }
  __device__ void advance() { enter(unit + gridDim.x); }
  __device__ void enter(int next) {
    unit = next, step = 0;
    if (done()) return;
    const int top = unit / (BAND * row_tiles) * BAND, height = least(BAND, query_tiles - top), within = unit - top * row_tiles;
    query_tile = top + within % height, row_tile = within / height;
  }
};
#endif

// Lists the pairs for which test_of(query)(row, count). Queries are `steps` long, and in plain rows
// if PLAIN, else tiled. A tile of rows is `row_steps` long. After `high_steps`, the counts so far
// move to the high half.
template <bool PLAIN, class TestOf>
__device__ __forceinline__ void product(const u32* queries, int query_tiles, int steps, const u32* rows, RowTiles row_tiles,
                                        int row_steps, int high_steps, uint2* found, int capacity, int* counts,
                                        TestOf test_of) {
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  u32* const shared = shared_memory();
  const int warp_query = threadIdx.x / 64 * 64, warp_row = threadIdx.x / 32 % 2 * 64;

  Cursor ahead(query_tiles, row_tiles);
  auto fetch = [&](int stage) {
    if (!ahead.done()) {
      u32* const target = shared + stage * STAGE_WORDS + 4 * threadIdx.x;
#pragma unroll
      for (int chunk = 0; chunk < 2; chunk++) {
        const i64 piece = PLAIN ? ((i64)ahead.query_tile * QUERIES + threadIdx.x) * 2 * steps + 2 * ahead.step + chunk
                                : (((i64)ahead.query_tile * steps + ahead.step) * 2 + chunk) * QUERIES + threadIdx.x;
        start_copy(target + 4 * chunk * QUERIES, queries + 4 * piece);
      }
      start_copy(target + 8 * QUERIES, rows + 4 * (((i64)ahead.row_tile * row_steps + ahead.step) * THREADS + threadIdx.x));
      if (++ahead.step == steps) ahead.advance();
    }
    close_copy_group();
  };

  for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage);
  int stage = 0, vacant = STAGES - 1;
  for (Cursor at(query_tiles, row_tiles); !at.done(); at.advance()) {
    Counts sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      wait_for_copies<STAGES - 2>();
      // After this, the step's lines are visible, and no warp still reads the vacant stage.
      __syncthreads();
      fetch(vacant);
      const u32* const lines = shared + stage * STAGE_WORDS;
      multiply(lines + 4 * warp_query, lines + 8 * QUERIES + 4 * warp_row, sums);
      vacant = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
      if (step + 1 == high_steps)
#pragma unroll
        for (int i = 0; i < 128; i++) sums[i / 32][i / 4 % 8][i % 4] = (u32)sums[i / 32][i / 4 % 8][i % 4] << 16;
    }
    const u32 first_row = at.row_tile * TILE_ROWS + warp_row + lane_number() % 4 * 2;
#pragma unroll
    for (int k = 0; k < 8; k++) {
      const u32 query = at.query_tile * QUERIES + warp_query + 8 * k + lane_number() / 4;
      const auto passes = test_of(query);
      u32 bits = 0;
#pragma unroll
      for (int j = 0; j < 16; j++) bits |= (u32)passes(first_row + j / 2 * 8 + j % 2, sums[k / 2][j / 2][k % 2 * 2 + j % 2]) << j;
      for (; bits; bits &= bits - 1) {
        const int j = __ffs(bits) - 1, slot = atomicAdd(&listed, 1);
        if (slot < capacity) found[(i64)blockIdx.x * capacity + slot] = {query, first_row + j / 2 * 8 + j % 2};
      }
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) counts[blockIdx.x] = listed;
}

// In place of hopper.cu's `run`, this takes the sketches' length.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    screen(const u32* queries, const int* cuts, int query_tiles, const u32* rows, RowTiles row_tiles, int steps, uint2* found,
           int capacity, int* counts) {
  product<true>(queries, query_tiles, steps, rows, row_tiles, steps, 0, found, capacity, counts,
                [=](u32 query) { return [cut = cuts[query]](u32, int count) { return count >= cut; }; });
}

#ifndef RUNS
// A slice is four steps.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    bound(const u32* queries, const float* fractions, const int* query_valid, int query_tiles, const u32* rows,
          const int* row_valid, int row_tiles, int plane_slices, int normalised, uint2* found, int capacity, int* counts) {
  product<false>(queries, query_tiles, 8 * plane_slices, rows, row_tiles, 12 * plane_slices, 0, found, capacity, counts,
                 [=](u32 query) {
                   return [=, fraction = fractions[query], valid = query_valid[query]](u32 row, int differing) {
                     return surplus(differing, least(valid, row_valid[row]), normalised, fraction) > 0;
                   };
                 });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    exact(const u32* queries, const float* fractions, const int*, int query_tiles, const u32* rows, const int*,
          int row_tiles, int plane_slices, int normalised, uint2* found, int capacity, int* counts) {
  product<false>(queries, query_tiles, 12 * plane_slices, rows, row_tiles, 12 * plane_slices, 8 * plane_slices, found,
                 capacity, counts, [=](u32 query) {
                   return [=, fraction = fractions[query]](u32, int both) {
                     return surplus((u32)both >> 16, both & 0xFFFF, normalised, fraction) > 0;
                   };
                 });
}
#endif
