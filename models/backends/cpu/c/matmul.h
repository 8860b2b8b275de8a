// out = rows @ weights.T + bias + residual, with any LoRA updates.
#pragma once

#include "lora.h"
#include "matmul_float.h"
#include "matmul_int8.h"

// `residual` may be null. It must not overlap `out`.
EXPORT void matmul(const Matrix *matrix, const float *rows, int64_t num_rows,
                   const float *residual, float *out) {
    if (!num_rows) return;
    (matrix->has_int8_inputs ? matmul_int8 : matmul_float)(matrix, rows, num_rows, residual, out);
    if (matrix->lora) add_lora(matrix, rows, num_rows, residual, out);
}

// Each matrix has rows of its own: `rows` is [matrices, num_rows, in].
EXPORT void batched_matmul(const Matrix *matrices, int64_t num_matrices, const float *rows,
                           int64_t num_rows, float *out) {
    for (int64_t n = 0; n < num_matrices; n++)
        matmul(matrices + n, rows + n * num_rows * matrices->in_features, num_rows, NULL,
               out + n * num_rows * matrices->out_features);
}
