// A warp's product of two tiles in shared memory, on tensor cores or with plain multiply-adds.
//
// Both leave the result in the tensor cores' layout, in fragments of 16x8:
//
//     sums[i][j][e]  is at row 16 * i + lane / 4 + 8 * (e / 2),  column 8 * j + 2 * (lane % 4) + e % 2
//
// Each sum runs through the depth in order, so it does not depend on the size of the tiles.
#pragma once
#include <common.cuh>

// The elements in 16 bytes. Rows in shared memory are this much longer than their contents, so that eight rows
// in a column lie in different banks.
template <class T> constexpr int CHUNK = 16 / sizeof(T);

// How many bytes of a chunk exist, in a line that has `left` elements from the chunk's start on.
template <class T> DEVICE int chunk_bytes(word left) { return left >= CHUNK<T> ? 16 : left > 0 ? left * sizeof(T) : 0; }

// `a` is [row][depth]. `b` is [column][depth], or [depth][column] if BY_DEPTH.
template <int DEPTH, bool BY_DEPTH, class T, int M, int N, int A_PITCH, int B_PITCH>
DEVICE void multiply_on_tensor_cores(float (&sums)[M][N][4], const T (*a)[A_PITCH], const T (*b)[B_PITCH]) {
  static_assert(DEPTH % 16 == 0 && N % 2 == 0);
  const int lane = threadIdx.x % 32;
  UNROLLED for (int k = 0; k < DEPTH; k += 16) {
    unsigned left[M][4], right[4];
    UNROLLED for (int i = 0; i < M; i++) load_matrices<false>(left[i], &a[16 * i + lane % 16][k + lane / 16 * 8]);
    UNROLLED for (int j = 0; j < N; j += 2) {
      if constexpr (BY_DEPTH) load_matrices<true>(right, &b[k + lane % 16][8 * j + lane / 16 * 8]);
      else load_matrices<false>(right, &b[8 * j + lane % 8 + lane / 16 * 8][k + lane / 8 % 2 * 8]);
      UNROLLED for (int i = 0; i < M; i++) {
        multiply_matrices(T{}, sums[i][j], left[i], right[0], right[1]);
        multiply_matrices(T{}, sums[i][j + 1], left[i], right[2], right[3]);
      }
    }
  }
}

template <int DEPTH, bool BY_DEPTH, class T, class Sum, int M, int N, int A_PITCH, int B_PITCH>
DEVICE void multiply_plainly(Sum (&sums)[M][N][4], const T (*a)[A_PITCH], const T (*b)[B_PITCH]) {
  constexpr int STEP = 16 / sizeof(Sum);
  using Run = Pack<T, STEP>;
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  _Pragma("unroll 1") for (int k = 0; k < DEPTH; k += STEP) {
    Sum left[2 * M][STEP], right[STEP];
    UNROLLED for (int i = 0; i < 2 * M; i++) {
      const Run run = reinterpret_cast<const Run&>(a[8 * i + row][k]);
      EACH_LANE(STEP) left[i][lane] = widen(run.at[lane]);
    }
    UNROLLED for (int j = 0; j < 2 * N; j++) {
      const int n = j / 2 * 8 + column + j % 2;
      if constexpr (BY_DEPTH) {
        EACH_LANE(STEP) right[lane] = widen(b[k + lane][n]);
      } else {
        const Run run = reinterpret_cast<const Run&>(b[n][k]);
        EACH_LANE(STEP) right[lane] = widen(run.at[lane]);
      }
      UNROLLED for (int i = 0; i < 2 * M; i++) {
        Sum& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        EACH_LANE(STEP) sum = term::multiply_add(left[i][lane], right[lane], sum);
      }
    }
  }
}

template <bool ON_TENSOR_CORES, int DEPTH, bool BY_DEPTH, class Sums, class A, class B>
DEVICE void multiply_tiles(Sums& sums, const A* a, const B* b) {
  if constexpr (ON_TENSOR_CORES) multiply_on_tensor_cores<DEPTH, BY_DEPTH>(sums, a, b);
  else multiply_plainly<DEPTH, BY_DEPTH>(sums, a, b);
}
