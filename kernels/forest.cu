// The Bloom forest: the transform, root pre-selection and tree descent.
//
// A node is u32 [words + 1][filters]: one filter in each column, and its size in the last row.
// A lane takes a filter, so a warp reads whole lines. See FilterShape in backends/protocol.py.

constexpr float SIMILARITY_SCALE = 1 << 17;  // as in backends/protocol.py
constexpr int FULL_WEIGHT = 1 << 15;         // likewise
constexpr int SQUARE = 4;                    // a warp compares 4 probes with 4 roots

// One thread makes one filter of nodes [templates][shift_count], which start as zeros.
extern "C" __global__ void bloom_transform(const u8* codes, const u8* masks, int templates, int template_bytes,
                                           int columns, const int* bands, int band_count, int height, int width,
                                           int extremes, const int* shifts, int shift_count, int words, int filters,
                                           u32* nodes) {
  const int blocks = (columns + width - 1) / width, row_bytes = (columns + 31) / 32 * 4;
  const i64 node = thread_number() / filters;
  const int filter = thread_number() % filters;
  if (node >= (i64)templates * shift_count || filter >= band_count * blocks) return;
  const i64 band = node / shift_count * template_bytes + bands[filter / blocks] * row_bytes;
  const int first = filter % blocks * width, shift = shifts[node % shift_count];
  u32* const out = nodes + node * (words + 1) * filters + filter;
  u32 size = 0;
  for (int target = first; target < least(first + width, columns); target++) {
    const int column = (target - shift + columns) % columns;
    int value = 0, valid = 0;
    for (int digit = 0; digit < height; digit++) {
      const i64 at = band + digit * row_bytes + column / 8;
      value |= (codes[at] >> (7 - column % 8) & 1) << digit;
      valid += masks[at] >> (7 - column % 8) & 1;
    }
    if (2 * valid < height || (!extremes && (value == 0 || value == (1 << height) - 1))) continue;
    const u32 bit = 1u << value % 32, before = out[value / 32 * filters];
    out[value / 32 * filters] = before | bit;
    size += !(before & bit);
  }
  out[words * filters] = size;
}

// The similarities of M nodes to N others. Every lane must call, and every lane gets them all.
template <int M, int N>
__device__ __forceinline__ void compare(const u32* const (&a)[M], const u32* const (&b)[N], int words, int filters,
                                        int (&similarity)[M][N]) {
  int sums[M][N] = {};
  for (int filter = lane_number(); filter < filters; filter += 32) {
    int common[M][N] = {};
    u32 probe_words[M], node_words[N];
    auto load = [&](int word) {
#pragma unroll
      for (int m = 0; m < M; m++) probe_words[m] = a[m][word * filters + filter];
#pragma unroll
      for (int n = 0; n < N; n++) node_words[n] = b[n][word * filters + filter];
    };
    for (int word = 0; word < words; word++) {
      load(word);
#pragma unroll
      for (int i = 0; i < M * N; i++) common[i / N][i % N] += __popc(probe_words[i / N] & node_words[i % N]);
    }
    load(words);
#pragma unroll
    for (int i = 0; i < M * N; i++) {
      const u32 sizes = probe_words[i / N] + node_words[i % N];
      sums[i / N][i % N] += (int)__fdiv_rn(common[i / N][i % N] * SIMILARITY_SCALE, sizes ? sizes : 1);
    }
  }
#pragma unroll
  for (int i = 0; i < M * N; i++) similarity[i / N][i % N] = warp_sum(sums[i / N][i % N]);
}

// Fills scores [probe_nodes][trees]. Neighbouring warps share their roots.
extern "C" __global__ void score_roots(const u32* probes, int probe_nodes, const u32* roots, int trees, int words,
                                       int filters, int* scores) {
  const int squares = (probe_nodes + SQUARE - 1) / SQUARE;
  const i64 warp = thread_number() / 32, size = (words + 1) * filters;
  const int first_probe = warp % squares * SQUARE, first_tree = warp / squares * SQUARE;
  if (first_tree >= trees) return;
  const u32 *a[SQUARE], *b[SQUARE];
#pragma unroll
  for (int i = 0; i < SQUARE; i++) {
    a[i] = probes + least(first_probe + i, probe_nodes - 1) * size;
    b[i] = roots + least(first_tree + i, trees - 1) * size;
  }
  int similarity[SQUARE][SQUARE];
  compare(a, b, words, filters, similarity);
#pragma unroll
  for (int i = 0; i < SQUARE * SQUARE; i++) {
    const int probe = first_probe + i / SQUARE, tree = first_tree + i % SQUARE;
    if (lane_number() == i && probe < probe_nodes && tree < trees)
      scores[(i64)probe * trees + tree] = similarity[i / SQUARE][i % SQUARE];
  }
}

// One warp picks one probe's `count` best trees from scores [probes][shift_count][trees], into
// chosen, shift_indexes and similarities [probes][count]. A lane reads back only what it wrote to best
// [probes][trees].
extern "C" __global__ void select_roots(const int* scores, const int* weights, int probes, int shift_count, int trees,
                                        int count, int* best, int* chosen, int* shift_indexes, int* similarities) {
  const i64 probe = thread_number() / 32;
  if (probe >= probes) return;
  const int lane = lane_number();
  scores += probe * shift_count * trees, best += probe * trees;
  auto score_at = [&](int shift_index, int tree) { return scores[(i64)shift_index * trees + tree]; };
  auto best_shift = [&](int tree) {
    int found = 0;
    for (int shift_index = 1; shift_index < shift_count; shift_index++)
      if (score_at(shift_index, tree) > score_at(found, tree)) found = shift_index;
    return found;
  };
  for (int tree = lane; tree < trees; tree += 32)
    best[tree] = (i64)score_at(best_shift(tree), tree) * weights[tree] / FULL_WEIGHT;
  auto above = [&](int value) {
    int found = 0;
    for (int tree = lane; tree < trees; tree += 32) found += best[tree] > value;
    return warp_sum(found);
  };
  int last = 0;  // the count-th best score, found bit by bit
  for (int bit = 1 << 30; bit; bit /= 2)
    if (above((last | bit) - 1) >= count) last |= bit;
  int ties_left = count - above(last), written = 0;
  const u32 earlier = (1u << lane) - 1;
  for (int first = 0; first < trees; first += 32) {
    const int tree = first + lane, score = tree < trees ? best[tree] : -1;
    const u32 ties = __ballot_sync(WHOLE_WARP, score == last);
    const bool take = score > last || (score == last && __popc(ties & earlier) < ties_left);
    const u32 taken = __ballot_sync(WHOLE_WARP, take);
    if (take) {
      const int shift_index = best_shift(tree);
      const i64 slot = probe * count + written + __popc(taken & earlier);
      chosen[slot] = tree, shift_indexes[slot] = shift_index, similarities[slot] = score_at(shift_index, tree);
    }
    ties_left -= __popc(ties), written += __popc(taken);
  }
}

// In place of select_roots, where every tree is descended and no root is compared.
extern "C" __global__ void select_all_trees(int descents, int trees, int* selected) {
  const i64 descent = thread_number(), plane = descents;
  if (descent < descents) selected[descent] = descent % trees, selected[plane + descent] = 0, selected[2 * plane + descent] = -1;
}

// One warp makes one descent through nodes [trees][2 * leaves - 2], from selected [3][descents] to
// ends [4][descents]. Counting the root as 1, node n has the children 2n and 2n + 1, and is stored
// at n - 2. See Descent in backends/protocol.py. All lanes of a warp take the same branches.
extern "C" __global__ void descend(const u32* probes, int shift_count, const u32* nodes, int leaves, int words,
                                   int filters, const int* selected, int count, int descents, int quick,
                                   int ordered, int enough, int leap, int* ends) {
  const i64 descent = thread_number() / 32, size = (words + 1) * filters, plane = descents;
  if (descent >= descents) return;
  const u32* const probe_words[1] = {probes + (descent / count * shift_count + selected[plane + descent]) * size};
  nodes += (i64)selected[descent] * (2 * leaves - 2) * size;
  int node = 1, similarity = selected[2 * plane + descent], compared = 0, gain = 0;
  auto similarity_of = [&](int child) {
    const u32* const node_words[1] = {nodes + (child - 2) * size};
    int result[1][1];
    compare(probe_words, node_words, words, filters, result);
    compared++;
    return result[0][0];
  };
  while (0 < node && node < leaves && similarity < enough && gain < leap) {
    const int before = similarity;
    const bool quick_step = quick && before >= 0;
    similarity = similarity_of(node *= 2);
    if (!quick_step || similarity < before) {
      const int right = similarity_of(node + 1);
      if (quick_step || right > similarity) node++, similarity = right;
    }
    if (before >= 0 && similarity - before > gain) gain = similarity - before;
    if (ordered && similarity < before) node = 0;
  }
  if (lane_number()) return;
  ends[descent] = node, ends[plane + descent] = similarity;
  ends[2 * plane + descent] = compared, ends[3 * plane + descent] = gain;
}
