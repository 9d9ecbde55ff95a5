/* The small random model of decoder.c on the host, and its layers as plain loops in fp64. */
#ifndef EXAMPLES_DECODER_MODEL_H
#define EXAMPLES_DECODER_MODEL_H

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { LAYERS = 3, HEADS = 4, KV_HEADS = 2, DIM = 64, INNER = 512, SEQUENCES = 4, CONTEXT = 64 };
enum { HIDDEN = HEADS * DIM, KV = KV_HEADS * DIM, QKV = HIDDEN + 2 * KV, PAIRS = DIM / 2 };

static const float EPS = 1e-5f;

static struct {
    struct {
        float qkv[QKV * HIDDEN], output[HIDDEN * HIDDEN];
        float gate[INNER * HIDDEN], up[INNER * HIDDEN], down[HIDDEN * INNER];
    } layers[LAYERS];
    float norms[2 * LAYERS + 1][HIDDEN];
    float cos[CONTEXT][PAIRS], sin[CONTEXT][PAIRS];
} model;

/* Uniform, with mean 0 and variance 1. */
static float draw(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return sqrtf(12) * ((float)(state >> 40) / (1 << 24) - 0.5f);
}

static void draw_matrix(float *w, int rows, int k) {
    for (int i = 0; i < rows * k; i++)
        w[i] = draw() / sqrtf((float)k);
}

static void draw_model(void) {
    for (int l = 0; l < LAYERS; l++) {
        draw_matrix(model.layers[l].qkv, QKV, HIDDEN);
        draw_matrix(model.layers[l].output, HIDDEN, HIDDEN);
        draw_matrix(model.layers[l].gate, INNER, HIDDEN);
        draw_matrix(model.layers[l].up, INNER, HIDDEN);
        draw_matrix(model.layers[l].down, HIDDEN, INNER);
    }
    for (int n = 0; n <= 2 * LAYERS; n++)
        for (int i = 0; i < HIDDEN; i++)
            model.norms[n][i] = 1 + 0.2f * draw();
    for (int position = 0; position < CONTEXT; position++)
        for (int i = 0; i < PAIRS; i++) {
            float angle = (float)position * powf(10000, (float)-i / PAIRS);
            model.cos[position][i] = cosf(angle);
            model.sin[position][i] = sinf(angle);
        }
}

/* y += w x */
static void plain_product(const float *w, int rows, int k, const double *x, double *y) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < k; i++)
            y[row] += *w++ * x[i];
}

static void plain_norm(const double *x, const float *weight, double *y) {
    double squares = 0;
    for (int i = 0; i < HIDDEN; i++)
        squares += x[i] * x[i];
    for (int i = 0; i < HIDDEN; i++)
        y[i] = x[i] / sqrt(squares / HIDDEN + EPS) * weight[i];
}

static void plain_rotation(double *head, int position) {
    for (int i = 0; i < PAIRS; i++) {
        double a = head[i], b = head[i + PAIRS];
        head[i] = a * model.cos[position][i] - b * model.sin[position][i];
        head[i + PAIRS] = b * model.cos[position][i] + a * model.sin[position][i];
    }
}

/* `past` holds the q, k and v of each position so far. */
static void plain_attention(double (*past)[QKV], int position, double *y) {
    for (int head = 0; head < HEADS; head++) {
        int q = head * DIM, k = HIDDEN + head / (HEADS / KV_HEADS) * DIM, v = k + KV;
        double sums[DIM] = {0}, total = 0;
        for (int key = 0; key <= position; key++) {
            double logit = 0;
            for (int i = 0; i < DIM; i++)
                logit += past[position][q + i] * past[key][k + i];
            double weight = exp(logit / sqrt(DIM));
            total += weight;
            for (int i = 0; i < DIM; i++)
                sums[i] += weight * past[key][v + i];
        }
        for (int i = 0; i < DIM; i++)
            y[q + i] = sums[i] / total;
    }
}

/* Turns a sequence's next token from its embedding into its normalised output. */
static void plain_decoder(int sequence, int position, double x[HIDDEN]) {
    static double past[LAYERS][SEQUENCES][CONTEXT][QKV];
    float(*norm)[HIDDEN] = model.norms;
    for (int l = 0; l < LAYERS; l++) {
        double *qkv = past[l][sequence][position], y[HIDDEN], gate[INNER] = {0}, up[INNER] = {0};
        plain_norm(x, *norm++, y);
        plain_product(model.layers[l].qkv, QKV, HIDDEN, y, qkv);
        for (double *head = qkv; head < qkv + HIDDEN + KV; head += DIM)
            plain_rotation(head, position);
        plain_attention(past[l][sequence], position, y);
        plain_product(model.layers[l].output, HIDDEN, HIDDEN, y, x);

        plain_norm(x, *norm++, y);
        plain_product(model.layers[l].gate, INNER, HIDDEN, y, gate);
        plain_product(model.layers[l].up, INNER, HIDDEN, y, up);
        for (int i = 0; i < INNER; i++)
            up[i] *= gate[i] / (1 + exp(-gate[i]));
        plain_product(model.layers[l].down, HIDDEN, INNER, up, x);
    }
    plain_norm(x, *norm, x);
}

#endif
