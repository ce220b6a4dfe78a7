/* Fused attention. docs/attention.md gives the meaning of each argument.
 *
 * B stands for q's batch axes, none to four. The batch axes of other inputs broadcast to them.
 * Outputs need no initialisation and must not overlap each other or an input.
 *
 * With `q_starts` a call is packed: the tokens of N sequences lie one after another. Tensors with a
 * whole axis T, or S with `kv_starts`, then hold all tokens there. The others gain an axis N after
 * B, and a bias or mask is indexed within each sequence. B has at most three axes. */
#ifndef TRUEATTN_ATTENTION_H_
#define TRUEATTN_ATTENTION_H_

#include "base.h"
#include "functions.h"

enum {
  TRUEATTN_CAUSAL = 1,
  /* Each of these says that the scalar field of that name is given. */
  TRUEATTN_HAS_SCALE = 2,
  TRUEATTN_HAS_SOFTCAP = 4,
  TRUEATTN_HAS_WINDOW_LEFT = 8,
  TRUEATTN_HAS_WINDOW_RIGHT = 16,
  TRUEATTN_HAS_Q_OFFSET = 32,
  /* A query's output and LSE have the same bits in any batch, chunk or layout. The CPU's always do.
   */
  TRUEATTN_ROW_INVARIANT = 64,
  /* Bad starts, a page out of range and a bias that is too short for a sequence give NaN on a GPU,
   * and an error on the CPU. With this they give NaN there too. */
  TRUEATTN_NAN_FOR_BAD_INDICES = 128
};

typedef struct trueattn_attention_inputs {
  size_t struct_size;
  const trueattn_tensor* q;              /* (B, T, H, D) */
  const trueattn_tensor* k;              /* (B, S, G, D) */
  const trueattn_tensor* v;              /* (B, S, G, E) */
  const trueattn_tensor* bias;           /* Broadcasts to (B, H, T, S); q's type or float32. */
  const trueattn_tensor* mask;           /* Broadcasts to (B, H, T, S); bool, true is visible. */
  const trueattn_tensor* q_offsets;      /* (B), in place of the scalar q_offset. */
  const trueattn_tensor* q_positions;    /* (B, T), in place of any offset. */
  const trueattn_tensor* q_lengths;      /* (B) */
  const trueattn_tensor* kv_lengths;     /* (B) */
  const trueattn_tensor* q_segment_ids;  /* (B, T) */
  const trueattn_tensor* kv_segment_ids; /* (B, S) */
  const trueattn_tensor* alibi_slopes;   /* Broadcasts to (B, H). */
  const trueattn_tensor* sinks;          /* Broadcasts to (B, H). */
  /* From trueattn_dropout_words, needed if dropout > 0. Their head axis broadcasts too. */
  const trueattn_tensor* q_dropout_words;  /* (B, H, T, 2), uint32 or int32. */
  const trueattn_tensor* kv_dropout_words; /* (B, H, S, 2) */
  uint64_t flags;
  int64_t q_offset;
  int64_t window_left;
  int64_t window_right;
  double scale;
  double softcap;
  double dropout;
  const trueattn_tensor* q_starts;  /* (B, N + 1), cumulative counts of tokens. */
  const trueattn_tensor* kv_starts; /* (B, N + 1); NULL if the keys are paged. */
  /* (B, P). k and v are then (B, pages, page size, G, D or E), and S is P times the page size. */
  const trueattn_tensor* page_table;
  /* The score and the mask function, if any. The rest is read only by them. */
  trueattn_expressions expressions;
  trueattn_constants constants;
  const trueattn_tensor* real_tables;    /* (B, R), of any float type. */
  const trueattn_tensor* integer_tables; /* (B, I) */
  const trueattn_tensor* bool_tables;    /* (B, F) */
  /* For a call on a part of a problem. */
  const trueattn_tensor* entry_numbers; /* (B): BATCH, in place of the row-major count. */
  const trueattn_tensor* head_origin;   /* (B): added to HEAD. */
  const trueattn_tensor* key_origin;    /* (B): added to QUERY and KEY. */
  /* (B), of any float type, in place of the scalar scale. It has no gradient of its own: that is
   * the sum of q times d_q, over the scale. */
  const trueattn_tensor* scales;
} trueattn_attention_inputs;

/* Written by the forward pass and read by the backward pass. `lse` and `row_stats` are float32,
 * or float64 if q is. */
typedef struct trueattn_attention_outputs {
  size_t struct_size;
  const trueattn_tensor* out; /* (B, T, H, E), q's type. */
  /* (B, T, H, E): what rounding took from `out`. The backward pass of a 16-bit type needs it. */
  const trueattn_tensor* out_residue;
  const trueattn_tensor* lse; /* (B, H, T). The backward pass does not read it. */
  /* (B, H, T, 2): the row's largest logit, sink included, and the log of the sum of
   * exp(logit - largest); (-inf, 0) for a row with no logit. The backward pass needs it. */
  const trueattn_tensor* row_stats;
} trueattn_attention_outputs;

/* Only the gradients that are given are computed. Each has its input's type. All but that of q
 * are summed over the axes where they have size 1 or are absent, whatever the input's
 * shape: an input that the batch shares can still get one gradient for each entry. Packed keys
 * and values have a gradient for each entry of B, and paged ones have none. */
typedef struct trueattn_attention_gradients {
  size_t struct_size;
  const trueattn_tensor* d_out; /* Input, like `out`. */
  const trueattn_tensor* d_lse; /* Optional input, like `lse`. */
  const trueattn_tensor* d_q;
  const trueattn_tensor* d_k;
  const trueattn_tensor* d_v;
  const trueattn_tensor* d_bias;
  const trueattn_tensor* d_sinks;
  const trueattn_tensor* d_real_tables;
  const trueattn_tensor* d_alibi_slopes;
} trueattn_attention_gradients;

/* A direction in which the inputs move. All are read, and each is like the tensor that it is named
 * after, though it may broadcast otherwise. That of an input counts as 0 if it is NULL. */
typedef struct trueattn_attention_tangents {
  size_t struct_size;
  /* The results of trueattn_attention_forward_tangent, for the passes that come after it. */
  const trueattn_tensor* t_out;
  const trueattn_tensor* t_out_residue;
  const trueattn_tensor* t_lse;
  /* Optional, and read only by trueattn_attention_backward_tangent. */
  const trueattn_tensor* t_d_out;
  const trueattn_tensor* t_d_lse;
  const trueattn_tensor* t_q;
  const trueattn_tensor* t_k; /* Paged keys and values have none. */
  const trueattn_tensor* t_v;
  const trueattn_tensor* t_bias;
  const trueattn_tensor* t_sinks;
  const trueattn_tensor* t_real_tables;
  const trueattn_tensor* t_alibi_slopes;
} trueattn_attention_tangents;

/* The workspace queries check all arguments and follow no data pointer. Their answer holds for any
 * addresses, given the same shapes, strides, options, device and thread count. */
TRUEATTN_API trueattn_status trueattn_attention_forward_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_context* context, size_t* bytes);

TRUEATTN_API trueattn_status trueattn_attention_forward(const trueattn_attention_inputs* inputs,
                                                        const trueattn_attention_outputs* outputs,
                                                        const trueattn_context* context);

TRUEATTN_API trueattn_status trueattn_attention_backward_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_gradients* gradients, const trueattn_context* context, size_t* bytes);

TRUEATTN_API trueattn_status trueattn_attention_backward(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_gradients* gradients, const trueattn_context* context);

/* Forward mode. `outputs` are as for the backward pass. `results` gets the derivatives of `out` and
 * `lse` along `tangents`, and has no `row_stats`. With `second`, which may be NULL, it gets their
 * second derivatives along the two directions, and each of those needs its `t_lse`. */
TRUEATTN_API trueattn_status trueattn_attention_forward_tangent_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_tangents* tangents, const trueattn_attention_tangents* second,
    const trueattn_attention_outputs* results, const trueattn_context* context, size_t* bytes);

TRUEATTN_API trueattn_status trueattn_attention_forward_tangent(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_tangents* tangents, const trueattn_attention_tangents* second,
    const trueattn_attention_outputs* results, const trueattn_context* context);

/* As the backward pass, but in place of each gradient it writes that gradient's derivative along
 * `tangents`: a Hessian-vector product. It needs `t_out`, `t_lse`, and for a 16-bit type
 * `t_out_residue`. */
TRUEATTN_API trueattn_status trueattn_attention_backward_tangent_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_gradients* gradients, const trueattn_attention_tangents* tangents,
    const trueattn_context* context, size_t* bytes);

TRUEATTN_API trueattn_status trueattn_attention_backward_tangent(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_gradients* gradients, const trueattn_attention_tangents* tangents,
    const trueattn_context* context);

/* Checks the inputs alone, without a back end and without following a data pointer: for front ends
 * that trace. */
TRUEATTN_API trueattn_status trueattn_attention_check(const trueattn_attention_inputs* inputs);

/* Also checks the values of the starts, the lengths and the page table, which must be on the CPU.
 * It follows no other data pointer. */
TRUEATTN_API trueattn_status
trueattn_attention_check_indices(const trueattn_attention_inputs* inputs);

typedef struct trueattn_dropout_arguments {
  size_t struct_size;
  const trueattn_tensor* q_words;  /* Output, (B, H, T, 2), uint32 or int32. */
  const trueattn_tensor* kv_words; /* Output, (B, H, S, 2). */
  /* In place of `seed`: 64-bit integers (B), or 32-bit words (B, 2), the high one first. */
  const trueattn_tensor* seeds;
  const trueattn_tensor* origins; /* In place of `origin`: integers (B, 4). */
  uint64_t seed;
  int64_t origin[4]; /* Added to the batch, head, query and key index, modulo 2^32. */
  /* This many leading batch axes stand for separate calls, as under vmap: the batch index does not
   * count them. */
  int64_t mapped_axes;
  /* Those of a packed call. Its sequences count as batch entries, so `seeds` and `origins` gain N.
   */
  const trueattn_tensor* q_starts;
  const trueattn_tensor* kv_starts;
} trueattn_dropout_arguments;

/* Needs no workspace. */
TRUEATTN_API trueattn_status trueattn_dropout_words(const trueattn_dropout_arguments* arguments,
                                                    const trueattn_context* context);

#endif /* TRUEATTN_ATTENTION_H_ */
