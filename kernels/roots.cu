// Root pre-selection on tensor cores: what forest.cu's score_roots gives, for filters of 256 bits.
//
// One mma step gives one filter's common bits for 16 probe nodes and 8 roots. Nodes are first
// arranged in that instruction's order: bits as uint2 [tile][filter][lane], where a tile is eight
// nodes and lane 4g + t holds words t and t + 4 of node g; and sizes as int [tile][filter][g].
// A warp takes 32 probe nodes x 32 roots, and a block 64 x 128.
//
// A filter's term of the similarity is floor(common * 2^17 / sizes). While sizes < 512, float32
// division never rounds that up to the next integer. And while common * sizes <= 2^15, it equals
// common * ceil(2^32 / sizes) >> 15. Both hold for blocks of up to 93 columns.

constexpr int WORDS = 8, MAX_SIZES = 512;
constexpr int MAX_PROBE_BITS = 93;  // set in a probe's filter, as in backends/cuda/routes.py

static_assert(32 * WORDS == 256, "one mma step counts one filter");
static_assert(MAX_PROBE_BITS + 32 * WORDS < MAX_SIZES, "the table has a reciprocal for each sum of two sizes");
static_assert(MAX_PROBE_BITS * (MAX_PROBE_BITS + 32 * WORDS) <= 1 << 15, "the reciprocals give the exact quotient");

// One thread arranges one uint2 of `tiles` tiles. Nodes past the last are empty.
extern "C" __global__ void arrange_nodes(const u32* nodes, int count, int tiles, int filters, uint2* bits, int* sizes) {
  const i64 tile = thread_number() / 32 / filters, node = 8 * tile + lane_number() / 4;
  if (tile >= tiles) return;
  auto word = [&](int index) { return node < count ? nodes[(node * (WORDS + 1) + index) * filters + thread_number() / 32 % filters] : 0; };
  bits[thread_number()] = {word(lane_number() % 4), word(lane_number() % 4 + 4)};
  if (lane_number() % 4 == 0) sizes[thread_number() / 4] = word(WORDS);
}

// Fills scores [probe_nodes][trees]. Neighbouring blocks share their roots.
extern "C" __global__ void __launch_bounds__(256, 2)
    score_arranged_roots(const uint2* probe_bits, const int* probe_sizes, int probe_nodes, const uint2* root_bits,
                         const int* root_sizes, int trees, int filters, int* scores) {
  __shared__ u32 reciprocals[MAX_SIZES];
  for (int sizes = threadIdx.x; sizes < MAX_SIZES; sizes += blockDim.x) reciprocals[sizes] = sizes < 2 ? 0 : ~0u / sizes + 1;
  __syncthreads();
  const int probe_blocks = (probe_nodes + 63) / 64, warp = threadIdx.x / 32, lane = lane_number();
  const i64 probe_tile = blockIdx.x % probe_blocks * 8 + warp % 2 * 4, root_tile = blockIdx.x / probe_blocks * 16 + warp / 2 * 4;
  if (8 * probe_tile >= probe_nodes || 8 * root_tile >= trees) return;
  int sums[2][4][4] = {};
  for (int filter = 0; filter < filters; filter++) {
    uint2 a[4], b[4];
    int a_sizes[4];
    int2 b_sizes[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const i64 probe_filter = (probe_tile + i) * filters + filter, root_filter = (root_tile + i) * filters + filter;
      a[i] = probe_bits[32 * probe_filter + lane], a_sizes[i] = probe_sizes[8 * probe_filter + lane / 4];
      b[i] = root_bits[32 * root_filter + lane], b_sizes[i] = ((const int2*)root_sizes)[4 * root_filter + lane % 4];
    }
#pragma unroll
    for (int m = 0; m < 2; m++) {
      const u32 words[4] = {a[2 * m].x, a[2 * m + 1].x, a[2 * m].y, a[2 * m + 1].y};
#pragma unroll
      for (int n = 0; n < 4; n++) {
        int common[4] = {};
        count_common(common, words, b[n].x, b[n].y);
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[m][n][i] += common[i] * reciprocals[a_sizes[2 * m + i / 2] + (i % 2 ? b_sizes[n].y : b_sizes[n].x)] >> 15;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 32; i++) {
    const int m = i / 16, n = i / 4 % 4;
    const i64 probe = 8 * probe_tile + 16 * m + lane / 4 + i / 2 % 2 * 8, tree = 8 * (root_tile + n) + lane % 4 * 2 + i % 2;
    if (probe < probe_nodes && tree < trees) scores[probe * trees + tree] = sums[m][n][i % 4];
  }
}
