/* Host memory seen through a tlf_tensor: layouts, slices and fast parallel fills. */
#ifndef CLI_VIEW_H
#define CLI_VIEW_H

#include "base/random.h"
#include "reference/formats.h"

/* Bytes of 0xFF are NaN in every floating-point type here, e4m3 included. */
enum { NAN_BYTE = 0xFF };

/* Stands for the two arguments `ndim, shape`. */
#define SHAPE(...) (int)COUNT(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})

/* A view with no memory yet. `order` lists the dimensions from the outermost in memory, as "0213";
 * NULL is row-major. Each stride but the innermost gets `pad` more elements. */
tlf_tensor view_layout(int dtype, const char *order, int64_t pad, int ndim, const int64_t *shape);
#define DENSE(dtype, ...) view_layout(dtype, NULL, 0, SHAPE(__VA_ARGS__))

int64_t view_elements(const tlf_tensor *view);
/* From the first element to just past the last. */
int64_t view_span_bytes(const tlf_tensor *view);
tlf_tensor view_slice(tlf_tensor view, int dim, int64_t begin, int64_t end);
/* Entry `index` of the first dimension, without that dimension. */
tlf_tensor view_select(tlf_tensor view, int64_t index);

/* The address of an element. Indices that are left out count as 0. */
void *view_at(const tlf_tensor *view, const int64_t index[TLF_MAX_DIMS]);
#define AT(view, ...) view_at(view, (int64_t[TLF_MAX_DIMS]){__VA_ARGS__})
#define GET(view, ...) load_element(AT(view, __VA_ARGS__), (view)->dtype)
#define SET(view, value, ...) store_element(AT(view, __VA_ARGS__), (view)->dtype, value)

/* Splits a row-major element number into one index per dimension. */
void view_unravel(const tlf_tensor *view, int64_t number, int64_t index[TLF_MAX_DIMS]);

/* A distribution, as equally likely bit patterns. Drawing from one costs a table look-up. */
enum { PALETTE_SIZE = 4096 };
typedef struct {
    uint32_t bits[PALETTE_SIZE];
} Palette;

/* Entry i of a fixed, symmetric sample of PALETTE_SIZE standard normal numbers. */
double normal_sample(int i);
void palette_normal(Palette *palette, int dtype, double mean, double deviation);

void view_fill(tlf_tensor view, const Palette *palette, Rng *rng);
void view_fill_normal(tlf_tensor view, double deviation, Rng *rng);
void view_fill_value(tlf_tensor view, double value);
void view_fill_bytes(tlf_tensor view, int byte);

/* Below this many elements, starting threads costs more than it saves. */
enum { PARALLEL_ELEMENTS = 1 << 16 };

#endif
