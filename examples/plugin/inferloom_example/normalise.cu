// A block takes every so-manieth row, so a grid of any width gives the same result.
template <class T> __device__ void kernel(Tensor<T> x, Tensor<T> y, float epsilon) {
  const long long columns = x.shape[x.rank - 1];
  for (long long first = blockIdx.x * columns; first < x.size; first += gridDim.x * columns) {
    float squares = 0;
    for (long long i = threadIdx.x; i < columns; i += blockDim.x) squares += x.get(first + i) * x.get(first + i);
    const float length = sqrtf(block_sum(squares));
    const float divisor = length < epsilon ? epsilon : length;
    for (long long i = threadIdx.x; i < columns; i += blockDim.x) y.set(first + i, x.get(first + i) / divisor);
  }
}
