// Compares every pattern with every gallery row, and marks the pairs that pass a test.
//
// A pattern is a probe laid out like a gallery row: turned by one shift, or thinned. Patterns
// and rows form a matrix product in which "multiply" counts differing valid bits. A probe's shifts
// are neighbouring patterns, so one load of a gallery tile serves them all.
//
// Mapping: a block of 256 threads owns 128 patterns x 32N rows; a warp, 64 x 8N; a thread, the
// 8 x 2N counts that the mma instruction gives it. With g = lane / 4 and t = lane % 4, count
// [m][n][i] is for pattern 16m + g + 8(i / 2) and row 8n + 2t + i % 2 of its warp.
// Shared memory: STAGES stages with a line for each pattern and row: STEP words of code, STEP of
// mask and 4 of padding, which spreads eight lines over all banks.
//
// TENSOR selects 1-bit tensor cores or __popc. ROWS, STEP and STAGES are the Tile of tiles.py.

constexpr int THREADS = 256, PATTERNS = 128, LINE = 2 * STEP + 4, WARP_M = 4;
constexpr int BAND = 16;  // pattern tiles that pass over the gallery together, sharing the L2 cache
static_assert((ROWS == 128 || ROWS == 256) && (STEP == 8 || STEP == 16) && STAGES >= 2);

struct Matrix {
  const u32 *codes, *masks;
  int count;
};

template <int N>
using Counts = int[WARP_M][N][4];

// Lines past the end repeat the last one; their results are dropped.
template <bool MASKED, int LINES>
__device__ __forceinline__ void stage(u32* lines, Matrix matrix, int first, int words, int step) {
  // Eight threads write at once. Lines that are PIECES apart give them eight sets of banks.
  constexpr int PIECES = STEP / 4, TOGETHER = THREADS / PIECES;
  const int eight = threadIdx.x / 8, word = threadIdx.x % PIECES * 4;
  const int own = eight / PIECES * 8 + eight % PIECES + threadIdx.x % 8 / PIECES * PIECES;
#pragma unroll
  for (int turn = 0; turn < LINES / TOGETHER; turn++) {
    const int line = own + turn * TOGETHER;
    const i64 at = (i64)least(first + line, matrix.count - 1) * words + word;
    start_copy(lines + line * LINE + word, matrix.codes + at + step * STEP);
    if (MASKED) start_copy(lines + line * LINE + STEP + word, matrix.masks + at + step * STEP);
  }
}

// Each `multiply` adds the counts of eight words.
#if TENSOR
// differing = |zeros_a & ones_b| + |ones_a & zeros_b|, since the native instruction has only AND.
template <bool MASKED, bool VALID, int N>
__device__ __forceinline__ void multiply(const u32* a, const u32* b, Counts<N>& differing, Counts<N>& valid) {
  const int lane = lane_number();
  u32 theirs[N][4];  // code low, code high, mask low, mask high
#pragma unroll
  for (int n = 0; n < N; n += MASKED ? 1 : 2) {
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
    // One product for each tile in turn, so that none waits for the sum of the one before.
#pragma unroll
    for (int i = 0; i < (2 + VALID) * N; i++) {
      const int n = i % N;
      const u32(&t)[4] = theirs[n];
      if (i / N == 0) count_common(differing[m][n], zeros, t[0] & t[2], t[1] & t[3]);
      if (i / N == 1) count_common(differing[m][n], ones, ~t[0] & t[2], ~t[1] & t[3]);
      if (i / N == 2) count_common(valid[m][n], mask, t[2], t[3]);
    }
  }
}
#else
template <bool MASKED, bool VALID, int N>
__device__ __forceinline__ void multiply(const u32* a, const u32* b, Counts<N>& differing, Counts<N>& valid) {
  a += lane_number() / 4 * LINE, b += lane_number() % 4 * 2 * LINE;
#pragma unroll 1
  for (int word = 0; word < 8; word++) {
    u32 codes[2 * N], masks[2 * N];
#pragma unroll
    for (int j = 0; j < 2 * N; j++) {
      const u32* at = b + (j / 2 * 8 + j % 2) * LINE + word;
      codes[j] = at[0], masks[j] = MASKED ? at[STEP] : ~0u;
    }
#pragma unroll
    for (int k = 0; k < 2 * WARP_M; k++) {
      const u32 code = a[8 * k * LINE + word], mask = a[8 * k * LINE + STEP + word];
#pragma unroll
      for (int j = 0; j < 2 * N; j++) {
        const int i = k % 2 * 2 + j % 2;
        differing[k / 2][j / 2][i] += __popc((code ^ codes[j]) & mask & masks[j]);
        if (VALID) valid[k / 2][j / 2][i] += __popc(mask & masks[j]);
      }
    }
  }
}
#endif

// Sets bit `row` of the marks of owner = pattern / `share` where test_of(owner)(fact_of(row), d, n).
// So what a test needs from memory is read once for each owner and row, not for each pair.
// MASKED: the gallery has masks. VALID: n is counted. `marks` starts as zeros.
template <bool MASKED, bool VALID, int N, class FactOf, class TestOf>
__device__ __forceinline__ void filter(Matrix patterns, Matrix gallery, int words, int share, u32* marks,
                                       FactOf fact_of, TestOf test_of) {
  constexpr int STAGE = (PATTERNS + 32 * N) * LINE;
  const int pattern_tiles = (patterns.count + PATTERNS - 1) / PATTERNS;
  const int row_tiles = (gallery.count + 32 * N - 1) / (32 * N);
  const int band = blockIdx.x / (BAND * row_tiles), within = blockIdx.x % (BAND * row_tiles);
  const int height = least(BAND, pattern_tiles - band * BAND);
  const int first_pattern = (band * BAND + within % height) * PATTERNS, first_row = within / height * 32 * N;
  const int warp_pattern = threadIdx.x / 128 * 64, warp_row = threadIdx.x / 32 % 4 * 8 * N;
  const int steps = words / STEP;
  u32* const shared = shared_memory();

  auto fetch = [&](int step, int place) {
    if (step < steps) {
      u32* lines = shared + place * STAGE;
      stage<true, PATTERNS>(lines, patterns, first_pattern, words, step);
      stage<MASKED, 32 * N>(lines + PATTERNS * LINE, gallery, first_row, words, step);
    }
    close_copy_group();
  };

  Counts<N> differing = {}, valid = {};
  for (int step = 0; step < STAGES - 1; step++) fetch(step, step);
#pragma unroll 1
  for (int step = 0, place = 0, vacant = STAGES - 1; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    // After this, the step's lines are visible, and no warp still reads the vacant stage.
    __syncthreads();
    fetch(step + STAGES - 1, vacant);
    const u32 *a = shared + place * STAGE + warp_pattern * LINE, *b = shared + place * STAGE + (PATTERNS + warp_row) * LINE;
#pragma unroll(TENSOR ? STEP / 8 : 1)
    for (int word = 0; word < STEP; word += 8) multiply<MASKED, VALID, N>(a + word, b + word, differing, valid);
    vacant = place, place = place + 1 < STAGES ? place + 1 : 0;
  }

  const int mark_words = (gallery.count + 31) / 32, own_bit = lane_number() % 4 * 2;
#pragma unroll
  for (int part = 0; part < N / 4; part++) {  // one word of marks
    const int first = first_row + warp_row + 32 * part, left = gallery.count - first;
    if (left <= 0) break;
    decltype(fact_of(0)) facts[8];
#pragma unroll
    for (int j = 0; j < 8; j++) facts[j] = fact_of(first + least(own_bit + j / 2 * 8 + j % 2, left - 1));
#pragma unroll
    for (int k = 0; k < 2 * WARP_M; k++) {
      const int pattern = first_pattern + warp_pattern + 8 * k + lane_number() / 4;
      if (pattern >= patterns.count) break;
      const int owner = pattern / share;
      const auto passes = test_of(owner);
      u32 passed = 0;
#pragma unroll
      for (int j = 0; j < 8; j++) {
        const int n = 4 * part + j / 2, i = k % 2 * 2 + j % 2;
        if (passes(facts[j], differing[k / 2][n][i], valid[k / 2][n][i])) passed |= 1u << (j / 2 * 8 + j % 2);
      }
      passed = passed << own_bit & ~0u >> (32 - least(left, 32));
      if (passed) atomicOr(marks + (i64)owner * mark_words + first / 32, passed);
    }
  }
}

// `bar` is a merit as a plain fraction, lowered by more than these floats can be off. So the test
// can be strict, which also rules out a pair with no valid bit.
__device__ __forceinline__ bool may_reach(float differing, float valid, int normalised, float bar) {
  const float m = valid - 2 * differing;
  return m * (normalised ? fabsf(m) : 1) > bar * valid;
}

// Each probe has one pattern for each shift. Two sets of counts leave registers for 128 rows only.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    filter_full(const u32* own_codes, const u32* own_masks, int patterns, const u32* codes, const u32* masks,
                int rows, int words, u32* marks, int share, const float* bars, int normalised) {
  filter<true, true, 4>(
      {own_codes, own_masks, patterns}, {codes, masks, rows}, words, share, marks, [](int) { return 0; },
      [=](int probe) { return [=, bar = bars[probe]](int, int d, int n) { return may_reach(d, n, normalised, bar); }; });
}

// A pattern holds the bits on which some neighbouring shifts of a probe agree, so its d is no
// larger than any of theirs; and n is at most the smaller mask.
extern "C" __global__ void __launch_bounds__(THREADS, ROWS * STEP > 1024 ? 1 : 2)
    filter_bound(const u32* own_codes, const u32* own_masks, int patterns, const u32* codes, const u32* masks,
                 int rows, int words, u32* marks, int share, const float* bars, int normalised,
                 const int* probe_valid, const int* row_valid) {
  filter<true, false, ROWS / 32>(
      {own_codes, own_masks, patterns}, {codes, masks, rows}, words, share, marks,
      [=](int row) { return (float)row_valid[row]; },
      [=](int probe) {
        return [=, bar = bars[probe], own = (float)probe_valid[probe]](float theirs, int d, int) {
          return may_reach(d, fminf(own, theirs), normalised, bar);
        };
      });
}

// Stage one of the cascade's screen.
extern "C" __global__ void __launch_bounds__(THREADS, ROWS * STEP > 1024 ? 1 : 2)
    filter_screen(const u32* own_codes, const u32* chosen, int patterns, const u32* codes, int rows, int words,
                  u32* marks, const int* cuts, const u8* levels) {
  filter<false, false, ROWS / 32>(
      {own_codes, chosen, patterns}, {codes, nullptr, rows}, words, 1, marks, [=](int row) { return (u32)levels[row]; },
      [=](int pattern) { return [own = cuts + (i64)pattern * LEVELS](u32 level, int d, int) { return d <= own[level]; }; });
}
