/* What all calls share: tensors, the context and errors.
 *
 * Structs that may grow start with `struct_size`. Zero the struct, set that field to its sizeof and
 * fill in what you need: zero or NULL is every field's default. The caller owns all memory. */
#ifndef TRUEATTN_BASE_H_
#define TRUEATTN_BASE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TRUEATTN_API extern "C" __attribute__((visibility("default")))
#else
#define TRUEATTN_API __attribute__((visibility("default")))
#endif

typedef enum trueattn_status {
  TRUEATTN_OK = 0,
  TRUEATTN_INVALID_VALUE = 1, /* A shape, a number or a struct is wrong. */
  TRUEATTN_INVALID_TYPE = 2,  /* An element type is wrong. */
  TRUEATTN_UNAVAILABLE = 3,   /* The back end cannot run on this machine. */
  TRUEATTN_OUT_OF_MEMORY = 4,
  TRUEATTN_DEVICE_ERROR = 5, /* The driver or the kernel compiler failed. */
  TRUEATTN_INTERNAL_ERROR = 6
} trueattn_status;

/* Device types and type codes have DLPack's values. */
enum { TRUEATTN_CPU = 1, TRUEATTN_CUDA = 2 };
enum {
  TRUEATTN_INT = 0,
  TRUEATTN_UINT = 1,
  TRUEATTN_FLOAT = 2,
  TRUEATTN_BFLOAT = 4,
  TRUEATTN_BOOL = 6 /* 8 bits */
};

typedef struct trueattn_device {
  int32_t type;
  int32_t id;
} trueattn_device;

typedef struct trueattn_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* Always 1. */
} trueattn_dtype;

/* Laid out like DLPack's DLTensor, so a pointer to one may be cast. */
typedef struct trueattn_tensor {
  void* data; /* Aligned to one element. May be NULL in a workspace query, or if there are none. */
  trueattn_device device;
  int32_t ndim;
  trueattn_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* In elements; NULL means row-major. */
  uint64_t byte_offset;
} trueattn_tensor;

/* Where a call runs. A NULL context is all defaults. */
typedef struct trueattn_context {
  size_t struct_size;
  void* workspace; /* On the tensors' device, with any alignment and any contents. */
  size_t workspace_bytes;
  void* stream;    /* CUDA: the CUstream that the work is queued on. */
  int64_t threads; /* CPU: at most this many; 0 takes OpenMP's default. */
} trueattn_context;

TRUEATTN_API const char* trueattn_version(void);

/* Why the calling thread's latest failed call failed. Valid until its next failure. */
TRUEATTN_API const char* trueattn_last_error(void);

/* Sets `description` to one line on what would run the device's work (the instruction set, or the
 * GPU and its compiler), valid until the thread's next such call; or fails and says what is
 * missing. */
TRUEATTN_API trueattn_status trueattn_describe_device(trueattn_device device,
                                                      const char** description);

/* The instruction sets that this build and this CPU share, best first; NULL past the last. */
TRUEATTN_API const char* trueattn_cpu_instruction_set(int32_t index);

/* Makes the process's later CPU calls use one of those sets; NULL returns to the best. */
TRUEATTN_API trueattn_status trueattn_select_cpu_instruction_set(const char* name);

#endif /* TRUEATTN_BASE_H_ */
