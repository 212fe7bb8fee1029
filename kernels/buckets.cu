// The sieve, around the screen's product. The rule is in backends/spectra.py.
//
// A *line* is one version of one record's spectrum in one round: record * versions + version. It has
// LINE_WORDS words of signs, of which the last two are ballast, and 2 x 8 directions, strongest first.
// An *entry* is a line's place in a bucket. Bucket i is members[starts[i]] up to members[starts[i + 1]].
//
// A step gathers the lines of a run of the probes' entries, and of the rows' entries, with no padding
// between buckets. Each tile of queries then meets the tiles of rows that hold any of its buckets.

constexpr int DIMENSIONS = 512, COMPONENTS = 256, SIGN_BITS = 448, RANKS = 7, DIRECTION_BITS = 9;
constexpr int MAGNITUDE_SHIFT = 5, MAX_MAGNITUDE = 127, TURN_SHIFT = 6, LENGTH = 362, PEAK_LIMIT = 4;
constexpr int SIGN_WORDS = SIGN_BITS / 32, LINE_WORDS = 16, BALLAST = 32 * LINE_WORDS - SIGN_BITS;
constexpr int NO_DIRECTION = -1, EMPTY_SLOT = 0, UNREACHABLE = 1 << 29;
constexpr int SEARCHING = 1, OVERFULL = 2;  // a probe's state

static_assert(BALLAST == 64 && DIMENSIONS == 32 * 16 && RANKS <= 8);

typedef signed char i8;

struct Line {
  Words4 chunk[LINE_WORDS / 4];
  __device__ u32& word(int i) { return chunk[i / 4].word[i % 4]; }
  __device__ int sign_ones() {
    int ones = 0;
#pragma unroll
    for (int i = 0; i < SIGN_WORDS; i++) ones += __popc(word(i));
    return ones;
  }
};

// Every thread of a block of COMPONENTS must call. `shared` has a place for each, and serves once.
__device__ __forceinline__ i64 sum_over_components(i64 own, i64* shared) {
  shared[threadIdx.x] = own;
  __syncthreads();
  i64 total = 0;
  for (int i = 0; i < COMPONENTS; i++) total += shared[i];
  return total;
}

// A block of COMPONENTS threads makes one spectrum, a row of the template at a time. `waves` is
// [columns][wave_parts], and `mixes` [COMPONENTS][rows][2].
extern "C" __global__ void __launch_bounds__(COMPONENTS)
    spectra(const u8* codes, const u8* masks, int rows, int row_bytes, int columns, const i8* waves, int wave_parts,
            const int* wave_of, const i8* mixes, i8* out) {
  __shared__ int sums[DIMENSIONS];
  __shared__ i64 magnitudes[COMPONENTS], squares[COMPONENTS];
  const int k = threadIdx.x;
  int real = 0, imaginary = 0;
  for (int row = 0; row < rows; row++) {
    const i64 first = ((i64)blockIdx.x * rows + row) * row_bytes;
    for (int part = k; part < wave_parts; part += COMPONENTS) {
      int sum = 0;
      for (int column = 0; column < columns; column++) {
        const int within = 7 - column % 8, valid = masks[first + column / 8] >> within & 1;
        sum += valid * (2 * (codes[first + column / 8] >> within & 1) - 1) * waves[column * wave_parts + part];
      }
      sums[part] = sum;
    }
    __syncthreads();
    const int re = sums[2 * wave_of[k]], im = sums[2 * wave_of[k] + 1];
    const int a = mixes[2 * (k * rows + row)], b = mixes[2 * (k * rows + row) + 1];
    real += re * a - im * b, imaginary += re * b + im * a;
    __syncthreads();
  }
  const i64 magnitude = (i64)sqrt((double)((i64)real * real + (i64)imaginary * imaginary));
  const i64 limit = PEAK_LIMIT * sum_over_components(magnitude, magnitudes) / COMPONENTS;
  if (magnitude > limit) {
    const double reduction = (double)limit / magnitude;
    real = (int)rint(real * reduction), imaginary = (int)rint(imaginary * reduction);
  }
  const i64 power = sum_over_components((i64)real * real + (i64)imaginary * imaginary, squares);
  const double scale = LENGTH / sqrt((double)most(power, (i64)1));
  out += (i64)blockIdx.x * DIMENSIONS + 2 * k;
  out[0] = (i8)most(-127.0, least(127.0, rint(real * scale)));
  out[1] = (i8)most(-127.0, least(127.0, rint(imaginary * scale)));
}

// A warp makes one of `count` lines. A lane holds the coordinates 32j + lane, and coordinate i comes
// from the spectrum's value sources[i]. `weights` is [versions][DIMENSIONS][2].
extern "C" __global__ void rank(const i8* spectra, int count, int versions, const short* weights, const int* sources, int size,
                                u32* signs, short* directions) {
  const i64 line = thread_number() / 32;
  if (line >= count) return;
  const int lane = lane_number();
  spectra += line / versions * DIMENSIONS, weights += line % versions * 2 * DIMENSIONS;
  int values[16];
#pragma unroll
  for (int j = 0; j < 16; j++) {
    const int source = sources[32 * j + lane], re = spectra[source & ~1], im = spectra[source | 1];
    values[j] = (re * weights[2 * source] + im * weights[2 * source + 1] + (1 << (TURN_SHIFT - 1))) >> TURN_SHIFT;
#pragma unroll
    for (int flip = 1; flip < 32; flip *= 2)
      values[j] = __shfl_xor_sync(WHOLE_WARP, values[j], flip) + (lane & flip ? -values[j] : values[j]);
  }
#pragma unroll
  for (int level = 0; level < 4; level++)
#pragma unroll
    for (int j = 0; j < 16; j++)
      if (!(j >> level & 1)) {
        const int a = values[j], b = values[j | 1 << level];
        values[j] = a + b, values[j | 1 << level] = a - b;
      }
  u32 own_word = 0;
#pragma unroll
  for (int j = 0; j < SIGN_WORDS; j++) {
    const u32 word = __ballot_sync(WHOLE_WARP, values[j] < 0);
    if (lane == j) own_word = word;
  }
  if (lane < LINE_WORDS) signs[line * LINE_WORDS + lane] = own_word;

#pragma unroll
  for (int j = 0; j < 16; j++) {  // each value becomes its key
    const int coordinate = 32 * (j % 8) + lane, magnitude = most(values[j], -values[j]) >> MAGNITUDE_SHIFT;
    values[j] = coordinate < size ? least(magnitude, MAX_MAGNITUDE) << DIRECTION_BITS | 2 * coordinate | (values[j] < 0) : -1;
  }
  int own_key = 0;
#pragma unroll
  for (int list = 0; list < 2; list++)
    for (int rank = 0, above = 1 << 30; rank < RANKS; rank++) {
      int best = -1;
#pragma unroll
      for (int j = 8 * list; j < 8 * list + 8; j++) best = values[j] < above ? most(best, values[j]) : best;
#pragma unroll
      for (int flip = 1; flip < 32; flip *= 2) best = most(best, __shfl_xor_sync(WHOLE_WARP, best, flip));
      above = best;
      if (lane == 8 * list + rank) own_key = best;
    }
  const bool is_zero = lane == 0 && own_key >> DIRECTION_BITS == 0;
  if (lane < 16) directions[line * 16 + lane] = is_zero ? NO_DIRECTION : own_key % (1 << DIRECTION_BITS);
}

// A thread makes one entry, at its bucket's place, and advances that. Unless `writing`, it only
// advances. `ranks` has each copy's rank in the two lists. `states` is read only if `of_probes`.
extern "C" __global__ void enter(const short* directions, int lines, int versions, const int2* ranks, int copies, int size,
                                 int of_probes, const int* states, int writing, int* places, int* members) {
  const i64 line = thread_number() / copies;
  if (line >= lines || directions[line * 16] == NO_DIRECTION || (of_probes && states[line / versions] != SEARCHING)) return;
  const int2 rank = ranks[thread_number() % copies];
  const int place = atomicAdd(places + directions[line * 16 + rank.x] * 2 * size + directions[line * 16 + 8 + rank.y], 1);
  if (writing) members[place] = line;
}

// The product passes popcount(query & row) >= cut. Since differing = ones(query) + ones(row) - 2 * common,
// a row's ones become its ballast, and a query's its cut. Both round toward passing.

// A thread gathers one query, as a plain row. Nothing reaches the cuts from `count` up to `padded`.
extern "C" __global__ void gather_queries(const Line* signs, const int* members, int count, int padded, int versions,
                                          const int* states, int most_differing, Line* out, int* cuts) {
  const i64 index = thread_number();
  if (index >= padded) return;
  cuts[index] = UNREACHABLE;
  if (index >= count || states[members[index] / versions] != SEARCHING) return;
  Line line = signs[members[index]];
  cuts[index] = (line.sign_ones() - most_differing + SIGN_BITS / 2 + BALLAST) >> 1;
  line.word(SIGN_WORDS) = line.word(SIGN_WORDS + 1) = ~0u;
  out[index] = line;
}

// A thread gathers one row, into tiles. One with too few ones for the ballast becomes all ones, and
// so passes every cut while `most_differing` is at least SIGN_BITS / 2 - BALLAST.
extern "C" __global__ void gather_rows(const Line* signs, const int* members, int count, Words4* out) {
  const i64 index = thread_number(), tile = index / TILE_ROWS;
  if (tile * TILE_ROWS >= count) return;
  Line line = {};
  if (index < count) {
    line = signs[members[index]];
    const int bias = most((SIGN_BITS / 2 + BALLAST + 1 - line.sign_ones()) >> 1, 0);
    const u64 ballast = bias < BALLAST ? (1ull << bias) - 1 : ~0ull;
    line.word(SIGN_WORDS) = ballast, line.word(SIGN_WORDS + 1) = ballast >> 32;
#pragma unroll
    for (int i = 0; i < SIGN_WORDS; i++) line.word(i) |= bias > BALLAST ? ~0u : 0;
  }
#pragma unroll
  for (int chunk = 0; chunk < 4; chunk++) out[(4 * tile + chunk) * TILE_ROWS + index % TILE_ROWS] = line.chunk[chunk];
}

__device__ __forceinline__ int bucket_of(const int* starts, int buckets, int entry) {
  int low = 0, high = buckets;  // starts[low] <= entry < starts[high]
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= entry) low = middle;
    else high = middle;
  }
  return low;
}

// A step's entries: `queries` from `first_query` on, and `rows` from `first_row` on.
#define STEP_PARAMETERS \
  const int *query_starts, const int *row_starts, int buckets, int first_query, int queries, int first_row, int rows

// A thread finds the run of row tiles for one tile of `tile_lines` queries.
extern "C" __global__ void find_runs(STEP_PARAMETERS, int tile_lines, int2* runs) {
  const i64 first = thread_number() * tile_lines;
  if (first >= queries) return;
  const int last = least(first + tile_lines, (i64)queries) - 1;
  const int start = most(row_starts[bucket_of(query_starts, buckets, first_query + first)] - first_row, 0);
  const int stop = least(row_starts[bucket_of(query_starts, buckets, first_query + last) + 1] - first_row, rows);
  runs[thread_number()] = start < stop ? int2{start / TILE_ROWS, (stop + TILE_ROWS - 1) / TILE_ROWS} : int2{0, 0};
}

// A probe's candidates, a power of two of them. A record takes the first empty slot from its own number on.
struct Slots {
  int* held;
  int size;

  __device__ bool has(int record) const {
    for (int step = 0; step < size; step++) {
      const int found = *(volatile int*)(held + ((record + step) & (size - 1)));
      if (found == record || found == EMPTY_SLOT) return found == record;
    }
    return false;
  }
  __device__ bool add(int record) const {
    for (int step = 0; step < size; step++) {
      const int found = atomicCAS(held + ((record + step) & (size - 1)), EMPTY_SLOT, record);
      if (found == record || found == EMPTY_SLOT) return true;
    }
    return false;
  }
};

// The correlation of two spectra under a turn. Every lane must call, and takes eight components.
__device__ __forceinline__ int correlation(const i8* probe, const i8* row, const i8* turn) {
  const int lane = lane_number();
  const Words4 a = ((const Words4*)probe)[lane], b = ((const Words4*)row)[lane], t = ((const Words4*)turn)[lane];
  auto part = [](const Words4& words, int i) { return (int)(i8)(words.word[i / 4] >> 8 * (i % 4)); };
  int sum = 0;
#pragma unroll
  for (int re = 0, im = 1; re < 16; re += 2, im += 2)
    sum += part(t, re) * (part(a, re) * part(b, re) + part(a, im) * part(b, im)) +
           part(t, im) * (part(a, re) * part(b, im) - part(a, im) * part(b, re));
  return warp_sum(sum);
}

// Each lane tests one survivor against the rule itself, and the warp then correlates those that are
// left, one by one. Probe i meets the rows below lead + i, and holds row r as `held_from` + r.
extern "C" __global__ void hold(const uint2* found, const int* counts, int parts, int capacity, STEP_PARAMETERS,
                                const i8* probe_spectra, const Line* probe_signs, const int* probe_members, int probe_versions,
                                const i8* row_spectra, const Line* row_signs, const int* row_members, int row_versions,
                                i64 lead, int most_differing, const i8* turns, int least_correlation, int held_from, int* slots,
                                int slot_count, int* states, int* overflowed) {
  const Survivors survivors(found, counts, parts, capacity);
  if (survivors.count > capacity) {
    *overflowed = 1;
    return;
  }
  for (int index = survivors.block * blockDim.x + threadIdx.x; index / 32 * 32 < survivors.count;
       index += survivors.blocks * blockDim.x) {
    const uint2 pair = survivors.pairs[least(index, survivors.count - 1)];
    bool wanted = index < survivors.count && pair.x < (u32)queries && pair.y < (u32)rows;
    int probe = 0, row = 0, turn = 0;
    if (wanted) {
      const int query_entry = first_query + pair.x, row_entry = first_row + pair.y;
      const int bucket = bucket_of(query_starts, buckets, query_entry);
      const int probe_line = probe_members[query_entry], row_line = row_members[row_entry];
      Line ours = probe_signs[probe_line], theirs = row_signs[row_line];
      int differing = 0;
#pragma unroll
      for (int i = 0; i < SIGN_WORDS; i++) differing += __popc(ours.word(i) ^ theirs.word(i));
      probe = probe_line / probe_versions, row = row_line / row_versions;
      turn = probe_line % probe_versions * row_versions + row_line % row_versions;
      wanted = row_starts[bucket] <= row_entry && row_entry < row_starts[bucket + 1] && row < lead + probe &&
               differing <= most_differing;
    }
    const Slots own = {slots + (i64)probe * slot_count, slot_count};
    for (u32 lanes = __ballot_sync(WHOLE_WARP, wanted && !own.has(held_from + row)); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const i64 its_probe = __shfl_sync(WHOLE_WARP, probe, lane), its_row = __shfl_sync(WHOLE_WARP, row, lane);
      const int sum = correlation(probe_spectra + its_probe * DIMENSIONS, row_spectra + its_row * DIMENSIONS,
                                  turns + __shfl_sync(WHOLE_WARP, turn, lane) * DIMENSIONS);
      if (lane == lane_number() && sum >= least_correlation && !own.add(held_from + row)) states[probe] = OVERFULL;
    }
  }
}
