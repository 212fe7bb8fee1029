// Compares every pattern with every gallery row, and marks the pairs that pass a test.
//
// A pattern is a probe laid out like a gallery row: turned by one shift, or thinned. Patterns
// and rows form a matrix product in which "multiply" counts differing valid bits.
//
// Mapping: a block of 256 threads owns 128 patterns x 128 rows; a warp, 64 x 32; a thread, the
// 8 x 8 counts that the mma instruction gives it. With g = lane / 4 and t = lane % 4, count
// [m][n][i] is for pattern 16m + g + 8(i / 2) and row 8n + 2t + i % 2 of its warp.
// Shared memory: three stages of 256 lines, each 8 words of code, 8 of mask and 4 of padding,
// which spreads eight lines over all banks.
//
// TENSOR selects 1-bit tensor cores or __popc.

constexpr int THREADS = 256, TILE = 128, STEP = 8, LINE = 2 * STEP + 4, STAGES = 3;
constexpr int STAGE = 2 * TILE * LINE, WARP_M = 4, WARP_N = 4;
constexpr int BAND = 16;  // pattern tiles that pass over the gallery together, sharing the L2 cache
static_assert(STAGES * STAGE * 4 == 61440, "keep in step with FILTER_SHARED_BYTES in launch.py");

struct Matrix {
  const u32 *codes, *masks;
  int count;
};

typedef int Counts[WARP_M][WARP_N][4];

// Lines past the end repeat the last one; their results are dropped.
template <bool MASKED>
__device__ __forceinline__ void stage(u32* lines, Matrix matrix, int first, int words, int step) {
  const int half = threadIdx.x % 2 * 4, line = threadIdx.x / 2;
  const i64 at = (i64)least(first + line, matrix.count - 1) * words + step * STEP + half;
  start_copy(lines + line * LINE + half, matrix.codes + at);
  if (MASKED) start_copy(lines + line * LINE + STEP + half, matrix.masks + at);
}

#if TENSOR
// differing = |zeros_a & ones_b| + |ones_a & zeros_b|, since the native instruction has only AND.
template <bool MASKED, bool VALID>
__device__ __forceinline__ void multiply(const u32* a, const u32* b, Counts& differing, Counts& valid) {
  const int lane = lane_number();
  u32 theirs[WARP_N][4];  // code low, code high, mask low, mask high
#pragma unroll
  for (int n = 0; n < WARP_N; n += MASKED ? 1 : 2) {
    // Without masks, one load has room for the codes of two tiles.
    const int half = lane / 16 * (MASKED ? STEP : 8 * LINE);
    load_matrices(theirs[n], b + (8 * n + lane % 8) * LINE + lane / 8 % 2 * 4 + half);
    if (!MASKED) {
      theirs[n + 1][0] = theirs[n][2], theirs[n + 1][1] = theirs[n][3];
      theirs[n][2] = theirs[n][3] = theirs[n + 1][2] = theirs[n + 1][3] = ~0u;
    }
  }
#pragma unroll
  for (int m = 0; m < WARP_M; m++) {
    u32 code[4], mask[4], zeros[4], ones[4];
    const u32* line = a + (16 * m + lane % 16) * LINE + lane / 16 * 4;
    load_matrices(code, line);
    load_matrices(mask, line + STEP);
#pragma unroll
    for (int i = 0; i < 4; i++) zeros[i] = ~code[i] & mask[i], ones[i] = code[i] & mask[i];
#pragma unroll
    for (int n = 0; n < WARP_N; n++) {
      const u32(&t)[4] = theirs[n];
      count_common(differing[m][n], zeros, t[0] & t[2], t[1] & t[3]);
      if (VALID) count_common(valid[m][n], mask, t[2], t[3]);
      count_common(differing[m][n], ones, ~t[0] & t[2], ~t[1] & t[3]);
    }
  }
}
#else
template <bool MASKED, bool VALID>
__device__ __forceinline__ void multiply(const u32* a, const u32* b, Counts& differing, Counts& valid) {
  a += lane_number() / 4 * LINE, b += lane_number() % 4 * 2 * LINE;
#pragma unroll 1
  for (int word = 0; word < STEP; word++) {
    u32 codes[2 * WARP_N], masks[2 * WARP_N];
#pragma unroll
    for (int j = 0; j < 2 * WARP_N; j++) {
      const u32* at = b + (j / 2 * 8 + j % 2) * LINE + word;
      codes[j] = at[0], masks[j] = MASKED ? at[STEP] : ~0u;
    }
#pragma unroll
    for (int k = 0; k < 2 * WARP_M; k++) {
      const u32 code = a[8 * k * LINE + word], mask = a[8 * k * LINE + STEP + word];
#pragma unroll
      for (int j = 0; j < 2 * WARP_N; j++) {
        const int i = k % 2 * 2 + j % 2;
        differing[k / 2][j / 2][i] += __popc((code ^ codes[j]) & mask & masks[j]);
        if (VALID) valid[k / 2][j / 2][i] += __popc(mask & masks[j]);
      }
    }
  }
}
#endif

// Sets bit `row` of the marks of owner = pattern / `share` where passes(owner, row, d, n).
// MASKED: the gallery has masks. VALID: n is counted. `marks` starts as zeros.
template <bool MASKED, bool VALID, class Test>
__device__ __forceinline__ void filter(Matrix patterns, Matrix gallery, int words, int share, u32* marks,
                                       Test passes) {
  const int pattern_tiles = (patterns.count + TILE - 1) / TILE;
  const int row_tiles = (gallery.count + TILE - 1) / TILE;
  const int band = blockIdx.x / (BAND * row_tiles), within = blockIdx.x % (BAND * row_tiles);
  const int height = least(BAND, pattern_tiles - band * BAND);
  const int first_pattern = (band * BAND + within % height) * TILE, first_row = within / height * TILE;
  const int warp_pattern = threadIdx.x / 128 * 64, warp_row = threadIdx.x / 32 % 4 * 32;
  const int steps = words / STEP;
  u32* const shared = shared_memory();

  auto fetch = [&](int step) {
    if (step < steps) {
      u32* lines = shared + step % STAGES * STAGE;
      stage<true>(lines, patterns, first_pattern, words, step);
      stage<MASKED>(lines + TILE * LINE, gallery, first_row, words, step);
    }
    close_copy_group();
  };

  Counts differing = {}, valid = {};
  for (int step = 0; step < STAGES - 1; step++) fetch(step);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    // After this, the step's lines are visible, and no warp still reads the stage filled next.
    __syncthreads();
    fetch(step + STAGES - 1);
    const u32* lines = shared + step % STAGES * STAGE;
    multiply<MASKED, VALID>(lines + warp_pattern * LINE, lines + (TILE + warp_row) * LINE, differing, valid);
  }

  const int mark_words = (gallery.count + 31) / 32;
#pragma unroll
  for (int k = 0; k < 2 * WARP_M; k++) {
    const int pattern = first_pattern + warp_pattern + 8 * k + lane_number() / 4;
    if (pattern >= patterns.count) continue;
    const int owner = pattern / share;
    u32 passed = 0;
#pragma unroll
    for (int j = 0; j < 2 * WARP_N; j++) {
      const int bit = j / 2 * 8 + lane_number() % 4 * 2 + j % 2, i = k % 2 * 2 + j % 2;
      const int row = first_row + warp_row + bit;
      if (row < gallery.count && passes(owner, row, differing[k / 2][j / 2][i], valid[k / 2][j / 2][i]))
        passed |= 1u << bit;
    }
    if (passed) atomicOr(marks + (i64)owner * mark_words + (first_row + warp_row) / 32, passed);
  }
}

// `bar` is a merit as a plain fraction, lowered by more than these floats can be off.
__device__ __forceinline__ bool may_reach(int differing, int valid, int normalised, float bar) {
  const float m = valid - 2 * differing;
  return valid > 0 && (normalised ? m * fabsf(m) : m) >= bar * valid;
}

// Each probe has one pattern for each shift.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    filter_full(const u32* own_codes, const u32* own_masks, int patterns, const u32* codes, const u32* masks,
                int rows, int words, u32* marks, int share, const float* bars, int normalised) {
  filter<true, true>({own_codes, own_masks, patterns}, {codes, masks, rows}, words, share, marks,
                     [=](int probe, int, int d, int n) { return may_reach(d, n, normalised, bars[probe]); });
}

// A pattern holds the bits on which some neighbouring shifts of a probe agree, so its d is no
// larger than any of theirs; and n is at most the smaller mask.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    filter_bound(const u32* own_codes, const u32* own_masks, int patterns, const u32* codes, const u32* masks,
                 int rows, int words, u32* marks, int share, const float* bars, int normalised,
                 const int* probe_valid, const int* row_valid) {
  filter<true, false>({own_codes, own_masks, patterns}, {codes, masks, rows}, words, share, marks,
                      [=](int probe, int row, int d, int) {
                        return may_reach(d, least(probe_valid[probe], row_valid[row]), normalised, bars[probe]);
                      });
}

// Stage one of the cascade's screen.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    filter_screen(const u32* own_codes, const u32* chosen, int patterns, const u32* codes, int rows, int words,
                  u32* marks, const int* cuts, const u8* levels) {
  filter<false, false>({own_codes, chosen, patterns}, {codes, nullptr, rows}, words, 1, marks,
                       [=](int pattern, int row, int d, int) { return d <= cuts[(i64)pattern * LEVELS + levels[row]]; });
}
