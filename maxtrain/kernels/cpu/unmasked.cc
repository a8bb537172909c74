// Attention in which every query sees every key, in float32, for any processor. Each core takes whole heads,
// and a tile of scores never leaves its cache. unmasked.py calls this file.

#include <cmath>

#include "threads.h"
#include "vectors.h"

namespace {
using Heads = ffi::BufferR4<ffi::F32>;  // [batch, length, heads, dim]
using PerQuery = ffi::BufferR3<ffi::F32>;  // [batch, heads, length]
// A tile of scores is [keys][queries], so that a softmax runs down the lanes. Scores are exponents of 2.
constexpr int64_t kKeys = 48, kQueries = 64;
constexpr float kLog2E = 1.44269504f;

// One head of one sequence.
Matrix HeadOf(const Heads& x, int64_t task) {
  auto shape = x.dimensions();
  int64_t heads = shape[2], dim = shape[3];
  return {x.typed_data() + (task / heads * shape[1] * heads + task % heads) * dim, heads * dim};
}

void Copy(Matrix from, Matrix to, int64_t rows, int64_t columns, float factor = 1) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c++) to[r][c] = from[r][c] * factor;
}

// `rows` and `columns` are those of `from`.
void Transpose(Matrix from, Matrix to, int64_t rows, int64_t columns, float factor = 1) {
  for (int64_t r = 0; r < rows; r++)
    for (int64_t c = 0; c < columns; c++) to[c][r] = from[r][c] * factor;
}

// The keys and values of one head, copied together so that the cache can hold a tile of them.
struct Memory {
  int64_t length, key_dim, value_dim;
  Scratch keys, values;

  Memory(const Heads& k, const Heads& v, int64_t task)
      : length(k.dimensions()[1]),
        key_dim(k.dimensions()[3]),
        value_dim(v.dimensions()[3]),
        keys(length, key_dim),
        values(length, value_dim) {
    Copy(HeadOf(k, task), keys, length, key_dim);
    Copy(HeadOf(v, task), values, length, value_dim);
  }
};

// Turns a tile's scores into weights below the running maximum, and rescales what was summed before.
void Exponentiate(Matrix scores, int64_t keys, int64_t lanes, float* maximum, float* total, Matrix context,
                  int64_t value_dim) {
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    Floats highest = At(maximum + lane), added = {};
    for (int64_t key = 0; key < keys; key++) highest = Larger(highest, At(scores[key] + lane));
    for (int64_t key = 0; key < keys; key++) {
      Floats weight = Exp2(At(scores[key] + lane) - highest);
      At(scores[key] + lane) = weight;
      added += weight;
    }
    Floats decay = Exp2(At(maximum + lane) - highest);
    At(maximum + lane) = highest;
    At(total + lane) = At(total + lane) * decay + added;
    for (int64_t d = 0; d < value_dim; d++) At(context[d] + lane) *= decay;
  }
}

ffi::Error Attend(ffi::ThreadPool pool, Heads q, Heads k, Heads v, float scale, ffi::Result<Heads> out,
                  ffi::Result<PerQuery> log_sums) {
  int64_t length = q.dimensions()[1];
  Share(pool, q.dimensions()[0] * q.dimensions()[2], [&](int64_t task) {
    Memory seen(k, v, task);
    Scratch queries(seen.key_dim, kQueries), context(seen.value_dim, kQueries), scores(kKeys, kQueries);
    for (int64_t start = 0; start < length; start += kQueries) {
      int64_t count = std::min(kQueries, length - start), lanes = InWholeVectors(count);
      float maximum[kQueries], total[kQueries] = {};
      std::fill_n(maximum, kQueries, -INFINITY);
      context.Clear();
      Transpose(HeadOf(q, task).From(start), queries, count, seen.key_dim, scale * kLog2E);
      for (int64_t key = 0; key < seen.length; key += kKeys) {
        int64_t keys = std::min(kKeys, seen.length - key);
        Multiply<false>(Left::Plain(seen.keys.From(key)), queries, scores, keys, seen.key_dim, lanes);
        Exponentiate(scores, keys, lanes, maximum, total, context, seen.value_dim);
        Multiply<true>(Left::Transposed(seen.values.From(key)), scores, context, seen.value_dim, keys, lanes);
      }
      for (int64_t d = 0; d < seen.value_dim; d++)
        for (int64_t lane = 0; lane < lanes; lane += kLanes) At(context[d] + lane) /= At(total + lane);
      Transpose(context, HeadOf(*out, task).From(start), seen.value_dim, count);
      for (int64_t i = 0; i < count; i++)
        log_sums->typed_data()[task * length + start + i] = maximum[i] + std::log2(total[i]);
    }
  });
  return ffi::Error::Success();
}

// In place: a tile's scores become probabilities, and the probabilities' gradients become the scores'.
void Differentiate(Matrix scores, Matrix gradients, int64_t keys, int64_t lanes, const float* log_sum,
                   const float* mean) {
  for (int64_t key = 0; key < keys; key++)
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      Floats probability = Exp2(At(scores[key] + lane) - At(log_sum + lane));
      At(scores[key] + lane) = probability;
      At(gradients[key] + lane) = probability * (At(gradients[key] + lane) - At(mean + lane));
    }
}

ffi::Error AttendBackward(ffi::ThreadPool pool, Heads q, Heads k, Heads v, Heads out, PerQuery log_sums,
                          Heads d_out, float scale, ffi::Result<Heads> d_q, ffi::Result<Heads> d_k,
                          ffi::Result<Heads> d_v) {
  int64_t length = q.dimensions()[1];
  Share(pool, q.dimensions()[0] * q.dimensions()[2], [&](int64_t task) {
    Memory seen(k, v, task);
    int64_t key_dim = seen.key_dim, value_dim = seen.value_dim;
    Scratch d_keys(seen.length, key_dim), d_values(seen.length, value_dim), d_queries(key_dim, kQueries);
    Scratch queries(kQueries, key_dim), queries_by_dim(key_dim, kQueries);
    Scratch d_context(kQueries, value_dim), d_context_by_dim(value_dim, kQueries);
    Scratch context_by_dim(value_dim, kQueries), tile(kKeys, kQueries), d_tile(kKeys, kQueries);
    for (int64_t start = 0; start < length; start += kQueries) {
      int64_t count = std::min(kQueries, length - start), lanes = InWholeVectors(count);
      Copy(HeadOf(q, task).From(start), queries, count, key_dim);
      Copy(HeadOf(d_out, task).From(start), d_context, count, value_dim);
      Transpose(queries, queries_by_dim, count, key_dim, scale * kLog2E);
      Transpose(d_context, d_context_by_dim, count, value_dim);
      Transpose(HeadOf(out, task).From(start), context_by_dim, count, value_dim);
      d_queries.Clear();
      // `mean` is each query's weighted mean of its probabilities' gradients.
      float log_sum[kQueries] = {}, mean[kQueries] = {};
      std::copy_n(log_sums.typed_data() + task * length + start, count, log_sum);
      for (int64_t d = 0; d < value_dim; d++)
        for (int64_t lane = 0; lane < lanes; lane += kLanes)
          At(mean + lane) += At(context_by_dim[d] + lane) * At(d_context_by_dim[d] + lane);
      for (int64_t key = 0; key < seen.length; key += kKeys) {
        int64_t keys = std::min(kKeys, seen.length - key);
        Multiply<false>(Left::Plain(seen.keys.From(key)), queries_by_dim, tile, keys, key_dim, lanes);
        Multiply<false>(Left::Plain(seen.values.From(key)), d_context_by_dim, d_tile, keys, value_dim, lanes);
        Differentiate(tile, d_tile, keys, lanes, log_sum, mean);
        Multiply<true>(Left::Plain(tile), d_context, d_values.From(key), keys, count, d_values.stride);
        Multiply<true>(Left::Plain(d_tile), queries, d_keys.From(key), keys, count, d_keys.stride);
        Multiply<true>(Left::Transposed(seen.keys.From(key)), d_tile, d_queries, key_dim, keys, lanes);
      }
      Transpose(d_queries, HeadOf(*d_q, task).From(start), key_dim, count, scale);
    }
    Copy(d_keys, HeadOf(*d_k, task), seen.length, key_dim, scale);
    Copy(d_values, HeadOf(*d_v, task), seen.length, value_dim);
  });
  return ffi::Error::Success();
}

auto Attention() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Heads>().Arg<Heads>().Arg<Heads>(); }
}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtrain_attend_unmasked, Attend,
                              Attention().Attr<float>("scale").Ret<Heads>().Ret<PerQuery>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxtrain_attend_unmasked_backward, AttendBackward,
                              Attention()
                                  .Arg<Heads>()
                                  .Arg<PerQuery>()
                                  .Arg<Heads>()
                                  .Attr<float>("scale")
                                  .Ret<Heads>()
                                  .Ret<Heads>()
                                  .Ret<Heads>());
