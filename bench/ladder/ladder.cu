/* The attention ladder: five ways to compute the same fp16 attention, from scalar code to the
 * Hopper kernel. Each is timed by graph replay, and its replayed output is checked against fp64.
 *
 * Tensors are [heads, seq, DIM] and scores are [heads, seq, seq], all row-major. */
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <cublasLt.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <functional>
#include <random>
#include <string>
#include <tilefish.h>
#include <vector>

constexpr int DIM = 64, MAX_SEQ = 1024;
constexpr float SCALE = 0.125F; /* 1 / sqrt(DIM) */
constexpr double TOLERANCE = 2e-3;
constexpr size_t WORKSPACE_BYTES = 64 << 20;

/* CUDA, cuBLAS and Tilefish all return 0 for success. */
#define MUST(call) must(call, #call)
static void must(int status, const char *call) {
    if (status) {
        fprintf(stderr, "ladder: %s returned %d. %s\n", call, status, tlf_last_error());
        exit(2);
    }
}

/* --------------------------------------------------------------------------------- Kernels */

/* A thread's share of a row, moved by one 16-byte access. */
constexpr int WIDTH = 8, LANES = DIM / WIDTH, THREADS = 256, TILE = THREADS / LANES;
struct alignas(16) Slice {
    half x[WIDTH];
};

/* Online softmax and PV without tensor cores. A block takes TILE queries, each spread over LANES
 * threads, and walks the keys TILE at a time. Logits come from q and k if FUSED, or from scores. */
template <bool FUSED>
__global__ void __launch_bounds__(THREADS) scalar(const Slice *q, const Slice *k, const Slice *v,
                                                  const half *scores, Slice *out, int seq) {
    __shared__ Slice keys[THREADS], values[THREADS];
    int own = blockIdx.x * THREADS + threadIdx.x, row = own / LANES, lane = own % LANES;
    int first_key = row / seq * seq;
    Slice query = q[own];
    float peak = -INFINITY, total = 0, sums[WIDTH] = {};
    for (int base = 0; base < seq; base += TILE) {
        __syncthreads();
        if (FUSED)
            keys[threadIdx.x] = k[(first_key + base) * LANES + threadIdx.x];
        values[threadIdx.x] = v[(first_key + base) * LANES + threadIdx.x];
        __syncthreads();

        float logits[TILE], old_peak = peak;
#pragma unroll
        for (int j = 0; j < TILE; j++) {
            if (FUSED) {
                Slice key = keys[j * LANES + lane];
                float dot = 0;
                for (int i = 0; i < WIDTH; i++)
                    dot += float(query.x[i]) * float(key.x[i]);
                for (int step = 1; step < LANES; step *= 2)
                    dot += __shfl_xor_sync(~0U, dot, step);
                logits[j] = dot * SCALE;
            } else {
                logits[j] = scores[row * seq + base + j];
            }
            peak = fmaxf(peak, logits[j]);
        }
        float decay = __expf(old_peak - peak);
        total *= decay;
        for (float &sum : sums)
            sum *= decay;
#pragma unroll
        for (int j = 0; j < TILE; j++) {
            Slice value = values[j * LANES + lane];
            float weight = __expf(logits[j] - peak);
            total += weight;
            for (int i = 0; i < WIDTH; i++)
                sums[i] += weight * float(value.x[i]);
        }
    }
    Slice result;
    for (int i = 0; i < WIDTH; i++)
        result.x[i] = sums[i] / total;
    out[own] = result;
}

/* In place, with one warp per row and the row in registers. */
template <int SEQ>
__global__ void __launch_bounds__(THREADS) softmax(Slice *scores) {
    constexpr int SLICES = SEQ / WIDTH / 32;
    int thread = blockIdx.x * THREADS + threadIdx.x;
    Slice *own = scores + thread / 32 * (SEQ / WIDTH) + thread % 32;
    float x[SLICES][WIDTH], peak = -INFINITY, total = 0;
    for (int s = 0; s < SLICES; s++) {
        Slice slice = own[s * 32];
        for (int i = 0; i < WIDTH; i++)
            peak = fmaxf(peak, x[s][i] = slice.x[i]);
    }
    for (int step = 1; step < 32; step *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, step));
    for (int s = 0; s < SLICES; s++)
        for (int i = 0; i < WIDTH; i++)
            total += x[s][i] = __expf(x[s][i] - peak);
    for (int step = 1; step < 32; step *= 2)
        total += __shfl_xor_sync(~0U, total, step);
    float inverse = 1 / total;
    for (int s = 0; s < SLICES; s++) {
        Slice slice;
        for (int i = 0; i < WIDTH; i++)
            slice.x[i] = x[s][i] * inverse;
        own[s * 32] = slice;
    }
}

/* One block of DIM threads per query. In fp64 these logits cannot overflow exp. */
__global__ void reference(const half *q, const half *k, const half *v, double *out, int seq) {
    __shared__ double weights[MAX_SEQ];
    int row = blockIdx.x, first_key = row / seq * seq;
    for (int j = threadIdx.x; j < seq; j += DIM) {
        double dot = 0;
        for (int d = 0; d < DIM; d++)
            dot += double(float(q[row * DIM + d])) * float(k[(first_key + j) * DIM + d]);
        weights[j] = exp(dot / sqrt(double(DIM)));
    }
    __syncthreads();
    double sum = 0, total = 0;
    for (int j = 0; j < seq; j++) {
        sum += weights[j] * float(v[(first_key + j) * DIM + threadIdx.x]);
        total += weights[j];
    }
    out[row * DIM + threadIdx.x] = sum / total;
}

/* ---------------------------------------------------------------------------------- Timing */

using Call = std::function<void()>;

/* Made before any capture. The buffers and descriptors below also live until the program ends. */
static cudaStream_t stream;
static cublasLtHandle_t cublas;
static void *cublas_workspace, *tilefish_workspace;

template <class T>
static T *allocate(size_t count) {
    T *data;
    MUST(cudaMalloc(&data, count * sizeof(T)));
    return data;
}

template <class T>
static std::vector<T> download(const T *data, size_t count) {
    std::vector<T> host(count);
    MUST(cudaMemcpyAsync(host.data(), data, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
    MUST(cudaStreamSynchronize(stream));
    return host;
}

/* The median microseconds per call, over replays that are queued behind an untimed one. */
static double time_us(
    const Call &call, const Call &before_replays = [] {}) {
    constexpr int CALLS = 50, REPLAYS = 5;
    call(); /* loads its kernels outside the capture */
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < CALLS; i++)
        call();
    MUST(cudaStreamEndCapture(stream, &graph));
    MUST(cudaGetLastError());
    MUST(cudaGraphInstantiateWithFlags(&replay, graph, 0));
    before_replays();

    cudaEvent_t ends[REPLAYS + 1];
    for (cudaEvent_t &end : ends) {
        MUST(cudaEventCreate(&end));
        MUST(cudaGraphLaunch(replay, stream));
        MUST(cudaEventRecord(end, stream));
    }
    MUST(cudaStreamSynchronize(stream));
    float ms[REPLAYS];
    for (int i = 0; i < REPLAYS; i++)
        MUST(cudaEventElapsedTime(&ms[i], ends[i], ends[i + 1]));
    for (cudaEvent_t end : ends)
        MUST(cudaEventDestroy(end));
    MUST(cudaGraphExecDestroy(replay));
    MUST(cudaGraphDestroy(graph));
    std::sort(ms, ms + REPLAYS);
    return 1e3 * ms[REPLAYS / 2] / CALLS;
}

/* One way to do some work. Without a call, this GPU or build has none. */
struct Way {
    Call call;
    size_t intermediate_bytes = 0;
    std::string variant = "";
};

static Way fastest(const std::vector<Way> &ways) {
    Way best;
    double best_us = INFINITY;
    for (const Way &way : ways) {
        if (double us = time_us(way.call); us < best_us) {
            best = way;
            best_us = us;
        }
    }
    return best;
}

/* ---------------------------------------------------------------------------------- cuBLAS */

/* cuBLAS is column-major, so it sees each row-major [rows, cols] matrix as its transpose. */
static cublasLtMatrixLayout_t transposes(int32_t count, int rows, int cols) {
    cublasLtMatrixLayout_t layout;
    int64_t stride = rows * cols;
    MUST(cublasLtMatrixLayoutCreate(&layout, CUDA_R_16F, cols, rows, cols));
    MUST(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count,
                                          sizeof count));
    MUST(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                          &stride, sizeof stride));
    return layout;
}

struct Matrices {
    half *data;
    cublasLtMatrixLayout_t layout;
};

/* Row-major c = alpha a op(b), as c^T = alpha op(b^T) a^T, by the fastest algorithm on offer. */
static Call best_gemm(float alpha, Matrices a, cublasOperation_t op, Matrices b, Matrices c) {
    cublasLtMatmulDesc_t gemm;
    MUST(cublasLtMatmulDescCreate(&gemm, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    MUST(cublasLtMatmulDescSetAttribute(gemm, CUBLASLT_MATMUL_DESC_TRANSA, &op, sizeof op));
    cublasLtMatmulPreference_t preference;
    uint64_t bytes = WORKSPACE_BYTES;
    MUST(cublasLtMatmulPreferenceCreate(&preference));
    MUST(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                              &bytes, sizeof bytes));
    constexpr int MAX_OFFERS = 16;
    cublasLtMatmulHeuristicResult_t offers[MAX_OFFERS];
    int count = 0;
    MUST(cublasLtMatmulAlgoGetHeuristic(cublas, gemm, b.layout, a.layout, c.layout, c.layout,
                                        preference, MAX_OFFERS, offers, &count));
    std::vector<Way> ways;
    for (int i = 0; i < count; i++) {
        auto multiply = [=, algorithm = offers[i].algo] {
            const float beta = 0;
            return cublasLtMatmul(cublas, gemm, &alpha, b.data, b.layout, a.data, a.layout, &beta,
                                  c.data, c.layout, c.data, c.layout, &algorithm, cublas_workspace,
                                  WORKSPACE_BYTES, stream);
        };
        if (offers[i].state == CUBLAS_STATUS_SUCCESS && multiply() == CUBLAS_STATUS_SUCCESS)
            ways.push_back({[=] { MUST(multiply()); }});
    }
    cudaGetLastError(); /* an offer that was refused may have left one */
    must(ways.empty(), "the search for a cuBLAS algorithm");
    return fastest(ways).call;
}

/* -------------------------------------------------------------------------------- Tilefish */

static tlf_tensor view(const half *data, int heads, int seq) {
    return {(void *)data, TLF_F16, 4, {1, seq, heads, DIM}, {heads * seq * DIM, DIM, seq * DIM, 1}};
}

/* The named variant, or the library's choice for NULL, if it runs and begins with `family`. */
static Way library(tlf_attention_args args, const char *variant, const char *family) {
    args.exec.variant = variant;
    tlf_call_info info = {};
    info.struct_size = sizeof info;
    if (tlf_attention_query(&args, &info) || strncmp(info.variant, family, strlen(family)))
        return {};
    return {[=] { MUST(tlf_attention(&args)); }, info.workspace_bytes, info.variant};
}

static Way best_portable(const tlf_attention_args &args) {
    std::vector<Way> ways;
    for (int i = 0; i < tlf_variant_count(TLF_OP_ATTENTION); i++) {
        tlf_variant_info info = {};
        info.struct_size = sizeof info;
        MUST(tlf_variant_get(TLF_OP_ATTENTION, i, 0, &info));
        if (Way way = library(args, info.name, "sm80_"); way.call)
            ways.push_back(way);
    }
    return fastest(ways);
}

/* ------------------------------------------------------------------------------ The ladder */

static half *random_halves(size_t count) {
    static std::mt19937 generator(1);
    std::normal_distribution<float> normal;
    std::vector<half> host(count);
    for (half &x : host)
        x = normal(generator);
    half *data = allocate<half>(count);
    MUST(cudaMemcpyAsync(data, host.data(), count * sizeof(half), cudaMemcpyHostToDevice, stream));
    MUST(cudaStreamSynchronize(stream));
    return data;
}

static double worst_error(const std::vector<half> &out, const std::vector<double> &expected) {
    double worst = 0;
    for (size_t i = 0; i < out.size(); i++) {
        double error = fabs(float(out[i]) - expected[i]);
        worst = std::isnan(error) ? INFINITY : std::max(worst, error);
    }
    return worst;
}

/* Prints a line per rung, and returns how many were wrong or missing. */
template <int HEADS, int SEQ>
static int climb(const char *device, bool json) {
    static_assert(SEQ % (32 * WIDTH) == 0 && SEQ <= MAX_SEQ);
    constexpr int ROWS = HEADS * SEQ, COUNT = ROWS * DIM;
    constexpr size_t SCORE_BYTES = sizeof(half) * ROWS * SEQ;
    half *q = random_halves(COUNT), *k = random_halves(COUNT), *v = random_halves(COUNT);
    half *out = allocate<half>(COUNT), *scores = allocate<half>(ROWS * SEQ);
    double *exact = allocate<double>(COUNT);
    reference<<<ROWS, DIM, 0, stream>>>(q, k, v, exact, SEQ);
    MUST(cudaGetLastError());
    std::vector<double> expected = download(exact, COUNT);

    auto run_scalar = [=](auto kernel) {
        kernel<<<ROWS / TILE, THREADS, 0, stream>>>((Slice *)q, (Slice *)k, (Slice *)v, scores,
                                                    (Slice *)out, SEQ);
    };
    Call run_softmax = [=] {
        softmax<SEQ><<<ROWS * 32 / THREADS, THREADS, 0, stream>>>((Slice *)scores);
    };
    cublasLtMatrixLayout_t tall = transposes(HEADS, SEQ, DIM), square = transposes(HEADS, SEQ, SEQ);
    Call qk = best_gemm(SCALE, {q, tall}, CUBLAS_OP_T, {k, tall}, {scores, square});
    run_softmax();
    Call pv = best_gemm(1, {scores, square}, CUBLAS_OP_N, {v, tall}, {out, tall});

    tlf_attention_args args = {};
    args.struct_size = sizeof args;
    args.exec = {TLF_CUDA, 0, stream, tilefish_workspace, WORKSPACE_BYTES, nullptr, 0, 0};
    args.q = view(q, HEADS, SEQ);
    args.k = view(k, HEADS, SEQ);
    args.v = view(v, HEADS, SEQ);
    args.out = view(out, HEADS, SEQ);

    const std::pair<const char *, Way> rungs[] = {
        {"Scalar, fused", {[&] { run_scalar(scalar<true>); }}},
        {"cuBLAS, scalar softmax and PV", {[&] { qk(), run_scalar(scalar<false>); }, SCORE_BYTES}},
        {"cuBLAS, softmax, cuBLAS", {[&] { qk(), run_softmax(), pv(); }, 2 * SCORE_BYTES}},
        {"Tilefish, portable", best_portable(args)},
        {"Tilefish, Hopper", library(args, nullptr, "sm90_")},
    };
    int failures = 0;
    for (const auto &[name, way] : rungs) {
        if (!way.call) {
            fprintf(stderr, "ladder: \"%s\" has no variant for this GPU in this build\n", name);
            failures++;
            continue;
        }
        double us = time_us(way.call, [=] {
            MUST(cudaMemsetAsync(out, 0xFF, sizeof(half) * COUNT, stream)); /* NaN */
            MUST(cudaMemsetAsync(scores, 0xFF, SCORE_BYTES, stream));
        });
        double error = worst_error(download(out, COUNT), expected);
        if (error > TOLERANCE) {
            fprintf(stderr, "ladder: \"%s\" is WRONG at %d x %d: error %g; expected at most %g\n",
                    name, HEADS, SEQ, error, TOLERANCE);
            failures++;
        } else if (json) {
            printf("{\"device_name\": \"%s\", \"version\": \"%s\", \"heads\": %d, \"seq\": %d, "
                   "\"dim\": %d, \"rung\": \"%s\", \"us\": %.4g, \"intermediate_bytes\": %zu, "
                   "\"error\": %.3g, \"variant\": \"%s\"}\n",
                   device, tlf_version(), HEADS, SEQ, DIM, name, us, way.intermediate_bytes, error,
                   way.variant.c_str());
        } else {
            printf("%2d x %4d x %d  %-30s %8.2f us %9zu intermediate bytes  error %.1e  %s\n",
                   HEADS, SEQ, DIM, name, us, way.intermediate_bytes, error, way.variant.c_str());
        }
        fflush(stdout);
    }
    return failures;
}

int main(int argc, char **argv) {
    bool json = argc == 2 && !strcmp(argv[1], "--json");
    if (argc > 1 && !json) {
        fprintf(stderr, "Usage: ladder [--json]\n");
        return 2;
    }
    tlf_device_info device = {};
    device.struct_size = sizeof device;
    MUST(tlf_device_get(TLF_CUDA, 0, &device));
    MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    MUST(cublasLtCreate(&cublas));
    cublas_workspace = allocate<char>(WORKSPACE_BYTES);
    tilefish_workspace = allocate<char>(WORKSPACE_BYTES);
    int failures = climb<8, 512>(device.name, json);
    failures += climb<16, 1024>(device.name, json);
    return failures != 0;
}
