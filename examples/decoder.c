/* Serves a few steps of Llama-style decoder layers with NVFP4 weights and a paged cache, using only
 * Tilefish's kernels. On a GPU, one captured graph runs every step, whatever mix of prefill and
 * decode it holds. With no GPU it runs on the CPU. Each token is checked against plain loops.
 *
 *     cc examples/decoder.c -ltilefish -lm -ldl -o decoder
 */
#include "decoder_model.h"
#include "device.h"

enum { TOKENS = 48 }; /* the most in a step */
enum { PAGE = 16, OWN_PAGES = CONTEXT / PAGE, PAGES = SEQUENCES * OWN_PAGES };

/* Stands for the arguments `ndim, shape`. */
#define SHAPE(...) (int)(sizeof((int64_t[]){__VA_ARGS__}) / 8), ((int64_t[]){__VA_ARGS__})

/* All that changes between steps. The graph reads it from the device. */
typedef struct {
    uint16_t x[TOKENS][HIDDEN]; /* each token's embedding, in bf16 */
    int32_t slots[TOKENS], positions[TOKENS];
    int32_t starts[SEQUENCES + 1], lengths[SEQUENCES], pages[SEQUENCES][OWN_PAGES];
} Step;

typedef struct {
    tlf_matrix qkv, output, gate, up, down;
    tlf_tensor k_cache, v_cache;
} Layer;

/* What lives on the device. */
static struct {
    Layer layers[LAYERS];
    tlf_tensor norms[2 * LAYERS + 1], cos, sin;
    Step *step;
    tlf_tensor x, qkv, attended, inner, update;
} on;

/* ------------------------------------------------------------------------------------ A step */

/* Calls on one stream may share a workspace. Until it exists, they only ask how much they need. */
#define SUBMIT(call, args)                                                                         \
    succeed(device.exec.workspace ? call(args) : need(call##_query(args, &asked)))

static tlf_call_info asked = {.struct_size = sizeof asked};

static tlf_status need(tlf_status status) {
    if (asked.workspace_bytes > device.exec.workspace_bytes)
        device.exec.workspace_bytes = asked.workspace_bytes;
    return status;
}

/* Adds `update` to the residual stream in place, and leaves its norm in on.x. */
static void add_and_norm(const tlf_tensor *update, tlf_tensor weight) {
    tlf_add_rms_norm_args args = {.struct_size = sizeof args,
                                  .exec = device.exec,
                                  .x = tlf_contiguous(on.step->x, TLF_BF16, SHAPE(TOKENS, HIDDEN)),
                                  .weight = weight,
                                  .out = on.x,
                                  .eps = EPS};
    if (update) {
        args.residual = *update;
        args.sum = args.x;
    }
    if (device.exec.workspace)
        succeed(tlf_add_rms_norm(&args));
}

static void product(tlf_tensor a, const tlf_matrix *b, const tlf_matrix *b2, tlf_tensor out) {
    tlf_gemm_args args = {
        .struct_size = sizeof args, .exec = device.exec, .a = a, .b = b, .b2 = b2, .out = out};
    SUBMIT(tlf_gemm, &args);
}

/* Some columns of a matrix, as [tokens, heads, dim]. */
static tlf_tensor heads_of(tlf_tensor matrix, int first_column, int heads) {
    tlf_tensor view =
        tlf_contiguous((uint16_t *)matrix.data + first_column, TLF_BF16, SHAPE(TOKENS, heads, DIM));
    view.strides[0] = matrix.strides[0];
    return view;
}

static void attend(const Layer *layer) {
    tlf_tensor q = heads_of(on.qkv, 0, HEADS);
    tlf_kv_append_args append = {
        .struct_size = sizeof append,
        .exec = device.exec,
        .k = heads_of(on.qkv, HIDDEN, KV_HEADS),
        .v = heads_of(on.qkv, HIDDEN + KV, KV_HEADS),
        .k_cache = layer->k_cache,
        .v_cache = layer->v_cache,
        .slots = tlf_contiguous(on.step->slots, TLF_I32, SHAPE(TOKENS)),
        .q = q,
        .q_out = q,
        .cos = on.cos,
        .sin = on.sin,
        .positions = tlf_contiguous(on.step->positions, TLF_I32, SHAPE(TOKENS)),
    };
    if (device.exec.workspace)
        succeed(tlf_kv_append(&append));
    tlf_attention_args attention = {
        .struct_size = sizeof attention,
        .exec = device.exec,
        .q = q,
        .k = layer->k_cache,
        .v = layer->v_cache,
        .out = heads_of(on.attended, 0, HEADS),
        .causal = 1,
        .cu_seqlens_q = tlf_contiguous(on.step->starts, TLF_I32, SHAPE(SEQUENCES + 1)),
        .kv_lengths = tlf_contiguous(on.step->lengths, TLF_I32, SHAPE(SEQUENCES)),
        .block_table = tlf_contiguous(on.step->pages, TLF_I32, SHAPE(SEQUENCES, OWN_PAGES)),
        .zero_unused_rows = 1,
    };
    SUBMIT(tlf_attention, &attention);
}

static void enqueue_step(void) {
    const tlf_tensor *norm = on.norms;
    add_and_norm(NULL, *norm++);
    for (const Layer *layer = on.layers; layer < on.layers + LAYERS; layer++) {
        product(on.x, &layer->qkv, NULL, on.qkv);
        attend(layer);
        product(on.attended, &layer->output, NULL, on.update);
        add_and_norm(&on.update, *norm++);
        product(on.x, &layer->gate, &layer->up, on.inner);
        product(on.inner, &layer->down, NULL, on.update);
        add_and_norm(&on.update, *norm++);
    }
}

/* ------------------------------------------------------------------------------------ Set-up */

/* A copy of `values`, or with NULL, uninitialised memory. */
static tlf_tensor new_tensor(const void *values, tlf_dtype dtype, int ndim, const int64_t *shape) {
    tlf_tensor t = tlf_contiguous(NULL, dtype, ndim, shape);
    size_t element = dtype == TLF_F32 ? 4 : dtype == TLF_BF16 ? 2 : 1;
    size_t bytes = (size_t)(t.shape[0] * t.strides[0]) * element;
    t.data = device_allocate(bytes);
    if (values)
        device_write(t.data, values, bytes);
    return t;
}

/* Quantises and prepacks, and leaves in `w` the values that the result holds. A real loader would
 * free the other two copies. */
static tlf_matrix load_weights(float *w, int rows, int k) {
    tlf_tensor values = new_tensor(w, TLF_F32, SHAPE(rows, k));
    tlf_matrix plain = {.struct_size = sizeof plain,
                        .format = TLF_FORMAT_NVFP4,
                        .data = new_tensor(NULL, TLF_U8, SHAPE(rows, k / 2)),
                        .scales = new_tensor(NULL, TLF_U8, SHAPE(rows, k / 16)),
                        .has_global_scale = 1,
                        .global_scale = 0x1p-12f,
                        .rows = rows,
                        .k = k};
    tlf_quantize_args quantize = {
        .struct_size = sizeof quantize, .exec = device.exec, .x = values, .out = &plain};
    succeed(tlf_quantize(&quantize));
    tlf_dequantize_args decode = {
        .struct_size = sizeof decode, .exec = device.exec, .x = &plain, .out = values};
    succeed(tlf_dequantize(&decode));
    device_read(w, values.data, sizeof *w * (size_t)(rows * k));

    tlf_matrix packed = plain;
    packed.layout = TLF_PREPACKED_V2;
    packed.scales = (tlf_tensor){0};
    int64_t bytes, scale_bytes, zero_bytes;
    succeed(tlf_matrix_bytes(&packed, &bytes, &scale_bytes, &zero_bytes));
    packed.data = new_tensor(NULL, TLF_U8, SHAPE(bytes));
    tlf_repack_args repack = {
        .struct_size = sizeof repack, .exec = device.exec, .x = &plain, .out = &packed};
    succeed(tlf_repack(&repack));
    return packed;
}

static void load_model(void) {
    for (int l = 0; l < LAYERS; l++)
        on.layers[l] = (Layer){load_weights(model.layers[l].qkv, QKV, HIDDEN),
                               load_weights(model.layers[l].output, HIDDEN, HIDDEN),
                               load_weights(model.layers[l].gate, INNER, HIDDEN),
                               load_weights(model.layers[l].up, INNER, HIDDEN),
                               load_weights(model.layers[l].down, HIDDEN, INNER),
                               new_tensor(NULL, TLF_BF16, SHAPE(PAGES, PAGE, KV_HEADS, DIM)),
                               new_tensor(NULL, TLF_BF16, SHAPE(PAGES, PAGE, KV_HEADS, DIM))};
    for (int n = 0; n <= 2 * LAYERS; n++)
        on.norms[n] = new_tensor(model.norms[n], TLF_F32, SHAPE(HIDDEN));
    on.cos = new_tensor(model.cos, TLF_F32, SHAPE(CONTEXT, PAIRS));
    on.sin = new_tensor(model.sin, TLF_F32, SHAPE(CONTEXT, PAIRS));
    on.step = device_allocate(sizeof(Step));
    on.x = new_tensor(NULL, TLF_BF16, SHAPE(TOKENS, HIDDEN));
    on.qkv = new_tensor(NULL, TLF_BF16, SHAPE(TOKENS, QKV));
    on.attended = new_tensor(NULL, TLF_BF16, SHAPE(TOKENS, HIDDEN));
    on.inner = new_tensor(NULL, TLF_BF16, SHAPE(TOKENS, INNER));
    on.update = new_tensor(NULL, TLF_BF16, SHAPE(TOKENS, HIDDEN));
}

/* ----------------------------------------------------------------------------------- Serving */

static uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* Gives each sequence so many new tokens, and a free page whenever it has filled its last. */
static void schedule(Step *step, const int *counts) {
    static int used_pages;
    int token = 0;
    for (int s = 0; s < SEQUENCES; s++) {
        for (int n = 0; n < counts[s]; n++, token++) {
            int position = step->positions[token] = step->lengths[s]++;
            if (position % PAGE == 0)
                step->pages[s][position / PAGE] = used_pages++;
            step->slots[token] = step->pages[s][position / PAGE] * PAGE + position % PAGE;
            for (int i = 0; i < HIDDEN; i++)
                step->x[token][i] = to_bf16(draw());
        }
        step->starts[s + 1] = token;
    }
    for (; token < TOKENS; token++)
        step->slots[token] = -1; /* padding, which must not reach the cache */
}

/* The largest relative error of a token's output, or NaN. */
static double error_of(const Step *step, uint16_t (*out)[HIDDEN]) {
    double worst = 0;
    for (int s = 0; s < SEQUENCES; s++)
        for (int token = step->starts[s]; token < step->starts[s + 1]; token++) {
            double want[HIDDEN], error = 0, size = 0;
            for (int i = 0; i < HIDDEN; i++)
                want[i] = from_bf16(step->x[token][i]);
            plain_decoder(s, step->positions[token], want);
            for (int i = 0; i < HIDDEN; i++) {
                error = hypot(error, from_bf16(out[token][i]) - want[i]);
                size = hypot(size, want[i]);
            }
            worst = isnan(error) || error / size > worst ? error / size : worst;
        }
    return worst;
}

int main(void) {
    /* Each step's new tokens by sequence: prompts, a prompt in two chunks, decodes and pauses. */
    static const int steps[][SEQUENCES] = {
        {15, 0, 30, 1}, {1, 21, 25, 1}, {1, 1, 1, 1}, {1, 0, 1, 40}, {0, 1, 0, 0}};
    const double tolerance = 0.02; /* every activation is rounded to bf16 */

    device_open();
    draw_model();
    load_model();
    enqueue_step(); /* finds the size of the workspace */
    device.exec.workspace = device_allocate(device.exec.workspace_bytes + 1);
    device_capture(enqueue_step);

    static Step step;
    static uint16_t out[TOKENS][HIDDEN];
    int wrong = 0;
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        schedule(&step, steps[i]);
        device_write(on.step, &step, sizeof step);
        device_replay();
        device_read(out, on.x.data, sizeof out);
        double error = error_of(&step, out);
        printf("step %zu: %2d tokens, relative error %.4f\n", i, step.starts[SEQUENCES], error);
        wrong += !(error < tolerance);
    }
    printf("%d decoder layers on %s%s: %s\n", LAYERS, device.info.name,
           device.graph ? ", from one graph" : "", wrong ? "WRONG" : "correct");
    return wrong != 0;
}
