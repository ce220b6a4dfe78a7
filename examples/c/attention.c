/* Causal attention over three tokens. All scores are equal, so each token gets the mean of the
 * values so far: 2, 3 and 5. */
#include <stdio.h>
#include <stdlib.h>
#include <trueattn.h>

static void check(trueattn_status status) {
  if (status == TRUEATTN_OK) return;
  fprintf(stderr, "trueattn: %s\n", trueattn_last_error());
  exit(EXIT_FAILURE);
}

static trueattn_tensor tokens(float* data) {
  static const int64_t shape[] = {3, 1, 1}; /* Tokens, heads and head size, with no batch axis. */
  return (trueattn_tensor){.data = data,
                           .device = {TRUEATTN_CPU, 0},
                           .ndim = 3,
                           .dtype = {TRUEATTN_FLOAT, 32, 1},
                           .shape = shape};
}

int main(void) {
  float zeros[3] = {0};
  float values[3] = {2, 4, 9};
  float means[3];
  const trueattn_tensor qk = tokens(zeros);
  const trueattn_tensor v = tokens(values);
  const trueattn_tensor out = tokens(means);

  const trueattn_attention_inputs inputs = {
      .struct_size = sizeof inputs, .q = &qk, .k = &qk, .v = &v, .flags = TRUEATTN_CAUSAL};
  const trueattn_attention_outputs outputs = {.struct_size = sizeof outputs, .out = &out};
  trueattn_context context = {.struct_size = sizeof context};

  check(
      trueattn_attention_forward_workspace(&inputs, &outputs, &context, &context.workspace_bytes));
  context.workspace = malloc(context.workspace_bytes);
  check(trueattn_attention_forward(&inputs, &outputs, &context));
  free(context.workspace);

  printf("trueattn %s: %g %g %g\n", trueattn_version(), means[0], means[1], means[2]);
  return EXIT_SUCCESS;
}
