// Work on listed pairs: turning probes, listing marks, exact scores, and the screen's stage two.
//
// A list of pairs is int [capacity][2], and `counts[0]` is its length. That stays on the device, so
// the host launches a fixed grid, which strides over the list. Results are appended through
// `counts[1]`, in any order, and have the same capacity. A list that has overflowed is not worked on.

constexpr int MERIT_BITS = 40;  // as in scores.py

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

// Pattern [probe][group] holds the bits on which the probe, rolled by each shift from
// groups[group][0] to groups[group][1], is valid and agrees. One thread makes one byte.
// Bits that pad a row are arbitrary: the gallery's masks are zero there.
extern "C" __global__ void turn(const u8* codes, const u8* masks, int probes, int rows, int columns, int words,
                                const int* groups, int group_count, u8* out_codes, u8* out_masks) {
  const int size = 4 * words, row_bytes = (columns + 7) / 8;
  const i64 at = thread_number(), pattern = at / size;
  if (pattern >= (i64)probes * group_count) return;
  const int byte = at % size, group = pattern % group_count;
  u32 code = 0, mask = 0;
  if (byte < rows * row_bytes) {
    const i64 row = pattern / group_count * size + byte / row_bytes * row_bytes;
    mask = 0xFF;
    for (int shift = groups[2 * group]; shift <= groups[2 * group + 1]; shift++) {
      const int column = (byte % row_bytes * 8 - shift + columns) % columns;
      const u32 rolled = byte_at(codes + row, columns, column);
      if (shift == groups[2 * group]) code = rolled;
      mask &= byte_at(masks + row, columns, column) & ~(code ^ rolled);
    }
  }
  out_codes[at] = code, out_masks[at] = mask;
}

// Lists the set bits of words `first` to `stop` of marks [owners][mark_words]; one thread takes one
// word. `counts[0]` ends at the true number even where that is more than `capacity`.
extern "C" __global__ void list_marks(const u32* marks, int mark_words, int first, int stop, int* pairs,
                                      int capacity, int* counts) {
  const i64 at = first + thread_number();
  u32 bits = at < stop ? marks[at] : 0;
  if (!bits) return;
  const int owner = (int)at / mark_words, row = (int)at % mark_words * 32;
  for (i64 slot = atomicAdd(counts, __popc(bits)); bits && slot < capacity; bits &= bits - 1, slot++)
    pairs[2 * slot] = owner, pairs[2 * slot + 1] = row + __ffs(bits) - 1;
}

// floor(lead * 2^MERIT_BITS / valid)
__device__ __forceinline__ i64 merit(i64 lead, i64 valid) {
  const i64 whole = lead / valid - (lead % valid < 0), rest = lead - whole * valid;
  return whole * ((i64)1 << MERIT_BITS) + (rest << MERIT_BITS) / valid;
}

// One warp scores one pair at each shift, in order, and lists it if it reaches its probe's bar:
// hits [][5] = probe, row, differing, valid, shift.
extern "C" __global__ void score_pairs(const u32* turned_codes, const u32* turned_masks, const u32* codes,
                                       const u32* masks, int words, const int* shifts, int shift_count,
                                       int normalised, const i64* bars, const int* pairs, int capacity, int* counts,
                                       int* hits) {
  const int listed = counts[0] <= capacity ? counts[0] : 0;
  for (i64 pair = thread_number() / 32; pair < listed; pair += thread_count() / 32) {
    const int probe = pairs[2 * pair], row = pairs[2 * pair + 1];
    const u32 *code = codes + (i64)row * words, *mask = masks + (i64)row * words;
    i64 best_lead = 0;
    int best_differing = 0, best_valid = 0, best_place = 0;
    for (int place = 0; place < shift_count; place++) {
      const i64 own = ((i64)probe * shift_count + place) * words;
      int differing = 0, valid = 0;
      for (int word = lane_number(); word < words; word += 32) {
        const u32 shared = turned_masks[own + word] & mask[word];
        valid += __popc(shared);
        differing += __popc(shared & (turned_codes[own + word] ^ code[word]));
      }
      differing = warp_sum(differing), valid = warp_sum(valid);
      const i64 m = valid - 2 * differing, lead = normalised ? m * (m < 0 ? -m : m) : m;
      if (valid && (!best_valid || lead * best_valid > best_lead * valid))
        best_lead = lead, best_differing = differing, best_valid = valid, best_place = place;
    }
    if (lane_number() || !best_valid || merit(best_lead, best_valid) < bars[probe]) continue;
    int* hit = hits + 5 * (i64)atomicAdd(counts + 1, 1);
    hit[0] = probe, hit[1] = row, hit[2] = best_differing, hit[3] = best_valid, hit[4] = shifts[best_place];
  }
}

// Four lanes take one pair of a pattern and a grid row, 64 bytes a step, and list it if it passes:
// kept [][3] = pattern, row, differing.
extern "C" __global__ void second_stage(const Words4* own_codes, const Words4* compared, const Words4* codes,
                                        int words, const int* cuts, const u8* levels, const int* pairs,
                                        int capacity, int* counts, int* kept) {
  const i64 listed = counts[0] <= capacity ? counts[0] : 0, size = words / 4;
  // Lanes past the end repeat the last pair, as the whole warp must take part in the shuffles.
  for (i64 thread = thread_number(); thread / 32 * 8 < listed; thread += thread_count()) {
    const i64 pair = least(thread / 4, listed - 1);
    const int pattern = pairs[2 * pair], row = pairs[2 * pair + 1];
    int differing = 0;
    for (int at = threadIdx.x % 4; at < size; at += 4) {
      const Words4 own = own_codes[pattern * size + at], bits = compared[pattern * size + at];
      const Words4 theirs = codes[row * size + at];
#pragma unroll
      for (int i = 0; i < 4; i++) differing += __popc(bits.word[i] & (own.word[i] ^ theirs.word[i]));
    }
    differing += __shfl_xor_sync(WHOLE_WARP, differing, 1);
    differing += __shfl_xor_sync(WHOLE_WARP, differing, 2);
    if (thread != 4 * pair || differing > cuts[(i64)pattern * LEVELS + levels[row]]) continue;
    int* out = kept + 3 * (i64)atomicAdd(counts + 1, 1);
    out[0] = pattern, out[1] = row, out[2] = differing;
  }
}
