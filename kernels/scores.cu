// Exact scores: the operands of exhaustive search, the scoring of listed pairs, and the top K.
//
// A probe is first *extended*: uint2 [rows][extended_words] of code and mask, in which each row
// starts max_shift columns early and wraps round, and the first column is a word's top bit. The
// probe at shift s is then the same row read from the *offset* max_shift - s. The bits that fall
// on a row's padding are arbitrary, and harmless, since every gallery mask is zero there.

constexpr int RANK_KEY_BITS = 40;  // as in core/scores.py
constexpr i64 NO_MIN_KEY = -((i64)1 << 61);
constexpr int MAX_TEMPLATE_BITS = 1 << 20;  // as in core/templates.py

static_assert((i64)MAX_TEMPLATE_BITS << RANK_KEY_BITS < -NO_MIN_KEY, "every rank key lies above NO_MIN_KEY, and fits in an i64");

// Converts between a stored word and one whose top bit is its first column.
__device__ __forceinline__ u32 swap_bytes(u32 word) { return __byte_perm(word, 0, 0x0123); }

// Eight bits of a packed row from `column` on, wrapping round.
__device__ __forceinline__ u32 byte_at(const u8* row, int columns, int column) {
  if (column + 8 <= columns) return (row[column / 8] << 8 | row[(column + 7) / 8]) >> (8 - column % 8) & 0xFF;
  u32 value = 0;
  for (int bit = 0; bit < 8; bit++) {
    value = value << 1 | (row[column / 8] >> (7 - column % 8) & 1);
    column = column + 1 < columns ? column + 1 : 0;
  }
  return value;
}

struct Extended {
  const uint2* words;
  int rows, row_words, max_shift;

  __device__ int extended_words() const { return row_words + 2 * max_shift / 32 + 1; }
  __device__ int template_words() const { return rows * row_words; }
  __device__ const uint2* row(int probe, int index) const { return words + ((i64)probe * rows + index) * extended_words(); }
  // The code and mask of a template's word number `word`, read from `offset`.
  __device__ uint2 at(int probe, int word, int offset) const {
    const uint2* const pair = row(probe, word / row_words) + word % row_words + offset / 32;
    return {__funnelshift_l(pair[1].x, pair[0].x, offset), __funnelshift_l(pair[1].y, pair[0].y, offset)};
  }
  // The differing (x) and valid (y) bits against a stored template. Every lane must call.
  __device__ int2 count(int probe, int offset, const u32* code, const u32* mask) const {
    int differing = 0, valid = 0;
    for (int word = lane_number(); word < template_words(); word += 32) {
      const uint2 query = at(probe, word, offset);
      const u32 shared = query.y & swap_bytes(mask[word]);
      valid += __popc(shared), differing += __popc(shared & (query.x ^ swap_bytes(code[word])));
    }
    return {warp_sum(differing), warp_sum(valid)};
  }
};

#define EXTENDED_PARAMETERS const uint2 *extended_words, int template_rows, int row_words, int max_shift
#define EXTENDED Extended{extended_words, template_rows, row_words, max_shift}

// One thread makes one extended word. `rows` counts the rows of all the probes.
extern "C" __global__ void extend(const u8* codes, const u8* masks, int rows, int columns, int max_shift, uint2* out) {
  const int row_words = (columns + 31) / 32, words = Extended{out, 0, row_words, max_shift}.extended_words();
  const i64 row = thread_number() / words;
  if (row >= rows) return;
  uint2 word = {0, 0};
  for (int byte = 0; byte < 4; byte++) {
    const int column = ((int)(thread_number() % words) * 32 + 8 * byte - max_shift + columns) % columns;
    word.x = word.x << 8 | byte_at(codes + 4 * row * row_words, columns, column);
    word.y = word.y << 8 | byte_at(masks + 4 * row * row_words, columns, column);
  }
  out[thread_number()] = word;
}

// One warp finds one probe's agreement with itself, `lag` columns on.
extern "C" __global__ void lagged_agreement(EXTENDED_PARAMETERS, const u32* codes, const u32* masks, int probes, int lag,
                                            int* agreement) {
  const i64 probe = thread_number() / 32, start = probe * EXTENDED.template_words();
  if (probe >= probes) return;
  const int2 counts = EXTENDED.count(probe, max_shift - lag, codes + start, masks + start);
  if (!lane_number()) agreement[probe] = counts.y - 2 * counts.x;
}

// The tiled planes [ones, zeros, mask] of gallery rows, each plane `plane_chunks` long. One thread
// makes one chunk of each plane. Lines past the last row are empty.
extern "C" __global__ void make_planes(const u32* codes, const u32* masks, int rows, int words, int plane_chunks, Words4* out) {
  const int line = thread_number() % TILE_ROWS, chunk = thread_number() / TILE_ROWS % plane_chunks;
  const i64 tile = thread_number() / TILE_ROWS / plane_chunks, row = tile * TILE_ROWS + line;
  if (tile * TILE_ROWS >= rows) return;
  Words4 planes[3] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (const int word = 4 * chunk + i; row < rows && word < words) {
      const u32 code = codes[row * words + word], mask = masks[row * words + word];
      planes[0].word[i] = code & mask, planes[1].word[i] = ~code & mask, planes[2].word[i] = mask;
    }
#pragma unroll
  for (int plane = 0; plane < 3; plane++) out[((tile * 3 + plane) * plane_chunks + chunk) * TILE_ROWS + line] = planes[plane];
}

// A min key as a plain fraction, for `surplus`. As key_fractions in core/scores.py.
__device__ __forceinline__ float fraction_of(i64 min_key) {
  const float key = min_key - 1;
  return (key - fabsf(key) * 1e-5f) * (1.0f / ((i64)1 << RANK_KEY_BITS));
}

// A probe has one query for each run of `group` offsets.
__device__ __forceinline__ int query_count(int max_shift, int group) { return 2 * max_shift / group + 1; }

// The tiled planes [zeros, ones] of the queries, and the mask as a third if `plane_count` is 3. A query
// holds the bits on which all its offsets are valid and agree, so it differs from a row in no more
// bits than any of them does. One thread makes one chunk of each plane. Spare lines are empty.
extern "C" __global__ void make_queries(EXTENDED_PARAMETERS, const i64* min_keys, const int* valid_bits, int first_probe,
                                        int probes, int group, int lines, int plane_count, int plane_chunks, Words4* out,
                                        float* fractions, int* query_valid) {
  const int line = thread_number() % lines, chunk = thread_number() / lines % plane_chunks;
  const i64 tile = thread_number() / lines / plane_chunks;
  const int each = query_count(max_shift, group), query = tile * lines + line, probe = first_probe + query / each;
  if (tile * lines >= probes * each) return;
  const bool real = query < probes * each;
  const int first = query % each * group, stop = least(first + group, 2 * max_shift + 1);
  Words4 planes[3] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (const int word = 4 * chunk + i; real && word < EXTENDED.template_words()) {
      u32 zeros = ~0u, ones = ~0u;
      for (int offset = first; offset < stop; offset++) {
        const uint2 bits = EXTENDED.at(probe, word, offset);
        zeros &= ~bits.x & bits.y, ones &= bits.x & bits.y;
      }
      planes[0].word[i] = swap_bytes(zeros), planes[1].word[i] = swap_bytes(ones), planes[2].word[i] = swap_bytes(zeros | ones);
    }
#pragma unroll
  for (int plane = 0; plane < 3; plane++)
    if (plane < plane_count) out[((tile * plane_count + plane) * plane_chunks + chunk) * lines + line] = planes[plane];
  if (!chunk) fractions[query] = real ? fraction_of(min_keys[probe]) : 0, query_valid[query] = real ? valid_bits[probe] : 0;
}

template <class T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int step = 16; step; step /= 2) value = most(value, __shfl_xor_sync(WHOLE_WARP, value, step));
  return value;
}

// Scores pairs of a probe and a row of `codes`, a warp at a time. Row 0 is record number `first`.
//
// For the top K, each probe has `bucket_count` buckets. A record belongs to one of them by its
// number, and a bucket keeps the best key of its records, less NO_MIN_KEY.
struct Scorer {
  Extended probes;
  int normalised, winning_sign;  // of s and -s, the one with this sign wins a tie
  const i64 *min_keys, *stops;
  i64* buckets;
  int bucket_count;
  const u32 *codes, *masks;
  i64 first;

  __device__ bool meets(int probe, int row) const { return first + row < stops[probe]; }
  __device__ int2 count(int probe, int row, int offset) const {
    const i64 start = (i64)row * probes.template_words();
    return probes.count(probe, offset, codes + start, masks + start);
  }
  // The same, by one lane alone.
  __device__ int2 count_in_lane(int probe, int row, int offset) const {
    const u32 *code = codes + (i64)row * probes.template_words(), *mask = masks + (i64)row * probes.template_words();
    int differing = 0, valid = 0;
    for (int index = 0; index < probes.rows; index++) {
      const uint2* const words = probes.row(probe, index) + offset / 32;
      uint2 here = words[0];
#pragma unroll 4
      for (int word = 0; word < probes.row_words; word++) {
        const uint2 next = words[word + 1];
        const u32 shared = __funnelshift_l(next.y, here.y, offset) & swap_bytes(*mask++);
        valid += __popc(shared);
        differing += __popc(shared & (__funnelshift_l(next.x, here.x, offset) ^ swap_bytes(*code++)));
        here = next;
      }
    }
    return {differing, valid};
  }
  __device__ i64 rank_key(int2 counts) const {
    if (!counts.y) return NO_MIN_KEY - 1;
    const i64 agreement = counts.y - 2 * counts.x, valid = counts.y;
    const i64 above = normalised ? agreement * most(agreement, -agreement) : agreement;
    const i64 whole = above / valid - (above % valid < 0), rest = above - whole * valid;
    return whole * ((i64)1 << RANK_KEY_BITS) + (rest << RANK_KEY_BITS) / valid;
  }

  // If the pair reaches its min key, one lane calls hit(key, counts, shift) for its best shift.
  // The warp counts the last offset together, which also brings the row into the L1 cache. Then
  // each lane takes offsets of its own.
  template <class Hit>
  __device__ void score(int probe, int row, Hit hit) const {
    auto preference = [&](int offset) {
      const int shift = probes.max_shift - offset;
      return (shift * winning_sign > 0) - 2 * most(shift, -shift);
    };
    int offset = 2 * probes.max_shift;
    int2 counts = count(probe, row, offset);
    i64 key = lane_number() ? NO_MIN_KEY - 2 : rank_key(counts);
    for (int next = lane_number(); next < 2 * probes.max_shift; next += 32) {
      const int2 next_counts = count_in_lane(probe, row, next);
      const i64 next_key = rank_key(next_counts);
      if (next_key > key || (next_key == key && preference(next) > preference(offset)))
        key = next_key, counts = next_counts, offset = next;
    }
    const i64 best_key = warp_max(key);
    if (best_key < min_keys[probe]) return;
    const int claim = key == best_key ? preference(offset) : -(1 << 30);
    if (warp_max(claim) == claim) hit(key, counts, probes.max_shift - offset);
  }

  // Lists the pair if it reaches its min key, and its best offset is from `from` up to `to`. An
  // entry holds its step, probe, row, differing bits, valid bits and shift.
  __device__ void list(const Results<6>& results, int probe, int row, int from = 0, int to = 1 << 30) const {
    score(probe, row, [&](i64 key, int2 counts, int shift) {
      if (probes.max_shift - shift < from || probes.max_shift - shift >= to) return;
      results.append({probe, row, counts.x, counts.y, shift});
      if (bucket_count) atomicMax(buckets + (i64)probe * bucket_count + (first + row) % bucket_count, key - NO_MIN_KEY);
    });
  }
};

#define SCORER_PARAMETERS                                                                                      \
  EXTENDED_PARAMETERS, int normalised, int winning_sign, const i64 *min_keys, const i64 *stops, i64 *buckets, \
      int bucket_count, const u32 *codes, const u32 *masks, i64 first
#define SCORER Scorer{EXTENDED, normalised, winning_sign, min_keys, stops, buckets, bucket_count, codes, masks, first}
#define RESULTS_PARAMETERS int *entries, int entry_capacity, int *tally, int step
#define RESULTS Results<6>{entries, entry_capacity, tally, step}

// For pairs [count][2] of a probe and a row, fills out [count][3] with the differing bits, valid
// bits and shift. The valid bits are zero where a pair does not reach its min key.
extern "C" __global__ void __launch_bounds__(256, 4) score_pairs(SCORER_PARAMETERS, const int* pairs, int count, int* out) {
  const i64 pair = thread_number() / 32;
  if (pair >= count) return;
  out += 3 * pair;
  if (!lane_number()) out[1] = 0;
  __syncwarp();
  SCORER.score(pairs[2 * pair], pairs[2 * pair + 1],
               [=](i64, int2 counts, int shift) { out[0] = counts.x, out[1] = counts.y, out[2] = shift; });
}

// Every pair of a few probes and rows.
extern "C" __global__ void __launch_bounds__(256, 4)
    score_all(SCORER_PARAMETERS, RESULTS_PARAMETERS, int first_probe, int probes, int first_row, int rows) {
  const i64 pair = thread_number() / 32;
  if (pair >= (i64)probes * rows) return;
  const int probe = first_probe + pair / rows, row = first_row + pair % rows;
  if (SCORER.meets(probe, row)) SCORER.list(RESULTS, probe, row);
}

// What `bound` or `exact` listed. A survivor is first tried at its query's own offsets. A pair may
// survive with several queries, and is listed by the one that holds its best offset.
extern "C" __global__ void __launch_bounds__(256, 3)
    score_survivors(SCORER_PARAMETERS, RESULTS_PARAMETERS, const uint2* found, const int* counts, int parts,
                    int capacity, int first_probe, int group, int first_row, int rows) {
  const Scorer scorer = SCORER;
  const Survivors survivors(found, counts, parts, capacity);
  if (survivors.count > capacity) return RESULTS.overflowed();
  const int each = query_count(max_shift, group), warps = blockDim.x / 32;
  for (int index = survivors.block * warps + threadIdx.x / 32; index < survivors.count; index += survivors.blocks * warps) {
    const uint2 pair = survivors.pairs[index];
    const int probe = first_probe + pair.x / each, row = first_row + pair.y;
    if (pair.y >= (u32)rows || !scorer.meets(probe, row)) continue;
    const int from = pair.x % each * group, to = least(from + group, 2 * max_shift + 1);
    bool passes = false;
    for (int offset = from; offset < to && !passes; offset++) {
      const int2 pair_counts = scorer.count(probe, row, offset);
      passes = surplus(pair_counts.x, pair_counts.y, normalised, fraction_of(min_keys[probe])) > 0;
    }
    if (passes) scorer.list(RESULTS, probe, row, from, to);
  }
}

// The leaves at which forest.cu's descents ended, `count` for each probe. `work` is [probes][2]:
// each probe's scored leaves and comparisons with nodes.
extern "C" __global__ void __launch_bounds__(256, 4)
    score_leaves(SCORER_PARAMETERS, RESULTS_PARAMETERS, const int* selected, const int* ends, int descents, int count,
                 int leaves, int first_probe, int first_row, int rows, int* work) {
  const i64 descent = thread_number() / 32;
  if (descent >= descents) return;
  const int probe = first_probe + descent / count, node = ends[descent], row = (selected[descent] - 1) * leaves + node;
  const bool real = node >= leaves && row < rows;
  if (lane_number() < 2) atomicAdd(work + 2 * probe + lane_number(), lane_number() ? ends[2 * (i64)descents + descent] : real);
  if (real) SCORER.list(RESULTS, probe, first_row + row);
}

// One warp raises one probe's min key to its `top`-th best bucket, but not past `kept_key`. Buckets
// hold different records, so at least `top` records reach that key.
extern "C" __global__ void raise_min_keys(const i64* buckets, int bucket_count, int first_probe, int probes, int top,
                                          i64 kept_key, i64* min_keys) {
  if (thread_number() / 32 >= probes) return;
  const i64 probe = first_probe + thread_number() / 32;
  i64 key = 0;  // found bit by bit
  for (i64 bit = (i64)1 << 61; bit; bit /= 2) {
    int reaching = 0;
    for (int index = lane_number(); index < bucket_count; index += 32) reaching += buckets[probe * bucket_count + index] >= (key | bit);
    if (warp_sum(reaching) >= top) key |= bit;
  }
  if (!lane_number()) min_keys[probe] = most(min_keys[probe], least(key + NO_MIN_KEY, kept_key));
}

// Copies the hits that still reach their probe's min key. The two lists have the same capacity.
extern "C" __global__ void keep_best(const int* hits, const int* hit_tally, int capacity, int normalised, const i64* min_keys,
                                     int* kept, int* kept_count) {
  Scorer scorer = {};
  scorer.normalised = normalised;
  for (i64 index = thread_number(); index < least(hit_tally[0], capacity); index += thread_count()) {
    const int* const hit = hits + 6 * index;
    if (scorer.rank_key({hit[3], hit[4]}) < min_keys[hit[1]]) continue;
    int* const copy = kept + 6 * (i64)atomicAdd(kept_count, 1);
    for (int i = 0; i < 6; i++) copy[i] = hit[i];
  }
}
