// A float32 matmul that takes either operand transposed, for any processor. dense.py calls this file.

#include "threads.h"
#include "vectors.h"

namespace {
using Operand = ffi::BufferR2<ffi::F32>;
constexpr int64_t kPanel = kVectors * kLanes;  // columns
constexpr int64_t kSummed = 256, kBlockRows = 16 * kRows;  // A block of the left operand stays in the cache.
constexpr int64_t kPackedValues = 1 << 21;  // of the right operand, at a time

int64_t Parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Copies `count` rows of `summed` values so that each step of the sum is contiguous, and pads it to `Width`.
template <int Width>
void Pack(Left from, int64_t count, int64_t summed, float* __restrict to) {
  if (count == Width && from.row_stride == 1) {
    for (int64_t p = 0; p < summed; p++) std::memcpy(to + p * Width, from.data + p * from.step, 4 * Width);
  } else if (count == Width) {
    for (int64_t p = 0; p < summed; p++)
#pragma GCC unroll 16
      for (int r = 0; r < Width; r++) to[p * Width + r] = from.data[r * from.row_stride + p * from.step];
  } else {
    for (int64_t p = 0; p < summed; p++)
      for (int r = 0; r < Width; r++)
        to[p * Width + r] = r < count ? from.data[r * from.row_stride + p * from.step] : 0;
  }
}

// Only `rows` by `columns` of the tile `y` exist.
template <bool Add>
void MultiplyTile(const float* a, float* b, Matrix y, int64_t rows, int64_t summed, int64_t columns) {
  Left left{a, 1, kRows};
  if (rows == kRows && columns == kPanel)
    return MultiplyInRegisters<Add, kRows, kVectors>(left, {b, kPanel}, y, summed);
  float whole[kRows * kPanel];
  MultiplyInRegisters<false, kRows, kVectors>(left, {b, kPanel}, {whole, kPanel}, summed);
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c++) y[r][c] = (Add ? y[r][c] : 0) + whole[r * kPanel + c];
}

// `panels` is the packed right operand.
void MultiplyBlock(Left a, float* panels, Matrix y, int64_t rows, int64_t summed, int64_t columns) {
  thread_local Scratch block(kBlockRows, kSummed);
  for (int64_t start = 0; start < summed; start += kSummed) {
    int64_t depth = std::min(kSummed, summed - start);
    Left part{a.data + start * a.step, a.row_stride, a.step};
    for (int64_t r = 0; r < rows; r += kRows)
      Pack<kRows>(part.From(r), std::min<int64_t>(kRows, rows - r), depth, block[r]);
    auto multiply = start ? MultiplyTile<true> : MultiplyTile<false>;
    for (int64_t c = 0; c < columns; c += kPanel)
      for (int64_t r = 0; r < rows; r += kRows)
        multiply(block[r], panels + c * summed + start * kPanel, y.From(r, c),
                 std::min<int64_t>(kRows, rows - r), depth, std::min(kPanel, columns - c));
  }
}

// Each operand as [its free axis][the summed axis].
Left Summing(const Operand& x, int64_t axis) {
  Matrix stored{x.typed_data(), x.dimensions()[1]};
  return axis ? Left::Plain(stored) : Left::Transposed(stored);
}

ffi::Error Matmul(ffi::ThreadPool pool, Operand lhs, Operand rhs, int64_t lhs_axis, int64_t rhs_axis,
                  ffi::Result<Operand> out) {
  Left a = Summing(lhs, lhs_axis), b = Summing(rhs, rhs_axis);
  int64_t rows = out->dimensions()[0], columns = out->dimensions()[1], summed = lhs.dimensions()[lhs_axis];
  Matrix y{out->typed_data(), columns};
  int64_t slab = kPanel * std::clamp<int64_t>(kPackedValues / summed / kPanel, 1, Parts(columns, kPanel));
  thread_local Scratch room(0, 0);
  if (room.stride < slab * summed) room = Scratch(1, slab * summed);
  float* panels = room.data;

  // Blocks of equal size, as many for each thread.
  int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  int64_t blocks = threads * Parts(rows, threads * kBlockRows);
  int64_t block_rows = kRows * Parts(rows, blocks * kRows);
  for (int64_t first = 0; first < columns; first += slab) {
    int64_t width = std::min(slab, columns - first);
    Share(pool, Parts(summed, kBlockRows), [&](int64_t task) {
      int64_t start = task * kBlockRows;
      Left part{b.data + start * b.step, b.row_stride, b.step};
      for (int64_t c = 0; c < width; c += kPanel)
        Pack<kPanel>(part.From(first + c), std::min(kPanel, width - c), std::min(kBlockRows, summed - start),
                     panels + c * summed + start * kPanel);
    });
    Share(pool, Parts(rows, block_rows), [&](int64_t task) {
      int64_t row = task * block_rows;
      MultiplyBlock(a.From(row), panels, y.From(row, first), std::min(block_rows, rows - row), summed, width);
    });
  }
  return ffi::Error::Success();
}
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtrain_dense, Matmul,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Operand>()
                                  .Arg<Operand>()
                                  .Attr<int64_t>("lhs_axis")
                                  .Attr<int64_t>("rhs_axis")
                                  .Ret<Operand>());
