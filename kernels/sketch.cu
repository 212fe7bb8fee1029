// The screen, around its product: sketches, cuts and stage two. See backends/sketches.py.

constexpr i64 LEVELS = 1024;  // as in backends/sketches.py
constexpr int UNREACHABLE = 1 << 29;

static_assert(8 * sizeof(Words4) * 8 == 1024, "in stage two, eight lanes read one piece of 1,024 bits");

// One thread makes one sketch of out [templates][shift_count][words], so the lanes of a warp read
// neighbouring columns of one template. `positions` has each sampled bit's row, as a byte offset,
// and its column. `patterns` is [2][words]: the fill, then the bits to invert.
extern "C" __global__ void sketch(const u8* codes, const u8* masks, int templates, int template_bytes, int columns,
                                  const int* shifts, int shift_count, const uint2* positions, int sampled_words, int words,
                                  const u32* patterns, u32* out, int* ones, int* seen) {
  const i64 line = thread_number();
  if (line >= (i64)templates * shift_count) return;
  codes += line / shift_count * template_bytes, masks += line / shift_count * template_bytes;
  const u32 forward = (columns - shifts[line % shift_count] % columns) % columns;
  int ones_sum = 0, seen_sum = 0;
  for (int word = 0; word < sampled_words; word++) {
    u32 code = 0, mask = 0;
#pragma unroll 8
    for (int bit = 0; bit < 32; bit++) {
      const uint2 position = positions[32 * word + bit];
      const u32 column = least(position.y + forward, position.y + forward - columns);  // unsigned, so it wraps
      const u32 byte = position.x + column / 8, within = 7 - column % 8;
      code |= (codes[byte] >> within & 1u) << bit, mask |= (masks[byte] >> within & 1u) << bit;
    }
    const u32 bits = ((code & mask) | (patterns[word] & ~mask)) ^ patterns[words + word];
    out[line * words + word] = bits;
    ones_sum += __popc(bits), seen_sum += __popc(mask);
  }
  for (int word = sampled_words; word < words; word++) out[line * words + word] = patterns[words + word];
  ones[line] = ones_sum, seen[line] = seen_sum;
}

// One thread makes one of `lines` cuts, as Stage.cuts does; or, given a `usual_correlation`, as
// Screen.narrow_cuts does. Nothing reaches the cuts of the spare lines after the last probe's.
extern "C" __global__ void make_cuts(const int* ones, const int* seen, const int* valid_bits, const int* lagged, int probes,
                                     int shift_count, int lines, int template_bits, int sampled, const int* table,
                                     int usual_correlation, int least_valid_bits, int* cuts) {
  const i64 line = thread_number(), probe = line / shift_count;
  if (line >= lines) return;
  cuts[line] = UNREACHABLE;
  if (probe >= probes || valid_bits[probe] < least_valid_bits) return;
  const i64 valid = valid_bits[probe], divisor = most(valid, (i64)1);
  const i64 steadiness =
      usual_correlation ? least(LEVELS, most(lagged[probe], 0) * LEVELS * LEVELS / (usual_correlation * divisor)) : LEVELS;
  const i64 visible = least(LEVELS, (i64)seen[line] * template_bits * (LEVELS + LEVELS / 32) / (sampled * divisor));
  const i64 factor = visible * steadiness / LEVELS;
  cuts[line] = (table[valid * factor * factor / (template_bits * LEVELS)] + 2 * ones[line]) >> 2;
}

// Tiles plain rows of `chunks` chunks. One thread moves one chunk. Lines past the last row are empty.
extern "C" __global__ void tile_rows(const Words4* rows, int count, int chunks, Words4* out) {
  const int line = thread_number() % TILE_ROWS, chunk = thread_number() / TILE_ROWS % chunks;
  const i64 first = thread_number() / TILE_ROWS / chunks * TILE_ROWS;
  if (first < count) out[thread_number()] = first + line < count ? rows[(first + line) * chunks + chunk] : Words4{};
}

// Stage two. Eight lanes try one survivor on the wide sketches, of `pieces` times 1,024 bits, at each
// shift of its query's group. No group has more than `members`. An entry holds its step, probe and row.
extern "C" __global__ void confirm(const uint2* found, const int* counts, int parts, int capacity, int first_probe, int probes,
                                   int first_row, int rows, const int* groups, int group_count, int members,
                                   const Words4* queries, const int* cuts, int pieces, const Words4* wide_rows,
                                   const int* bias, const i64* stops, i64 first, int* entries, int entry_capacity,
                                   int* tally, int step) {
  const Results<3> results = {entries, entry_capacity, tally, step};
  const Survivors survivors(found, counts, parts, capacity);
  if (survivors.count > capacity) return results.overflowed();
  const int lane = threadIdx.x % 8, shift_count = groups[group_count];
  // The whole warp must take part in the shuffles, so lanes with no work stay in the loops.
  for (int index = (survivors.block * blockDim.x + threadIdx.x) / 8; index / 4 * 4 < survivors.count;
       index += survivors.blocks * blockDim.x / 8) {
    const uint2 pair = survivors.pairs[least(index, survivors.count - 1)];
    const int group = pair.x % group_count, probe = first_probe + pair.x / group_count, row = first_row + pair.y;
    const bool wanted = index < survivors.count && probe < first_probe + probes && pair.y < (u32)rows && first + row < stops[probe];
    bool passes = false;
    for (int member = 0; member < members; member++) {
      const bool tried = wanted && groups[group] + member < groups[group + 1];
      const i64 line = (i64)probe * shift_count + groups[group] + member;
      int common = 0;
      if (tried)
#pragma unroll 2
        for (int piece = 0; piece < pieces; piece++) {
          const Words4 a = queries[(line * pieces + piece) * 8 + lane], b = wide_rows[((i64)row * pieces + piece) * 8 + lane];
#pragma unroll
          for (int i = 0; i < 4; i++) common += __popc(a.word[i] & b.word[i]);
        }
#pragma unroll
      for (int flip = 4; flip; flip /= 2) common += __shfl_xor_sync(WHOLE_WARP, common, flip);
      passes |= tried && common + bias[row] >= cuts[line];
    }
    if (passes && !lane) results.append({probe, row});
  }
}
