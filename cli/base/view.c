/* Layouts, slices and fills of host views. */
#include "base/view.h"

#include <string.h>

tlf_tensor view_layout(int dtype, const char *order, int64_t pad, int ndim, const int64_t *shape) {
    tlf_tensor view = {.dtype = dtype, .ndim = ndim};
    int64_t stride = 1;
    for (int level = ndim - 1; level >= 0; level--) {
        int dim = order ? order[level] - '0' : level;
        if ((double)stride * (double)shape[dim] > 0x1p40)
            fatal(EXIT_USAGE, "the case needs a tensor of over 2^40 elements");
        view.shape[dim] = shape[dim];
        view.strides[dim] = stride;
        stride = stride * max64(shape[dim], 1) + pad;
    }
    return view;
}

int64_t view_elements(const tlf_tensor *view) {
    int64_t count = 1;
    for (int dim = 0; dim < view->ndim; dim++)
        count *= view->shape[dim];
    return count;
}

int64_t view_span_bytes(const tlf_tensor *view) {
    int64_t last = 0;
    for (int dim = 0; dim < view->ndim; dim++)
        last += (view->shape[dim] - 1) * view->strides[dim];
    return view_elements(view) ? (last + 1) * dtype_size(view->dtype) : 0;
}

tlf_tensor view_slice(tlf_tensor view, int dim, int64_t begin, int64_t end) {
    view.shape[dim] = max64(end - begin, 0);
    if (view.data && view_elements(&view))
        view.data = (char *)view.data + begin * view.strides[dim] * dtype_size(view.dtype);
    return view;
}

tlf_tensor view_select(tlf_tensor view, int64_t index) {
    view = view_slice(view, 0, index, index + 1);
    tlf_tensor entry = {.data = view.data, .dtype = view.dtype, .ndim = view.ndim - 1};
    memcpy(entry.shape, view.shape + 1, sizeof view.shape - sizeof *view.shape);
    memcpy(entry.strides, view.strides + 1, sizeof view.strides - sizeof *view.strides);
    return entry;
}

void *view_at(const tlf_tensor *view, const int64_t index[TLF_MAX_DIMS]) {
    int64_t offset = 0;
    for (int dim = 0; dim < view->ndim; dim++)
        offset += index[dim] * view->strides[dim];
    return (char *)view->data + offset * dtype_size(view->dtype);
}

void view_unravel(const tlf_tensor *view, int64_t number, int64_t index[TLF_MAX_DIMS]) {
    for (int dim = view->ndim - 1; dim >= 0; dim--) {
        index[dim] = number % view->shape[dim];
        number /= view->shape[dim];
    }
}

/* A view cut into runs of adjacent elements, each element once. */
typedef struct {
    tlf_tensor starts;
    int64_t count, length;
} Runs;

static Runs runs_of(tlf_tensor view) {
    enum { LONG_ENOUGH = 2048 };
    if (!view_elements(&view))
        return (Runs){view, 0, 0};
    int64_t length = 1;
    for (int pass = 0; pass < view.ndim; pass++) {
        for (int dim = 0; dim < view.ndim; dim++) {
            bool joins = view.strides[dim] == length &&
                         (length == 1 || length * view.shape[dim] <= LONG_ENOUGH);
            length *= joins ? view.shape[dim] : 1;
            if (joins || view.strides[dim] == 0)
                view.shape[dim] = 1;
        }
    }
    return (Runs){view, view_elements(&view), length};
}

static void *run_start(const Runs *runs, int64_t run) {
    int64_t index[TLF_MAX_DIMS];
    view_unravel(&runs->starts, run, index);
    return view_at(&runs->starts, index);
}

double normal_sample(int i) {
    static double sample[PALETTE_SIZE / 2];
    if (sample[0] == 0) {
        Rng rng = {1};
        for (size_t j = 0; j < COUNT(sample); j++)
            sample[j] = rng_normal(&rng);
    }
    return i % 2 ? -sample[i / 2] : sample[i / 2];
}

void palette_normal(Palette *palette, int dtype, double mean, double deviation) {
    for (int i = 0; i < PALETTE_SIZE; i++)
        palette->bits[i] = encode(dtype, mean + deviation * normal_sample(i));
}

/* Inlined with a constant size, so that the copy is one store. */
static inline void fill_run(char *out, size_t size, int64_t length, const Palette *palette,
                            Rng rng) {
    int64_t i = 0;
    for (; i + 4 <= length; i += 4) {
        uint64_t random = rng_next(&rng);
        for (int j = 0; j < 4; j++)
            memcpy(out + (i + j) * size, &palette->bits[(random >> 16 * j) % PALETTE_SIZE], size);
    }
    for (; i < length; i++)
        memcpy(out + i * size, &palette->bits[rng_next(&rng) % PALETTE_SIZE], size);
}

void view_fill(tlf_tensor view, const Palette *palette, Rng *rng) {
    Runs runs = runs_of(view);
    uint64_t seed = rng_next(rng);
    int64_t size = dtype_size(view.dtype);
#pragma omp parallel for if (runs.count * runs.length > PARALLEL_ELEMENTS)
    for (int64_t run = 0; run < runs.count; run++) {
        char *out = run_start(&runs, run);
        Rng own = rng_stream(seed, (uint64_t)run);
        if (size == 1)
            fill_run(out, 1, runs.length, palette, own);
        else if (size == 2)
            fill_run(out, 2, runs.length, palette, own);
        else
            fill_run(out, 4, runs.length, palette, own);
    }
}

void view_fill_normal(tlf_tensor view, double deviation, Rng *rng) {
    Palette palette;
    palette_normal(&palette, view.dtype, 0, deviation);
    view_fill(view, &palette, rng);
}

void view_fill_value(tlf_tensor view, double value) {
    Runs runs = runs_of(view);
    uint32_t bits = encode(view.dtype, value);
    int64_t size = dtype_size(view.dtype);
    for (int64_t run = 0; run < runs.count; run++) {
        char *out = run_start(&runs, run);
        for (int64_t i = 0; i < runs.length; i++)
            memcpy(out + i * size, &bits, (size_t)size);
    }
}

void view_fill_bytes(tlf_tensor view, int byte) {
    Runs runs = runs_of(view);
    size_t bytes = (size_t)(runs.length * dtype_size(view.dtype));
#pragma omp parallel for if (runs.count * runs.length > PARALLEL_ELEMENTS)
    for (int64_t run = 0; run < runs.count; run++)
        memset(run_start(&runs, run), byte, bytes);
}
