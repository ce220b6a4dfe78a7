/* The layers around attention. docs/layers.md gives the formulas.
 *
 * Each layer has one struct, which describes both passes: a pass ignores the fields that only the
 * other uses, and the backward pass computes only the gradients that are given. Tensors have any
 * strides and up to 15 axes. Outputs need no initialisation and must not overlap each other or an
 * input. The "sum type" is float32, or float64 if the layer's input is.
 *
 * Bit i of `axes` selects axis i. The elements that differ only on the selected axes form a row.
 * C stands for the sizes of the selected axes, R for those of the others, both in order. */
#ifndef TRUEATTN_LAYERS_H_
#define TRUEATTN_LAYERS_H_

#include "base.h"

typedef enum trueattn_pass { TRUEATTN_FORWARD = 0, TRUEATTN_BACKWARD = 1 } trueattn_pass;

/* The last size of `row_stats`, in which a forward pass leaves notes for its backward pass. */
enum { TRUEATTN_ROW_STATS = 4 };

enum {
  TRUEATTN_SOFTMAX_LOG = 1,
  /* The +inf entries of a row share all its weight. Without this the row is NaN. */
  TRUEATTN_SOFTMAX_SHARE_INFINITY = 2
};

/* All tensors have one shape and type. */
typedef struct trueattn_softmax_arguments {
  size_t struct_size;
  /* The backward pass reads `x` if it is given, else `y`, whose rounding then costs accuracy. */
  const trueattn_tensor* x;
  const trueattn_tensor* y;
  const trueattn_tensor* d_y;
  const trueattn_tensor* d_x;
  uint64_t axes;
  uint64_t flags;
} trueattn_softmax_arguments;

enum { TRUEATTN_REDUCE_MEAN = 0, TRUEATTN_REDUCE_SUM = 1, TRUEATTN_REDUCE_NONE = 2 };
enum { TRUEATTN_HAS_IGNORE_INDEX = 1 };

typedef struct trueattn_cross_entropy_arguments {
  size_t struct_size;
  const trueattn_tensor* logits;
  /* One of these two. An index that is neither a class nor ignored is an error on the CPU; on a
   * GPU, where nothing is read back, it makes its row's loss and gradient NaN. */
  const trueattn_tensor* indices;       /* (R), int32 or int64. `axes` must select one axis. */
  const trueattn_tensor* targets;       /* The shape of `logits`; any float type, or bool. */
  const trueattn_tensor* class_weights; /* Optional, (C), any float type. */
  const trueattn_tensor* loss;          /* (), or (R) if not reduced; logits' or the sum type. */
  const trueattn_tensor* row_stats;     /* (R, 4), the sum type. Only the backward pass needs it. */
  const trueattn_tensor* d_loss;        /* The shape of `loss`; logits' or the sum type. */
  const trueattn_tensor* d_logits;      /* Like `logits`. */
  const trueattn_tensor* d_targets;     /* Like `targets`. */
  uint64_t axes;
  uint64_t flags;
  int64_t reduction;
  int64_t first_index;  /* The index of the first class: 0, or 1 for a caller that counts so. */
  int64_t ignore_index; /* Compared with the indices as they are stored. */
  double label_smoothing;
} trueattn_cross_entropy_arguments;

enum {
  TRUEATTN_RELU = 1,
  TRUEATTN_SIGMOID = 2,
  TRUEATTN_TANH = 3,
  TRUEATTN_ELU = 4,
  TRUEATTN_SILU = 5,
  TRUEATTN_GELU = 6,
  TRUEATTN_GELU_TANH = 7
};

/* All tensors have one shape and type. `y` may be `x` itself, and `d_x` may be `d_y`. */
typedef struct trueattn_activation_arguments {
  size_t struct_size;
  const trueattn_tensor* x; /* Read by both passes. */
  const trueattn_tensor* y;
  const trueattn_tensor* d_y;
  const trueattn_tensor* d_x;
  int64_t kind;
  double alpha; /* ELU's factor, taken as it is: usually 1. */
} trueattn_activation_arguments;

enum { TRUEATTN_POOL_MAX = 1, TRUEATTN_POOL_MEAN = 2 };
enum {
  /* Adds a last window that hangs over the end, unless it would start past the input. */
  TRUEATTN_POOL_CEIL = 1,
  /* A mean divides by the number of elements, where otherwise padding counts too. */
  TRUEATTN_POOL_EXCLUDE_PADDING = 2
};

/* Pools the last `rank` axes; the first `rank` entries of each array belong to them, in order. Ties
 * go to the first element in row-major order, so a column-major caller lists its axes reversed. */
typedef struct trueattn_pool_arguments {
  size_t struct_size;
  /* Only the backward pass of a maximum reads `x`, and only if it is given no `indices`. */
  const trueattn_tensor* x;
  const trueattn_tensor* y;
  /* Optional output of a maximum: the shape of `y`, int32 or int64. Each counts, from 0 and in
   * row-major order over the pooled axes, the element that was taken. */
  const trueattn_tensor* indices;
  const trueattn_tensor* d_y; /* Like `y`. */
  const trueattn_tensor* d_x; /* Like `x`. */
  int64_t kind;
  uint64_t flags;
  int64_t rank; /* 1 to 3 */
  int64_t window[3];
  int64_t stride[3];   /* 0 takes the window's size. */
  int64_t dilation[3]; /* 0 takes 1. */
  int64_t padding_before[3];
  int64_t padding_after[3];
  int64_t divisor; /* If not 0, what a mean divides by. */
} trueattn_pool_arguments;

enum { TRUEATTN_NORM_LAYER = 1, TRUEATTN_NORM_RMS = 2, TRUEATTN_NORM_BATCH = 3 };
/* Batch normalisation takes the running statistics in place of the row's own, and keeps them. */
enum { TRUEATTN_NORM_USE_RUNNING = 1 };

/* Normalises each row. For a batch, a row is a channel: `axes` selects all the other axes.
 * Parameters and running statistics are optional, and each is of any float type. */
typedef struct trueattn_norm_arguments {
  size_t struct_size;
  const trueattn_tensor* x;      /* Read by both passes, as is `weight`. */
  const trueattn_tensor* weight; /* (C), or (R) for a batch. */
  const trueattn_tensor* bias;   /* Likewise. */
  /* (R), for a batch; both or neither. The forward pass moves them, in place, by `momentum` of the
   * way to the row's mean and unbiased variance. */
  const trueattn_tensor* running_mean;
  const trueattn_tensor* running_variance;
  const trueattn_tensor* y;         /* Like `x`. */
  const trueattn_tensor* row_stats; /* (R, 4), the sum type. Only the backward pass needs it. */
  const trueattn_tensor* d_y;       /* Like `x`. */
  const trueattn_tensor* d_x;       /* Like `x`. */
  const trueattn_tensor* d_weight;  /* The shape of `weight`; any float type. */
  const trueattn_tensor* d_bias;    /* Likewise. */
  int64_t kind;
  uint64_t axes;
  uint64_t flags;
  double epsilon; /* Added to the variance. */
  double momentum;
} trueattn_norm_arguments;

/* y = x weight^T + bias, over the last axis of `x`. All tensors have one type. The bits of a row of
 * `y` depend on no other row, and on no stride. */
typedef struct trueattn_linear_arguments {
  size_t struct_size;
  const trueattn_tensor* x;        /* (..., K). Read by both passes, as is `weight`. */
  const trueattn_tensor* weight;   /* (N, K) */
  const trueattn_tensor* bias;     /* Optional: (N), or the shape of `y`. */
  const trueattn_tensor* y;        /* (..., N) */
  const trueattn_tensor* d_y;      /* Like `y`. */
  const trueattn_tensor* d_x;      /* Like `x`. */
  const trueattn_tensor* d_weight; /* Like `weight`. */
  const trueattn_tensor* d_bias;   /* Like `bias`. */
} trueattn_linear_arguments;

/* The workspace queries check all arguments and follow no data pointer. Their answer holds for any
 * addresses, given the same shapes, strides, options, device and thread count. */

TRUEATTN_API trueattn_status trueattn_softmax_workspace(const trueattn_softmax_arguments* arguments,
                                                        trueattn_pass pass,
                                                        const trueattn_context* context,
                                                        size_t* bytes);
TRUEATTN_API trueattn_status trueattn_softmax(const trueattn_softmax_arguments* arguments,
                                              trueattn_pass pass, const trueattn_context* context);

TRUEATTN_API trueattn_status trueattn_cross_entropy_workspace(
    const trueattn_cross_entropy_arguments* arguments, trueattn_pass pass,
    const trueattn_context* context, size_t* bytes);
TRUEATTN_API trueattn_status
trueattn_cross_entropy(const trueattn_cross_entropy_arguments* arguments, trueattn_pass pass,
                       const trueattn_context* context);

TRUEATTN_API trueattn_status
trueattn_activation_workspace(const trueattn_activation_arguments* arguments, trueattn_pass pass,
                              const trueattn_context* context, size_t* bytes);
TRUEATTN_API trueattn_status trueattn_activation(const trueattn_activation_arguments* arguments,
                                                 trueattn_pass pass,
                                                 const trueattn_context* context);

TRUEATTN_API trueattn_status trueattn_pool_workspace(const trueattn_pool_arguments* arguments,
                                                     trueattn_pass pass,
                                                     const trueattn_context* context,
                                                     size_t* bytes);
TRUEATTN_API trueattn_status trueattn_pool(const trueattn_pool_arguments* arguments,
                                           trueattn_pass pass, const trueattn_context* context);

/* Writes the `rank` pooled sizes of `y` for those of `x`. Reads none of the tensors. */
TRUEATTN_API trueattn_status trueattn_pool_sizes(const trueattn_pool_arguments* arguments,
                                                 const int64_t* x_sizes, int64_t* y_sizes);

TRUEATTN_API trueattn_status trueattn_norm_workspace(const trueattn_norm_arguments* arguments,
                                                     trueattn_pass pass,
                                                     const trueattn_context* context,
                                                     size_t* bytes);
TRUEATTN_API trueattn_status trueattn_norm(const trueattn_norm_arguments* arguments,
                                           trueattn_pass pass, const trueattn_context* context);

TRUEATTN_API trueattn_status trueattn_linear_workspace(const trueattn_linear_arguments* arguments,
                                                       trueattn_pass pass,
                                                       const trueattn_context* context,
                                                       size_t* bytes);
TRUEATTN_API trueattn_status trueattn_linear(const trueattn_linear_arguments* arguments,
                                             trueattn_pass pass, const trueattn_context* context);

#endif /* TRUEATTN_LAYERS_H_ */
