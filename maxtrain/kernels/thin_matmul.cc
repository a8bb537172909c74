// A few rows times a large matrix, at the speed of memory. XLA's CPU matmul first repacks the matrix,
// which takes longer than using it. thin_matmul.py builds this file and calls it.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kBytes = 64, kRows = 4;  // a vector's size, and the rows whose sums fit in registers
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRows = 2;
#else
constexpr int kBytes = 16, kRows = 2;
#endif

namespace {
namespace ffi = xla::ffi;

constexpr int kColumns = 4;
constexpr int kAhead = 8192;  // bytes of the matrix to prefetch
using Bf16 = uint16_t;
typedef float Floats __attribute__((vector_size(kBytes)));
typedef int32_t Lanes __attribute__((vector_size(kBytes)));  // each holds 1, 2 or 4 values

// The i-th value of each lane.
template <typename T>
inline Floats Widen(Lanes lanes, int i) {
  if (sizeof(T) == 4) return (Floats)lanes;
  if (sizeof(T) == 2) return (Floats)(i ? lanes & -65536 : lanes << 16);
  return __builtin_convertvector(lanes << 8 * i >> 24, Floats);
}

template <typename T>
inline Floats AddProducts(Floats sum, Lanes a, Lanes b) {
#if defined(__AVX512BF16__)
  if (sizeof(T) == 2) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  for (int i = 0; i < int(4 / sizeof(T)); i++) sum += Widen<T>(a, i) * Widen<T>(b, i);
  return sum;
}

inline float Total(Floats vector) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(vector);
#endif
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kBytes / 16];
  memcpy(parts, &vector, kBytes);
  for (int i = 1; i < kBytes / 16; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Every result is summed in the same order, so a row's does not depend on the rows beside it.
template <typename T, int Rows, int Columns>
void Tile(const T* x, const T* w, float* y, int64_t inputs, int64_t outputs) {
  Floats sums[Rows][Columns] = {};
  auto add = [&](int64_t k, size_t bytes) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int c = 0; c < Columns; c++) {
      __builtin_prefetch((const char*)(w + k * Columns) + c * kBytes + kAhead);
      Lanes b = {};
      memcpy(&b, w + c * inputs + k, bytes);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; r++) {
        Lanes a = {};
        memcpy(&a, x + r * inputs + k, bytes);
        sums[r][c] = AddProducts<T>(sums[r][c], a, b);
      }
    }
  };
  int64_t k = 0, step = kBytes / sizeof(T);
  for (; k + step <= inputs; k += step) add(k, kBytes);
  if (k < inputs) add(k, (inputs - k) * sizeof(T));
  for (int r = 0; r < Rows; r++)
    for (int c = 0; c < Columns; c++) y[r * outputs + c] = Total(sums[r][c]);
}

template <typename T, int Columns>
void Strip(const T* x, const T* w, float* y, int64_t rows, int64_t inputs, int64_t outputs) {
  int64_t r = 0;
  for (; r + kRows <= rows; r += kRows) Tile<T, kRows, Columns>(x + r * inputs, w, y + r * outputs, inputs, outputs);
  for (; r < rows; r++) Tile<T, 1, Columns>(x + r * inputs, w, y + r * outputs, inputs, outputs);
}

// Calls work(0) to work(count - 1). The caller works too, so it never waits for a thread to wake.
template <typename Work>
void Share(ffi::ThreadPool& pool, int64_t count, Work work) {
  struct Progress { std::atomic<int64_t> taken{0}, done{0}; };
  auto progress = std::make_shared<Progress>();  // a late helper finds only this, and nothing left
  auto help = [=] {
    for (int64_t i; (i = progress->taken++) < count; progress->done++) work(i);
  };
  for (int64_t i = 1; i < std::min(pool.num_threads(), count); i++) pool.Schedule(decltype(help)(help));
  help();
  while (progress->done < count) std::this_thread::yield();
}

template <typename T>
void Multiply(ffi::ThreadPool& pool, const T* x, const T* w, const int32_t* sizes, float* y, int64_t rows,
              int64_t groups, int64_t outputs, int64_t inputs) {
  struct Group { int64_t index, first, rows; };
  std::vector<Group> used;
  int64_t next = 0;
  for (int64_t g = 0; g < groups; g++) {
    int64_t size = std::min<int64_t>(sizes[g], rows - next);
    if (size > 0) used.push_back({g, next, size}), next += size;
  }
  std::fill(y + next * outputs, y + rows * outputs, 0.0f);
  // A share is about 128 KB of the matrix, and whole cache lines of the result.
  int64_t width = ((128 << 10) / (inputs * sizeof(T)) / 16 + 1) * 16, shares = (outputs + width - 1) / width;
  Share(pool, used.size() * shares, [&](int64_t i) {
    auto [g, first, count] = used[i / shares];
    const T *from = x + first * inputs, *matrix = w + g * outputs * inputs;
    float* to = y + first * outputs;
    int64_t c = i % shares * width, end = std::min(c + width, outputs);
    for (; c + kColumns <= end; c += kColumns) Strip<T, kColumns>(from, matrix + c * inputs, to + c, count, inputs, outputs);
    for (; c < end; c++) Strip<T, 1>(from, matrix + c * inputs, to + c, count, inputs, outputs);
  });
}

// x is [rows, inputs], sorted by group; w is [groups, outputs, inputs], of the same type.
ffi::Error Call(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer w, ffi::BufferR1<ffi::S32> sizes,
                ffi::ResultBufferR2<ffi::F32> y) {
  auto multiply = [&](auto value) {
    using T = decltype(value);
    Multiply(pool, (const T*)x.untyped_data(), (const T*)w.untyped_data(), sizes.typed_data(), y->typed_data(),
             y->dimensions()[0], sizes.element_count(), y->dimensions()[1], x.dimensions()[1]);
  };
  if (w.element_type() == ffi::F32) multiply(float());
  else if (w.element_type() == ffi::S8) multiply(int8_t());
  else multiply(Bf16());
  return ffi::Error::Success();
}
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(ThinMatmul, Call,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR1<ffi::S32>>().Ret<ffi::BufferR2<ffi::F32>>());
