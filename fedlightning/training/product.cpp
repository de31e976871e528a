// Products of float32 matrices on one core with AVX2 or AVX-512. products.py builds and calls this.
//
// A result is one chain of fused multiply-adds in the order of the sum, so it is the same on every such processor.
// Rounded to AVX-512's bfloat16, two terms share the place of one float, and one instruction adds both.

#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace {

// A tile of the result stays in registers: `TILE_ROWS[vectors]` rows of so many vectors.
#ifdef __AVX512F__
using Vector = __m512;
constexpr int LANES = 16, MOST_VECTORS = 4, TILE_ROWS[] = {0, 8, 10, 8, 6};
struct Lanes {  // the first few of a vector
    __mmask16 mask;
    Lanes(int count) : mask((1u << count) - 1) {}
    Vector load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
    void store(float* to, Vector value) const { _mm512_mask_storeu_ps(to, mask, value); }
};
inline Vector multiply_add(float a, Vector b, Vector c) { return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c); }
#else
using Vector = __m256;
constexpr int LANES = 8, MOST_VECTORS = 2, TILE_ROWS[] = {0, 8, 6};
struct Lanes {
    __m256i mask;
    Lanes(int count) : mask(_mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))) {}
    Vector load(const float* from) const { return _mm256_maskload_ps(from, mask); }
    void store(float* to, Vector value) const { _mm256_maskstore_ps(to, mask, value); }
};
inline Vector multiply_add(float a, Vector b, Vector c) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c); }
#endif

template <bool PAIRED>
inline Vector add_term(float a, Vector b, Vector sum) {
#ifdef __AVX512BF16__
    if (PAIRED) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#endif
    return multiply_add(a, b, sum);
}

using Unaligned = float __attribute__((vector_size(sizeof(Vector)), aligned(4), may_alias));
constexpr int PANEL_FLOATS = 8192;  // of the right matrix at a time, to stay in the first cache

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class Value>
struct Buffer {
    Value* values;
    Buffer(int64_t size) : values(static_cast<Value*>(aligned_alloc(64, (size * sizeof(Value) + 63) / 64 * 64))) {
        if (!values) throw size;
    }
    Buffer(const Buffer&) = delete;
    ~Buffer() { free(values); }
};

int64_t product_of(const int64_t* sizes, int64_t axes) { return axes ? sizes[0] * product_of(sizes + 1, axes - 1) : 1; }

// Several axes of a tensor taken as one: where each of its elements lies.
struct Axis {
    int64_t size;
    Buffer<int64_t> buffer{size};
    int64_t* offsets = buffer.values;
    Axis(const int64_t* sizes, const int64_t* strides, int64_t axes) : size(product_of(sizes, axes)) {
        offsets[0] = 0;
        for (int64_t axis = axes - 1, known = 1; axis >= 0; known *= sizes[axis--])
            for (int64_t index = 1; index < sizes[axis]; index++)
                for (int64_t inner = 0; inner < known; inner++)
                    offsets[index * known + inner] = index * strides[axis] + offsets[inner];
    }
};

// Some of the right matrix: the terms of the sum from `first` on, and a tile's columns.
struct Panel {
    const float* values;
    int64_t first, terms, columns, term_stride, column_stride;
    const float* at(int64_t term, int64_t column) const { return values + term * term_stride + column * column_stride; }
};

// The same values in `room`, each term's `width` from the last, with its columns side by side.
Panel packed(Panel from, float* room, int64_t width) {
    int64_t terms = 0, columns = 0;  // that are done
    if (from.column_stride == 1) {
        terms = from.terms, columns = from.columns / LANES * LANES;
        for (int64_t term = 0; term < terms; term++)
            for (int64_t column = 0; column < columns; column += LANES)
                *(Unaligned*)(room + term * width + column) = *(Unaligned*)from.at(term, column);
    } else if (from.term_stride == 1) {
        terms = from.terms / 4 * 4, columns = from.columns / 4 * 4;
        for (int64_t column = 0; column < columns; column += 4)
            for (int64_t term = 0; term < terms; term += 4) {
                __m128 block[4];
                for (int i = 0; i < 4; i++) block[i] = _mm_loadu_ps(from.at(term, column + i));
                _MM_TRANSPOSE4_PS(block[0], block[1], block[2], block[3]);
                for (int i = 0; i < 4; i++) _mm_store_ps(room + (term + i) * width + column, block[i]);
            }
    }
    for (int64_t term = columns == from.columns ? terms : 0; term < from.terms; term++)
        for (int64_t column = term < terms ? columns : 0; column < from.columns; column++)
            room[term * width + column] = *from.at(term, column);
    return {room, from.first, from.terms, from.columns, width, 1};
}

// Adds the panel's terms to its columns of all rows of `out`.
template <bool PAIRED, int VECTORS>
void multiply(const float* left, const Axis& rows, const Axis& terms, Panel panel, float* out, int64_t out_stride) {
    constexpr int ROWS = PAIRED && VECTORS == 1 ? 12 : TILE_ROWS[VECTORS];  // a pair takes longer to come through
    const Lanes last(panel.columns - (VECTORS - 1) * LANES);
    const auto load = [last](const float* from, int vector) -> Vector {
        return vector == VECTORS - 1 ? last.load(from + vector * LANES) : ((const Unaligned*)from)[vector];
    };
    const int64_t *const first_term = terms.offsets + panel.first, *const end = first_term + panel.terms;
    for (int64_t top = 0; top < rows.size; top += ROWS) {
        const float* starts[ROWS];
        Vector sums[ROWS][VECTORS];
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++) {
            const int64_t row = least(top + r, rows.size - 1);  // a short last tile repeats its last row
            starts[r] = left + rows.offsets[row];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sums[r][v] = panel.first ? load(out + row * out_stride, v) : Vector{};
        }
        const float* right = panel.values;
        for (const int64_t* term = first_term; term < end; term++, right += panel.term_stride) {
            Vector factors[VECTORS];
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) factors[v] = load(right, v);
#pragma GCC unroll 12
            for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++)
                    sums[r][v] = add_term<PAIRED>(starts[r][*term], factors[v], sums[r][v]);
        }
#pragma GCC unroll 12
        for (int r = 0; r < ROWS; r++) {
            if (top + r == rows.size) break;
            float* to = out + (top + r) * out_stride;
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS - 1; v++) ((Unaligned*)to)[v] = sums[r][v];
            last.store(to + (VECTORS - 1) * LANES, sums[r][VECTORS - 1]);
        }
    }
}

template <bool PAIRED, int VECTORS = MOST_VECTORS>
constexpr auto multiply_for(int vectors) -> decltype(&multiply<PAIRED, 1>) {
    if constexpr (VECTORS > 1)
        if (vectors < VECTORS) return multiply_for<PAIRED, VECTORS - 1>(vectors);
    return multiply<PAIRED, VECTORS>;
}

template <bool PAIRED>
void multiply_all(float* out, const float* left, const Axis& rows, const Axis& terms, int64_t matrices, int64_t stride,
                  const float* right, const int64_t* right_strides, int64_t columns) {
    const int64_t term_stride = right_strides[1], column_stride = right_strides[2];
    const bool is_panel = columns == 1 || (column_stride == 1 && term_stride <= MOST_VECTORS * LANES);
    alignas(64) float room[PANEL_FLOATS];
    for (int64_t matrix = 0; matrix < matrices; matrix++)
        for (int64_t column = 0; column < columns; column += MOST_VECTORS * LANES) {
            const int width = least(columns - column, MOST_VECTORS * LANES), vectors = (width + LANES - 1) / LANES;
            const int at_once = PANEL_FLOATS / (vectors * LANES);
            for (int64_t term = 0; term < terms.size; term += at_once) {
                const float* values = right + matrix * right_strides[0] + term * term_stride + column * column_stride;
                const Panel panel{values, term, least(terms.size - term, at_once), width, term_stride, column_stride};
                multiply_for<PAIRED>(vectors)(left + matrix * stride, rows, terms,
                                              is_panel ? panel : packed(panel, room, vectors * LANES),
                                              out + matrix * rows.size * columns + column, columns);
            }
        }
}

#ifdef __AVX512BF16__
// A tensor as bfloat16, in its own layout: each value of the first half along `axis` beside its like in the second.
struct Paired : Buffer<float> {
    static int64_t places(const int64_t* sizes, const int64_t* strides, int64_t axes, int64_t halved) {
        int64_t last = -sizes[halved] / 2 * strides[halved];
        for (int64_t axis = 0; axis < axes; axis++) last += (sizes[axis] - 1) * strides[axis];
        return last + 1;
    }
    Paired(const float* first, const int64_t* sizes, const int64_t* strides, int64_t axes, int64_t axis)
        : Buffer(places(sizes, strides, axes, axis)) {
        const float* second = first + sizes[axis] / 2 * strides[axis];
        const __v16si lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const __m512i in_turns = (__m512i)(lanes | (lanes + LANES) << 16);
        for (int64_t place = 0, end = places(sizes, strides, axes, axis); place < end; place += LANES) {
            const Lanes some(least(end - place, LANES));
            const __m512bh both = _mm512_cvtne2ps_pbh(some.load(second + place), some.load(first + place));
            _mm512_store_si512(values + place, _mm512_permutexvar_epi16(in_turns, (__m512i)both));
        }
    }
};
#endif

}  // namespace

// left [batch, rows…, terms…] × right [batch, terms, columns] → contiguous out [batch, rows, columns].
// Of left's `axes`, the last `summed` are the terms. No axis is empty. `halved` rounds both to bfloat16, if the
// processor has that and the terms' first axis is even. Gives 0, or 1 if memory has run out.
extern "C" int fedlightning_product(float* out, const float* left, const int64_t* sizes, const int64_t* strides,
                                    int64_t axes, int64_t summed, const float* right, const int64_t* right_sizes,
                                    const int64_t* right_strides, bool halved) try {
    const int64_t first_term = axes - summed;
    Axis rows(sizes + 1, strides + 1, first_term - 1), terms(sizes + first_term, strides + first_term, summed);
    const int64_t columns = right_sizes[2];
#ifdef __AVX512BF16__
    if (halved && sizes[first_term] % 2 == 0) {
        const Paired lefts(left, sizes, strides, axes, first_term), rights(right, right_sizes, right_strides, 3, 1);
        terms.size /= 2;
        multiply_all<true>(out, lefts.values, rows, terms, sizes[0], strides[0], rights.values, right_strides, columns);
        return 0;
    }
#endif
    multiply_all<false>(out, left, rows, terms, sizes[0], strides[0], right, right_strides, columns);
    return 0;
} catch (int64_t) {
    return 1;
}

// The same for a compiled step, on the tensors of torch's stable C interface.
extern "C" AOTITorchError aoti_torch_cpu_product(AtenTensorHandle left, AtenTensorHandle right, int64_t summed,
                                                 int32_t halved, AtenTensorHandle* out) {
    int64_t axes, *sizes, *strides, *right_sizes, *right_strides;
    void *left_values, *right_values, *out_values;
    if (aoti_torch_get_dim(left, &axes) || aoti_torch_get_sizes(left, &sizes) ||
        aoti_torch_get_strides(left, &strides) || aoti_torch_get_data_ptr(left, &left_values) ||
        aoti_torch_get_sizes(right, &right_sizes) || aoti_torch_get_strides(right, &right_strides) ||
        aoti_torch_get_data_ptr(right, &right_values))
        return AOTI_TORCH_FAILURE;
    const int64_t shape[] = {sizes[0], product_of(sizes + 1, axes - summed - 1), right_sizes[2]};
    const int64_t contiguous[] = {shape[1] * shape[2], shape[2], 1};
    const int32_t float32 = aoti_torch_dtype_float32();
    return aoti_torch_empty_strided(3, shape, contiguous, float32, aoti_torch_device_type_cpu(), 0, out) ||
           aoti_torch_get_data_ptr(*out, &out_values) ||
           fedlightning_product(static_cast<float*>(out_values), static_cast<float*>(left_values), sizes, strides, axes,
                                summed, static_cast<float*>(right_values), right_sizes, right_strides, halved);
}
