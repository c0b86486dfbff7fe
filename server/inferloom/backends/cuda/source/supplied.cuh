// What a plugin's CUDA source is written with. docs/plugins.md describes it, and all of it is public.
#pragma once
#include <common.cuh>

namespace supplied {

// A dense tensor in C order. One that is left out has no data.
template <class T> struct Tensor {
  T* data;
  long long size;
  int rank;
  long long shape[8];

  // Half precision is read as float, and whatever is written is converted.
  DEVICE auto get(long long index) const { return widen(read(data + index)); }
  template <class Value> DEVICE void set(long long index, Value value) const { write(data + index, narrow<T>(value)); }
};

// Over the block's 256 threads, all of which must call it. Each gets the result.
template <class T> DEVICE T block_sum(T x) { return across<256>(x, [](T a, T b) { return a + b; }); }
template <class T> DEVICE T block_max(T x) { return across<256>(x, [](T a, T b) { return term::maximum(a, b); }); }

}  // namespace supplied
