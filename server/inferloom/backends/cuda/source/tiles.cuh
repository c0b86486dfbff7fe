// A warp's product of two tiles in shared memory, on tensor cores or with plain multiply-adds.
//
// Both leave the result in the tensor cores' layout, in fragments of 16x8:
//
//     sums[i][j][e]  is at row 16 * i + lane / 4 + 8 * (e / 2),  column 8 * j + 2 * (lane % 4) + e % 2
//
// Each sum runs through the depth in order, so it does not depend on the size of the tiles.
#pragma once
#include <common.cuh>

// The elements in 16 bytes.
template <class T> constexpr int CHUNK = 16 / sizeof(T);

// How many bytes of a chunk exist, in a line that has `left` elements from the chunk's start on.
template <class T> DEVICE int chunk_bytes(word left) { return left >= CHUNK<T> ? 16 : left > 0 ? left * sizeof(T) : 0; }

// Two ways to keep lines of chunks so that the same chunk of eight neighbouring lines lies in different banks. `from`
// skips a multiple of eight lines.
template <class T, int CHUNKS> struct Swizzled {
  static_assert(CHUNKS == 4 || CHUNKS == 8);
  T* start;

  DEVICE Swizzled from(unsigned line) const { return {start + line * CHUNKS * CHUNK<T>}; }
  DEVICE T* at(unsigned line, unsigned chunk) const {
    return start + (line * CHUNKS + (chunk ^ line / (8 / CHUNKS) % CHUNKS)) * CHUNK<T>;
  }
};

template <class T, int CHUNKS> struct Padded {
  static_assert(CHUNKS % 2 == 0);
  static constexpr int PITCH = (CHUNKS + 1) * CHUNK<T>;
  T* start;

  DEVICE Padded from(unsigned line) const { return {start + line * PITCH}; }
  DEVICE T* at(unsigned line, unsigned chunk) const { return start + line * PITCH + chunk * CHUNK<T>; }
};

// Starts to fill a chunk in shared memory from a line that has `left` elements at `source`, and then with zeros.
template <bool IS_ALIGNED, bool IS_WHOLE, class T, class Count>
DEVICE void fetch_chunk(T* target, const T* source, bool exists, Count left) {
  if constexpr (!IS_ALIGNED) {
    Pack<T, CHUNK<T>> chunk;
    EACH_LANE(CHUNK<T>) chunk.at[lane] = exists && (IS_WHOLE || lane < left) ? read(source + lane) : T{};
    *reinterpret_cast<decltype(chunk)*>(target) = chunk;
  } else if constexpr (IS_WHOLE) {
    copy_async(target, source, exists);
  } else {
    copy_async(target, source, exists ? chunk_bytes<T>(left) : 0);
  }
}

template <bool TRANSPOSED, class T> DEVICE void load_fragment(unsigned (&parts)[4], const T* row) {
  load_matrices<TRANSPOSED>(parts, row);
  if constexpr (IS_SAME<T, float>) EACH_LANE(4) parts[lane] = to_tf32(parts[lane]);
}

// sums += left . b, for the two chunks of depth from `chunk` on. `b` is [column][depth], or [depth][column] if BY_DEPTH.
template <bool BY_DEPTH, template <class, int> class Lines, class T, int CHUNKS, class Sum, int M, int N>
DEVICE void multiply_fragments(Sum (&sums)[M][N][4], const unsigned (&left)[M][4], Lines<T, CHUNKS> b, int chunk) {
  static_assert(N % 2 == 0);
  const unsigned lane = threadIdx.x % 32;
  UNROLLED for (int j = 0; j < N; j += 2) {
    unsigned right[4];
    if constexpr (BY_DEPTH) load_fragment<true>(right, b.from(8 * chunk).at(lane % 16, j + lane / 16));
    else load_fragment<false>(right, b.from(8 * j).at(lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2));
    UNROLLED for (int i = 0; i < M; i++) {
      multiply_matrices(T{}, sums[i][j], left[i], right[0], right[1]);
      multiply_matrices(T{}, sums[i][j + 1], left[i], right[2], right[3]);
    }
  }
}

// `a` is [row][depth] and `b` is [column][depth].
template <template <class, int> class Lines, class T, int CHUNKS, class Sum, int M, int N>
DEVICE void multiply_on_tensor_cores(Sum (&sums)[M][N][4], Lines<T, CHUNKS> a, Lines<T, CHUNKS> b) {
  const unsigned lane = threadIdx.x % 32;
  UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
    unsigned left[M][4];
    UNROLLED for (int i = 0; i < M; i++) {
      load_fragment<false>(left[i], a.from(16 * i).at(lane % 16, chunk + lane / 16));
    }
    multiply_fragments<false>(sums, left, b, chunk);
  }
}

// Eight columns by 64 of block-quantised weights, as quantised.py lays them out.
template <int BITS, int GROUPS> struct Record {
  Pack<unsigned, BITS / 2> codes[32];
  Pack<unsigned, GROUPS> factors[8];
};

// The same with a B that becomes halves only in registers. A code in the last bits of 1024 is 1024 plus the code.
template <int BITS, int GROUPS, int M, int N>
DEVICE void multiply_codes(float (&sums)[M][N][4], Swizzled<Half, 8> a, const Record<BITS, GROUPS>* b) {
  constexpr unsigned PAIRS = 16 / BITS, MASK = ((1 << BITS) - 1) * 0x1'0001, BIAS = 0x6400'6400;
  const unsigned lane = threadIdx.x % 32;
  Pack<unsigned, BITS / 2> codes[N];
  Pack<unsigned, GROUPS> factors[N];
  UNROLLED for (int j = 0; j < N; j++) codes[j] = b[j].codes[lane], factors[j] = b[j].factors[lane / 4];
  UNROLLED for (int chunk = 0; chunk < 8; chunk += 2) {
    unsigned right[N][2];
    UNROLLED for (int each = 0; each < 2 * N; each++) {
      const int j = each / 2, pair = chunk + each % 2;
      const unsigned biased = masked_into(codes[j].at[pair / PAIRS] >> pair % PAIRS * BITS, MASK, BIAS);
      right[j][each % 2] = rescaled_pair(biased, factors[j].at[pair * GROUPS / 8]);
    }
    UNROLLED for (int i = 0; i < M; i++) {
      unsigned left[4];
      load_fragment<false>(left, a.from(16 * i).at(lane % 16, chunk + lane / 16));
      UNROLLED for (int j = 0; j < N; j++) multiply_matrices(Half{}, sums[i][j], left, right[j][0], right[j][1]);
    }
  }
}

template <bool BY_DEPTH, template <class, int> class Lines, class T, int CHUNKS, class B, class Sum, int M, int N>
DEVICE void multiply_plainly(Sum (&sums)[M][N][4], Lines<T, CHUNKS> a, B b) {
  constexpr int STEP = 16 / sizeof(Sum);
  using Run = Pack<T, STEP>;
  const unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  _Pragma("unroll 1") for (unsigned k = 0; k < CHUNKS * CHUNK<T>; k += STEP) {
    const auto run_of = [&](auto lines, unsigned line) {
      return *reinterpret_cast<const Run*>(lines.at(line, k / CHUNK<T>) + k % CHUNK<T>);
    };
    Sum left[2 * M][STEP], right[STEP];
    UNROLLED for (int i = 0; i < 2 * M; i++) {
      const Run run = run_of(a.from(8 * i), row);
      EACH_LANE(STEP) left[i][lane] = widen(run.at[lane]);
    }
    UNROLLED for (int j = 0; j < 2 * N; j++) {
      if constexpr (BY_DEPTH) {
        EACH_LANE(STEP) right[lane] = widen(b.at(k + lane, 0)[j / 2 * 8 + column + j % 2]);
      } else {
        const Run run = run_of(b.from(j / 2 * 8), column + j % 2);
        EACH_LANE(STEP) right[lane] = widen(run.at[lane]);
      }
      UNROLLED for (int i = 0; i < 2 * M; i++) {
        Sum& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        EACH_LANE(STEP) sum = term::multiply_add(left[i][lane], right[lane], sum);
      }
    }
  }
}
